"""The ops on quantized weights. Only this package calls them, so nothing is checked. Neither is differentiable."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.autograd import quantized
from qwen_gdn.kernels.descriptors import FEW_ROWS, Quantization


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
