"""The allow-list, and our classes for the models on it.

A class is made when a model that needs it turns up, so a family that is absent or unused is never imported. Each keeps
the name of its stock class, by which Transformers, Accelerate and FSDP know it.
"""

import functools
import importlib
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedConfig

from qwen_gdn.layers.norm import GATES
from qwen_gdn.modeling.hybrids.backbone import HybridBackbone
from qwen_gdn.modeling.hybrids.layers import OlmoGatedDeltaNet, QwenLikeGatedDeltaNet
from qwen_gdn.modeling.registry import replaces_stock, wraps_stock
from qwen_gdn.modeling.stock import original_class


class Family(NamedTuple):
    """A folder of `transformers.models`."""

    model_type: str
    prefix: str  # of the names of its text model and its Gated DeltaNet layer
    layer: type


FAMILIES = (
    Family("olmo_hybrid", "OlmoHybrid", OlmoGatedDeltaNet),
    Family("lara_mini", "LaraMini", QwenLikeGatedDeltaNet),
    Family("qwen4", "Qwen4Text", QwenLikeGatedDeltaNet),
    Family("qwen4_moe", "Qwen4MoeText", QwenLikeGatedDeltaNet),
    Family("qwen4_exp", "Qwen4ExpText", QwenLikeGatedDeltaNet),
)

# By the name of a stock class: its module, and what goes in front of it.
_CLASSES = {
    family.prefix + part: (f"transformers.models.{family.model_type}.modeling_{family.model_type}", mixin)
    for family in FAMILIES
    for part, mixin in (("Model", HybridBackbone), ("GatedDeltaNet", family.layer))
}


def register_classes(model: nn.Module) -> None:
    """Enter into `registry.OURS` the classes that `model` needs. The model is not changed."""
    for stock in {base for kind in set(map(type, model.modules())) for base in kind.__mro__}:
        if stock.__name__ in _CLASSES and stock.__module__ == _CLASSES[stock.__name__][0]:
            _our_class(stock.__name__)


def check_layers(config: PreTrainedConfig) -> None:
    """Refuse what these models' configs allow beyond Qwen3.5's, and the mixer would not compute."""
    if (gate := getattr(config, "output_gate_type", None)) and gate not in GATES:
        raise ValueError(
            f"qwen_gdn needs output_gate_type 'silu' or 'sigmoid', but the config has {gate!r}. "
            f"Use the model without patch."
        )
    if config.linear_num_value_heads % config.linear_num_key_heads:
        raise ValueError(
            f"qwen_gdn needs linear_num_value_heads to be a multiple of linear_num_key_heads, but the config has "
            f"{config.linear_num_value_heads} and {config.linear_num_key_heads}. Correct the config."
        )


@functools.cache
def _our_class(name: str) -> type:
    home, mixin = _CLASSES[name]
    stock = original_class(importlib.import_module(home), name)
    register = wraps_stock if mixin is HybridBackbone else replaces_stock
    return register(type(name, (mixin, stock), {"__module__": __name__}))


def __getattr__(name: str) -> type:
    """Lets pickle find our classes, also in a process that has patched nothing."""
    if name not in _CLASSES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _our_class(name)
