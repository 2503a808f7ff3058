"""dQ, dK and the gates' partial sums; a program owns one (chunk, key head) and loops over its group of value heads.

    X = D * (dO U^T)      Y = -strict_lower(D * (dV U^T))       E = strict_lower(X * Q K^T + Y * K K^T)
    Fq = c * (dO S^T)     Fv = c * (dV S^T)                     Fu = e * (U dS'^T)
    dQ = SUM Fq + (SUM X) K       dK = SUM (Fu - Fv) + (SUM X)^T Q + (SUM Y + SUM Y^T) K
    dg_t = c_last <S, dS'> + sum_{i >= t} (<Q, Fq> - <K, Fv> + rowsum E - colsum E)_i + sum_{j < t} <K, Fu>_j

SUM runs over the group in fp32, and <,> is a row-wise dot. This dg adds only paths that cross step t, all of which
carry its decay, so nothing cancels when the decay is strong. `gate_grads` takes the sums over tokens.

The mixer needs only beta^2 dbeta = <dV, U>. The bare rule must be right at beta = 0 too, so it passes Z = dV / beta
and takes dbeta = <Z, V> + (<Y, K K^T> - <K, Fv>) / beta, each term formed before beta is applied.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.triton.maths import dot, load_tile, store_tile, within
from qwen_gdn.kernels.triton.operands import Operands
from qwen_gdn.kernels.triton.prepare import (
    BETA,
    FACTORS,
    G_HIGH,
    G_LOW,
    K_DECAY,
    K_SCALE,
    K_TAIL,
    Q_DECAY,
    Q_SCALE,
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
DBETA = tl.constexpr(2)  # for the mixer, in part 0 alone
SUMS = tl.constexpr(3)


@triton.jit(do_not_specialize=SIZES)
def _chunk_grads(
    q, k, v, do, updates, z, states, dstates, factors, dq, dk, dv, sums, cu, sequences, tokens, length,
    HK: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr,
    BK: tl.constexpr, BV: tl.constexpr, WHOLE_K: tl.constexpr, PARTS: tl.constexpr, L2NORM: tl.constexpr,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr,
    Z_STRIDE: tl.constexpr, DQ_STRIDE: tl.constexpr,
):  # fmt: skip
    """`z` holds Z if there is a `dv` to write, and otherwise dV itself."""
    slot, key_head = tl.program_id(0) // HK, tl.program_id(0) % HK
    _, first, _, count = find_chunk(slot, cu, sequences, tokens, length, C)
    if count <= 0:
        return
    DTYPE: tl.constexpr = q.dtype.element_ty
    GROUP: tl.constexpr = HV // HK
    t = tl.arange(0, C)
    live = t < count
    below = t[:, None] > t[None, :]
    head = key_head * GROUP
    index = slot.to(tl.int64) * HV + head
    q += first * Q_STRIDE + key_head * K
    k += first * K_STRIDE + key_head * K
    do += (first * HV + head) * V
    updates += (first * HV + head) * V
    z += first * Z_STRIDE + head * V
    factors += index * (FACTORS * C)
    sums += index * (PARTS * SUMS * C)

    # Paths within the chunk.
    all_queries = load_tile(q, Q_STRIDE, t, live, tl.arange(0, WHOLE_K), K)
    all_keys = load_tile(k, K_STRIDE, t, live, tl.arange(0, WHOLE_K), K)
    x_sum, y_sum = tl.zeros((C, C), tl.float32), tl.zeros((C, C), tl.float32)
    for h in range(GROUP):
        row = factors + h * (FACTORS * C)
        high = tl.load(row + G_HIGH * C + t)
        low = tl.load(row + G_LOW * C + t) if DTYPE == tl.float32 else high
        q_scale = tl.load(row + Q_SCALE * C + t)
        x, y = tl.zeros((C, C), tl.float32), tl.zeros((C, C), tl.float32)
        for column in range(0, V, BV):
            vs = column + tl.arange(0, BV)
            u = tl.trans(load_tile(updates + h * V, HV * V, t, live, vs, V))
            x = dot(load_tile(do + h * V, HV * V, t, live, vs, V), u, x)
            y = dot(load_tile(z + h * V, Z_STRIDE, t, live, vs, V), u, y)
        if dv is None:
            dbeta = tl.sum(tl.where(t[:, None] == t[None, :], y, 0.0), 1)
        decays = decay_matrix(high, low, DTYPE == tl.float32)
        if L2NORM:
            k_scale = tl.load(row + K_SCALE * C + t)
            decays *= k_scale[None, :]
            y *= k_scale[:, None]
        x *= decays * q_scale[:, None]
        y = tl.where(below, y * -decays, 0.0)
        crossing = y * dot(all_keys, tl.trans(all_keys))
        if dv is not None:
            beta = tl.load(row + BETA * C + t)[:, None]
            dbeta = tl.sum(crossing, 1)
            crossing *= beta
            y *= beta
        x_sum += x
        y_sum += y
        crossing += tl.where(below, x * dot(all_queries, tl.trans(all_keys)), 0.0)
        part = sums + h * (PARTS * SUMS * C)
        tl.store(part + FROM_HERE * C + t, tl.sum(crossing, 1) - tl.sum(crossing, 0))
        if dv is not None:
            vs = tl.arange(0, BV)
            direct = tl.zeros((C, BV), tl.float32)
            for column in range(0, V, BV):
                tile = load_tile(z + h * V, Z_STRIDE, t, live, column + vs, V).to(tl.float32)
                values = load_tile(v + first * V_STRIDE + (head + h) * V, V_STRIDE, t, live, column + vs, V)
                direct += tile * values.to(tl.float32)
                store_tile(dv + (first * HV + head + h) * V, HV * V, t, live, column + vs, V, tile * beta)
            dbeta += tl.sum(direct, 1)
        tl.store(part + DBETA * C + t, dbeta)
    x_both = x_sum.to(DTYPE)
    y_both = (y_sum + tl.trans(y_sum)).to(DTYPE)

    # Paths through the states, a tile of K at a time.
    for tile_index in range(PARTS - 1):
        ks = tile_index * BK + tl.arange(0, BK)
        queries = load_tile(q, Q_STRIDE, t, live, ks, K)
        keys = load_tile(k, K_STRIDE, t, live, ks, K)
        dqueries = dot(x_both, keys)
        dkeys = dot(tl.trans(x_both), queries, dot(y_both, keys))
        for h in range(GROUP):
            row = factors + h * (FACTORS * C)
            q_decay, k_decay = tl.load(row + Q_DECAY * C + t), tl.load(row + K_DECAY * C + t)
            k_tail, through = tl.load(row + K_TAIL * C + t), tl.load(row + THROUGH * C)
            fq, fv, fu = tl.zeros((C, BK), tl.float32), tl.zeros((C, BK), tl.float32), tl.zeros((C, BK), tl.float32)
            overlap = tl.zeros((BV,), tl.float32)
            for column in range(0, V, BV):
                vs = column + tl.arange(0, BV)
                state = load_tile(states + (index + h) * (V * K), K, vs, within(vs, V), ks, K)
                dstate = load_tile(dstates + (index + h) * (V * K), K, vs, within(vs, V), ks, K)
                fq = dot(load_tile(do + h * V, HV * V, t, live, vs, V), state, fq)
                fv = dot(load_tile(z + h * V, Z_STRIDE, t, live, vs, V), state, fv)
                fu = dot(load_tile(updates + h * V, HV * V, t, live, vs, V), dstate, fu)
                overlap += tl.sum(state.to(tl.float32) * dstate.to(tl.float32), 1)
            part = sums + (h * PARTS + 1 + tile_index) * (SUMS * C)
            erased = tl.sum(fv * keys.to(tl.float32), 1)
            if dv is not None:
                tl.store(part + DBETA * C + t, -k_decay * erased)
                k_decay *= tl.load(row + BETA * C + t)
            from_here = q_decay * tl.sum(fq * queries.to(tl.float32), 1) - k_decay * erased
            tl.store(part + FROM_HERE * C + t, from_here + tl.where(t == C - 1, through * tl.sum(overlap), 0.0))
            tl.store(part + BEFORE * C + t, k_tail * tl.sum(fu * keys.to(tl.float32), 1))
            dqueries += fq * q_decay[:, None]
            dkeys += fu * k_tail[:, None] - fv * k_decay[:, None]
        store_tile(dq + first * DQ_STRIDE + key_head * K, DQ_STRIDE, t, live, ks, K, dqueries)
        store_tile(dk + first * DQ_STRIDE + key_head * K, DQ_STRIDE, t, live, ks, K, dkeys)


def chunk_grads(
    ops: Operands, chunks: Chunks, walks: Walks, do: Tensor, z: Tensor, dq: Tensor, dk: Tensor, dv: Tensor | None
) -> Tensor:
    """Fills `dq`, `dk` and, if given, `dv`; returns the gates' partial sums."""
    options, chunk, slots = ops.settings.chunk_grads, ops.settings.chunk, ops.slots
    parts = 1 + cdiv(ops.layout["K"], options["BK"])
    sums = do.new_empty((slots, ops.layout["HV"], parts, SUMS.value, chunk), dtype=torch.float32)
    launch(
        _chunk_grads, slots * ops.layout["HK"],
        ops.q, ops.k, ops.v, do, walks.updates, z, walks.states, walks.dstates, chunks.factors, dq, dk, dv, sums,
        *ops.sequences, C=chunk, WHOLE_K=ops.settings.scan["BK"], PARTS=parts, L2NORM=ops.l2norm,
        Z_STRIDE=z.stride(1), DQ_STRIDE=dq.stride(1), **ops.layout, **options,
    )  # fmt: skip
    return sums
