"""Each row's argmax in two launches, as torch's gives a row of a whole vocabulary too few programs.

A score and its index make one integer, which is larger for a larger score and, among ties, for a lower index. As in
torch, NaN is the largest score.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.decode.pdl import await_inputs, enter, pdl_options
from qwen_gdn.kernels.triton.runtime import cdiv, launch, padded

_TILE = 2048
LAST, LOWEST = tl.constexpr(2**31 - 1), tl.constexpr(-(2**63))


@triton.jit
def _best_of_tiles(
    scores, keys, VOCABULARY: tl.constexpr, TILES: tl.constexpr, TILE: tl.constexpr, RELEASE: tl.constexpr
):
    enter(RELEASE)
    row, ids = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)
    await_inputs(RELEASE)
    tile = tl.load(scores + row * VOCABULARY + ids, mask=ids < VOCABULARY, other=float("-inf")).to(tl.float32)
    bits = tile.to(tl.int32, bitcast=True)
    ranks = tl.where(tile != tile, LAST, tl.where(bits < 0, -(bits & LAST), bits))
    tl.store(keys + tl.program_id(0), tl.max((ranks.to(tl.int64) << 32) + (ids ^ LAST)))


@triton.jit
def _best_of_rows(keys, tokens, TILES: tl.constexpr, BT: tl.constexpr, RELEASE: tl.constexpr):
    tiles = tl.arange(0, BT)
    await_inputs(RELEASE)
    best = tl.max(tl.load(keys + tl.program_id(0) * TILES + tiles, mask=tiles < TILES, other=LOWEST))
    tl.store(tokens + tl.program_id(0), (best & LAST) ^ LAST)


def argmax(scores: Tensor) -> Tensor:
    """int64 [rows, 1], from `scores` [rows, vocabulary] in fp32 or 16 bits."""
    rows, vocabulary = scores.shape
    tiles = cdiv(vocabulary, _TILE)
    keys, tokens = (scores.new_empty((rows, width), dtype=torch.int64) for width in (tiles, 1))
    launch(
        _best_of_tiles, rows * tiles, scores.contiguous(), keys,
        VOCABULARY=vocabulary, TILES=tiles, TILE=_TILE, **pdl_options(scores, "start"),
    )  # fmt: skip
    launch(_best_of_rows, rows, keys, tokens, TILES=tiles, BT=padded(tiles), num_warps=1, **pdl_options(keys, "end"))
    return tokens
