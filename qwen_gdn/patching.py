"""Gives a model that something else loaded our layers, in place."""

import warnings
from pathlib import Path
from typing import Any, TypeVar

from torch import nn
from transformers import GenerationMixin
from transformers.utils import cached_file

from qwen_gdn.checkpoint import files
from qwen_gdn.checkpoint.config import MODEL_TYPES
from qwen_gdn.checkpoint.extra import ExtraTensors, collect
from qwen_gdn.modeling.auto import WithHead
from qwen_gdn.modeling.backbone import TextModel
from qwen_gdn.modeling.generate import Generation
from qwen_gdn.modeling.hybrids.backbone import HybridBackbone
from qwen_gdn.modeling.hybrids.families import FAMILIES, check_layers, register_classes
from qwen_gdn.modeling.registry import OURS, check_config, swap_modules

_Model = TypeVar("_Model", bound=nn.Module)


def patch(model: _Model) -> _Model:
    """Run `model`, a stock model or a wrapper of one, on our kernels and with exact packing. Returns `model`.

    Qwen3.5, Qwen3.6 and Qwen3-Next get all that our classes have. The other models with a Gated DeltaNet layer get
    the mixer, and refuse a packed batch where their stock layers would let it leak.

    Parameters, hooks and adapters stay as they are. A second call changes nothing, and a refusal changes nothing.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch takes a loaded model, not a {type(model).__name__}. To load one, use from_pretrained.")
    register_classes(model)
    backbones = tuple(stock for stock, ours in OURS.items() if issubclass(ours, TextModel))
    found: list[Any] = [module for module in model.modules() if isinstance(module, backbones)]
    if not found:
        known = (*MODEL_TYPES, *(family.model_type for family in FAMILIES))
        raise ValueError(
            f"{type(model).__name__} has no Gated DeltaNet layer that qwen_gdn knows. "
            f"patch takes models of the types {', '.join(known)}."
        )
    for backbone in found:
        check_config(backbone.config)
        if issubclass(OURS.get(type(backbone), object), HybridBackbone):
            check_layers(backbone.config)
        for module in backbone.modules():
            _check_replaceable(module)
    headed = [module for module in model.modules() if issubclass(OURS.get(type(module), object), WithHead)]
    carried = [_left_in_source(module) for module in headed]
    swap_modules(model)
    for module, rest in zip(headed, carried, strict=True):
        vars(module)["_carried"] = rest
    for module in model.modules():  # the other models keep their stock head
        if isinstance(module, GenerationMixin) and any(isinstance(part, HybridBackbone) for part in module.modules()):
            vars(module)["create_masks_for_generate"] = Generation.create_masks_for_generate
    return model


def _check_replaceable(module: nn.Module) -> None:
    if isinstance(module, tuple(OURS.values())) or not isinstance(module, tuple(OURS)):
        return
    if type(module) not in OURS or "_original_forward" in vars(module):
        raise ValueError(
            f"Cannot patch a {type(module).__name__} that another library has subclassed or wrapped. "
            f"Call patch straight after loading, before sharding or preparing the model."
        )


def _left_in_source(model: Any) -> ExtraTensors:
    """What stock loading dropped, if the checkpoint is still on this machine."""
    if getattr(model, "_weight_conversions", None) is None or not model.name_or_path:  # it came from no folder
        return ExtraTensors()
    shards = _find_shards(model)
    if not shards:
        warnings.warn(
            f"The checkpoint {model.name_or_path!r} is no longer on this machine, or has no safetensors at its top, so "
            f"a save of the patched model will lack the tensors that stock loading dropped, such as mtp.*. Load with "
            f"QwenGDNForCausalLM to keep them.",
            stacklevel=4,
        )
    return collect(model, files.read_headers(shards))


def _find_shards(model: Any) -> list[Path]:
    if Path(model.name_or_path).is_dir():
        return files.find_shards(Path(model.name_or_path))
    revision = getattr(model.config, "_commit_hash", None)
    try:
        config = cached_file(model.name_or_path, files.CONFIG, revision=revision, local_files_only=True)
    except (OSError, ValueError):
        return []
    return files.find_shards(Path(config).parent) if config else []
