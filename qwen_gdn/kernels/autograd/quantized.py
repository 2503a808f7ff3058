"""The ops on quantized weights, as custom ops. Their callers differentiate them."""

import torch
from torch import Tensor

from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.autograd.registry import register
from qwen_gdn.kernels.descriptors import Quantization

_WEIGHT = "Tensor codes, str format, int[] block, Tensor scales, Tensor? zero_points, Tensor? global_scales"
_dequantize = register("dequantize", f"{_WEIGHT}, ScalarType dtype", "Tensor", Quantization, following=1)
_linear = register("quantized_linear", f"Tensor x, {_WEIGHT}", "Tensor", Quantization)
_grouped_linear = register("quantized_grouped_linear", f"Tensor x, Tensor ends, {_WEIGHT}", "Tensor", Quantization)


def dequantize(backend: str, codes: Tensor, quantization: Quantization, dtype: torch.dtype) -> Tensor:
    """Takes the arguments of `dequantize` in `spec`."""
    if backend == "reference":
        return dispatch.load(backend).dequantize(codes, quantization, dtype)
    return _dequantize(backend, codes, quantization, dtype)


def linear(backend: str, x: Tensor, codes: Tensor, quantization: Quantization) -> Tensor:
    """Takes the arguments of `quantized_linear` in `spec`, for a kernel backend."""
    return _linear(backend, x, codes, quantization)


def grouped_linear(x: Tensor, ends: Tensor, codes: Tensor, quantization: Quantization) -> Tensor:
    """Takes the arguments of `quantized_grouped_linear`, which only the Triton backend has."""
    return _grouped_linear("triton", x, ends, codes, quantization)
