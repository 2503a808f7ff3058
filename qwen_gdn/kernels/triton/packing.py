"""What a kernel is told about a quantized matrix, and the tiles in which it reads one.

The tile sizes were tuned on an H100.
"""

import dataclasses
from typing import Literal

from torch import Tensor

from qwen_gdn.kernels.descriptors import VECTOR, Format, Weight
from qwen_gdn.kernels.launch import GpuInfo, gpu_info
from qwen_gdn.kernels.triton.runtime import cdiv, padded

_ROWS_OF_BITS = 32  # a thread of a GEMV holds a vector of 8 rows in 4 bits, or of 4 rows in 8 bits
_MOST_PADDING = 1 / 8  # of a GEMV's columns, before it takes fewer warps and so narrower tiles


@dataclasses.dataclass(frozen=True)
class Packing:
    """The constants of a matrix or of a stack of experts. A "dense" one is an unquantized matrix in the same launch."""

    format: Format | Literal["dense"]
    bits: int
    outputs: int
    inputs: int
    height: int = 1
    width: int = 1
    has_zero_points: bool = False
    global_scales: int = 0  # for each expert
    span: int = VECTOR  # the adjacent weights that a thread reads at a time
    converts: bool = False  # whether the GPU has an instruction that converts these FP8 codes
    in_fragments: bool = False  # whether a thread reads the rows that it holds in wgmma's left operand

    @property
    def row_blocks(self) -> int:
        return cdiv(self.outputs, self.height)

    @property
    def column_blocks(self) -> int:
        return cdiv(self.inputs, self.width)


def _converts_fp8(codes: Tensor) -> bool:
    return codes.is_cuda and gpu_info(codes.device).capability >= 89


def packing_of(weight: Weight) -> Packing:
    outputs, inputs = int(weight.outputs), int(weight.inputs)
    if weight.quantization is None:
        return Packing("dense", 8 * weight.data.itemsize, outputs, inputs)
    format, (height, width), _, zero_points, global_scales = weight.quantization
    return Packing(
        format, 8 if format == "fp8" else 4, outputs, inputs, int(height), int(width), zero_points is not None,
        0 if global_scales is None else int(global_scales.shape[-1]),
        converts=format == "fp8" and _converts_fp8(weight.data),
    )  # fmt: skip


def _has_double_spans(weight: Weight) -> bool:
    """Whether 16 bytes of codes are two vectors whose scales take one load."""
    if weight.quantization is None or weight.quantization.format == "fp8" or weight.inputs % (2 * VECTOR):
        return False
    if weight.quantization.format == "nvfp4":
        return weight.quantization.scales.storage_offset() % 2 == 0
    return weight.quantization.block[1] % (2 * VECTOR) == 0


def gemm_packings(x: Tensor, tiles: dict[str, int], *weights: Weight) -> list[Packing]:
    """For matrices that a program multiplies by the same tile of x, which they must all read in the same order.

    Fragments spare the weights a trip through shared memory. But x must then be loaded four bytes at a time, which
    measured slower from 64 rows on.
    """
    rows, block, depth, warps = (tiles[name] for name in ("BM", "BN", "BK", "num_warps"))
    is_wgmma = gpu_info(x.device).capability == 90 and x.itemsize == 2 and warps >= 4 and block >= 16 * warps
    in_fragments = is_wgmma and rows <= 32 and depth >= 4 * VECTOR
    widest = min(depth // 4 if in_fragments else depth, block * depth // (32 * warps))  # that leaves no thread idle
    span = 2 * VECTOR if widest >= 2 * VECTOR and all(map(_has_double_spans, weights)) else VECTOR
    return [dataclasses.replace(packing_of(weight), span=span, in_fragments=in_fragments) for weight in weights]


def quantized_packing(weight: Weight) -> Packing | None:
    """None for an unquantized weight, which a kernel then reads through a plain pointer."""
    return None if weight.quantization is None else packing_of(weight)


def tensors_of(weight: Weight) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The data, the scales, the zero points and the global scales. A kernel has no parameter for one that is None."""
    return (weight.data, None, None, None) if weight.quantization is None else (weight.data, *weight.quantization[2:])


def gemv_tiles(gpu: GpuInfo, width: int, widens: bool, gated: bool = False) -> dict[str, int]:
    """BK and Triton's options for one row. Each thread owns one vector of a tile's BK columns."""
    warps = 4 if not widens else 1 if gated and width > 4096 else 2
    while warps > 1 and -width % (32 * warps * VECTOR) > _MOST_PADDING * width:
        warps //= 2
    registers = {} if gpu.capability == 90 else {"maxnreg": 255}  # elsewhere ptxas would stop at fewer, and spill
    return {"BK": min(32 * warps * VECTOR, padded(width)), "num_warps": warps, **registers}


def gemv_outputs(depth: int, *packings: Packing) -> int:
    """BN for one row, in a program that multiplies by each of `packings`. The lanes of a narrow tile take more rows."""
    rows = max(_ROWS_OF_BITS // (len(packings) * max(packing.bits for packing in packings)), 1)
    return min(rows * max(32 * VECTOR // depth, 1), padded(packings[0].outputs))
