"""Reads the weight descriptor of a module, for code that multiplies by its weight in place of calling it."""

import torch
from torch import Tensor, nn

from qwen_gdn.compat.hooks import Kind, defining_module, interception, parameter_of
from qwen_gdn.compat.peft import LoraLayer, adapts_outputs_by_inputs, is_lora_linear, is_parameter_lora
from qwen_gdn.kernels.descriptors import Adapter, Weight
from qwen_gdn.layers.quantized import Quantized, QuantizedLinear

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_LINEAR_FORWARD = nn.Linear.forward if defining_module(nn.Linear.forward) == nn.Linear.__module__ else None


def linear_weight(module: nn.Module, ignoring: tuple[Kind, ...] = ()) -> Weight | str:
    """The descriptor of a linear layer, with its LoRA adapter if it has one; or why the layer has to be called."""
    if reason := interception(module, ignoring):
        return reason
    if type(module).forward is _LINEAR_FORWARD or type(module) is QuantizedLinear:
        return (
            "a projection has a bias"
            if parameter_of(module, "bias") is not None
            else _plain_weight(module, "weight", ignoring)
        )
    if not is_lora_linear(module):
        return f"a projection is a {type(module).__module__}.{type(module).__name__}, not a plain nn.Linear"
    adapter, base = _active_adapter(module, ignoring), linear_weight(module.base_layer, ignoring)
    if isinstance(adapter, str):
        return adapter
    if isinstance(base, str):
        return base
    return "LoRA layers are nested" if base.adapter else Weight(base.data, adapter, base.quantization)


def plain_matrix(module: nn.Module, dtype: torch.dtype, ignoring: tuple[Kind, ...] = ()) -> Tensor | str:
    """The contiguous matrix in `dtype` by which a linear layer multiplies, if it does nothing else; or why not."""
    weight = linear_weight(module, ignoring)
    if isinstance(weight, str):
        return weight
    if weight.adapter or weight.quantization:
        return "a weight has an adapter, or is quantized"
    if weight.data.dtype != dtype or not weight.data.is_contiguous():
        return "a weight has another dtype than its input, or is not contiguous"
    return weight.data


def unwrap_parameter_adapters(module: nn.Module) -> nn.Module:
    """The router or the experts inside the wrappers that PEFT's `target_parameters` adds."""
    while is_parameter_lora(module):
        module = module.base_layer
    return module


def parameter_weight(module: nn.Module, name: str, ignoring: tuple[Kind, ...] = ()) -> Weight | str:
    """As `linear_weight`, for the parameter `name` of a router or of routed experts, which PEFT may have wrapped."""
    weight = _plain_weight(unwrap_parameter_adapters(module), name, ignoring)
    while is_parameter_lora(module) and not isinstance(weight, str):
        adapter = _active_adapter(module, ignoring) if module.parameter_name == name else None
        if isinstance(adapter, str):
            return adapter
        if adapter is not None:
            if weight.adapter is not None:
                return "several adapters are active on one layer"
            if weight.data.ndim == 3:
                if not adapts_outputs_by_inputs(module):
                    return "this release of PEFT transposes the adapters of routed experts"
                experts, outputs, inputs = weight.data.shape
                down, up = adapter.down.view(experts, -1, inputs), adapter.up.view(outputs, -1, experts)
                adapter = adapter._replace(down=down, up=up.permute(2, 0, 1))
            weight = Weight(weight.data, adapter)
        module = module.base_layer
    return weight


def _plain_weight(module: nn.Module, name: str, ignoring: tuple[Kind, ...]) -> Weight | str:
    """A caller that ignores FSDP's hooks reads the weight between them, so it takes a sharded one too."""
    if isinstance(module, Quantized) and name in module.encodings:
        is_whole = type(parameter_of(module, f"{name}_codes")) in (nn.Parameter, Tensor)
        return module.descriptor(name) if is_whole or "fsdp" in ignoring else "a quantized weight is sharded"
    data = parameter_of(module, name)
    local = getattr(data, "_local_tensor", data) if "fsdp" in ignoring else data
    if data is None or type(local) not in (nn.Parameter, Tensor) or data.dtype not in _DTYPES:
        return "a weight is sharded, or quantized by another library"
    return Weight(data)


def _active_adapter(layer: LoraLayer, ignoring: tuple[Kind, ...]) -> Adapter | str | None:
    """None if the layer adds nothing to its base layer."""
    if layer.merged:  # with the adapters disabled, its next call takes them out of the base weight again
        return "an adapter is both merged and disabled" if layer.disable_adapters else None
    names = [] if layer.disable_adapters else [name for name in layer.active_adapters if name in layer.lora_A]
    if not names:
        return None
    if len(names) > 1:
        return "several adapters are active on one layer"
    name = names[0]
    if name in layer.lora_variant:
        return "an adapter is a variant of LoRA, such as DoRA"
    down, up = linear_weight(layer.lora_A[name], ignoring), linear_weight(layer.lora_B[name], ignoring)
    if isinstance(down, str):
        return down
    if isinstance(up, str):
        return up
    dropout, scale = layer.lora_dropout[name], layer.scaling[name]
    if type(dropout) not in (nn.Identity, nn.Dropout) or interception(dropout, ignoring):
        return "an adapter's dropout is hooked or replaced"
    if down.data.dtype != up.data.dtype or not isinstance(scale, (int, float)):
        return "an adapter's matrices differ in dtype, or its scale is not a number"
    rate = dropout.p if isinstance(dropout, nn.Dropout) and dropout.training else 0.0
    return Adapter(down.data, up.data, float(scale), rate)
