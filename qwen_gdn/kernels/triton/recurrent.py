"""The gated delta rule a token at a time, in fp32; a program owns one (sequence, value head, V tile).

    S <- exp(g) S;    u = beta (v - S^T k);    S <- S + k u^T;    o = scale S^T q

It serves the recurrent rule, the mixer's one-token step and the slot pool, whose states it updates in place. In a draft
tree each token reads its parent's slot and writes its own.
"""

import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.spec import RuleArgs
from qwen_gdn.kernels.triton.maths import L2_EPS, gates, within
from qwen_gdn.kernels.triton.operands import Operands, gates_of, mixed_operands, operands_of
from qwen_gdn.kernels.triton.padding import zero_padding_
from qwen_gdn.kernels.triton.runtime import cdiv, launch
from qwen_gdn.kernels.triton.sequences import SIZES, find_sequence, sequences_of

_POOL = ["slots", "pool_size", "parents", "accepted", "width"]


@triton.jit(do_not_specialize=["decay", "write", "A_log", "dt_bias", "has_initial", "wants_final", *_POOL, *SIZES])
def _recurrent(
    q, k, v, decay, write, A_log, dt_bias, beta_scale, scale, o, initial, has_initial, final, wants_final,
    slots, pool_size, slot_stride, parents, accepted, width, cu, sequences, tokens, length,
    HK: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr,
    DECAY_STRIDE: tl.constexpr, WRITE_STRIDE: tl.constexpr, L2NORM: tl.constexpr, V_FIRST: tl.constexpr,
):  # fmt: skip
    TILES: tl.constexpr = (V + BV - 1) // BV
    n, head = tl.program_id(0) // (TILES * HV), tl.program_id(0) // TILES % HV
    ks, vs = tl.arange(0, BK), tl.program_id(0) % TILES * BV + tl.arange(0, BV)
    start, count, _ = find_sequence(n, cu, tokens, length, 1)
    k_exists, v_exists = within(ks, K)[:, None], within(vs, V)[None, :]
    ks, vs = ks[:, None], vs[None, :]

    slot = n.to(tl.int64)
    exists = k_exists & v_exists
    if parents is not None:
        count = tl.minimum(count, width)
    elif slots is not None:
        slot = tl.load(slots + n).to(tl.int64)
        in_pool = (slot >= 0) & (slot < pool_size)
        exists &= in_pool
    within_slot = head * (K * V) + (vs * K + ks if V_FIRST else ks * V + vs)
    entries = slot * slot_stride + within_slot
    state = tl.load(initial + entries, mask=exists & (has_initial != 0), other=0.0).to(tl.float32)

    key_columns = head // (HV // HK) * K + ks
    for i in range(count):
        token = start + i
        if parents is not None:
            tree = n.to(tl.int64) * width
            column = tl.where(i == 0, tl.load(accepted + n).to(tl.int64) - 1, tl.load(parents + tree + i))
            source = tl.load(slots + tree + tl.minimum(tl.maximum(column, 0), width - 1)).to(tl.int64)
            known = exists & (source >= 0) & (source < pool_size)
            state = tl.load(final + source * slot_stride + within_slot, mask=known, other=0.0).to(tl.float32)
        query = tl.load(q + token * Q_STRIDE + key_columns, mask=k_exists, other=0.0).to(tl.float32)
        key = tl.load(k + token * K_STRIDE + key_columns, mask=k_exists, other=0.0).to(tl.float32)
        value = tl.load(v + token * V_STRIDE + head * V + vs, mask=v_exists, other=0.0).to(tl.float32)
        g = tl.load(decay + token * DECAY_STRIDE + head).to(tl.float32)
        beta = tl.load(write + token * WRITE_STRIDE + head).to(tl.float32)
        if A_log is not None:
            g, beta = gates(g, beta, tl.load(A_log + head), tl.load(dt_bias + head), beta_scale)
        if L2NORM:
            query *= tl.rsqrt(tl.sum(query * query) + L2_EPS)
            key *= tl.rsqrt(tl.sum(key * key) + L2_EPS)
        state *= tl.exp(g)
        state += key * (beta * (value - tl.sum(state * key, 0, keep_dims=True)))
        out = tl.sum(state * query, 0, keep_dims=True) * scale
        if parents is not None:
            target = tl.load(slots + tree + i).to(tl.int64)
            kept = exists & (target >= 0) & (target < pool_size)
            tl.store(final + target * slot_stride + within_slot, state.to(final.dtype.element_ty), mask=kept)
            tl.debug_barrier()  # another thread may load what this one stored
        elif slots is not None:
            out = tl.where(in_pool, out, 0.0)
        tl.store(o + (token * HV + head) * V + vs, out.to(o.dtype.element_ty), mask=v_exists)
    tl.store(final + entries, state.to(final.dtype.element_ty), mask=exists & (wants_final != 0))


def _run(
    ops: Operands, o: Tensor, initial: Tensor | None, final: Tensor, slots: Tensor | None, v_first: bool,
    tree: tuple[Tensor | None, Tensor | None, int] = (None, None, 0),
) -> None:  # fmt: skip
    heads, size = ops.layout["HV"], ops.layout["K"] * ops.layout["V"]
    launch(
        _recurrent, ops.sequences.sequences * heads * cdiv(ops.layout["V"], ops.settings.recurrent["BV"]),
        ops.q, ops.k, ops.v, *ops.gates.arguments, ops.scale, o,
        final if initial is None else initial, int(initial is not None),
        final, int(final.ndim == 4 and tree[0] is None),
        slots, final.shape[0], heads * size if slots is None else final.stride(0), *tree, *ops.sequences,
        L2NORM=ops.l2norm, V_FIRST=v_first, **ops.layout, **ops.gates.strides, **ops.settings.recurrent,
    )  # fmt: skip


def recur(ops: Operands, initial: Tensor | None, final: bool, v_first: bool = False) -> tuple[Tensor, Tensor]:
    """(o, the final state or an absent tensor). With `v_first`, both states lie in memory as [N, Hv, V, K]."""
    o, state = ops.new_values(), ops.new_state(final)
    if v_first and final:
        state = state.view(*state.shape[:2], state.shape[3], state.shape[2]).mT
    _run(ops, o, initial if v_first or initial is None else initial.contiguous(), state, None, v_first)
    return o, state


def recurrent_rule(args: RuleArgs) -> list[Tensor]:
    """See `spec`. A state that is a transposed view keeps its layout, so neither end needs a copy."""
    gates, sequences, initial = gates_of(args.g, args.beta), sequences_of(args.v, args.cu_seqlens), args.initial_state
    ops = operands_of(args.q, args.k, args.v, gates, sequences, args.scale, args.l2norm)
    o, state = recur(ops, initial, args.output_final_state, initial is not None and initial.mT.is_contiguous())
    zero_padding_(sequences, o)
    return [o, state]


def decode_pool(
    mixed_qkv: Tensor, a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor,
    state: Tensor, state_indices: Tensor, output: Tensor, scale: float, l2norm: bool,
) -> None:  # fmt: skip
    """See `spec`."""
    mixed = mixed_qkv.unsqueeze(0)
    heads, value_dim, key_dim = map(int, state.shape[1:])
    sequences = sequences_of(mixed_qkv.unsqueeze(1), None)
    ops = mixed_operands(mixed, heads, key_dim, value_dim, gates_of(a, b, A_log, dt_bias), sequences, scale, l2norm)
    o = output if output.is_contiguous() else output.new_empty(output.shape)
    _run(ops, o, state, state, state_indices.contiguous(), v_first=True)
    if o is not output:
        output.copy_(o)


def decode_tree(
    mixed_qkv: Tensor, a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor,
    state: Tensor, state_indices: Tensor, output: Tensor,
    parent_ids: Tensor, num_accepted_tokens: Tensor, cu_seqlens: Tensor, scale: float, l2norm: bool,
) -> None:  # fmt: skip
    """See `spec`."""
    mixed = mixed_qkv.unsqueeze(0)
    heads, value_dim, key_dim = map(int, state.shape[1:])
    sequences = sequences_of(mixed, cu_seqlens)
    ops = mixed_operands(mixed, heads, key_dim, value_dim, gates_of(a, b, A_log, dt_bias), sequences, scale, l2norm)
    o, tree = output.contiguous(), (parent_ids.contiguous(), num_accepted_tokens.contiguous(), parent_ids.shape[1])
    _run(ops, o, None, state, state_indices.contiguous(), True, tree)
    if o is not output:
        output.copy_(o)
