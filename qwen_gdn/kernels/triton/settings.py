"""Tile sizes and launch options, chosen from the GPU, dtype and head sizes. Nothing here depends on a length."""

import functools
from typing import NamedTuple

import torch
import triton

from qwen_gdn.kernels.launch import GpuInfo
from qwen_gdn.kernels.triton.runtime import padded

Options = dict[str, int]


class Settings(NamedTuple):
    """The tokens in a chunk, the GPU's SMs, and the constants of each kernel. BK and BV are tiles of K and V."""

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


def has_dot_race(gpu: GpuInfo) -> bool:
    """Whether `tl.dot` in a loop may race when a program has four or eight warps.

    Before Triton 3.8, such kernels give different results from run to run on Blackwell (triton-lang/triton#10590).
    Programs of two warps do not use the tcgen05 instructions, and are not affected.
    """
    return gpu.capability >= 100 and tuple(map(int, triton.__version__.split(".")[:2])) < (3, 8)


@functools.cache
def settings_for(gpu: GpuInfo, dtype: torch.dtype, key_dim: int, value_dim: int) -> Settings:
    """The settings are tuned on an H100 for 16-bit heads of 128. The others are sized to fit their GPU."""
    keys, values = padded(key_dim), padded(value_dim)
    warps = 2 if has_dot_race(gpu) else 4  # of the kernels with matmuls
    tuned = dtype.itemsize == 2 and keys <= 128 and warps == 4
    hopper = tuned and gpu.capability == 90
    deep = tuned and gpu.shared_bytes >= 227 * 1024  # whether longer pipelines fit in shared memory
    # A scan holds whole rows of q and k for a chunk, so wide rows shorten the chunk.
    chunk = 64 if tuned else 32 if keys * dtype.itemsize <= 512 else 16
    state_tile = 64 if tuned else 32 if dtype.itemsize == 2 and keys <= 64 * warps else 16  # a wider one spills
    return Settings(
        chunk=chunk,
        processors=gpu.processors,
        prepare={"BK": min(keys, 128) if tuned else 64, "num_warps": warps, **({"maxnreg": 168} if hopper else {})},
        scan={"BK": keys, "BV": state_tile, "num_warps": warps, "STAGES": 3 if deep else 2},
        within_chunk={"BK": keys, "BV": 64 if tuned else 32, "num_warps": warps, "num_stages": 2},
        through_states={"BK": 16 * warps, "BV": 32, "num_warps": warps, "num_stages": 4 if deep else 2},
        conv={"SPAN": 32, "LANES": 256, "STAGES": 3, "num_warps": 2},
        conv_backward={"LANES": 256, "STAGES": 4, "num_warps": 1},
        gated_norm={"ROWS": 2048 // values, "BV": values, "num_warps": 4},
        gated_norm_backward={"ROWS": 2048 // values, "STEPS": 8, "STAGES": 3, "BV": values, "num_warps": 4},
        recurrent={"BK": keys, "BV": 32, "num_warps": 4},
    )
