"""Quantized weights, expanded in plain PyTorch. `Quantization` describes the formats."""

import torch
from torch import Tensor

from qwen_gdn.kernels.descriptors import Quantization


def unpack_nibbles(words: Tensor) -> Tensor:
    """int32 [..., n] to uint8 [..., 8 n], low nibble first."""
    pairs = words.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def dequantize(codes: Tensor, quantization: Quantization, dtype: torch.dtype) -> Tensor:
    """The weights [..., outputs, inputs], computed in fp32 and rounded once."""
    format, (height, width), scales, zero_points, global_scales = quantization
    if format == "fp8":
        rows, columns = codes.shape[-2:]
        scales = scales.float().repeat_interleave(height, -2)[..., :rows, :]
        values = codes.view(torch.float8_e4m3fn).float()
        if columns % width:
            return values.mul_(scales.repeat_interleave(width, -1)[..., :columns]).to(dtype)
        values = values.unflatten(-1, (-1, width))
    elif format == "int4":
        values = unpack_nibbles(codes).unflatten(-1, (-1, width)).float()
        values -= 8 if zero_points is None else zero_points[..., None]
    else:
        assert global_scales is not None
        nibbles = unpack_nibbles(codes).unflatten(-1, (-1, width))
        # With its bits moved into an e4m3 number, an e2m1 number is 64 times too small.
        values = ((nibbles & 8) << 4 | (nibbles & 7) << 2).view(torch.float8_e4m3fn).float().mul_(64)
        factors = global_scales.repeat_interleave(codes.shape[-2] // global_scales.shape[-1], -1)
        scales = scales.view(torch.float8_e4m3fn).float() * factors[..., None]
    return values.mul_(scales[..., None]).flatten(-2).to(dtype)
