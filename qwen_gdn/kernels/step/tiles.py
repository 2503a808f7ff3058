"""Tile sizes of the step's products, from the card and the matrix. Tuned on an H100."""

import torch

from qwen_gdn.kernels.launch import card
from qwen_gdn.kernels.triton.runtime import padded

TUNE = {"wide": (8192, 2), "narrow": (16384, 4), "many_wide": (64, 32, 128, 4, 4), "many_narrow": (16, 16, 256, 6, 4), "fetch": 1, "most": 13 << 20, "ahead": {}}


def tiles_for(
    device: torch.device, dtype: torch.dtype, rows: int, outputs: int, width: int, gated: bool
) -> dict[str, int]:
    """The constants BM, BN, BK, STAGES and num_warps. A gated product holds two tiles of weights."""
    wide = outputs > width
    if rows == 1:
        elements, warps = TUNE["wide" if wide else "narrow"]
        block = max(elements * 2 // dtype.itemsize // padded(width) >> gated, 1)
        warps = max(warps, min((block * padded(width) << gated) // (elements // warps), 16))
        return {"BM": 1, "BN": min(block, padded(outputs)), "BK": padded(width), "STAGES": 1, "num_warps": warps}
    block, most, depth, stages, warps = TUNE["many_wide" if wide else "many_narrow"]
    roomy = card(device).shared_bytes >= 227 * 1024
    depth = max(min(depth * 2 // dtype.itemsize, padded(width)), 16)
    return {
        "BM": max(min(padded(rows), most), 16),
        "BN": max(block >> gated, 16),
        "BK": depth,
        "STAGES": stages if roomy else 3,
        "num_warps": warps,
    }
