"""The ops on quantized weights."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_gdn.kernels import reference
from qwen_gdn.kernels.descriptors import Quantization


def dequantize(codes: Tensor, quantization: Quantization, dtype: torch.dtype) -> Tensor:
    """See `spec`."""
    return reference.dequantize(codes, quantization, dtype)


def quantized_linear(x: Tensor, codes: Tensor, quantization: Quantization) -> Tensor:
    """See `spec`."""
    return F.linear(x, dequantize(codes, quantization, x.dtype))
