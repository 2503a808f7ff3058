"""Gives a model that something else loaded our layers, in place."""

import warnings
from pathlib import Path
from typing import TypeVar

from torch import nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.utils import cached_file

from qwen_gdn.checkpoint import files
from qwen_gdn.checkpoint.config import MODEL_TYPES
from qwen_gdn.checkpoint.extra import ExtraTensors, collect
from qwen_gdn.compat.auto_classes import loaded_revision, was_loaded_from_checkpoint
from qwen_gdn.compat.transformers import drop_default_hub_kernels
from qwen_gdn.modeling.auto import TaskModel
from qwen_gdn.modeling.backbone import TextModel
from qwen_gdn.modeling.foreign import TOKEN_MIXERS, check_replaceable
from qwen_gdn.modeling.generate import Generation
from qwen_gdn.modeling.hybrids.backbone import HybridBackbone
from qwen_gdn.modeling.hybrids.families import FAMILIES, check_layers, register_classes
from qwen_gdn.modeling.registry import OURS, check_config, swap_modules

_Model = TypeVar("_Model", bound=nn.Module)


def patch(model: _Model) -> _Model:
    """Run `model`, a stock model or a wrapper of one, on our kernels and with exact packing. Returns `model`.

    Qwen3.5, Qwen3.6 and Qwen3-Next get all that our classes have. The other models with a Gated DeltaNet layer get
    the mixer, and refuse a packed batch where their stock layers would let it leak.

    Parameters, hooks and adapters stay as they are, and so does an MLP, norm, decoder layer or head that another
    library has changed. A second call changes nothing. If it raises, the model is unchanged.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch takes a loaded model, not a {type(model).__name__}. To load one, use from_pretrained.")
    register_classes(model)
    backbones = tuple(stock for stock, ours in OURS.items() if issubclass(ours, TextModel))
    models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    found = [module for module in models if isinstance(module, backbones)]
    if not found:
        known = (*MODEL_TYPES, *(family.model_type for family in FAMILIES))
        raise ValueError(
            f"{type(model).__name__} has no Gated DeltaNet layer that qwen_gdn knows. "
            f"patch takes models of the types {', '.join(known)}."
        )
    for backbone in found:
        check_config(backbone.config)
        if is_hybrid := _is_hybrid(backbone):
            check_layers(backbone.config)
        check_replaceable(backbone, ["linear_attn"] if is_hybrid else TOKEN_MIXERS)
    headed = [module for module in models if issubclass(OURS.get(type(module), object), TaskModel)]
    extras = [_left_in_source(module) for module in headed]
    if not any(map(_is_hybrid, found)):
        for module in models:  # a kernel from the Hub, even for SiLU, would rule out the fused steps around it
            drop_default_hub_kernels(module)
    swap_modules(model)
    for module, extra in zip(headed, extras, strict=True):
        vars(module)["_carried"] = extra
    for module in models:  # the other models keep their stock head
        if isinstance(module, GenerationMixin) and any(isinstance(part, HybridBackbone) for part in module.modules()):
            vars(module)["create_masks_for_generate"] = Generation.create_masks_for_generate
    return model


def _is_hybrid(backbone: nn.Module) -> bool:
    return any(issubclass(OURS.get(base, object), HybridBackbone) for base in type(backbone).__mro__)


def _left_in_source(model: PreTrainedModel) -> ExtraTensors:
    """What stock loading dropped, if the checkpoint is still on this machine."""
    if not was_loaded_from_checkpoint(model):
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


def _find_shards(model: PreTrainedModel) -> list[Path]:
    source = str(model.name_or_path)
    if Path(source).is_dir():
        return files.find_shards(Path(source))
    revision = loaded_revision(model.config)
    try:
        config = cached_file(source, files.CONFIG, revision=revision, local_files_only=True)
    except (OSError, ValueError):
        return []
    return files.find_shards(Path(config).parent) if config else []
