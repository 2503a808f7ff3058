"""Tile sizes and launch options, looked up from the card, dtype and head sizes. Nothing here depends on a length."""

import functools
from typing import NamedTuple

import torch

from qwen_gdn.kernels.launch import Card
from qwen_gdn.kernels.triton.runtime import padded

Options = dict[str, int]


class Settings(NamedTuple):
    """The tokens in a chunk, the card's SMs, and the constants of each kernel. BK and BV are tiles of K and V."""

    chunk: int
    processors: int
    prepare: Options
    scan: Options
    within_chunk: Options
    through_states: Options
    conv: Options
    conv_backward: Options
    gated_norm: Options
    gated_norm_backward: Options
    recurrent: Options


@functools.cache
def settings_for(card: Card, dtype: torch.dtype, key_dim: int, value_dim: int) -> Settings:
    """Tuned on an H100 for 16-bit heads of 128. The others are sized to fit their card's shared memory."""
    keys, values = padded(key_dim), padded(value_dim)
    roomy = card.shared_bytes >= 227 * 1024
    # A scan holds whole rows of q and k for a chunk, so wide rows shorten the chunk.
    row_bytes = keys * dtype.itemsize
    tuned = dtype.itemsize == 2 and keys <= 128
    hopper = tuned and card.capability == 90
    chunk = 64 if tuned else 32 if row_bytes <= 512 else 16
    state_tile = 64 if tuned else 32 if dtype.itemsize == 2 else 16  # a wider one spills registers
    return Settings(
        chunk=chunk,
        processors=card.processors,
        prepare={"BK": min(keys, 128) if tuned else 64, "num_warps": 4, **({"maxnreg": 168} if hopper else {})},
        scan={"BK": keys, "BV": state_tile, "num_warps": 4, "STAGES": 3 if roomy and tuned else 2},
        within_chunk={"BK": keys, "BV": 64 if tuned else 32, "num_warps": 4, "num_stages": 2},
        through_states={"BK": 64, "BV": 32, "num_warps": 4, "num_stages": 4 if roomy and tuned else 2},
        conv={"SPAN": 32, "LANES": 256, "STAGES": 3, "num_warps": 2},
        conv_backward={"SPAN": 64, "LANES": 256, "STAGES": 3, "num_warps": 1},
        gated_norm={"ROWS": 2048 // values, "BV": values, "num_warps": 4},
        gated_norm_backward={"ROWS": 2048 // values, "STEPS": 8, "STAGES": 3, "BV": values, "num_warps": 4},
        recurrent={"BK": keys, "BV": 32, "num_warps": 4},
    )
