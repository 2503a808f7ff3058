"""A few rows times up to four weight matrices, read in place; a program owns a block of one matrix's outputs.

One row takes plain multiplications: a program's weights wait in its registers until the input is ready, and the norm
in front rides along. More rows take the tensor cores, after a norm of their own. What follows the product rides in
its epilogue: the convolution with its SiLU, SwiGLU, or the residual add. Each channel of the convolution has one
owner, so its history shifts in place.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.decode.norm import normalize
from qwen_gdn.kernels.decode.pdl import Release, await_inputs, enter, overlap_options
from qwen_gdn.kernels.decode.tiles import tiles_for
from qwen_gdn.kernels.triton.maths import dot, sigmoid, within
from qwen_gdn.kernels.triton.runtime import cdiv, launch

# By epilogue, as measured on an H100.
_RELEASE_OF_ONE_ROW: dict[str, Release] = {"convolve": "inputs", "store": "inputs", "gate": "start", "add": "start"}
_RELEASE_OF_ROWS: dict[str, Release] = {"convolve": "end", "store": "end", "gate": "end", "add": "inputs"}


@triton.jit
def times_row(x, norm_weight, eps, left, right, ns, exists, K: tl.constexpr, BK: tl.constexpr, RELEASE: tl.constexpr):
    """(left x, right x) as [BN, 1] tiles. `right` may be None."""
    ks = tl.arange(0, BK)
    inside = within(ks, K)
    places, mask = ns[:, None] * K + ks[None, :], exists[:, None] & inside[None, :]
    left_tile = tl.load(left + places, mask=mask, other=0.0, eviction_policy="evict_first")
    if right is not None:
        right_tile = tl.load(right + places, mask=mask, other=0.0, eviction_policy="evict_first")
    if norm_weight is not None:
        scale = tl.load(norm_weight + ks[None, :], mask=inside[None, :], other=0.0)
    await_inputs(RELEASE)
    row, factor = tl.load(x + ks[None, :], mask=inside[None, :], other=0.0).to(tl.float32), 1.0
    if norm_weight is not None:
        factor = tl.rsqrt(tl.sum(row * row, 1, keep_dims=True) * (1.0 / K) + eps)
        row *= 1.0 + scale.to(tl.float32)
    first = tl.sum(left_tile.to(tl.float32) * row, 1, keep_dims=True) * factor
    second = first
    if right is not None:
        second = tl.sum(right_tile.to(tl.float32) * row, 1, keep_dims=True) * factor
    return first, second


@triton.jit
def _times_rows(
    x, left, right, ns, exists, ms, K: tl.constexpr, BK: tl.constexpr, STAGES: tl.constexpr, RELEASE: tl.constexpr
):
    """(left x^T, right x^T) as [BN, BM] tiles."""
    await_inputs(RELEASE)
    first = tl.zeros((ns.shape[0], ms.shape[0]), tl.float32)
    second = tl.zeros((ns.shape[0], ms.shape[0]), tl.float32)
    for start in tl.range(0, K, BK, num_stages=STAGES):
        ks = start + tl.arange(0, BK)
        inside = within(ks, K)[None, :]
        rows = tl.trans(tl.load(x + (ms[:, None] * K + ks[None, :]), mask=inside, other=0.0))
        places, mask = ns[:, None] * K + ks[None, :], exists[:, None] & inside
        first = dot(tl.load(left + places, mask=mask, other=0.0, eviction_policy="evict_first"), rows, first)
        if right is not None:
            second = dot(tl.load(right + places, mask=mask, other=0.0, eviction_policy="evict_first"), rows, second)
    return first, second


@triton.jit
def shift(window, newest):
    """`window` [BM, BN, 4] without its first column, and `newest` for its last."""
    even, odd = tl.split(tl.reshape(window, (window.shape[0], window.shape[1], 2, 2)))
    _, third = tl.split(even)
    return tl.reshape(tl.join(odd, tl.join(third, newest)), window.shape)


@triton.jit(do_not_specialize=["rows"])
def _project(
    x, norm_weight, eps, w0, w1, w2, w3, out, taps, history, live, rows,
    K: tl.constexpr, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, N3: tl.constexpr, EPILOGUE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, STAGES: tl.constexpr, RELEASE: tl.constexpr,
):  # fmt: skip
    enter(RELEASE)
    END0: tl.constexpr = (N0 + BN - 1) // BN
    END1: tl.constexpr = END0 + (N1 + BN - 1) // BN
    END2: tl.constexpr = END1 + (N2 + BN - 1) // BN
    row_tiles = 1 if BM == 1 else tl.cdiv(rows, BM)
    block, ms = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles * BM + tl.arange(0, BM)
    weight, start, size, column = w0, block * BN, N0, 0
    if N1 > 0 and block >= END0:
        weight, start, size, column = w1, (block - END0) * BN, N1, N0
    if N2 > 0 and block >= END1:
        weight, start, size, column = w2, (block - END1) * BN, N2, N0 + N1
    if N3 > 0 and block >= END2:
        weight, start, size, column = w3, (block - END2) * BN, N3, N0 + N1 + N2
    ns = tl.arange(0, BN)
    exists = ns < size - start
    channels, mask = (start + ns)[None, :], (ms < rows)[:, None] & exists[None, :]

    if EPILOGUE == "convolve":
        convolved = column + channels < N0
        shifts = (mask & convolved & (tl.load(live + tl.minimum(ms, rows - 1)) != 0)[:, None])[:, :, None]
        history += ((ms.to(tl.int64)[:, None] * N0 + channels) * 4)[:, :, None] + tl.arange(0, 4)
        window = tl.load(history, mask=shifts, other=0.0)
        weights = tl.load(taps + (channels * 4)[:, :, None] + tl.arange(0, 4), mask=convolved[:, :, None], other=0.0)

    left = weight + start.to(tl.int64) * K
    right = w1 + start.to(tl.int64) * K if EPILOGUE == "gate" else None
    if BM == 1:
        result, up = times_row(x, norm_weight, eps, left, right, ns, exists, K, BK, RELEASE)
    else:
        result, up = _times_rows(x, left, right, ns, exists, tl.minimum(ms, rows - 1), K, BK, STAGES, RELEASE)

    result, up = tl.trans(result), tl.trans(up)
    out += ms[:, None] * (N0 + N1 + N2 + N3) + (column + channels)
    if EPILOGUE == "convolve":
        window = shift(window.to(tl.float32), result)
        summed = tl.sum(window * weights.to(tl.float32), 2)
        result = tl.where(convolved, summed * sigmoid(summed), result)
        tl.debug_barrier()
        tl.store(history, window.to(history.dtype.element_ty), mask=shifts)
    elif EPILOGUE == "gate":
        result *= sigmoid(result) * up
    elif EPILOGUE == "add":
        result += tl.load(out, mask=mask, other=0.0)
    tl.store(out, result.to(out.dtype.element_ty), mask=mask)


class Norm(NamedTuple):
    """The zero-centred RMS norm in front of a product, and a buffer for its result."""

    weight: Tensor
    eps: float
    scratch: Tensor


class Convolution(NamedTuple):
    """Taps [channels, 4], history [rows, channels, 4] and the rows' `live` flags."""

    taps: Tensor
    history: Tensor
    live: Tensor


def _launch(
    x: Tensor,
    weights: Sequence[Tensor],
    out: Tensor,
    epilogue: str,
    norm: Norm | None = None,
    convolution: Convolution | None = None,
    first: bool = False,
) -> None:
    (rows, width), gated = x.shape, epilogue == "gate"
    if norm is not None and rows > 1:
        normalize(x, norm.weight, norm.eps, norm.scratch, first)
        x, norm, first = norm.scratch, None, False
    sizes = [len(weight) for weight in weights[: 1 if gated else None]]
    tiles = tiles_for(x.device, weights[0].dtype, rows, sum(sizes), width, gated)
    if convolution and rows == 1 and tiles["num_warps"] == 2:
        tiles.setdefault("maxnreg", 168)  # left alone, ptxas takes 210, and fewer programs fit on an SM
    release = (_RELEASE_OF_ONE_ROW if rows == 1 else _RELEASE_OF_ROWS)[epilogue]
    launch(
        _project, cdiv(rows, tiles["BM"]) * sum(cdiv(size, tiles["BN"]) for size in sizes),
        x, *(norm[:2] if norm else (None, 0.0)), *weights, *[weights[0]] * (4 - len(weights)), out,
        *(convolution or (None, None, None)), rows,
        K=width, **dict(zip(("N0", "N1", "N2", "N3"), [*sizes, 0, 0, 0], strict=False)), EPILOGUE=epilogue,
        **tiles, **overlap_options(x, release, first),
    )  # fmt: skip


def project(
    residual: Tensor, norm: Norm, weights: Sequence[Tensor], out: Tensor, convolution: Convolution | None, first: bool
) -> None:
    """Fills the fp32 `out` with the products side by side. A convolution and its SiLU follow the first of them."""
    _launch(residual, weights, out, "convolve" if convolution else "store", norm, convolution, first)


def project_gated(residual: Tensor, norm: Norm, gate: Tensor, up: Tensor, out: Tensor) -> None:
    """Fills `out` with silu(x gate^T) x up^T."""
    _launch(residual, (gate, up), out, "gate", norm)


def project_onto(x: Tensor, weight: Tensor, residual: Tensor) -> None:
    """Adds x weight^T to the fp32 `residual`."""
    _launch(x, (weight,), residual, "add")
