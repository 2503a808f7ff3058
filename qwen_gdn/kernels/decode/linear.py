"""A few rows times up to four weight matrices, read in place; a program owns a block of one matrix's outputs.

The epilogue applies what follows the GEMM: the convolution with its SiLU, SwiGLU, or the residual add. Each channel of
the convolution has one owner, so its state shifts in place.

Unquantized matrices share one body of code, in which a program picks its pointer. Quantized ones may differ in format,
so a launch that has any compiles that body once for each matrix.
"""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.decode.few_rows import times_few_rows
from qwen_gdn.kernels.decode.gemm import lora_tiles, times_row, times_rows
from qwen_gdn.kernels.decode.lora import adapter_arguments, lora_down, rank_constants, rank_tile
from qwen_gdn.kernels.decode.norm import Norm, normalize
from qwen_gdn.kernels.decode.pdl import Release, enter, pdl_options
from qwen_gdn.kernels.decode.split_k import SplitScratch, sum_splits
from qwen_gdn.kernels.decode.tiles import few_row_tiles, large_tiles_for, quantized_tiles_for, tiles_for
from qwen_gdn.kernels.descriptors import Weight
from qwen_gdn.kernels.triton.maths import sigmoid
from qwen_gdn.kernels.triton.packing import Packing, gemm_packings, gemv_outputs, packing_of, tensors_of
from qwen_gdn.kernels.triton.runtime import cdiv, launch, padded

Epilogue = Literal["convolve", "store", "gate", "add"]

# By epilogue, as measured on an H100.
_RELEASE_OF_ONE_ROW: dict[str, Release] = {"convolve": "inputs", "store": "inputs", "gate": "start", "add": "start"}
_RELEASE_OF_ROWS: dict[str, Release] = {"convolve": "end", "store": "end", "gate": "end", "add": "inputs"}
_RELEASE_OF_ADAPTED_ROWS: dict[str, Release] = {**_RELEASE_OF_ONE_ROW, "add": "inputs"}


@triton.jit
def shift(window, newest):
    """`window` [BM, BN, 4] without its first column, and `newest` for its last."""
    even, odd = tl.split(tl.reshape(window, (window.shape[0], window.shape[1], 2, 2)))
    _, third = tl.split(even)
    return tl.reshape(tl.join(odd, tl.join(third, newest)), window.shape)


@dataclasses.dataclass(frozen=True)
class _Branch:
    """The code for one matrix of a launch with quantized weights: its blocks of outputs, and how it is read."""

    first: int
    end: int
    outputs: int  # in a block
    left: Packing | None
    right: Packing | None


@triton.jit
def _project_block(
    x, norm_weight, eps, matrices, ups, low, out, taps, history, slots, active, partials, arrivals, rows, block, ms,
    K: tl.constexpr, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, N3: tl.constexpr,
    R0: tl.constexpr, R1: tl.constexpr, R2: tl.constexpr, R3: tl.constexpr, PARTS: tl.constexpr, EPILOGUE: tl.constexpr,
    BRANCHES: tl.constexpr, INDEX: tl.constexpr, SPLITS: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr, BR: tl.constexpr, STAGES: tl.constexpr, WARPS: tl.constexpr,
    RELEASE: tl.constexpr,
):  # fmt: skip
    """One block of the matrix INDEX. If that is None, the blocks run through all the matrices, which have one type."""
    LEFT: tl.constexpr = None if INDEX is None else BRANCHES[INDEX].left
    RIGHT: tl.constexpr = None if INDEX is None else BRANCHES[INDEX].right
    END0: tl.constexpr = (N0 + BN - 1) // BN
    END1: tl.constexpr = END0 + (N1 + BN - 1) // BN
    END2: tl.constexpr = END1 + (N2 + BN - 1) // BN
    if INDEX is None:
        weight, start, size, column = matrices[0][0], block * BN, N0, 0
        if N1 > 0 and block >= END0:
            weight, start, size, column = matrices[1][0], (block - END0) * BN, N1, N0
        if N2 > 0 and block >= END1:
            weight, start, size, column = matrices[2][0], (block - END1) * BN, N2, N0 + N1
        if N3 > 0 and block >= END2:
            weight, start, size, column = matrices[3][0], (block - END2) * BN, N3, N0 + N1 + N2
    else:
        weight, start = matrices[INDEX][0], block * BN
        size, column = (N0, N1, N2, N3)[INDEX], (0, N0, N0 + N1, N0 + N1 + N2)[INDEX]
    ns, safe_ms = tl.arange(0, BN), tl.minimum(ms, rows - 1)
    exists = ns < size - start
    channels, mask = (start + ns)[None, :], (ms < rows)[:, None] & exists[None, :]

    if EPILOGUE == "convolve":
        convolved = column + channels < N0
        slot, is_active = tl.load(slots + safe_ms), tl.load(active + safe_ms) != 0
        shifts = (mask & convolved & is_active[:, None])[:, :, None]
        history += ((slot.to(tl.int64)[:, None] * N0 + channels) * 4)[:, :, None] + tl.arange(0, 4)
        window = tl.load(history, mask=shifts, other=0.0)
        weights = tl.load(taps + (channels * 4)[:, :, None] + tl.arange(0, 4), mask=convolved[:, :, None], other=0.0)

    if LEFT is None:
        left = weight + start.to(tl.int64) * K
        right = matrices[1][0] + start.to(tl.int64) * K if EPILOGUE == "gate" else None
    else:
        left = matrices[INDEX], 0, start
        right = (matrices[1], 0, start) if EPILOGUE == "gate" else None
    if low is not None:
        if INDEX is None:
            up, rank, offset = ups[0], R0, 0
            if N1 > 0 and block >= END0:
                up, rank, offset = ups[1], R1, R0
            if N2 > 0 and block >= END1:
                up, rank, offset = ups[2], R2, R0 + R1
            if N3 > 0 and block >= END2:
                up, rank, offset = ups[3], R3, R0 + R1 + R2
        else:
            up, rank, offset = ups[INDEX], (R0, R1, R2, R3)[INDEX], (0, R0, R0 + R1, R0 + R1 + R2)[INDEX]
        lows = low + safe_ms * (R0 + R1 + R2 + R3)
        left_lora = lora_tiles(up, (start + ns) * rank, 1, exists, lows + offset, rank, BR, PARTS)
        right_lora = lora_tiles(ups[1], (start + ns) * R1, 1, exists, lows + R0, R1, BR) if EPILOGUE == "gate" else None
    else:
        left_lora, right_lora = None, None
    out += ms[:, None] * (N0 + N1 + N2 + N3) + (column + channels)
    ADDS_EARLY: tl.constexpr = EPILOGUE == "add" and ms.shape[0] <= 8  # a larger tile would hold too many registers
    addend = (tl.trans(out), tl.trans(mask)) if ADDS_EARLY else None
    if ms.shape[0] == 1:
        result, other = times_row(
            x, norm_weight, eps, left, right, left_lora, right_lora, ns, exists, K, LEFT, RIGHT, BK, RELEASE, addend
        )
    elif ms.shape[0] == 8:
        result, other = times_few_rows(
            x, norm_weight, eps, left, right, addend, size - start, rows, K, BN, BK, WARPS, RELEASE
        )
    else:
        result, other = times_rows(
            x, left, right, left_lora, right_lora, ns, exists, safe_ms, K, LEFT, RIGHT, BK, STAGES, RELEASE,
            tl.program_id(0) % SPLITS, SPLITS,
        )  # fmt: skip
    if SPLITS > 1:
        totals, is_last = sum_splits((result, other) if EPILOGUE == "gate" else (result,), partials, arrivals, SPLITS)
        result, other = totals[0], totals[len(totals) - 1]
        mask &= (ms < tl.where(is_last, rows, 0))[:, None]

    result, other = tl.trans(result), tl.trans(other)
    if EPILOGUE == "convolve":
        window = shift(window.to(tl.float32), result)
        summed = tl.sum(window * weights.to(tl.float32), 2)
        result = tl.where(convolved, summed * sigmoid(summed), result)
        tl.debug_barrier()
        tl.store(history, window.to(history.dtype.element_ty), mask=shifts)
    elif EPILOGUE == "gate":
        result *= sigmoid(result) * other
    elif EPILOGUE == "add" and not ADDS_EARLY:
        result += tl.load(out, mask=mask, other=0.0)
    tl.store(out, result.to(out.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["rows"])
def _project(
    x, norm_weight, eps, w0, s0, z0, g0, w1, s1, z1, g1, w2, s2, z2, g2, w3, s3, z3, g3, u0, u1, u2, u3, low, out,
    taps, history, slots, active, partials, arrivals, rows,
    K: tl.constexpr, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, N3: tl.constexpr,
    R0: tl.constexpr, R1: tl.constexpr, R2: tl.constexpr, R3: tl.constexpr, PARTS: tl.constexpr, EPILOGUE: tl.constexpr,
    BRANCHES: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, BR: tl.constexpr,
    STAGES: tl.constexpr, SPLITS: tl.constexpr, WARPS: tl.constexpr, RELEASE: tl.constexpr,
):  # fmt: skip
    enter(RELEASE)
    row_tiles = 1 if BM == 1 else tl.cdiv(rows, BM)
    tile = tl.program_id(0) // SPLITS
    block, ms = tile // row_tiles, tile % row_tiles * BM + tl.arange(0, BM)
    matrices, ups = ((w0, s0, z0, g0), (w1, s1, z1, g1), (w2, s2, z2, g2), (w3, s3, z3, g3)), (u0, u1, u2, u3)
    if BRANCHES is None:
        _project_block(
            x, norm_weight, eps, matrices, ups, low, out, taps, history, slots, active, partials, arrivals, rows,
            block, ms, K, N0, N1, N2, N3, R0, R1, R2, R3, PARTS, EPILOGUE, None, None, SPLITS, BN, BK, BR, STAGES,
            WARPS, RELEASE,
        )  # fmt: skip
    else:
        for index in tl.static_range(len(BRANCHES)):
            if block >= BRANCHES[index].first and block < BRANCHES[index].end:
                _project_block(
                    x, norm_weight, eps, matrices, ups, low, out, taps, history, slots, active, partials, arrivals,
                    rows, block - BRANCHES[index].first, ms, K, N0, N1, N2, N3, R0, R1, R2, R3, PARTS, EPILOGUE,
                    BRANCHES, index, SPLITS, BRANCHES[index].outputs, BK, BR, STAGES, WARPS, RELEASE,
                )  # fmt: skip


class Convolution(NamedTuple):
    """The taps [channels, 4], the states [slots, channels, 4], and each row's slot and whether it is active."""

    taps: Tensor
    history: Tensor
    slots: Tensor
    active: Tensor


def _branches(x: Tensor, weights: Sequence[Weight], gated: bool, tiles: dict[str, int]) -> tuple[_Branch, ...]:
    """For one row, a matrix of wider weights has smaller blocks, so that all branches need as many registers."""
    branches, first = [], 0
    for group in [weights] if gated else [[weight] for weight in weights]:
        packings = list(map(packing_of, group)) if tiles["BM"] == 1 else gemm_packings(x, tiles, *group)
        outputs = gemv_outputs(tiles["BK"], *packings) if tiles["BM"] == 1 else tiles["BN"]
        is_packed = tiles["BM"] == 1 or any(weight.quantization for weight in group)
        end = first + cdiv(group[0].outputs, outputs)
        branches.append(
            _Branch(first, end, outputs, packings[0] if is_packed else None, packings[1] if gated else None)
        )
        first = end
    return tuple(branches)


def _unquantized_tiles(
    x: Tensor, weight: Weight, outputs: int, epilogue: Epilogue, is_light: bool, adapted: bool, parts: int
) -> dict[str, int]:
    rows, width = x.shape
    problem = x.device, weight.data.dtype, rows, outputs, width, epilogue == "gate"
    tiles = (large_tiles_for(*problem, adapted) if is_light else None) or tiles_for(*problem)
    if parts:  # the up matrix, repeated for each part, takes registers too
        tiles["BN"] = max(tiles["BN"] // 2, 1)
    if epilogue == "convolve" and rows == 1 and tiles["num_warps"] == 2:
        tiles.setdefault("maxnreg", 168)  # left alone, ptxas takes 210, and fewer programs fit on an SM
    return tiles


def _launch(
    x: Tensor,
    weights: Sequence[Weight],
    low: Tensor,
    out: Tensor,
    epilogue: Epilogue,
    norm: Norm | None = None,
    convolution: Convolution | None = None,
    first: bool = False,
    parts: int = 0,
    scratch: SplitScratch | None = None,
) -> None:
    (rows, width), gated = x.shape, epilogue == "gate"
    adapted = any(weight.adapter for weight in weights)
    if adapted and not parts:
        lora_down(x, norm, weights, low, first)
        first = False
    is_quantized = any(weight.quantization for weight in weights)
    sizes = [weight.outputs for weight in weights[: 1 if gated else None]]
    dtype = weights[0].data.dtype
    is_plain = not (adapted or is_quantized) and dtype == (norm.output if norm else x).dtype
    few = few_row_tiles(x.device, dtype, rows, sum(sizes), width, gated, norm is not None) if is_plain else None
    if norm is not None and rows > 1 and few is None:
        if not adapted:
            normalize(x, norm, first)
        x, norm, first = norm.output, None, False
    is_light = rank_tile(*weights) <= 32 and not convolution  # these take registers that a large tile needs
    if is_quantized:
        problem = x.device, x.dtype, rows, sum(sizes), width, gated
        tiles = quantized_tiles_for(*problem, is_light, adapted, may_split=scratch is not None)
        branches = _branches(x, weights, gated, tiles)
        blocks = branches[-1].end
    else:
        tiles = few or _unquantized_tiles(x, weights[0], sum(sizes), epilogue, is_light, adapted, parts)
        branches, blocks = None, sum(cdiv(size, tiles["BN"]) for size in sizes)
    releases = _RELEASE_OF_ONE_ROW if rows == 1 or few else _RELEASE_OF_ADAPTED_ROWS if adapted else _RELEASE_OF_ROWS
    matrices = [tensor for weight in [*weights, *[weights[0]] * (4 - len(weights))] for tensor in tensors_of(weight)]
    splits = tiles.setdefault("SPLITS", 1)
    launch(
        _project, cdiv(rows, tiles["BM"]) * blocks * splits,
        x, *((norm.weight, norm.eps) if norm else (None, 0.0)), *matrices,
        *adapter_arguments(weights, "up"), low if adapted else None, out, *(convolution or [None] * 4),
        *(scratch if scratch and splits > 1 else [None] * 2), rows,
        K=width, **dict(zip(("N0", "N1", "N2", "N3"), [*sizes, 0, 0, 0], strict=False)), **rank_constants(weights),
        PARTS=max(parts, 1), EPILOGUE=epilogue, BRANCHES=branches, WARPS=tiles["num_warps"],
        BR=max(rank_tile(*weights), padded(parts * weights[0].rank)),
        **tiles, **pdl_options(x, releases[epilogue], first),
    )  # fmt: skip


def project(
    x: Tensor,
    norm: Norm | None,
    weights: Sequence[Weight],
    low: Tensor,
    out: Tensor,
    convolution: Convolution | None = None,
    first: bool = False,
    scratch: SplitScratch | None = None,
) -> None:
    """Fills the fp32 `out` with the projections side by side. A convolution and its SiLU follow the first of them.

    Here and below, `low` is fp32 scratch memory with room for each row's low-rank activations. `first` marks the
    first launch of a step. With `scratch`, several programs may share the sum of each tile of quantized weights.
    """
    _launch(x, weights, low, out, "convolve" if convolution else "store", norm, convolution, first, scratch=scratch)


def project_gated(
    residual: Tensor,
    norm: Norm,
    gate: Weight,
    up: Weight,
    low: Tensor,
    out: Tensor,
    scratch: SplitScratch | None = None,
) -> None:
    """Fills `out` with silu(x gate^T) x up^T, where x is the normalized residual stream."""
    _launch(residual, (gate, up), low, out, "gate", norm, scratch=scratch)


def project_onto(
    x: Tensor, weight: Weight, low: Tensor, residual: Tensor, parts: int = 0, scratch: SplitScratch | None = None
) -> None:
    """Adds x weight^T to the fp32 `residual`. With `parts`, the kernel before has already filled `low`."""
    _launch(x, (weight,), low, residual, "add", parts=parts, scratch=scratch)
