"""Tile sizes of the step's products, from the card and the matrix. Tuned on an H100, for the 0.8B and 9B shapes."""

import torch

from qwen_gdn.kernels.launch import card
from qwen_gdn.kernels.triton.runtime import padded

_WARP_BYTES = 8192  # of weights, held in one warp's registers
_SM_REGISTERS = 65536


def tiles_for(
    device: torch.device, dtype: torch.dtype, rows: int, outputs: int, width: int, gated: bool
) -> dict[str, int]:
    """The constants BM, BN, BK, STAGES and Triton's options. A gated product holds two tiles of weights."""
    widens, roomy = outputs > width, card(device).shared_bytes >= 227 * 1024
    if rows == 1:
        row_bytes = padded(width) * dtype.itemsize << gated
        warps = min(max(2 if widens else 4, row_bytes // _WARP_BYTES), 16)
        block = min(max(warps * _WARP_BYTES // row_bytes, 1), padded(outputs))
        return {"BM": 1, "BN": block, "BK": padded(width), "STAGES": 1, "num_warps": warps, **_registers(roomy, warps)}
    if widens:
        most_rows, block, depth_bytes, stages = 32, 64 >> gated, 256, 4
    elif outputs > 2048:
        most_rows, block, depth_bytes, stages = 32, 32, 512, 4
    else:  # few outputs need small tiles to fill the card
        most_rows, block, depth_bytes, stages = 16, 16, 512, 6
    if dtype.itemsize == 4 and (not roomy or (gated and not widens)):  # the split operands of tf32x3 would spill
        depth_bytes //= 2
    return {
        "BM": max(min(padded(rows), most_rows), 16),
        "BN": block,
        "BK": max(min(depth_bytes // dtype.itemsize, padded(width)), 16),
        "STAGES": stages if roomy else 3,
        "num_warps": 4,
        **(_registers(roomy, 4) if block < 64 else {}),
    }


def _registers(roomy: bool, warps: int) -> dict[str, int]:
    """All that a thread may have. On the cards with less shared memory, ptxas would stop at far fewer and spill."""
    return {} if roomy else {"maxnreg": min(_SM_REGISTERS // (32 * warps), 255)}
