"""Tile sizes of the decode GEMMs. They were tuned on an H100, for the 0.8B, 9B and 35B-A3B shapes.

Those of several rows on quantized weights, and of `few_rows.py`, were tuned on an H200.
"""

import torch

from qwen_gdn.kernels.decode.pdl import Release
from qwen_gdn.kernels.descriptors import FEW_ROWS, VECTOR
from qwen_gdn.kernels.launch import GpuInfo, gpu_info
from qwen_gdn.kernels.triton.packing import Packing, gemv_outputs, gemv_tiles
from qwen_gdn.kernels.triton.runtime import cdiv, padded
from qwen_gdn.kernels.triton.settings import has_dot_race

_WARP_BYTES = 8192  # of weights, held in one warp's registers
_LARGEST_LAYER = 2**17  # outputs; only a whole vocabulary has more
_SM_REGISTERS = 65536
_SM_WEIGHT_BYTES = 2**17  # half of those registers
# The first tile that gives so many programs for each SM is taken: then BM, BN, BK, the stages and the warps. Two
# programs of the first share an SM, which leaves no registers for an adapter.
_LARGE_TILES = (
    (1.4, 128, 128, 64, 3, 4),
    (0.9, 128, 128, 64, 4, 8),
    (0.8, 64, 128, 64, 4, 4),
    (0.45, 64, 64, 128, 4, 4),
    (0.0, 32, 64, 128, 6, 4),
)
# Likewise for a matrix with no more outputs than inputs, whose long sums take deeper tiles.
_DEEP_TILES = (
    *_LARGE_TILES[:2],
    (0.9, 128, 64, 128, 4, 4),
    (0.8, 64, 128, 64, 4, 4),
    (0.8, 64, 64, 128, 4, 4),
    (0.0, 32, 64, 256, 4, 4),
)
SPLIT_TILE, _MOST_SPLITS = (32, 64), 8  # of a split-K GEMM: the most rows and outputs in a tile, and programs for it
SPLIT_WAVES = 2.75  # K is halved for as long as there are fewer programs than this for each SM


def tiles_for(
    device: torch.device, dtype: torch.dtype, rows: int, outputs: int, width: int, gated: bool
) -> dict[str, int]:
    """The constants BM, BN, BK, STAGES and Triton's options. A gated GEMM holds two tiles of weights."""
    widens, roomy = outputs > width, gpu_info(device).shared_bytes >= 227 * 1024
    if rows == 1:
        row_bytes = padded(width) * dtype.itemsize << gated
        warps = min(max(2 if widens else 4, row_bytes // _WARP_BYTES), 16)
        block = min(max(warps * _WARP_BYTES // row_bytes, 1), padded(outputs))
        return {"BM": 1, "BN": block, "BK": padded(width), "STAGES": 1, "num_warps": warps, **_registers(roomy, warps)}
    if widens:
        most_rows, block, depth_bytes, stages = 32, 64 >> gated, 256, 4
    elif outputs > 2048:
        most_rows, block, depth_bytes, stages = 32, 32, 512, 4
    else:  # few outputs need small tiles to fill the GPU
        most_rows, block, depth_bytes, stages = 16, 16, 512, 6
    is_hopper_head = outputs > _LARGEST_LAYER and dtype.itemsize == 2 and gpu_info(device).capability == 90
    block = 128 if is_hopper_head else min(block, _most_outputs(device))
    if dtype.itemsize == 4 and (not roomy or (gated and not widens)):  # the split operands of tf32x3 would spill
        depth_bytes //= 2
    needs_registers = (block < 64 and not roomy) or (dtype.itemsize == 4 and gpu_info(device).capability == 100)
    return {
        "BM": max(min(padded(rows), most_rows), 16),
        "BN": block,
        "BK": max(min(depth_bytes // dtype.itemsize, padded(width)), 16),
        "STAGES": stages if roomy else 3,
        "num_warps": 4,
        **_registers(not needs_registers, 4),
    }


def large_tiles_for(
    device: torch.device, dtype: torch.dtype, rows: int, outputs: int, width: int, gated: bool, adapted: bool
) -> dict[str, int] | None:
    """For more than 32 rows on Hopper, where small tiles would read each weight many times. Otherwise None."""
    info = gpu_info(device)
    if rows <= 32 or dtype.itemsize != 2 or info.capability != 90 or width < 128:
        return None

    def fills(waves: float, block_rows: int, block: int) -> bool:
        programs = cdiv(rows, block_rows) * cdiv(outputs, block >> gated)
        return block_rows <= padded(rows) and programs >= waves * info.processors

    choices = _LARGE_TILES if gated or outputs > width or width < 256 else _DEEP_TILES
    _, block_rows, block, depth, stages, warps = next(tile for tile in choices[adapted:] if fills(*tile[:3]))
    return {"BM": block_rows, "BN": block >> gated, "BK": depth, "STAGES": stages, "num_warps": warps}


def quantized_tiles_for(
    device: torch.device, dtype: torch.dtype, rows: int, outputs: int, width: int, gated: bool, is_light: bool,
    adapted: bool, may_split: bool,
) -> dict[str, int]:  # fmt: skip
    """As `tiles_for`, for a launch with quantized weights. For one row, each matrix has a BN of its own.

    Each tile of rows decodes the weights again, so a kernel that `is_light` on registers takes the large tiles. As an
    adapter does, the decoding leaves no room for two programs of the largest on an SM.
    """
    info = gpu_info(device)
    if rows == 1:
        return {"BM": 1, "BN": 0, "STAGES": 1, **gemv_tiles(info, width, outputs > width, gated)}
    if dtype.itemsize == 2 and rows <= FEW_ROWS and not has_dot_race(info):
        tiles = _split_tiles(info, rows, outputs, width, may_split)
        if info.capability == 90 and width >= tiles["BK"]:
            programs = cdiv(rows, tiles["BM"]) * cdiv(outputs, tiles["BN"]) * tiles["SPLITS"]
            if outputs <= width and not gated and tiles["SPLITS"] > 1 and 3 < programs / info.processors <= 4:
                # Three programs fit on an SM, so a fourth would wait. Two of twice the depth do not.
                return tiles | {"BK": 2 * tiles["BK"], "SPLITS": tiles["SPLITS"] // 2, **_registers(False, 4)}
            if adapted or not is_light:
                return tiles | _registers(False, 4)
            # The sum of eight ranges spills under that cap, though ptxas stays below it if left alone.
            return tiles | ({"maxnreg": 168} if gated or tiles["SPLITS"] < _MOST_SPLITS else {})
        if tiles["SPLITS"] > 1 and is_light and not gated:
            return tiles | _registers(False, 4)
    problem = device, dtype, rows, outputs, width, gated
    tiles = (large_tiles_for(*problem, adapted=True) if is_light else None) or tiles_for(*problem)
    # Beside the decoded weights, the split operands of tf32x3 would spill, and before Hopper so would a heavy epilogue.
    if dtype.itemsize == 4 or (info.capability < 90 and not is_light):
        tiles["BK"] = max(tiles["BK"] // 2, 16)
    return tiles | _registers(False, tiles["num_warps"])


def _split_tiles(gpu: GpuInfo, rows: int, outputs: int, width: int, may_split: bool) -> dict[str, int]:
    """With the constant SPLITS. Decoding is a long chain of instructions, so an SM needs several programs."""
    (height, block), depth = SPLIT_TILE, 128 if gpu.capability == 90 else 64
    tiles, splits, most = cdiv(rows, height) * cdiv(outputs, block), 1, _MOST_SPLITS if may_split else 1
    while splits < most and tiles * splits < SPLIT_WAVES * gpu.processors and width % (2 * splits * depth) == 0:
        splits *= 2
    sizes = {"BM": max(min(padded(rows), height), 16), "BN": block, "BK": depth, "SPLITS": splits}
    return {**sizes, "STAGES": 3, "num_warps": 4}


def quantized_expand_tiles(device: torch.device, packing: Packing) -> dict[str, int]:
    """For the experts' gate and up projections of one row."""
    tiles = gemv_tiles(gpu_info(device), packing.inputs, widens=False)
    block = gemv_outputs(tiles["BK"], packing, packing) * packing.bits // 4  # as many rows in 8 bits as in 4
    return {"BN": min(block, padded(packing.outputs // 2)), **tiles}


def quantized_contract_tiles(depth: int, outputs: int) -> dict[str, int]:
    """For the experts' down projections of one row. A thread holds a vector of two rows of every chosen expert."""
    warps = min(max(depth // (32 * VECTOR), 1), 8)
    block = min(2 * max(32 * VECTOR // depth, 1), padded(outputs))
    return {"BN": block, "num_warps": warps, **_registers(False, warps)}


def state_tiles(key_dim: int, value_dim: int) -> dict[str, int]:
    """For the update of the recurrent states. Two programs of four warps share an SM; eight measured slower."""
    keys, values = padded(key_dim), padded(value_dim)
    warps = 4 if keys * values <= 128 * 128 else 16
    return {"BK": min(warps * 512 // values, keys), "BV": values, "num_warps": warps, **_registers(False, warps)}


def verify_tiles(device: torch.device, programs: int, key_dim: int, value_dim: int) -> dict[str, int]:
    """For several tokens. A warp holds 8 rows of 16 columns in a tile. Many programs share the SMs in pairs."""
    groups = padded(value_dim) // 16 or 1
    warps, shares = min(groups, 16), programs > gpu_info(device).processors and key_dim <= 128
    registers = {"maxnreg": 128} if shares else _registers(False, warps)
    return {"BK": 8, "GROUPS": groups, "BV": 16, "num_warps": warps, **registers}


def few_row_tiles(
    device: torch.device, dtype: torch.dtype, rows: int, outputs: int, width: int, gated: bool, normed: bool
) -> dict[str, int] | None:
    """For 2 to 8 rows, if the weights are narrow enough to wait in registers. Otherwise None."""
    columns = max(padded(width), 32)
    fits = outputs * width * dtype.itemsize << gated <= _SM_WEIGHT_BYTES * gpu_info(device).processors
    if not (1 < rows <= 8 and dtype.itemsize == 2 and fits) or columns > (2048 if normed else 4096):
        return None
    warps = min(columns // 32, 8 if normed and columns > 1024 else 4)
    block = min(max(32768 // columns >> gated, 8), 32) if outputs > width else 8
    return {"BM": 8, "BN": block, "BK": columns, "STAGES": 1, "num_warps": warps, **_registers(False, warps)}


def lora_tiles_for(rows: int, width: int) -> tuple[dict[str, int], Release]:
    """The constants of the LoRA down projection, and when it lets the next kernel start."""
    columns = padded(width)
    if rows == 1:
        return {"BM": 1, "BN": 1, "BK": columns, "num_warps": min(max(columns // 1024, 4), 16)}, "start"
    ranks = min(max(16384 // columns, 1), 4)
    return {"BM": 1 if rows <= 32 else 4, "BN": ranks, "BK": columns, "num_warps": max(columns // 2048, 4)}, "inputs"


def grouped_tiles_for(
    device: torch.device,
    dtype: torch.dtype,
    pairs_an_expert: float,
    width: int,
    gated: bool,
    is_quantized: bool,
    adapted: bool,
) -> dict[str, int]:
    """The constants of the routed experts' grouped GEMMs. One tile of rows should hold most experts' pairs."""
    gpu = gpu_info(device)
    roomy, is_tuned = gpu.shared_bytes >= 227 * 1024, is_quantized and gpu.capability == 90 and dtype.itemsize == 2
    return {
        "BM": 16 if pairs_an_expert <= 8 else 32,
        "BN": 64 if is_tuned else min(64 >> gated, _most_outputs(device)),
        "BK": max(min((256 if roomy else 128) // dtype.itemsize, padded(width)), 16),
        "STAGES": 3,
        "num_warps": 4,
        **_registers(not is_quantized or (is_tuned and not adapted), 4),
    }


def prefill_attention_tiles(device: torch.device, dtype: torch.dtype, queries: int) -> dict[str, int]:
    """BM of the `queries` in all heads take BN keys at a time. The tiles fit in shared memory with heads of 256."""
    info = gpu_info(device)
    if dtype.itemsize == 4:
        return {"BM": 16, "BN": 16, "STAGES": 1, "num_warps": 4}
    if info.capability == 90 and queries <= 16 * info.processors:  # as in a chat's next turn
        return {"BM": 16, "BN": 128, "STAGES": 2, "num_warps": 8}
    if info.capability == 90:
        return {"BM": 128, "BN": 64, "STAGES": 2, "num_warps": 8}
    return {"BM": _most_outputs(device), "BN": 32, "STAGES": 2, "num_warps": 4}


def sampler_options(device: torch.device, is_light: bool = True) -> dict[str, int]:
    """Except for a light kernel on Hopper, ptxas would spill its tiles unless it is told to use more registers."""
    return {"num_warps": 8, **_registers(is_light and gpu_info(device).capability == 90, 8)}


def _most_outputs(device: torch.device) -> int:
    """Tiles of under 64 outputs stay clear of the instructions that race on Blackwell with an older Triton."""
    return 32 if has_dot_race(gpu_info(device)) else 64


def _registers(roomy: bool, warps: int) -> dict[str, int]:
    """All that a thread may have. On the GPUs with less shared memory, ptxas would stop at far fewer and spill."""
    return {} if roomy else {"maxnreg": min(_SM_REGISTERS // (32 * warps), 255)}
