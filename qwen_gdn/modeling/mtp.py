"""A model's MTP head. The model keeps only its tensors, on the host, until the head is asked for."""

import copy
import dataclasses
import importlib
from typing import cast

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from qwen_gdn.checkpoint.extra import ExtraTensors
from qwen_gdn.checkpoint.mtp import check_head, fill_head, head_names, with_head
from qwen_gdn.checkpoint.quantizer import stored_settings
from qwen_gdn.compat.transformers import experts_implementation, set_attention_implementation
from qwen_gdn.layers.mtp import KEPT_HEAD, MTPHead
from qwen_gdn.layers.quantized import Quantized
from qwen_gdn.modeling.backbone import Backbone
from qwen_gdn.modeling.registry import swap_modules
from qwen_gdn.modeling.stock import original_class
from qwen_gdn.quantization.formats import Settings
from qwen_gdn.quantization.spare import header_of

_FAMILIES = {"qwen3_5": "Qwen3_5", "qwen3_5_moe": "Qwen3_5Moe", "qwen3_next": "Qwen3Next"}


@dataclasses.dataclass
class _Kept:
    """Holds a head without making it a submodule, with what it was built from."""

    head: MTPHead
    tensors: ExtraTensors
    settings: tuple[torch.device, torch.dtype, str]

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # a copied or pickled model builds its own


def load_head(model: nn.Module) -> MTPHead:
    """The frozen head of `model`, or of the model that it wraps, with the dtype and device of the final norm.

    Later calls return the same head, until the model is cast or moved or `release_memory` frees it.
    """
    backbone, carried = backbone_of(model), _carried(model)
    like = backbone.norm.weight
    if like.is_meta:
        raise ValueError(
            "The MTP head goes on the device of the model's final norm, which is offloaded. Give the model enough GPU "
            "memory, or go without the head."
        )
    settings = like.device, like.dtype, experts_implementation(backbone.config)
    kept = getattr(backbone, KEPT_HEAD, None)
    if kept is None or kept.tensors is not carried or kept.settings != settings:
        kept = _Kept(read_head(model, like.device, like.dtype), carried, settings)
        setattr(backbone, KEPT_HEAD, kept)
    return kept.head


@torch.inference_mode(False)
def read_head(model: nn.Module, device: torch.device, dtype: torch.dtype) -> MTPHead:
    """A frozen head of the caller's own, from the tensors that `model` keeps."""
    head, config = empty_head(backbone_of(model).config).to(dtype), _owners(model)[0].config
    fill_head(head, _carried(model).tensors, quantization_settings(config), device, config.name_or_path or "This model")
    return head.requires_grad_(False).eval()


def require_head(model: nn.Module) -> None:
    """Refuse a model without a whole head, as `load_head` does, from the shapes of its tensors alone."""
    head, config, tensors = empty_head(backbone_of(model).config), _owners(model)[0].config, _carried(model).tensors
    headers = {name: header_of(tensors[stored]) for name, stored in head_names(tensors).items()}
    check_head(head, headers, quantization_settings(config), config.name_or_path or "This model")


def store_head(model: nn.Module, head: MTPHead) -> None:
    """Make a copy of `head` the `mtp.*` that `model` drafts with and saves."""
    if any(isinstance(module, Quantized) for module in head.modules()):
        raise ValueError("A quantized MTP head cannot be stored again. Call model.dequantize() before you read it.")
    carried = _carried(model)
    stored = dataclasses.replace(carried, tensors=with_head(carried.tensors, head))
    for owner in _owners(model):
        vars(owner)["_carried"] = stored


def empty_head(config: PreTrainedConfig) -> MTPHead:
    """A head for the text model of `config`, on the meta device."""
    config = copy.deepcopy(config.get_text_config())
    config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
    set_attention_implementation(config, "sdpa")  # the only one that is causal without a mask on every device
    family = config.model_type.removesuffix("_text")
    stock = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    layer, norm = (original_class(stock, _FAMILIES[family] + name) for name in ("DecoderLayer", "RMSNorm"))
    with torch.device("meta"):
        head = MTPHead(config, layer(config, 0), norm)
    swap_modules(head)
    return head


def quantization_settings(config: PreTrainedConfig) -> Settings:
    """The `quantization_config` as a dict, also where another library has loaded the model."""
    settings = stored_settings(config) or {}
    return settings if isinstance(settings, dict) else vars(settings)


def backbone_of(model: nn.Module) -> Backbone:
    """The text model inside `model`."""
    backbone = next((module for module in model.modules() if isinstance(module, Backbone)), None)
    if backbone is None:
        raise ValueError(
            f"{type(model).__name__} has no MTP head that qwen_gdn runs. Load a Qwen3.5, Qwen3.6 or Qwen3-Next "
            f"checkpoint with qwen_gdn.QwenGDNForCausalLM, or call qwen_gdn.patch on the stock model."
        )
    return backbone


def _owners(model: nn.Module) -> list[PreTrainedModel]:
    """The outermost module that keeps a checkpoint's other tensors, and for a `QwenGDNModel` the one that saves it."""
    for module in (module for module in model.modules() if isinstance(module, PreTrainedModel)):
        if (shell := vars(module).get("_shell")) is not None:
            return [shell, module]
        if hasattr(module, "_carried"):
            return [module]
    raise ValueError(
        f"{type(model).__name__} does not keep its checkpoint's mtp.* tensors. Load the model with "
        f"qwen_gdn.QwenGDNForCausalLM."
    )


def _carried(model: nn.Module) -> ExtraTensors:
    return cast(ExtraTensors, _owners(model)[0]._carried)
