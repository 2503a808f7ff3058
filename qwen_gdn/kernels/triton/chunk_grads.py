"""dQ, dK and the gates' partial sums; a program owns one (chunk, key head) and loops over its group of value heads.

    X = D * (dO R^T)      Y = -strict_lower(D * (dV R^T))       E = X * Q K^T + Y * K K^T
    Fq = c * (dO S^T)     Fv = c * (dV S^T)                     Fr = e * (R dS'^T)          B = diag(beta)

    dQ = SUM Fq + (SUM X B) K       dK = SUM (B Fr - Fv) + (SUM X B)^T Q + (SUM Y B + SUM B Y^T) K
    dbeta = colsum E + <K, Fr>      N = strict_lower(E) B
    dg_t = c_last <S, dS'> + sum_{i >= t} (<Q, Fq> - <K, Fv> + rowsum N - colsum N)_i + sum_{j < t} <K, B Fr>_j

SUM runs over the group in fp32, and <,> is a row-wise dot. This dg adds only paths that cross step t, all of which
carry its decay, so nothing cancels when the decay is strong. `gate_grads` takes the sums over tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.triton.maths import dot, load_tile, store_tile, within
from qwen_gdn.kernels.triton.operands import Operands
from qwen_gdn.kernels.triton.prepare import (
    BETA,
    ERASE,
    FACTORS,
    G_HIGH,
    G_LOW,
    K_SCALE,
    Q_SCALE,
    READ,
    TAIL,
    THROUGH,
    Chunks,
    decay_matrix,
)
from qwen_gdn.kernels.triton.runtime import cdiv, launch
from qwen_gdn.kernels.triton.scan import Walks
from qwen_gdn.kernels.triton.sequences import SIZES, find_chunk

# The rows of `sums` [slots, Hv, parts, SUMS, C]. Part 0 is the chunk's own; then comes one part for each tile of K.
FROM_HERE = tl.constexpr(0)  # terms of dg that are summed from each token on
BEFORE = tl.constexpr(1)  # terms that are summed up to it; none in part 0
DBETA = tl.constexpr(2)
SUMS = tl.constexpr(3)


@triton.jit
def _within_chunk(
    q, k, do, residuals, dv, factors, squares, sums, t, live,
    HK: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr,
    WHOLE_K: tl.constexpr, BV: tl.constexpr, PARTS: tl.constexpr, L2NORM: tl.constexpr,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, DV_STRIDE: tl.constexpr,
):  # fmt: skip
    """The paths between a chunk's own tokens. Leaves SUM X B and SUM Y B + SUM B Y^T in `squares`."""
    FP32: tl.constexpr = q.dtype.element_ty == tl.float32
    below = t[:, None] > t[None, :]
    queries = load_tile(q, Q_STRIDE, t, live, tl.arange(0, WHOLE_K), K)
    keys = load_tile(k, K_STRIDE, t, live, tl.arange(0, WHOLE_K), K)
    x_sum, y_sum = tl.zeros((C, C), tl.float32), tl.zeros((C, C), tl.float32)
    for h in tl.range(HV // HK, disable_licm=True):
        row = factors + h * (FACTORS * C)
        high, beta = tl.load(row + G_HIGH * C + t), tl.load(row + BETA * C + t)
        low = tl.load(row + G_LOW * C + t) if FP32 else high
        q_scale = tl.load(row + Q_SCALE * C + t)
        x, y = tl.zeros((C, C), tl.float32), tl.zeros((C, C), tl.float32)
        for column in range(0, V, BV):
            vs = column + tl.arange(0, BV)
            r = tl.trans(load_tile(residuals + h * V, HV * V, t, live, vs, V))
            x = dot(load_tile(do + h * V, HV * V, t, live, vs, V), r, x)
            y = dot(load_tile(dv + h * V, DV_STRIDE, t, live, vs, V), r, y)
        decays = decay_matrix(high, low, FP32)
        if L2NORM:
            k_scale = tl.load(row + K_SCALE * C + t)
            decays *= k_scale[None, :]
            y *= k_scale[:, None]
        x *= decays * q_scale[:, None]
        y = tl.where(below, y * -decays, 0.0)
        x_sum += x * beta[None, :]
        y_sum += y * beta[None, :]
        paths = x * dot(queries, tl.trans(keys)) + y * dot(keys, tl.trans(keys))
        own = tl.sum(tl.where(t[:, None] == t[None, :], paths, 0.0), 1)
        paths = tl.where(below, paths, 0.0)
        later = tl.sum(paths, 0)
        part = sums + h * (PARTS * SUMS * C)
        tl.store(part + FROM_HERE * C + t, tl.sum(paths * beta[None, :], 1) - later * beta)
        tl.store(part + DBETA * C + t, own + later)
    everything = within(t, C)
    store_tile(squares, C, t, everything, t, C, x_sum)
    store_tile(squares + C * C, C, t, everything, t, C, y_sum + tl.trans(y_sum))


@triton.jit
def _through_states(
    q, k, do, residuals, dv, states, dstates, factors, squares, dq, dk, sums, t, live, tile,
    HK: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr,
    BK: tl.constexpr, BV: tl.constexpr, PARTS: tl.constexpr,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, DQ_STRIDE: tl.constexpr, DV_STRIDE: tl.constexpr,
):  # fmt: skip
    """The paths through the entering and leaving states, for one tile of K. Finishes that tile of dQ and dK."""
    ks = tile * BK + tl.arange(0, BK)
    dqueries, dkeys = tl.zeros((C, BK), tl.float32), tl.zeros((C, BK), tl.float32)
    for h in tl.range(HV // HK, disable_licm=True):
        row = factors + h * (FACTORS * C)
        read, erase = tl.load(row + READ * C + t), tl.load(row + ERASE * C + t)
        tail, beta, through = tl.load(row + TAIL * C + t), tl.load(row + BETA * C + t), tl.load(row + THROUGH * C)
        fq, fv, fr = tl.zeros((C, BK), tl.float32), tl.zeros((C, BK), tl.float32), tl.zeros((C, BK), tl.float32)
        overlap = tl.zeros((BK, BK), tl.float32)
        for column in range(0, V, BV):
            vs = column + tl.arange(0, BV)
            state = load_tile(states + h * (V * K), K, vs, within(vs, V), ks, K)
            dstate = load_tile(dstates + h * (V * K), K, vs, within(vs, V), ks, K)
            fq = dot(load_tile(do + h * V, HV * V, t, live, vs, V), state, fq)
            fv = dot(load_tile(dv + h * V, DV_STRIDE, t, live, vs, V), state, fv)
            fr = dot(load_tile(residuals + h * V, HV * V, t, live, vs, V), dstate, fr)
            # <S, dS'> as a trace. Taken elementwise, Triton 3.6 gives these tiles one buffer too few on Hopper,
            # and the next load overwrites them under a running product.
            overlap = dot(tl.trans(state), dstate, overlap)
        trace = tl.sum(tl.sum(tl.where(ks[:, None] == ks[None, :], overlap, 0.0), 1))
        dqueries += fq * read[:, None]
        dkeys += fr * (beta * tail)[:, None] + fv * erase[:, None]
        queries = load_tile(q, Q_STRIDE, t, live, ks, K).to(tl.float32)
        keys = load_tile(k, K_STRIDE, t, live, ks, K).to(tl.float32)
        from_here = read * tl.sum(fq * queries, 1) + erase * tl.sum(fv * keys, 1)
        written = tail * tl.sum(fr * keys, 1)
        part = sums + (h * PARTS + 1 + tile) * (SUMS * C)
        tl.store(part + FROM_HERE * C + t, from_here + tl.where(t == C - 1, through * trace, 0.0))
        tl.store(part + BEFORE * C + t, beta * written)
        tl.store(part + DBETA * C + t, written)
    x, y = load_tile(squares, C, t, within(t, C), t, C), load_tile(squares + C * C, C, t, within(t, C), t, C)
    q_tile, k_tile = load_tile(q, Q_STRIDE, t, live, ks, K), load_tile(k, K_STRIDE, t, live, ks, K)
    store_tile(dq, DQ_STRIDE, t, live, ks, K, dot(x, k_tile, dqueries))
    store_tile(dk, DQ_STRIDE, t, live, ks, K, dot(tl.trans(x), q_tile, dot(y, k_tile, dkeys)))


@triton.jit(do_not_specialize=SIZES)
def _chunk_grads(
    q, k, do, residuals, states, dstates, factors, squares, dq, dk, dv, sums, cu, sequences, tokens, length,
    HK: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr,
    BK: tl.constexpr, BV: tl.constexpr, WHOLE_K: tl.constexpr, PARTS: tl.constexpr, L2NORM: tl.constexpr,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr,
    DQ_STRIDE: tl.constexpr, DV_STRIDE: tl.constexpr, MODE: tl.constexpr,
):  # fmt: skip
    TILES: tl.constexpr = PARTS - 1 if MODE == 2 else 1
    program = tl.program_id(0) // TILES
    slot, key_head = program // HK, program % HK
    _, first, _, count = find_chunk(slot, cu, sequences, tokens, length, C)
    if count <= 0:
        return
    t = tl.arange(0, C)
    live = t < count
    head = key_head * (HV // HK)
    index = slot.to(tl.int64) * HV + head
    q += first * Q_STRIDE + key_head * K
    k += first * K_STRIDE + key_head * K
    dq += first * DQ_STRIDE + key_head * K
    dk += first * DQ_STRIDE + key_head * K
    do += (first * HV + head) * V
    residuals += (first * HV + head) * V
    dv += first * DV_STRIDE + head * V
    states += index * (V * K)
    dstates += index * (V * K)
    factors += index * (FACTORS * C)
    sums += index * (PARTS * SUMS * C)
    squares += program.to(tl.int64) * (2 * C * C)
    if MODE != 2:
        _within_chunk(
            q, k, do, residuals, dv, factors, squares, sums, t, live,
            HK, HV, K, V, C, WHOLE_K, BV, PARTS, L2NORM, Q_STRIDE, K_STRIDE, DV_STRIDE,
        )  # fmt: skip
    if MODE == 0:
        tl.debug_barrier()
        for tile in tl.range(PARTS - 1, disable_licm=True):
            _through_states(
                q, k, do, residuals, dv, states, dstates, factors, squares, dq, dk, sums, t, live, tile,
                HK, HV, K, V, C, BK, BV, PARTS, Q_STRIDE, K_STRIDE, DQ_STRIDE, DV_STRIDE,
            )  # fmt: skip
    if MODE == 2:
        _through_states(
            q, k, do, residuals, dv, states, dstates, factors, squares, dq, dk, sums, t, live, tl.program_id(0) % TILES,
            HK, HV, K, V, C, BK, BV, PARTS, Q_STRIDE, K_STRIDE, DQ_STRIDE, DV_STRIDE,
        )  # fmt: skip


def chunk_grads(ops: Operands, chunks: Chunks, walks: Walks, do: Tensor, dq: Tensor, dk: Tensor, dv: Tensor) -> Tensor:
    """Fills `dq` and `dk`, given `dv`; returns the gates' partial sums."""
    options, chunk, slots = dict(ops.settings.chunk_grads), ops.settings.chunk, ops.slots
    parts = 1 + cdiv(ops.layout["K"], options["BK"])
    sums = do.new_empty((slots, ops.layout["HV"], parts, SUMS.value, chunk), dtype=torch.float32)
    squares = do.new_empty((slots, ops.layout["HK"], 2, chunk, chunk))
    for mode in (1, 2) if options.pop("SPLIT", 0) else (0,):
        launch(
            _chunk_grads, slots * ops.layout["HK"] * (parts - 1 if mode == 2 else 1),
            ops.q, ops.k, do, walks.residuals, walks.states, walks.dstates, chunks.factors, squares, dq, dk, dv, sums,
            *ops.sequences, C=chunk, WHOLE_K=ops.settings.scan["BK"], PARTS=parts, L2NORM=ops.l2norm,
            DQ_STRIDE=dq.stride(1), DV_STRIDE=dv.stride(1), MODE=mode, **ops.layout, **options,
        )  # fmt: skip
    return sums
