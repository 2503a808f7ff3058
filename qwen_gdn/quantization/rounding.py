"""Quantizes a matrix by rounding to nearest, with no calibration data."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_gdn.kernels.descriptors import Format, Quantization, Weight

FP8_BLOCK = 128
INT4_GROUP = 32
_LARGEST_E4M3 = 448
_CLIPPING = (1.0, 0.95, 0.9, 0.85, 0.8)  # each int4 group takes the share of its range that gives the least error
_CHUNK = 2**24  # the weights that are widened to fp32 at a time


def quantize(matrix: Tensor, format: Format) -> Weight:
    """FP8 in blocks of 128 x 128 with fp32 scales, or symmetric int4 in groups of 32 with scales of its own dtype."""
    rows = max(_CHUNK // (matrix.shape[1] * FP8_BLOCK), 1) * FP8_BLOCK
    rounding, block = {"fp8": (_to_fp8, (FP8_BLOCK, FP8_BLOCK)), "int4": (_to_int4, (1, INT4_GROUP))}[format]
    codes, scales = zip(*map(rounding, matrix.detach().split(rows)), strict=True)
    return Weight(torch.cat(codes), None, Quantization(format, block, torch.cat(scales)))


def pack_nibbles(nibbles: Tensor) -> Tensor:
    """uint8 [..., 8 n] to int32 [..., n], low nibble first."""
    pairs = nibbles[..., ::2] | nibbles[..., 1::2] << 4
    return pairs.flatten().view(torch.int32).view(*nibbles.shape[:-1], -1)


def _to_fp8(matrix: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = matrix.shape
    padded = F.pad(matrix.float(), (0, -columns % FP8_BLOCK, 0, -rows % FP8_BLOCK))
    blocks = padded.unflatten(1, (-1, FP8_BLOCK)).unflatten(0, (-1, FP8_BLOCK))
    scales = _nonzero(_divide(blocks.abs().amax((1, 3), keepdim=True), _LARGEST_E4M3))
    codes = (blocks / scales).clamp_(-_LARGEST_E4M3, _LARGEST_E4M3).to(torch.float8_e4m3fn)
    return codes.view(torch.uint8).reshape(padded.shape)[:rows, :columns], scales[:, 0, :, 0]


def _to_int4(matrix: Tensor) -> tuple[Tensor, Tensor]:
    groups = matrix.float().unflatten(1, (-1, INT4_GROUP))
    lowest, highest = groups.aminmax(dim=2, keepdim=True)
    whole = torch.maximum(lowest / -8, _divide(highest, 7))

    def rounded(scales: Tensor) -> Tensor:
        return (groups / scales).round_().clamp_(-8, 7)

    candidates = torch.stack([_nonzero((whole * share).to(matrix.dtype)) for share in _CLIPPING])
    errors = torch.stack([_sum_in_pairs(rounded(x).mul_(x).sub_(groups).square_()) for x in candidates])
    scales = candidates.gather(0, errors.min(0, keepdim=True).indices)[0]
    return pack_nibbles(rounded(scales).add_(8).to(torch.uint8).flatten(1)), scales[..., 0]


def _divide(values: Tensor, divisor: int) -> Tensor:
    """Given a Python number, CUDA would multiply by its reciprocal, and a GPU would give other scales than a CPU."""
    return values / values.new_full((), divisor)


def _sum_in_pairs(values: Tensor) -> Tensor:
    """Over the last axis, whose size is a power of two. Unlike `sum`, it adds in the same order on every device."""
    while values.shape[-1] > 1:
        values = torch.add(*values.chunk(2, -1))
    return values


def _nonzero(scales: Tensor) -> Tensor:
    """Any scale serves weights that are all zero. NaN stays NaN."""
    return scales.masked_fill(scales == 0, 1)
