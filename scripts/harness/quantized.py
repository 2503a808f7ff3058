"""Quantized models with random weights, built on the device one weight at a time.

"fp8" and "int4" are what `QuantizationConfig` makes. "nvfp4" follows NVIDIA's Qwen3.6 checkpoints: the MLPs, the
experts and the head are in NVFP4, and the mixers and attention in FP8 with one scale for each matrix.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from harness.measure import DEVICE
from harness.models import draw, release
from qwen_gdn.kernels.descriptors import Format, Quantization, Weight

if TYPE_CHECKING:  # the choice of baseline must be made before Transformers is imported
    from transformers import PreTrainedModel

Config = Mapping[str, object]  # a text config
FORMATS: tuple[Format, ...] = ("fp8", "int4", "nvfp4")
DEVIATION = 0.02  # of every matrix
_PROJECTION = re.compile(r"layers\.\d+\.(self_attn|linear_attn|mlp)\.(?!in_proj_[ab]\.).*_proj")
_CHUNK_ROWS = 2**14  # these are drawn and quantized at a time
_NVFP4_DEVIATION = 800  # about that of the random codes times their random scales


class Matrix(NamedTuple):
    """The parameter `name` of the module at `path`. For routed experts it is a stack."""

    path: str
    name: str
    shape: tuple[int, ...]


def empty_model(config: Config, ours: bool, dtype: torch.dtype) -> PreTrainedModel:
    """Its parameters are on the meta device, and its head is not tied."""
    from accelerate import init_empty_weights
    from transformers import AutoConfig, AutoModelForCausalLM

    from qwen_gdn import QwenGDNForCausalLM

    settings = AutoConfig.for_model(**{**config, "tie_word_embeddings": False})  # type: ignore[arg-type]
    with init_empty_weights():
        return (QwenGDNForCausalLM if ours else AutoModelForCausalLM).from_config(settings, dtype=dtype).eval()


def matrices(model: nn.Module, with_head: bool = False) -> list[Matrix]:
    """The weights to quantize, in a model that is not quantized yet."""
    return [
        Matrix(*name.rsplit(".", 1), tuple(parameter.shape))  # type: ignore[call-arg, arg-type]
        for name, parameter in model.named_parameters()
        if _PROJECTION.search(name) or (with_head and name == "lm_head.weight")
    ]


def random_matrix(shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=DEVICE).normal_(0, DEVIATION, generator=generator)


def random_weight(shape: tuple[int, ...], format: Format, dtype: torch.dtype, generator: torch.Generator) -> Weight:
    """A matrix or a stack. For "fp8", the rows of each matrix in a stack must be whole blocks."""
    if format == "nvfp4":
        return _random_nvfp4(shape, generator)
    from qwen_gdn.quantization.rounding import quantize

    rows, codes, scales = math.prod(shape[:-1]), [], []
    for start in range(0, rows, _CHUNK_ROWS):
        part = quantize(random_matrix((min(_CHUNK_ROWS, rows - start), shape[-1]), dtype, generator), format)
        assert part.quantization is not None
        block = part.quantization.block
        codes.append(part.data)
        scales.append(part.quantization.scales)
    if len(shape) > 2 and shape[-2] % block[0]:
        raise ValueError(f"The experts have {shape[-2]} rows, but {format} needs a multiple of {block[0]} here.")
    all_codes, all_scales = (torch.cat(parts).unflatten(0, (*shape[:-2], -1)) for parts in (codes, scales))
    return Weight(all_codes, None, Quantization(format, block, all_scales))


def _random_nvfp4(shape: tuple[int, ...], generator: torch.Generator) -> Weight:
    def random_bytes(low: int, high: int, width: int) -> Tensor:
        return torch.randint(low, high, (*shape[:-1], width), generator=generator, dtype=torch.uint8, device=DEVICE)

    codes, scales = random_bytes(0, 256, shape[-1] // 2), random_bytes(0x70, 0x7F, shape[-1] // 16)  # 128 to 448
    # In a stack of gate and up projections, each half has a global scale of its own.
    halves = 2 if len(shape) > 2 and shape[-2] < shape[-1] else 1
    factors = (0.5 + torch.rand(*shape[:-2], halves, generator=generator, device=DEVICE)) * DEVIATION / _NVFP4_DEVIATION
    return Weight(codes.view(torch.int32), None, Quantization("nvfp4", (1, 16), scales, None, factors))


def _random_fp8_with_one_scale(shape: tuple[int, ...], generator: torch.Generator) -> Weight:
    scale = torch.full((1, 1), DEVIATION / 32, device=DEVICE)  # the largest code is 14 standard deviations
    codes = random_matrix(shape, torch.float32, generator).div_(scale).to(torch.float8_e4m3fn).view(torch.uint8)
    return Weight(codes, None, Quantization("fp8", (shape[0], shape[1]), scale))


@torch.no_grad()
def fill_unquantized(model: nn.Module, generator: torch.Generator, meta_only: bool) -> None:
    """Gives the floating-point parameters random values on the device, or only those that have no values yet."""
    for name, parameter in list(model.named_parameters()):
        if parameter.is_floating_point() and (parameter.is_meta or not meta_only):
            if parameter.is_meta:
                path, _, attribute = name.rpartition(".")
                parameter = nn.Parameter(torch.empty_like(parameter, device=DEVICE))
                model.get_submodule(path).register_parameter(attribute, parameter)
            if parameter.ndim == 1 or name.endswith("conv1d.weight"):
                parameter.copy_(draw(name, tuple(parameter.shape), generator))
            else:
                parameter.normal_(0, DEVIATION, generator=generator)


def random_quantized_model(config: Config, format: Format | None, dtype: torch.dtype) -> PreTrainedModel:
    """Our language model. Without a format, nothing is quantized."""
    from qwen_gdn.layers.moe import QuantizedExperts
    from qwen_gdn.layers.quantized import QuantizedLinear

    model, generator = empty_model(config, True, dtype), torch.Generator(DEVICE).manual_seed(0)
    for path, name, shape in matrices(model, with_head=format == "nvfp4") if format else ():
        assert format is not None
        if format == "nvfp4" and "_attn." in path:
            weight = _random_fp8_with_one_scale(shape, generator)
        else:
            weight = random_weight(shape, format, dtype, generator)
        (QuantizedLinear if name == "weight" else QuantizedExperts).adopt(model.get_submodule(path), name, weight)
    fill_unquantized(model, generator, meta_only=True)
    nn.Module.to(model, DEVICE)  # the buffers
    release()
    return model


def quantized_weights(model: nn.Module) -> Iterator[tuple[str, Weight]]:
    """Each quantized weight, with the name that it would have as a parameter."""
    from qwen_gdn.layers.quantized import Quantized

    for path, module in model.named_modules():
        if isinstance(module, Quantized):
            yield from ((f"{path}.{name}", module.descriptor(name)) for name in module.encodings)


@torch.no_grad()
def randomize(model: PreTrainedModel) -> None:
    """Writes random values into a loaded model's own tensors. Its format is one that `QuantizationConfig` makes."""
    generator = torch.Generator(DEVICE).manual_seed(0)
    for _, old in quantized_weights(model):
        assert old.quantization is not None
        new = random_weight((*old.data.shape[:-1], old.inputs), old.quantization.format, model.dtype, generator)
        assert new.quantization is not None
        old.data.copy_(new.data)
        old.quantization.scales.copy_(new.quantization.scales)
    fill_unquantized(model, generator, meta_only=False)
    release()


def dequantized_stock(model: nn.Module, config: Config, dtype: torch.dtype) -> PreTrainedModel:
    """Stock Transformers with the weights of our `model`, which the reference backend expands."""
    from qwen_gdn.kernels import reference

    state = {name: x.detach().to(dtype, copy=True) for name, x in model.named_parameters() if x.is_floating_point()}
    for name, (codes, _, quantization) in quantized_weights(model):
        assert quantization is not None
        state[name] = reference.dequantize(codes, quantization, dtype)
    stock = empty_model(config, False, dtype)
    stock.load_state_dict(state, assign=True)
    return nn.Module.to(stock, DEVICE)  # type: ignore[return-value]
