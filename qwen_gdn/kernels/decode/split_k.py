"""Split-K, for a quantized matrix whose outputs are too few to fill the GPU with programs.

Adjacent programs each sum one range of K for the same tile. The last of them to finish adds up their partial sums in a
fixed order, so the result never depends on timing. On 16-bit weights this measured no faster on an H100.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.decode.tiles import SPLIT_TILE, SPLIT_WAVES
from qwen_gdn.kernels.descriptors import FEW_ROWS
from qwen_gdn.kernels.launch import gpu_info
from qwen_gdn.kernels.triton.runtime import padded


class SplitScratch(NamedTuple):
    """The fp32 partial sums, and an int32 count of each tile's finished programs, which is 0 between launches."""

    partials: Tensor
    arrivals: Tensor


def split_scratch(out: Tensor) -> SplitScratch | None:
    """For all GEMMs with the rows and the device of the fp32 `out`, or None if none of that many rows is split."""
    if not 1 < len(out) <= FEW_ROWS:
        return None
    (height, width), tiles = SPLIT_TILE, math.ceil(SPLIT_WAVES * gpu_info(out.device).processors)
    tiles += 24  # each of a launch's four matrices may end in a part of a tile
    a_program = 2 * max(min(padded(len(out)), height), 16) * width  # a gated GEMM has two sums
    return SplitScratch(out.new_empty(2 * tiles * a_program), out.new_zeros(2 * tiles, dtype=torch.int32))


@triton.jit
def sum_splits(tiles, partials, arrivals, SPLITS: tl.constexpr):
    """The sums of SPLITS programs' `tiles` if this program is the last of them, and whether it is."""
    HEIGHT: tl.constexpr = tiles[0].shape[0]
    WIDTH: tl.constexpr = tiles[0].shape[1]
    SIZE: tl.constexpr = HEIGHT * WIDTH
    group, totals = tl.program_id(0) // SPLITS, ()
    places = tl.arange(0, HEIGHT)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    for index in tl.static_range(len(tiles)):
        tl.store(partials + (tl.program_id(0) * len(tiles) + index) * SIZE + places, tiles[index])
    tl.debug_barrier()
    is_last = tl.atomic_add(arrivals + group, 1) == SPLITS - 1
    mask = places < tl.where(is_last, SIZE, 0)
    for index in tl.static_range(len(tiles)):
        total = tl.zeros_like(tiles[0])
        for split in tl.static_range(SPLITS):
            first = ((group * SPLITS + split) * len(tiles) + index) * SIZE
            total += tl.load(partials + first + places, mask, other=0.0, cache_modifier=".cg")
        totals += (total,)  # type: ignore[assignment]  # Triton takes no annotation here
    tl.store(arrivals + group, 0, mask=is_last)
    return totals, is_last
