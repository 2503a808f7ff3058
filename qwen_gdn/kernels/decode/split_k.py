"""Split-K, for a quantized matrix whose outputs are too few to fill the GPU with programs.

Adjacent programs each sum one range of K for the same tile. The last of them to finish adds up their partial sums in a
fixed order, so the result never depends on timing. On 16-bit weights this measured no faster on an H100.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.decode.tiles import MOST_SPLITS, SPLIT_TILE
from qwen_gdn.kernels.descriptors import FEW_ROWS
from qwen_gdn.kernels.triton.runtime import cdiv


class SplitScratch(NamedTuple):
    """The fp32 partial sums, and an int32 count of each tile's finished programs, which is 0 between launches."""

    partials: Tensor
    arrivals: Tensor


def split_scratch(out: Tensor) -> SplitScratch | None:
    """For GEMMs into the fp32 `out` [rows, outputs], or None if none of that many rows is split."""
    if not 1 < len(out) <= FEW_ROWS:
        return None
    height, width = SPLIT_TILE
    tiles = cdiv(len(out), height) * cdiv(out.shape[1], width)
    return SplitScratch(out.new_empty(tiles * MOST_SPLITS * height * width), out.new_zeros(tiles, dtype=torch.int32))


@triton.jit
def sum_splits(tile, partials, arrivals, SPLITS: tl.constexpr):
    """The sum of SPLITS programs' tiles if this program is the last of them, and whether it is."""
    SIZE: tl.constexpr = tile.shape[0] * tile.shape[1]
    group = tl.program_id(0) // SPLITS
    places = tl.arange(0, tile.shape[0])[:, None] * tile.shape[1] + tl.arange(0, tile.shape[1])[None, :]
    tl.store(partials + tl.program_id(0) * SIZE + places, tile)
    tl.debug_barrier()
    is_last = tl.atomic_add(arrivals + group, 1) == SPLITS - 1
    total, mask = tl.zeros_like(tile), places < tl.where(is_last, SIZE, 0)
    for split in tl.static_range(SPLITS):
        total += tl.load(partials + (group * SPLITS + split) * SIZE + places, mask, other=0.0, cache_modifier=".cg")
    tl.store(arrivals + group, 0, mask=is_last)
    return total, is_last
