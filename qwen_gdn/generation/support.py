"""Which graphs can serve a model as it is now, whatever the call."""

from typing import NamedTuple, cast

import torch

from qwen_gdn import env
from qwen_gdn.compat.bitsandbytes import is_4_bit_linear
from qwen_gdn.compat.peft import is_lora_layer, is_parameter_lora
from qwen_gdn.compat.transformers import attention_implementation
from qwen_gdn.generation.fallback import Fallback
from qwen_gdn.generation.guards import Snapshot
from qwen_gdn.generation.stages import Stage, devices_of, find_stages
from qwen_gdn.generation.step_weights import (
    LayerWeights,
    NormWeights,
    UnfusableError,
    UnfusablePackingError,
    read_layer,
    read_norm,
)
from qwen_gdn.kernels.dispatch import explain
from qwen_gdn.kernels.spec import OpSignature
from qwen_gdn.layers.types import DecoderLayerModule, MoEModule, TextBackbone

DEVICES = ("cuda",)  # the tests add the CPU, where the same work runs without a capture
NO_GPU = Fallback("the model is not on an NVIDIA GPU")
_WITH_TRITON = {"tilelang", "triton"}


class ModelWeights(NamedTuple):
    layers: list[LayerWeights]
    norm: NormWeights


class Support(NamedTuple):
    """Each fallback is None where that graph serves."""

    decode: Fallback | None
    fused: Fallback | None  # why the decode graph replays the model's modules, not the fused kernels
    prefill: Fallback | None
    stages: list[Stage]
    weights: ModelWeights | None  # for the fused step
    moe_blocks: list[MoEModule]


def find_support(backbone: TextBackbone, snapshot: Snapshot) -> Support:
    """`snapshot` covers the layers, the final norm and the rotary embedding."""
    if fallback := _setting_fallback(backbone) or snapshot.fallback() or _placement_fallback(backbone):
        return Support(fallback, fallback, fallback, [], None, [])
    stages, attention = find_stages(backbone), attention_implementation(backbone.config)
    blocks = [cast(MoEModule, layer.mlp) for layer in backbone.layers if hasattr(layer.mlp, "experts")]
    backends = {mixer_backend(backbone, stage.device) for stage in stages}
    if "reference" in backends and stages[0].device.type == "cuda":
        fallback = Fallback("the mixer runs on the reference backend")  # which has already warned
        return Support(fallback, fallback, fallback, [], None, [])

    weights = _read_weights(backbone, snapshot) if backends <= _WITH_TRITON else None
    decode = fused = None
    if not isinstance(weights, ModelWeights):
        fused, weights = weights or Fallback("the fused kernels need the Triton backend, on SM80 or later"), None
        if blocks:
            decode = fused._replace(cause=f"only the fused step can route tokens to experts, and {fused.cause}")
        elif attention not in ("sdpa", "eager"):
            decode = Fallback(f"{fused.cause}, and its attention is {attention!r}", "Use attn_implementation='sdpa'")

    prefill = None
    if len(stages) > 1:
        prefill = Fallback("the model is split over several devices")
    elif attention != "sdpa":
        prefill = Fallback(f"its attention is {attention!r}, not 'sdpa'")
    elif any(map(is_parameter_lora, snapshot.modules)):
        prefill = Fallback("PEFT merges the adapters of routers and routed experts at each call")
    return Support(decode, fused, prefill, stages, weights, blocks)


def _setting_fallback(backbone: TextBackbone) -> Fallback | None:
    config = backbone.config
    if not env.flag(env.GRAPHS, True):
        return Fallback(f"{env.GRAPHS} is 0")
    if not any(weight.device.type in DEVICES for weight in backbone.layers.parameters()):
        return NO_GPU
    if "full_attention" not in config.layer_types[: config.num_hidden_layers]:
        return Fallback("the model has no attention layer")
    return None


def _placement_fallback(backbone: TextBackbone) -> Fallback | None:
    places = [devices_of(module) for module in (*backbone.layers, backbone.norm)]
    if any(len(devices) != 1 for devices in places):
        return Fallback("a layer is not whole on one device", "Give each decoder layer one entry in device_map")
    if any(device.type not in DEVICES for (device,) in places):
        return Fallback("some layers are not on a GPU", "Give the model enough GPU memory")
    return None


def runs_triton(backbone: TextBackbone, device: torch.device) -> bool:
    """Whether the kernels of `kernels.decode` may run for this model on `device`, with or without a graph."""
    fits = device.type in DEVICES and 16 <= backbone.config.head_dim <= 256
    return fits and mixer_backend(backbone, device) in _WITH_TRITON


def mixer_backend(backbone: TextBackbone, device: torch.device) -> str:
    config, dtype = backbone.config, backbone.norm.weight.dtype
    sizes, width = (config.linear_key_head_dim, config.linear_value_head_dim), config.linear_conv_kernel_dim
    return explain(OpSignature("gated_delta_mixer", device, dtype, *sizes, conv_width=width)).backend


def _read_weights(backbone: TextBackbone, snapshot: Snapshot) -> ModelWeights | Fallback:
    config, dtype = backbone.config, backbone.norm.weight.dtype
    if config.linear_key_head_dim * config.linear_value_head_dim > 128 * 256 or not 16 <= config.head_dim <= 256:
        return Fallback("the head sizes are beyond those of the fused kernels")
    if not all(tensor.is_contiguous() for tensor in snapshot.tensors):
        return Fallback("a weight is not contiguous", "Replace it with its .contiguous() copy")
    if any(map(is_4_bit_linear, snapshot.modules)):
        return Fallback("bitsandbytes holds the weights", "Quantize them with qwen_gdn.QuantizationConfig instead")
    try:
        layers = [cast(DecoderLayerModule, layer) for layer in backbone.layers[: config.num_hidden_layers]]
        return ModelWeights([read_layer(layer, dtype) for layer in layers], read_norm(backbone.norm))
    except UnfusablePackingError as error:
        return Fallback(str(error), "Leave that layer unquantized")
    except UnfusableError as error:
        if config.attention_bias:
            return Fallback(str(error))
        adapted = any(map(is_lora_layer, snapshot.modules))
        return Fallback(str(error), "Call merge_and_unload()" if adapted else "Restore the stock module")
