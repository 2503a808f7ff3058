"""Running sums that restart at every chunk; a program owns one (chunk, block of heads).

g, out: [tokens, H]. A chunk longer than a tile is summed tile by tile, and a reversed one from its last token.
"""

import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.launch import rows
from qwen_gdn.kernels.triton.padding import zero_padding_
from qwen_gdn.kernels.triton.runtime import cdiv, launch, padded
from qwen_gdn.kernels.triton.sequences import SIZES, find_chunk, sequences_of

_TILE_TOKENS, _TILE_HEADS = 64, 64
_LONGEST_CHUNK = 2**30  # keeps the arithmetic on token counts in 32 bits


@triton.jit(do_not_specialize=SIZES)
def _cumsum(
    g, out, stride, cu, sequences, tokens, length,
    H: tl.constexpr, C: tl.constexpr, BT: tl.constexpr, BH: tl.constexpr, REVERSE: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (H + BH - 1) // BH
    _, start, _, remaining = find_chunk(tl.program_id(0) // BLOCKS, cu, sequences, tokens, length, C)
    count = tl.minimum(remaining, C)
    heads = (tl.program_id(0) % BLOCKS * BH + tl.arange(0, BH))[None, :]
    carry = tl.zeros([1, BH], tl.float32)
    for done in range(0, count, BT):
        steps = (done + tl.arange(0, BT))[:, None]
        token = start + (count - 1 - steps if REVERSE else steps)
        exists = (steps < count) & (heads < H)
        tile = tl.load(g + token * stride + heads, mask=exists, other=0.0).to(tl.float32)
        tl.store(out + token * H + heads, (carry + tl.cumsum(tile, 0)).to(out.dtype.element_ty), mask=exists)
        if C > BT:
            carry += tl.sum(tile, 0, keep_dims=True)


def chunk_cumsum(g: Tensor, cu_seqlens: Tensor | None, chunk_size: int, reverse: bool) -> Tensor:
    """See `spec`."""
    out, heads, chunk = g.new_empty(g.shape), int(g.shape[2]), min(chunk_size, _LONGEST_CHUNK)
    g, stride = rows(g)
    sequences, block = sequences_of(g, cu_seqlens), min(padded(heads), _TILE_HEADS)
    launch(
        _cumsum, sequences.slots(chunk) * cdiv(heads, block), g, out, stride, *sequences,
        H=heads, C=chunk, BT=min(padded(chunk), _TILE_TOKENS), BH=block, REVERSE=reverse, num_warps=4,
    )  # fmt: skip
    zero_padding_(sequences, out)
    return out
