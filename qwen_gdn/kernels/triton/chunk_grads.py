"""dQ, dK and the gates' partial sums; a program owns one (chunk, key head) and loops over its group of value heads.

    X = D * (dO R^T)      Y = -strict_lower(D * (dV R^T))       E = X * Q K^T + Y * K K^T
    Fq = c * (dO S^T)     Fv = c * (dV S^T)                     Fr = e * (R dS'^T)          B = diag(beta)

    dQ = SUM Fq + (SUM X B) K       dK = SUM (B Fr - Fv) + (SUM X B)^T Q + (SUM Y B + SUM B Y^T) K
    dbeta = colsum E + <K, Fr>      N = strict_lower(E) B
    dg_t = c_last <S, dS'> + sum_{i >= t} (<Q, Fq> - <K, Fv> + rowsum N - colsum N)_i + sum_{j < t} <K, B Fr>_j

SUM runs over the group in fp32, and <,> is a row-wise dot. This dg adds only paths that cross step t, all of which
carry its decay, so nothing cancels when the decay is strong. `gate_grads` takes the sums over tokens.

The terms of dbeta do cancel, where strong writes overwrite each other. A token with such a beta takes the equal
<dV, R> / beta instead.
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
from qwen_gdn.kernels.triton.scan import ScanResults
from qwen_gdn.kernels.triton.sequences import SIZES, find_chunk

# The rows of `sums` [slots, Hv, parts, SUMS, C]. Part 0 is the chunk's own; then comes one part for each tile of K.
FROM_HERE = tl.constexpr(0)  # terms of dg that are summed from each token on
BEFORE = tl.constexpr(1)  # terms that are summed up to it; none in part 0
DBETA = tl.constexpr(2)
SUMS = tl.constexpr(3)

STRONG_WRITE = tl.constexpr(0.5)


@triton.jit(do_not_specialize=SIZES)
def _within_chunk(
    q, k, do, residuals, dv, factors, squares, sums, cu, sequences, tokens, length,
    HK: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr,
    BK: tl.constexpr, BV: tl.constexpr, PARTS: tl.constexpr, L2NORM: tl.constexpr,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr, DV_STRIDE: tl.constexpr,
):  # fmt: skip
    """The paths between a chunk's own tokens. Leaves SUM X B and SUM Y B + SUM B Y^T in `squares`."""
    FP32: tl.constexpr = q.dtype.element_ty == tl.float32
    slot, key_head = tl.program_id(0) // HK, tl.program_id(0) % HK
    _, first, _, count = find_chunk(slot, cu, sequences, tokens, length, C)
    if count <= 0:
        return
    t, head = tl.arange(0, C), key_head * (HV // HK)
    live, below, diagonal = t < count, t[:, None] > t[None, :], t[:, None] == t[None, :]
    do += (first * HV + head) * V
    residuals += (first * HV + head) * V
    dv += first * DV_STRIDE + head * V
    factors += (slot.to(tl.int64) * HV + head) * (FACTORS * C)
    sums += (slot.to(tl.int64) * HV + head) * (PARTS * SUMS * C)
    squares += tl.program_id(0).to(tl.int64) * (2 * C * C)

    queries = load_tile(q + first * Q_STRIDE + key_head * K, Q_STRIDE, t, live, tl.arange(0, BK), K)
    keys = load_tile(k + first * K_STRIDE + key_head * K, K_STRIDE, t, live, tl.arange(0, BK), K)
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
        direct = tl.sum(tl.where(diagonal, y, 0.0), 1) / tl.maximum(beta, STRONG_WRITE)
        decays = decay_matrix(high, low, x, FP32)
        if L2NORM:
            k_scale = tl.load(row + K_SCALE * C + t)
            decays *= k_scale[None, :]
            y *= k_scale[:, None]
        x *= decays * q_scale[:, None]
        y = tl.where(below, y * -decays, 0.0)
        x_sum += x * beta[None, :]
        y_sum += y * beta[None, :]
        paths = x * dot(queries, tl.trans(keys)) + y * dot(keys, tl.trans(keys))
        own = tl.sum(tl.where(diagonal, paths, 0.0), 1)
        paths = tl.where(below, paths, 0.0)
        later = tl.sum(paths, 0)
        part = sums + h * (PARTS * SUMS * C)
        tl.store(part + FROM_HERE * C + t, tl.sum(paths * beta[None, :], 1) - later * beta)
        tl.store(part + DBETA * C + t, tl.where(beta > STRONG_WRITE, direct, own + later))
    everything = within(t, C)
    store_tile(squares, C, t, everything, t, C, x_sum)
    store_tile(squares + C * C, C, t, everything, t, C, y_sum + tl.trans(y_sum))


@triton.jit(do_not_specialize=SIZES)
def _through_states(
    q, k, do, residuals, dv, factors, squares, sums, states, dstates, dq, dk, cu, sequences, tokens, length,
    HK: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr,
    BK: tl.constexpr, BV: tl.constexpr, PARTS: tl.constexpr, DQ_STRIDE: tl.constexpr,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr, DV_STRIDE: tl.constexpr,
):  # fmt: skip
    """The paths through the entering and leaving states, for one tile of K. Finishes that tile of dQ and dK."""
    pair, tile = tl.program_id(0) // (PARTS - 1), tl.program_id(0) % (PARTS - 1)
    slot, key_head = pair // HK, pair % HK
    _, first, _, count = find_chunk(slot, cu, sequences, tokens, length, C)
    if count <= 0:
        return
    t, ks, head = tl.arange(0, C), tile * BK + tl.arange(0, BK), key_head * (HV // HK)
    live, index = t < count, slot.to(tl.int64) * HV + head
    do += (first * HV + head) * V
    residuals += (first * HV + head) * V
    dv += first * DV_STRIDE + head * V
    states += index * (V * K)
    dstates += index * (V * K)
    factors += index * (FACTORS * C)
    sums += index * (PARTS * SUMS * C)
    squares += pair.to(tl.int64) * (2 * C * C)

    q_tile = load_tile(q + first * Q_STRIDE + key_head * K, Q_STRIDE, t, live, ks, K)
    k_tile = load_tile(k + first * K_STRIDE + key_head * K, K_STRIDE, t, live, ks, K)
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
            # and the next load overwrites them under a running matmul.
            overlap = dot(tl.trans(state), dstate, overlap)
        trace = tl.sum(tl.sum(tl.where(ks[:, None] == ks[None, :], overlap, 0.0), 1))
        dqueries += fq * read[:, None]
        dkeys += fr * (beta * tail)[:, None] + fv * erase[:, None]
        queries, keys = q_tile.to(tl.float32), k_tile.to(tl.float32)
        from_here = read * tl.sum(fq * queries, 1) + erase * tl.sum(fv * keys, 1)
        written = tail * tl.sum(fr * keys, 1)
        part = sums + (h * PARTS + 1 + tile) * (SUMS * C)
        tl.store(part + FROM_HERE * C + t, from_here + tl.where(t == C - 1, through * trace, 0.0))
        tl.store(part + BEFORE * C + t, beta * written)
        tl.store(part + DBETA * C + t, tl.where(beta > STRONG_WRITE, 0.0, written))
    x, y = load_tile(squares, C, t, within(t, C), t, C), load_tile(squares + C * C, C, t, within(t, C), t, C)
    place = first * DQ_STRIDE + key_head * K
    store_tile(dq + place, DQ_STRIDE, t, live, ks, K, dot(x, k_tile, dqueries))
    store_tile(dk + place, DQ_STRIDE, t, live, ks, K, dot(tl.trans(x), q_tile, dot(y, k_tile, dkeys)))


def chunk_grads(
    ops: Operands, chunks: Chunks, scanned: ScanResults, do: Tensor, dq: Tensor, dk: Tensor, dv: Tensor
) -> Tensor:
    """Fills `dq` and `dk`, given `dv`; returns the gates' partial sums."""
    chunk, slots, key_heads = ops.settings.chunk, ops.slots, ops.layout["HK"]
    tiles = cdiv(ops.layout["K"], ops.settings.through_states["BK"])
    sums = do.new_empty((slots, ops.layout["HV"], 1 + tiles, SUMS.value, chunk), dtype=torch.float32)
    squares = do.new_empty((slots, key_heads, 2, chunk, chunk))
    tensors = (ops.q, ops.k, do, scanned.residuals, dv, chunks.factors, squares, sums)
    constants = {"C": chunk, "PARTS": 1 + tiles, "DV_STRIDE": dv.stride(1), **ops.layout}
    launch(
        _within_chunk, slots * key_heads, *tensors, *ops.sequences,
        L2NORM=ops.l2norm, **constants, **ops.settings.within_chunk,
    )  # fmt: skip
    launch(
        _through_states, slots * key_heads * tiles, *tensors, scanned.states, scanned.dstates, dq, dk, *ops.sequences,
        DQ_STRIDE=dq.stride(1), **constants, **ops.settings.through_states,
    )  # fmt: skip
    return sums
