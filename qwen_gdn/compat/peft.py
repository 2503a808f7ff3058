"""What we rely on inside PEFT's LoRA layers. PEFT itself is never imported here."""

import operator
from typing import Protocol, TypeGuard

from torch import nn

from qwen_gdn.compat.hooks import defining_module

LORA_MODULE = "peft.tuners.lora.layer"

# All of a layer's settings that decide what it computes. They change without any module or tensor changing.
lora_state = operator.attrgetter("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")


class LoraLayer(Protocol):
    """PEFT's `lora.Linear`, `lora.Linear4bit`, `lora.Embedding` and `lora.ParamWrapper`."""

    base_layer: nn.Module
    active_adapters: list[str]
    disable_adapters: bool
    merged: bool
    lora_A: nn.ModuleDict
    lora_B: nn.ModuleDict
    lora_dropout: nn.ModuleDict
    lora_variant: dict[str, object]
    scaling: dict[str, float]


class ParameterLoraLayer(LoraLayer, Protocol):
    """`lora.ParamWrapper`, which adapts one parameter of a router or of routed experts. Two may be nested."""

    parameter_name: str


def _is_peft_class(module: object, names: tuple[str, ...], home: str = LORA_MODULE) -> bool:
    kind = type(module)
    return kind.__name__ in names and defining_module(getattr(kind, "forward", None)) == home


def is_lora_layer(module: object) -> TypeGuard[LoraLayer]:
    is_4_bit = _is_peft_class(module, ("Linear4bit",), "peft.tuners.lora.bnb")
    return is_4_bit or _is_peft_class(module, ("Linear", "Embedding", "ParamWrapper"))


def is_lora_linear(module: object) -> TypeGuard[LoraLayer]:
    return _is_peft_class(module, ("Linear",))


def is_parameter_lora(module: object) -> TypeGuard[ParameterLoraLayer]:
    return _is_peft_class(module, ("ParamWrapper",))


def adapts_outputs_by_inputs(layer: ParameterLoraLayer) -> bool:
    """Whether PEFT takes the experts' weight for [experts, outputs, inputs]. Older releases took the transpose."""
    return getattr(layer, "_did_swap_in_out_features", False)
