"""One token of the gated delta rule, with its L2 norm, gates and gated norm; a program updates one head's state.

u = beta (v - exp(g) S^T k)        o = exp(g) S^T q + <q, k> u        S' = exp(g) S + k u^T

The state is a tuple of tiles of BK rows. They differ by constant offsets, so one address serves all of them, which
leaves registers for a second program on an SM.
"""

# Tuples grow in unrolled loops, and Triton takes no annotation for that.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.decode.lora import load_down, partial_lora, store_partial_low
from qwen_gdn.kernels.decode.pdl import await_inputs, enter, pdl_options
from qwen_gdn.kernels.decode.tiles import state_tiles
from qwen_gdn.kernels.descriptors import RowMetadata, Weight
from qwen_gdn.kernels.launch import gpu_info
from qwen_gdn.kernels.triton.maths import L2_EPS, gates, sigmoid, within
from qwen_gdn.kernels.triton.runtime import launch, padded


@triton.jit
def _advance(
    projected, states, A_log, dt_bias, norm_weight, eps, slots, active, out, down, lora_scale, low,
    HK: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    BC: tl.constexpr, R: tl.constexpr, BR: tl.constexpr, RELEASE: tl.constexpr,
):  # fmt: skip
    enter(RELEASE)
    row, head = tl.program_id(0) // HV, tl.program_id(0) % HV
    slot = tl.load(slots + row)
    if (tl.load(active + row) == 0) | (slot < 0):  # testing both has the two loads issued together
        await_inputs(RELEASE)
        return
    ks, vs, columns = tl.arange(0, BK), tl.arange(0, BV)[None, :], tl.arange(0, BC)
    v_mask = within(tl.arange(0, BV), V)[None, :]
    states += (slot.to(tl.int64) * HV + head) * (K * V) + (ks[:, None] * V + vs)
    tiles = ()
    for first in tl.static_range(0, K, BK):
        mask = within(first + ks, K)[:, None] & v_mask
        tiles += (tl.load(states + first * V, mask=mask, other=0.0, eviction_policy="evict_first"),)
    rate, bias = tl.load(A_log + head), tl.load(dt_bias + head)
    weight = tl.load(norm_weight + vs, mask=v_mask, other=0.0).to(tl.float32)
    if down is not None:
        down_tile = load_down(down, head * V + vs, v_mask, HV * V, R, BR)
    await_inputs(RELEASE)

    projected += row * (2 * HK * K + 2 * HV * V + 2 * HV)  # q, k, v, z, a, b
    queries, keys = projected + head // (HV // HK) * K, projected + (HK + head // (HV // HK)) * K
    q, k = tl.load(queries + columns, mask=columns < K, other=0.0), tl.load(keys + columns, mask=columns < K, other=0.0)
    projected += 2 * HK * K
    v = tl.load(projected + head * V + vs, mask=v_mask, other=0.0)
    z = tl.load(projected + (HV + head) * V + vs, mask=v_mask, other=0.0)
    projected += 2 * HV * V
    a, b = tl.load(projected + head), tl.load(projected + HV + head)
    reads, erasures, key_tiles = tl.zeros((BK, BV), tl.float32), tl.zeros((BK, BV), tl.float32), ()
    for index in tl.static_range(len(tiles)):
        mask = within(index * BK + ks, K)[:, None]
        key_tiles += (tl.load(keys + ks[:, None] + index * BK, mask=mask, other=0.0),)
        reads += tiles[index] * tl.load(queries + ks[:, None] + index * BK, mask=mask, other=0.0)
        erasures += tiles[index] * key_tiles[index]

    g, beta = gates(a, b, rate, bias, 1.0)
    q_scale, k_scale = tl.rsqrt((tl.sum(q * q) + L2_EPS) * K), tl.rsqrt(tl.sum(k * k) + L2_EPS)
    decay = tl.exp(g)
    read, erased = tl.sum(reads, 0, keep_dims=True), tl.sum(erasures, 0, keep_dims=True)
    written = (beta * k_scale) * (v - (decay * k_scale) * erased)
    o = q_scale * (decay * read + tl.sum(q * k) * written)
    o *= tl.rsqrt(tl.sum(o * o) * (1.0 / V) + eps) * weight * z * sigmoid(z)
    tl.store(out + tl.program_id(0) * V + vs, o.to(out.dtype.element_ty), mask=v_mask)
    if down is not None:
        store_partial_low(low, down_tile, o, lora_scale, R)
    for index in tl.static_range(len(tiles)):
        mask, state = within(index * BK + ks, K)[:, None] & v_mask, decay * tiles[index] + key_tiles[index] * written
        tl.store(states + index * BK * V, state, mask=mask, eviction_policy="evict_first")


def advance(
    projected: Tensor, states: Tensor, A_log: Tensor, dt_bias: Tensor, norm_weight: Tensor, eps: float,
    metadata: RowMetadata, following: Weight, low: Tensor, out: Tensor,
) -> int:  # fmt: skip
    """Advances `states` [slots, Hv, K, V] and fills `out` [rows, Hv V]. q, k and v in `projected` are convolved.

    `following` is the output projection. Returns the number of parts for `project_onto`, as `PartialLora` explains.
    """
    rows, (_, heads, key_dim, value_dim) = len(out), states.shape
    key_heads = (projected.shape[1] - 2 * heads * (value_dim + 1)) // (2 * key_dim)
    tiles = state_tiles(key_dim, value_dim)
    lora = partial_lora(following, low, rows, heads)
    launch(
        _advance, rows * heads,
        projected, states, A_log, dt_bias, norm_weight, eps, metadata.slots, metadata.active, out, *lora.arguments,
        HK=key_heads, HV=heads, K=key_dim, V=value_dim, BC=padded(key_dim), **tiles, **lora.constants,
        **pdl_options(out, "start" if rows * heads <= gpu_info(out.device).processors else "end"),
    )  # fmt: skip
    return lora.parts
