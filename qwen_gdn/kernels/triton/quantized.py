"""The ops on quantized weights; a program owns a tile of the weights, or a block of the product's outputs."""

import math
import warnings

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.descriptors import Quantization, Weight
from qwen_gdn.kernels.launch import gpu_info
from qwen_gdn.kernels.triton.codes import decode, e4m3, load_codes, load_global_scales, load_scales
from qwen_gdn.kernels.triton.packed_gemm import fetch, packed_gemm, packed_gemv
from qwen_gdn.kernels.triton.packing import Packing, gemm_packings, gemv_outputs, gemv_tiles, packing_of, tensors_of
from qwen_gdn.kernels.triton.runtime import cdiv, launch, padded
from qwen_gdn.kernels.triton.settings import has_dot_race

_TILE = 8192  # the weights that one program dequantizes
_WIDEST_TILE = 512


@triton.jit
def _dequantize(
    codes, scales, zero_points, global_scales, out, P: tl.constexpr, IN_VECTORS: tl.constexpr, BN: tl.constexpr,
    BK: tl.constexpr,
):  # fmt: skip
    ACROSS: tl.constexpr = (P.inputs + BK - 1) // BK
    DOWN: tl.constexpr = (P.outputs + BN - 1) // BN
    program = tl.program_id(0)
    expert, first, start = program // (ACROSS * DOWN), program // ACROSS % DOWN * BN, program % ACROSS * BK
    ns, ks = tl.arange(0, BN)[:, None], start + tl.arange(0, BK)[None, :]
    base = (expert.to(tl.int64) * P.outputs + first) * P.inputs
    places, mask = ns * P.inputs + ks, (ns < P.outputs - first) & (ks < P.inputs)
    if IN_VECTORS:
        matrix = (codes, scales, zero_points, global_scales), expert, first
        tile = decode(
            load_codes(matrix, start, P, BN, BK), load_scales(matrix, start, P, BN, BK),
            load_global_scales(matrix, P, BN), P, BN,
        )  # fmt: skip
    else:
        blocks = (expert.to(tl.int64) * P.row_blocks + (first + ns) // P.height) * P.column_blocks + ks // P.width
        tile = e4m3(tl.load(codes + base + places, mask=mask, other=0), True)
        tile *= tl.load(scales + blocks, mask=mask, other=0.0).to(tl.float32)
    tl.store(out + base + places, tile.to(out.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["rows"])
def _quantized_linear(
    x, codes, scales, zero_points, global_scales, out, rows, P: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
    BK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0) * BN
    matrix = (codes, scales, zero_points, global_scales), 0, first
    ms, ns = tl.arange(0, BM), first + tl.arange(0, BN)
    if BM == 1:
        result = packed_gemv(x, None, matrix, None, fetch(matrix, 0, P, BN, BK), (), P, None, BN, BK)[0]
    else:
        result = packed_gemm(x, matrix, None, tl.minimum(ms, rows - 1), P, None, BN, BK, STAGES)[0]
    places, mask = ms[:, None] * P.outputs + ns[None, :], (ms < rows)[:, None] & (ns < P.outputs)[None, :]
    tl.store(out + places, tl.trans(result).to(out.dtype.element_ty), mask=mask)


@triton.jit
def _quantized_grouped_linear(
    x, ends, codes, scales, zero_points, global_scales, out, P: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
    BK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (P.outputs + BN - 1) // BN
    expert, first = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * BN
    matrix = (codes, scales, zero_points, global_scales), expert, first
    ms, ns = tl.arange(0, BM), first + tl.arange(0, BN)
    begin, end = tl.load(ends + expert - 1, mask=expert > 0, other=0), tl.load(ends + expert)
    for row in tl.range(begin, end, BM, disable_licm=True):  # hoisted addresses would spill
        start, count = tl.cast(row, tl.int64), end - row
        result = packed_gemm(x + start * P.inputs, matrix, None, tl.minimum(ms, count - 1), P, None, BN, BK, STAGES)[0]
        places, mask = ms[:, None] * P.outputs + ns[None, :], (ms < count)[:, None] & (ns < P.outputs)[None, :]
        tl.store(out + start * P.outputs + places, tl.trans(result).to(out.dtype.element_ty), mask=mask)


def dequantize(codes: Tensor, quantization: Quantization, dtype: torch.dtype) -> Tensor:
    """See `spec`."""
    weight = Weight(codes, None, quantization)
    packing, in_vectors = packing_of(weight), weight.why_not_in_vectors() is None
    out = codes.new_empty((*codes.shape[:-1], packing.inputs), dtype=dtype)
    depth = min(padded(packing.inputs), _WIDEST_TILE)
    block = min((_TILE if in_vectors else _TILE // 4) // depth, padded(packing.outputs))
    launch(
        _dequantize, math.prod(codes.shape[:-2]) * cdiv(packing.outputs, block) * cdiv(packing.inputs, depth),
        *tensors_of(weight), out, P=packing, IN_VECTORS=in_vectors, BN=block, BK=depth, num_warps=8,
    )  # fmt: skip
    return out


def _linear_tiles(x: Tensor, packing: Packing) -> dict[str, int]:
    """One tile holds all the rows, so each weight is decoded once."""
    gpu = gpu_info(x.device)
    if len(x) == 1:
        tiles = gemv_tiles(gpu, packing.inputs, packing.outputs > packing.inputs)
        return {"BM": 1, "BN": gemv_outputs(tiles["BK"], packing), "STAGES": 1, **tiles}
    fills_gpu = packing.outputs >= 64 * gpu.processors
    return {
        "BM": max(padded(len(x)), 16),
        "BN": 64 if fills_gpu and not has_dot_race(gpu) else 32,
        "BK": min(128 if x.itemsize == 2 else 32, padded(packing.inputs)),
        "STAGES": 4 if gpu.shared_bytes >= 227 * 1024 else 3,
        "num_warps": 4,
        "maxnreg": 255,  # left alone, ptxas stops at fewer on some GPUs and spills
    }


def quantized_linear(x: Tensor, codes: Tensor, quantization: Quantization) -> Tensor:
    """See `spec`."""
    weight, rows = Weight(codes, None, quantization), x.shape[0]
    if reason := weight.why_not_in_vectors():
        warnings.warn(f"qwen_gdn dequantizes a whole matrix for each product, because {reason}.", stacklevel=1)
        return F.linear(x, dequantize(codes, quantization, x.dtype))
    out = x.new_empty((rows, weight.outputs))
    if type(rows) is int:  # torch.compile needs only the shape, and choosing tiles would fix its symbolic rows
        packing = packing_of(weight)
        tiles = _linear_tiles(x, packing)
        if rows > 1:
            (packing,) = gemm_packings(x, tiles, weight)
        programs = cdiv(packing.outputs, tiles["BN"])
        launch(_quantized_linear, programs, x, *tensors_of(weight), out, rows, P=packing, **tiles)
    return out


def _grouped_tiles(x: Tensor, packing: Packing, experts: int) -> dict[str, int]:
    """One tile should hold most experts' rows."""
    gpu = gpu_info(x.device)
    is_roomy = gpu.capability == 90 and x.itemsize == 2
    rows = min(max(padded(cdiv(3 * len(x), 2 * experts)), 16), 128 if is_roomy else 32)
    return {
        "BM": rows,
        "BN": 128 if is_roomy else 32 if has_dot_race(gpu) else 64,
        "BK": min(128 if is_roomy and rows <= 32 else 128 // x.itemsize, padded(packing.inputs)),
        "STAGES": 3,
        "num_warps": 8 if is_roomy else 4,
        "maxnreg": 128 if is_roomy else 255,
    }


def quantized_grouped_linear(x: Tensor, ends: Tensor, codes: Tensor, quantization: Quantization) -> Tensor:
    """Each row of the contiguous x times its expert's transposed matrix. Expert e has the rows up to `ends[e]`."""
    weight = Weight(codes, None, quantization)
    out = x.new_empty((x.shape[0], weight.outputs))
    if type(x.shape[0]) is int:  # as above
        tiles = _grouped_tiles(x, packing_of(weight), len(codes))
        (packing,) = gemm_packings(x, tiles, weight)
        programs = len(codes) * cdiv(packing.outputs, tiles["BN"])
        launch(_quantized_grouped_linear, programs, x, ends, *tensors_of(weight), out, P=packing, **tiles)
    return out
