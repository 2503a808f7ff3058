"""A few rows times up to four weight matrices, read in place; a program owns a block of one matrix's outputs.

One row takes plain multiplications: a program's weights wait in its registers until the input is ready, and the norm
in front rides along. More rows take the tensor cores, after a norm of their own. What follows the product rides in
its epilogue: the convolution with its SiLU, SwiGLU, or the residual add. Each channel of the convolution has one
owner, so its history shifts in place.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.step.normalise import normalise
from qwen_gdn.kernels.step.overlap import await_inputs, let_next_start, overlap_options, prefetch, prefetch_share
from qwen_gdn.kernels.step.tiles import TUNE, tiles_for
from qwen_gdn.kernels.triton.maths import dot, sigmoid, within
from qwen_gdn.kernels.triton.runtime import cdiv, launch

_MOST_PREFETCHED = 20 * 2**20  # bytes; more would push each other out of L2


@triton.jit
def _look_ahead(ahead, OVERLAP: tl.constexpr):
    if OVERLAP:
        prefetch_share(ahead[0], ahead[1])
        prefetch_share(ahead[2], ahead[3])


@triton.jit
def _times_row(
    x, norm_weight, eps, left, right, ns, exists, ahead, K: tl.constexpr, BK: tl.constexpr, OVERLAP: tl.constexpr
):
    """(left x, right x) as [BN, 1] tiles. `right` may be None."""
    ks = tl.arange(0, BK)
    inside = within(ks, K)
    places, mask = ns[:, None] * K + ks[None, :], exists[:, None] & inside[None, :]
    left_tile = tl.load(left + places, mask=mask, other=0.0, eviction_policy="evict_first")
    if right is not None:
        right_tile = tl.load(right + places, mask=mask, other=0.0, eviction_policy="evict_first")
    if norm_weight is not None:
        scale = tl.load(norm_weight + ks[None, :], mask=inside[None, :], other=0.0)
    await_inputs(OVERLAP)
    row, factor = tl.load(x + ks[None, :], mask=inside[None, :], other=0.0).to(tl.float32), 1.0
    _look_ahead(ahead, OVERLAP)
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
    x, left, right, ns, exists, ms, own, ahead, K: tl.constexpr, BK: tl.constexpr, STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """(left x^T, right x^T) as [BN, BM] tiles. `own` counts the elements of each that go to L2 beforehand."""
    if OVERLAP:
        prefetch(left, own)
        if right is not None:
            prefetch(right, own)
    await_inputs(OVERLAP)
    _look_ahead(ahead, OVERLAP)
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
def _shift(window, newest):
    """`window` [BM, BN, 4] without its first column, and `newest` for its last."""
    even, odd = tl.split(tl.reshape(window, (window.shape[0], window.shape[1], 2, 2)))
    _, third = tl.split(even)
    return tl.reshape(tl.join(odd, tl.join(third, newest)), window.shape)


@triton.jit(do_not_specialize=["rows", "fetches", "next_count", "later_count"])
def _project(
    x, norm_weight, eps, w0, w1, w2, w3, out, taps, history, live, rows,
    fetches, next_weight, next_count, later_weight, later_count,
    K: tl.constexpr, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, N3: tl.constexpr, EPILOGUE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    let_next_start(OVERLAP)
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
        shifts = (mask & (block < END0) & (tl.load(live + tl.minimum(ms, rows - 1)) != 0)[:, None])[:, :, None]
        history += ((ms.to(tl.int64)[:, None] * N0 + channels) * 4)[:, :, None] + tl.arange(0, 4)
        window = tl.load(history, mask=shifts, other=0.0)
        weights = tl.load(
            taps + (channels * 4)[:, :, None] + tl.arange(0, 4), mask=(channels < N0)[:, :, None], other=0.0
        )

    left = weight + start.to(tl.int64) * K
    right = w1 + start.to(tl.int64) * K if EPILOGUE == "gate" else None
    ahead = next_weight, next_count, later_weight, later_count
    if BM == 1:
        result, up = _times_row(x, norm_weight, eps, left, right, ns, exists, ahead, K, BK, OVERLAP)
    else:
        own = tl.where((fetches != 0) & (tl.program_id(0) % row_tiles == 0), tl.minimum(size - start, BN) * K, 0)
        result, up = _times_rows(x, left, right, ns, exists, tl.minimum(ms, rows - 1), own, ahead, K, BK, STAGES, OVERLAP)

    result, up = tl.trans(result), tl.trans(up)
    out += ms[:, None] * (N0 + N1 + N2 + N3) + (column + channels)
    if EPILOGUE == "convolve":
        window = _shift(window.to(tl.float32), result)
        convolved = tl.sum(window * weights.to(tl.float32), 2)
        result = tl.where(block < END0, convolved * sigmoid(convolved), result)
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


def _fetchable(weight: Tensor) -> bool:
    return weight.data_ptr() % 16 == 0 and weight.shape[1] % 8 == 0


def _launch(
    x: Tensor,
    weights: Sequence[Tensor],
    out: Tensor,
    epilogue: str,
    ahead: Sequence[Tensor],
    norm: Norm | None = None,
    convolution: Convolution | None = None,
    first: bool = False,
) -> None:
    (rows, width), gated = x.shape, epilogue == "gate"
    if norm is not None and rows > 1:
        normalise(x, norm.weight, norm.eps, norm.scratch, first)
        x, norm, first = norm.scratch, None, False
    sizes = [len(weight) for weight in weights[: 1 if gated else None]]
    tiles = tiles_for(x.device, weights[0].dtype, rows, sum(sizes), width, gated)
    fetches = TUNE["fetch"] and all(map(_fetchable, weights)) and sum(weight.nbytes for weight in weights) <= _MOST_PREFETCHED
    later: list[Any] = []
    for weight in [*filter(_fetchable, ahead)][:2]:
        later += weight, min(weight.numel(), TUNE["most"] // weight.itemsize)
    launch(
        _project, cdiv(rows, tiles["BM"]) * sum(cdiv(size, tiles["BN"]) for size in sizes),
        x, *(norm[:2] if norm else (None, 0.0)), *[*weights, *weights[:1] * 3][:4], out,
        *(convolution or (None, None, None)), rows, int(fetches), *[*later, *[weights[0], 0] * 2][:4],
        K=width, **dict(zip(("N0", "N1", "N2", "N3"), [*sizes, 0, 0, 0], strict=False)), EPILOGUE=epilogue,
        **tiles, **overlap_options(x, {"add": "narrow", "gate": "gate"}.get(epilogue, "wide"), first),
    )  # fmt: skip


def project(
    residual: Tensor, norm: Norm, weights: Sequence[Tensor], out: Tensor, convolution: Convolution | None, first: bool,
    ahead: Sequence[Tensor] = (),
) -> None:  # fmt: skip
    """Fills the fp32 `out` with the products side by side. A convolution and its SiLU follow the first of them."""
    _launch(residual, weights, out, "convolve" if convolution else "store", ahead, norm, convolution, first)


def project_gated(residual: Tensor, norm: Norm, gate: Tensor, up: Tensor, out: Tensor, ahead: Sequence[Tensor] = ()) -> None:
    """Fills `out` with silu(x gate^T) x up^T."""
    _launch(residual, (gate, up), out, "gate", ahead, norm)


def project_onto(x: Tensor, weight: Tensor, residual: Tensor, ahead: Sequence[Tensor] = ()) -> None:
    """Adds x weight^T to the fp32 `residual`."""
    _launch(x, (weight,), residual, "add", ahead)
