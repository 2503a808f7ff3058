"""The chunked running sum and the group sum."""

from torch import Tensor

from qwen_gdn.kernels.launch import rows
from qwen_gdn.kernels.tilelang.formats import SUM_THREADS
from qwen_gdn.kernels.tilelang.runtime import launch
from qwen_gdn.kernels.triton.padding import zero_padding_
from qwen_gdn.kernels.triton.runtime import cdiv, is_tracing
from qwen_gdn.kernels.triton.sequences import sequences_of


def _width(source: Tensor, *extents: int) -> int:
    """The elements that a thread owns: 16 bytes of them, if the source and these counts of elements allow."""
    width = 16 // source.element_size()
    return 1 if source.data_ptr() % 16 or any(extent % width for extent in extents) else width


def chunk_cumsum(g: Tensor, cu_seqlens: Tensor | None, chunk_size: int, reverse: bool) -> Tensor:
    """See `spec`."""
    out, heads = g.new_empty(g.shape), g.shape[2]
    if is_tracing() or not out.numel():
        return out
    (g, stride), sequences, chunk = rows(g), sequences_of(g, cu_seqlens), min(chunk_size, g.shape[1])
    width, slots = _width(g, heads, stride), sequences.slots(chunk)
    launch(
        "cumsum", g, cdiv(slots * (heads // width), SUM_THREADS), source=g, target=out, stride=stride,
        aligned=int(width > 1), heads=heads, chunk=chunk, reverse=int(reverse), slots=slots, **sequences._asdict(),
    )  # fmt: skip
    zero_padding_(sequences, out)
    return out


def group_reduce_into(buffer: Tensor, groups: int, out: Tensor) -> None:
    """`out` is [B, T, ...] with evenly spaced rows, each aligned to 16 bytes if its groups are."""
    if is_tracing() or not out.numel():
        return
    (batch, length, heads, size), (buffer, stride) = buffer.shape, rows(buffer)
    width = _width(buffer, size, stride)
    launch(
        "group_sum", buffer, batch * length * cdiv(groups * size // width, SUM_THREADS), source=buffer, target=out,
        stride=stride, target_stride=rows(out)[1], aligned=int(width > 1),
        groups=groups, members=heads // groups, size=size,
    )  # fmt: skip


def group_reduce(buffer: Tensor, groups: int) -> Tensor:
    """See `spec`."""
    out = buffer.new_empty((*buffer.shape[:2], groups, buffer.shape[3]))
    group_reduce_into(buffer, groups, out)
    return out
