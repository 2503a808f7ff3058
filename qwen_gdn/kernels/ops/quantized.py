"""The ops on quantized weights. Only this package calls them, so nothing is checked. None is differentiable."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.autograd import quantized
from qwen_gdn.kernels.descriptors import FEW_ROWS, Quantization, Weight

_ROWS_AN_EXPERT = 192  # on average. Each tile of rows decodes the weights again, so more rows dequantize them first.


def dequantize(codes: Tensor, quantization: Quantization, dtype: torch.dtype) -> Tensor:
    """A new tensor of the weights [..., outputs, inputs], computed in fp32 and rounded once."""
    return quantized.dequantize(dispatch.choose(None, "dequantize", codes.device, dtype), codes, quantization, dtype)


def linear(x: Tensor, codes: Tensor, quantization: Quantization) -> Tensor:
    """x [..., inputs] times the transposed weights of one matrix, as a new tensor in the dtype of x.

    Up to FEW_ROWS rows, a kernel backend decodes the weights inside the GEMM and never writes them to memory.
    """
    backend, rows = dispatch.choose(None, "dequantize", x.device, x.dtype), math.prod(x.shape[:-1])
    if backend == "reference" or not 0 < rows <= FEW_ROWS:
        return F.linear(x, quantized.dequantize(backend, codes, quantization, x.dtype))
    out = quantized.linear(backend, x.reshape(rows, x.shape[-1]).contiguous(), codes, quantization)
    return out.view(*x.shape[:-1], out.shape[1])


def decodes_experts(experts: Weight, rows: int, dtype: torch.dtype) -> bool:
    """Whether `grouped_linear` takes these experts and so many rows."""
    is_few = 0 < rows <= _ROWS_AN_EXPERT * len(experts.data)
    if not is_few or experts.quantization is None or experts.why_not_in_vectors():
        return False
    return dispatch.choose(None, "dequantize", experts.data.device, dtype) == "triton"


def grouped_linear(x: Tensor, ends: Tensor, codes: Tensor, quantization: Quantization) -> Tensor:
    """A grouped GEMM that decodes the weights as it multiplies. Expert e has the rows of x up to `ends[e]`."""
    return quantized.grouped_linear(x.contiguous(), ends, codes, quantization)
