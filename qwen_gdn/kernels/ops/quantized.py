"""The ops on quantized weights. Only this package calls them, so nothing is checked. Neither is differentiable."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_gdn.kernels import reference
from qwen_gdn.kernels.descriptors import Quantization


def dequantize(codes: Tensor, quantization: Quantization, dtype: torch.dtype) -> Tensor:
    """A new tensor of the weights [..., outputs, inputs], computed in fp32 and rounded once."""
    return reference.dequantize(codes, quantization, dtype)


def linear(x: Tensor, codes: Tensor, quantization: Quantization) -> Tensor:
    """x [..., inputs] times the transposed weights of one matrix, as a new tensor in the dtype of x."""
    return F.linear(x, dequantize(codes, quantization, x.dtype))
