"""The small ops: the norms, the chunked running sum and the group sum."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_gdn.kernels.reference.maths import working_dtype
from qwen_gdn.kernels.reference.packing import by_length, pad, unpad


def norm(
    x: Tensor,
    y: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    layer: bool,
    eps: float,
    zero_centered: bool,
) -> Tensor:
    """Takes the arguments of `norm_forward` in `spec`."""
    dtype = working_dtype(x)
    out = x.to(dtype)
    if layer:
        out = out - out.mean(-1, keepdim=True)
    out = out * torch.rsqrt(out.square().mean(-1, keepdim=True) + eps)
    if weight is not None:
        out = out * (1 + weight.to(dtype) if zero_centered else weight.to(dtype))
    if bias is not None:
        out = out + bias.to(dtype)
    if y is not None:
        frames = y.shape[1]
        out = (out.unflatten(1, (frames, x.shape[1] // max(frames, 1))) + y[:, :, None].to(dtype)).flatten(1, 2)
    return out.to(x.dtype).contiguous()


def chunk_cumsum(g: Tensor, cu_seqlens: Tensor | None, chunk_size: int, reverse: bool) -> Tensor:
    """`chunk_cumsum` of `spec`."""

    def dense(g: Tensor, state: None, final: bool) -> tuple[Tensor, None]:
        length = g.shape[1]
        size = min(chunk_size, max(length, 1))
        chunks = -(-length // size)
        g = F.pad(g, (0, 0, 0, chunks * size - length)).unflatten(1, (chunks, size))
        sums = g.flip(2).cumsum(2).flip(2) if reverse else g.cumsum(2)
        return sums.flatten(1, 2)[:, :length], None

    tensors, cu_seqlens, padding = unpad((g.to(working_dtype(g)),), cu_seqlens)
    sums, _ = by_length(dense, lambda length: length, tensors, None, cu_seqlens, False)
    return pad(sums.to(g.dtype), padding).contiguous()


def group_reduce(buffer: Tensor, groups: int) -> Tensor:
    """`group_reduce` of `spec`."""
    grouped = buffer.unflatten(2, (groups, buffer.shape[2] // groups))
    return grouped.sum(3, dtype=working_dtype(buffer)).to(buffer.dtype).contiguous()
