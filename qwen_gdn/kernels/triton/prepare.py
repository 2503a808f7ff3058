"""The per-chunk work that does not depend on the state; a program owns one (chunk, value head).

    G = cumsum(g)      D_ij = exp(G_i - G_j) for i >= j
    A = inverse(I + strict_lower(D * K K^T) diag(beta))      P = (D * Q K^T) diag(beta) A

For nearly repeated keys A takes differences of neighbouring tokens and Q K^T sums them up again. Their product is
formed here, before either is rounded to bf16; applied one after the other they lose several bits.

Q and K stand for the rows of q and k times their row scales: `scale`, and the L2 norm if it is asked for. The
rows are never rescaled in memory, which would round them again: the scales go into P, A and the per-token factors.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.triton.maths import L2_EPS, LOG2_E, dot, gates, load_tile, store_tile
from qwen_gdn.kernels.triton.operands import Operands
from qwen_gdn.kernels.triton.runtime import launch
from qwen_gdn.kernels.triton.sequences import SIZES, find_chunk

# The rows of `factors` [slots, Hv, FACTORS, C]. Tokens past a sequence's end have beta = g = 0.
READ = tl.constexpr(0)  # exp(G) times q's row scale
ERASE = tl.constexpr(1)  # -exp(G) times k's row scale
WRITE = tl.constexpr(2)  # beta times TAIL
THROUGH = tl.constexpr(3)  # exp(G_last), in the first entry alone
# The rest are written for the backward pass alone.
TAIL = tl.constexpr(4)  # exp(G_last - G) times k's row scale
BETA = tl.constexpr(5)
G_HIGH = tl.constexpr(6)
G_LOW = tl.constexpr(7)
Q_SCALE = tl.constexpr(8)
K_SCALE = tl.constexpr(9)
FACTORS = tl.constexpr(10)

# Makes g = -inf safe, and bounds G so that it keeps its low bits. exp(-30) is far below every dtype's rounding.
STRONGEST_DECAY = tl.constexpr(-30.0)


@triton.jit
def decay_matrix(high, low, like, SPLIT: tl.constexpr):
    """D, from G in base 2. The mask comes before the exponential, which would overflow above the diagonal.

    No value of `like`, a matmul's result, is used. Touching it makes Triton build D in that register layout.
    """
    t = tl.arange(0, high.shape[0])
    causal = t[:, None] >= t[None, :]
    exponent = tl.where(causal, high[:, None], like) - high[None, :]
    if SPLIT:
        exponent = exponent + low[:, None] - low[None, :]
    return tl.exp2(tl.where(causal, exponent, float("-inf")))


@triton.jit
def _add_and_pass(total, _, term, passenger):
    """A running sum with a passenger. Triton would otherwise compute beta anew in each thread for all its columns."""
    return total + term, passenger


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def _merge(inverse, coupling, rows, columns, FIRST: tl.constexpr, LAST: tl.constexpr):
    """Grows the diagonal blocks M of `inverse` from FIRST rows to LAST. A pair's lower-left block is M coupling M."""
    for level in tl.static_range(_log2(FIRST), _log2(LAST)):
        blocks = inverse.to(coupling.dtype)
        corners = tl.where((rows >> level) ^ 1 == columns >> level, dot(blocks, coupling), 0.0)
        inverse = dot(corners.to(coupling.dtype), blocks, inverse)
    return inverse


@triton.jit
def _invert(negated, C: tl.constexpr, OPERAND: tl.constexpr):
    """inverse(I - negated) for a strictly lower matrix, by merging diagonal blocks of 2, 4, 8, ... rows.

    Every factor is then a true inverse, and so bounded; powers of the matrix would overflow for nearly parallel keys.
    """
    rows, columns = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    # Up to 16 rows, each warp has a diagonal block to itself.
    N: tl.constexpr = C // 16
    i, j = tl.arange(0, 16)[None, :, None], tl.arange(0, 16)[None, None, :]
    diagonal = tl.arange(0, N)[:, None, None, None] == tl.arange(0, N)[None, None, :, None]
    tiled = tl.reshape(negated, (N, 16, N, 16))
    small = tl.sum(tl.where(diagonal, tiled, 0.0), 2)
    blocks = _merge(tl.where(i == j, 1.0, tl.where(i ^ 1 == j, small, 0.0)), small.to(OPERAND), i, j, 2, 16)
    inverse = tl.reshape(tl.where(diagonal, blocks[:, :, None, :], tiled), (C, C))
    return _merge(tl.where(rows >> 4 == columns >> 4, inverse, 0.0), negated.to(OPERAND), rows, columns, 16, C)


@triton.jit(do_not_specialize=["decay", "write", "A_log", "dt_bias", "for_backward", *SIZES])
def _prepare(
    q, k, decay, write, A_log, dt_bias, beta_scale, scale, factors, scores, inverse, for_backward,
    cu, sequences, tokens, length,
    HK: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr, BK: tl.constexpr,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr,
    DECAY_STRIDE: tl.constexpr, WRITE_STRIDE: tl.constexpr, L2NORM: tl.constexpr,
):  # fmt: skip
    slot, head = tl.program_id(0) // HV, tl.program_id(0) % HV
    _, first, _, count = find_chunk(slot, cu, sequences, tokens, length, C)
    if count <= 0:
        return
    FP32: tl.constexpr = q.dtype.element_ty == tl.float32
    t = tl.arange(0, C)
    live = t < count
    g = tl.load(decay + first * DECAY_STRIDE + head + t * DECAY_STRIDE, mask=live, other=0.0).to(tl.float32)
    beta = tl.load(write + first * WRITE_STRIDE + head + t * WRITE_STRIDE, mask=live, other=0.0).to(tl.float32)

    q += first * Q_STRIDE + head // (HV // HK) * K
    k += first * K_STRIDE + head // (HV // HK) * K
    qk, kk = tl.zeros((C, C), tl.float32), tl.zeros((C, C), tl.float32)
    q_square, k_square = tl.zeros((C,), tl.float32), tl.zeros((C,), tl.float32)
    for column in tl.static_range(0, K, BK):
        queries = load_tile(q, Q_STRIDE, t, live, column + tl.arange(0, BK), K)
        keys = load_tile(k, K_STRIDE, t, live, column + tl.arange(0, BK), K)
        qk = dot(queries, tl.trans(keys), qk)
        kk = dot(keys, tl.trans(keys), kk)
        if L2NORM:
            q_square += tl.sum(queries.to(tl.float32) * queries.to(tl.float32), 1)
            k_square += tl.sum(keys.to(tl.float32) * keys.to(tl.float32), 1)
    q_scale, k_scale = tl.full((C,), 1.0, tl.float32) * scale, tl.full((C,), 1.0, tl.float32)
    if L2NORM:
        q_scale, k_scale = q_scale * tl.rsqrt(q_square + L2_EPS), tl.rsqrt(k_square + L2_EPS)

    if A_log is not None:
        g, beta = gates(g, beta, tl.load(A_log + head), tl.load(dt_bias + head), beta_scale)
        g, beta = tl.where(live, g, 0.0), tl.where(live, beta, 0.0)

    # Differences of G lose digits under strong decay. For fp32, G is a part on a grid, summed exactly, plus the rest.
    g = tl.where(g < STRONGEST_DECAY, STRONGEST_DECAY, g) * LOG2_E
    coarse = tl.floor(g * 1024.0 + 0.5) * (1.0 / 1024.0) if FP32 else g
    high, beta = tl.associative_scan((coarse, beta), 0, _add_and_pass)
    low = tl.cumsum(g - coarse, 0) if FP32 else tl.zeros((C,), tl.float32)
    high_last = tl.sum(tl.where(t == C - 1, high, 0.0))
    low_last = tl.sum(tl.where(t == C - 1, low, 0.0)) if FP32 else 0.0
    since_start = tl.exp2(high + low)
    tail = tl.exp2((high_last - high) + (low_last - low)) * k_scale

    row = factors + (slot.to(tl.int64) * HV + head) * (FACTORS * C)
    tl.store(row + READ * C + t, since_start * q_scale)
    tl.store(row + ERASE * C + t, -since_start * k_scale)
    tl.store(row + WRITE * C + t, beta * tail)
    tl.store(row + THROUGH * C, tl.exp2(high_last + low_last))
    extras = t < tl.where(for_backward != 0, C, 0)
    tl.store(row + TAIL * C + t, tail, mask=extras)
    tl.store(row + BETA * C + t, beta, mask=extras)
    tl.store(row + G_HIGH * C + t, high, mask=extras)
    tl.store(row + Q_SCALE * C + t, q_scale, mask=extras)
    if FP32:
        tl.store(row + G_LOW * C + t, low, mask=extras)
    if L2NORM:
        tl.store(row + K_SCALE * C + t, k_scale, mask=extras)

    # fp16 keeps three more bits than bf16. The inverse's entries are at most about 2; the scores' rows are scaled.
    OPERAND: tl.constexpr = tl.float32 if FP32 else tl.float16
    decays = decay_matrix(high, low, qk, FP32) * (beta * k_scale)[None, :]
    qk *= decays
    square = (head.to(tl.int64) * tokens + first) * C
    largest = tl.maximum(tl.max(tl.abs(qk), 1), 1e-30)
    reads = (qk * (1.0 / largest)[:, None]).to(OPERAND)
    solve = _invert(tl.where(t[:, None] > t[None, :], kk * decays * -k_scale[:, None], 0.0), C, OPERAND)
    store_tile(inverse + square, C, t, live, t, C, solve)
    store_tile(scores + square, C, t, live, t, C, dot(reads, solve.to(OPERAND)) * (largest * q_scale)[:, None])


class Chunks(NamedTuple):
    """Per-token factors [slots, Hv, FACTORS, C], and the rows of P and A, each [Hv, tokens, C]."""

    factors: Tensor
    scores: Tensor
    inverse: Tensor


def prepare(ops: Operands, for_backward: bool = False) -> Chunks:
    """The backward pass runs this again, so that none of it has to be saved."""
    heads, chunk, slots = ops.layout["HV"], ops.settings.chunk, ops.slots
    factors = ops.q.new_empty((slots, heads, FACTORS.value, chunk), dtype=torch.float32)
    scores = ops.q.new_empty((heads, ops.sequences.tokens, chunk))
    inverse = torch.empty_like(scores)
    launch(
        _prepare, slots * heads,
        ops.q, ops.k, *ops.gates.arguments, ops.scale, factors, scores, inverse, int(for_backward),
        *ops.sequences, C=chunk, L2NORM=ops.l2norm, **ops.layout, **ops.gates.strides, **ops.settings.prepare,
    )  # fmt: skip
    return Chunks(factors, scores, inverse)
