"""The sum over each group of heads; a program owns a tile of the result.

buffer: [tokens, GROUPS, MEMBERS, D]    out: [tokens, GROUPS, D], whose (token, group) pairs are the rows of a tile.
"""

import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.launch import rows
from qwen_gdn.kernels.triton.runtime import cdiv, launch, padded

_TILE = 2048


@triton.jit(do_not_specialize=["count"])
def _group_sum(
    buffer, out, stride, count,
    GROUPS: tl.constexpr, MEMBERS: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (D + BD - 1) // BD
    row = ((tl.program_id(0) // BLOCKS).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(0) % BLOCKS * BD + tl.arange(0, BD))[None, :]
    exists = (row < count) & (column < D)
    member = buffer + row // GROUPS * stride + row % GROUPS * (MEMBERS * D) + column
    total = tl.zeros([ROWS, BD], tl.float32)
    for _ in range(MEMBERS):
        total += tl.load(member, mask=exists, other=0.0).to(tl.float32)
        member += D
    tl.store(out + row * D + column, total.to(out.dtype.element_ty), mask=exists)


def group_reduce(buffer: Tensor, groups: int) -> Tensor:
    """See `spec`."""
    batch, length, heads, size = buffer.shape
    out, count, block = buffer.new_empty(batch, length, groups, size), batch * length * groups, min(padded(size), _TILE)
    buffer, stride = rows(buffer)
    launch(
        _group_sum, cdiv(count, _TILE // block) * cdiv(size, block), buffer, out, stride, count,
        GROUPS=groups, MEMBERS=heads // groups, D=size, ROWS=_TILE // block, BD=block, num_warps=4,
    )  # fmt: skip
    return out
