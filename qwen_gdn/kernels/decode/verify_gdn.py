"""The gated delta rule, with its gates and norms, of several consecutive tokens a row. It changes no state in memory.

A program holds one head's state in registers, as tiles of BK rows, and takes it through the tokens as `gdn.py` does. It
records each token's k and u and the summed log decay G, from which `commit.py` advances the state in memory.

A tile is [GROUPS, BK, BV], so that each warp owns BV whole columns of the state. The sums over K then stay within a
warp, and the loop over the tokens needs no barrier.
"""

# Tuples grow in unrolled loops, and Triton takes no annotation for that.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels import descriptors
from qwen_gdn.kernels.decode.pdl import await_inputs, enter, pdl_options
from qwen_gdn.kernels.decode.tiles import verify_tiles
from qwen_gdn.kernels.descriptors import TokenMetadata
from qwen_gdn.kernels.triton.maths import L2_EPS, gates, sigmoid, within
from qwen_gdn.kernels.triton.runtime import launch, padded

TAIL = tl.constexpr(descriptors.RECORD_TAIL)


@triton.jit
def _flat_tile(GROUPS: tl.constexpr, ROWS: tl.constexpr, BV: tl.constexpr):
    """The row and the column of each element. Only a flat access gets the same layout in every version of Triton."""
    index = tl.arange(0, GROUPS * ROWS * BV)
    return index // BV % ROWS, index // (ROWS * BV) * BV + index % BV


@triton.jit(do_not_specialize=["width"])
def _verify(
    projected, states, A_log, dt_bias, norm_weight, eps, slots, counts, updates, out, width,
    HK: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BW: tl.constexpr, BK: tl.constexpr,
    GROUPS: tl.constexpr, BV: tl.constexpr, BC: tl.constexpr, RELEASE: tl.constexpr,
):  # fmt: skip
    enter(RELEASE)
    N: tl.constexpr = 2 * HK * K + 2 * HV * V + 2 * HV  # q, k, v, z, a, b
    row, head = tl.program_id(0) // HV, tl.program_id(0) % HV
    slot, count = tl.load(slots + row).to(tl.int64), tl.load(counts + row)
    if (count == 0) | (slot < 0):
        await_inputs(RELEASE)
        return
    ks, ts = tl.arange(0, BK)[None, :, None], tl.arange(0, BW)[None, :, None]
    state_rows, state_columns = _flat_tile(GROUPS, BK, BV)
    tokens, vs = _flat_tile(GROUPS, BW, BV)
    v_mask, real = (tokens < count) & within(vs, V, GROUPS * BV), ts < count
    states += (slot * HV + head) * (K * V) + (state_rows * V + state_columns)
    tiles = ()
    for first in tl.static_range(0, K, BK):
        inside = within(first + state_rows, K, BK) & within(state_columns, V, GROUPS * BV)
        tiles += (tl.reshape(tl.load(states + first * V, mask=inside, other=0.0), (GROUPS, BK, BV)),)
    rate, bias = tl.load(A_log + head), tl.load(dt_bias + head)
    weight = tl.load(norm_weight + vs, mask=v_mask, other=0.0).to(tl.float32)
    await_inputs(RELEASE)

    columns, projected = tl.arange(0, BC)[None, None, :], projected + row * width * N
    k_mask = real & within(columns, K, BC)
    queries, keys = projected + head // (HV // HK) * K, projected + (HK + head // (HV // HK)) * K
    values, gate_inputs = (
        projected + 2 * HK * K + head * V + (tokens * N + vs),
        projected + (N - 2 * HV + head) + ts * N,
    )
    q = tl.load(queries + ts * N + columns, mask=k_mask, other=0.0)
    k = tl.load(keys + ts * N + columns, mask=k_mask, other=0.0)
    v = tl.reshape(tl.load(values, mask=v_mask, other=0.0), (GROUPS, BW, BV))
    z = tl.load(values + HV * V, mask=v_mask, other=0.0)
    a, b = tl.load(gate_inputs, mask=real, other=0.0), tl.load(gate_inputs + HV, mask=real, other=0.0)
    g, beta = gates(a, b, rate, bias, 1.0)
    q_scale = tl.rsqrt((tl.sum(q * q, 2, keep_dims=True) + L2_EPS) * K)
    k_scale = tl.rsqrt(tl.sum(k * k, 2, keep_dims=True) + L2_EPS)
    decays, overlaps = tl.exp(g), tl.sum(q * k, 2, keep_dims=True)
    v, erasure_scale = v * (beta * k_scale), beta * decays * k_scale * k_scale
    RECORD: tl.constexpr = K + V + TAIL
    updates += (row * width * HV + head) * RECORD
    tl.store(updates + ts * (HV * RECORD) + columns, k, mask=k_mask)

    outputs, summed = tl.zeros((GROUPS, BW, BV), tl.float32), tl.zeros((1, BW, 1), tl.float32)
    for t in range(count):
        reads, erasures, key_tiles = tl.zeros((GROUPS, BK, BV), tl.float32), tl.zeros((GROUPS, BK, BV), tl.float32), ()
        for index in tl.static_range(len(tiles)):
            places, mask = t * N + index * BK + ks, within(index * BK + ks, K, BK)
            key_tiles += (tl.load(keys + places, mask=mask, other=0.0),)
            reads += tiles[index] * tl.load(queries + places, mask=mask, other=0.0)
            erasures += tiles[index] * key_tiles[index]
        log_decay, _ = gates(tl.load(projected + t * N + (N - 2 * HV + head)), bias, rate, bias, 1.0)
        read, erased = tl.sum(reads, 1, keep_dims=True), tl.sum(erasures, 1, keep_dims=True)
        written = tl.sum(tl.where(ts == t, v - erasure_scale * erased, 0.0), 1, keep_dims=True)
        outputs, v = tl.where(ts == t, decays * read + overlaps * written, outputs), tl.where(ts == t, written, v)
        summed, advanced = summed + tl.where(ts >= t, log_decay, 0.0), ()
        for index in tl.static_range(len(tiles)):
            advanced += (tl.exp(log_decay) * tiles[index] + key_tiles[index] * written,)
        tiles = advanced

    tl.store(updates + K + (tokens * (HV * RECORD) + vs), tl.reshape(v, vs.shape), mask=v_mask)  # by now u / |k|
    tl.store(updates + ts * (HV * RECORD) + K + V, summed, mask=real)
    outputs *= q_scale
    squares = tl.sum(tl.sum(outputs * outputs, 2, keep_dims=True), 0, keep_dims=True)
    gated = tl.reshape(outputs * tl.rsqrt(squares * (1.0 / V) + eps), vs.shape) * weight * z * sigmoid(z)
    tl.store(out + ((row * width + tokens) * HV + head) * V + vs, gated.to(out.dtype.element_ty), mask=v_mask)


def verify(
    projected: Tensor, states: Tensor, A_log: Tensor, dt_bias: Tensor, norm_weight: Tensor, eps: float, slots: Tensor,
    tokens: TokenMetadata, updates: Tensor, out: Tensor,
) -> None:  # fmt: skip
    """Fills `out` [tokens, Hv V] and one layer's `Records.updates`. q, k and v in `projected` are convolved."""
    rows, (_, heads, key_dim, value_dim) = len(slots), states.shape
    launch(
        _verify, rows * heads,
        projected, states, A_log, dt_bias, norm_weight, eps, slots, tokens.counts, updates, out, tokens.width,
        HK=(projected.shape[1] - 2 * heads * (value_dim + 1)) // (2 * key_dim), HV=heads, K=key_dim, V=value_dim,
        BW=max(padded(tokens.width), 8), BC=padded(key_dim),
        **verify_tiles(states.device, rows * heads, key_dim, value_dim),
        **pdl_options(out, "start" if rows == 1 else "end"),
    )  # fmt: skip
