"""Launches the token-by-token kernels: the recurrent rule, the mixer's one-token step, and the pool's two ops."""

from torch import Tensor

from qwen_gdn import env
from qwen_gdn.kernels.sm70.operands import (
    Fields,
    Operands,
    dense,
    floats,
    gates_of,
    integers,
    is_aligned,
    mixed_operands,
    operands_of,
    sequences_of,
)
from qwen_gdn.kernels.sm70.padding import zero_padding_
from qwen_gdn.kernels.sm70.runtime import launch
from qwen_gdn.kernels.sm70.support import HEAD_SIZE
from qwen_gdn.kernels.spec import RuleArgs, absent

_GROUPS_PER_HEAD = HEAD_SIZE // 8
_DEFAULT_GROUPS = 4  # the best or close to it on an H100, from one token to 8 x 4,096


def column_groups() -> int:
    """The warps in a block, each of which takes eight value columns. The results do not depend on it."""
    if chosen := env.read(env.SM70_COLUMN_GROUPS):
        if chosen not in ("1", "2", "4", "8"):
            raise ValueError(f"{env.SM70_COLUMN_GROUPS} is {chosen!r}, but must be unset, 1, 2, 4 or 8.")
        return int(chosen)
    return _DEFAULT_GROUPS


def _states(states: Tensor | None, v_first: bool) -> Fields:
    """`States`, from a tensor whose slots are dense."""
    if states is None:
        return *floats(None), 0, v_first, False
    return *floats(states, states.stride(0)), states.shape[0], v_first, is_aligned(states, states.stride(0))


def _launch(kernel: str, ops: Operands, l2norm: bool, o: Tensor, *rest: object) -> None:
    groups = column_groups()
    launch(
        kernel, ops.like, ops.sequences.total * ops.value_heads * (_GROUPS_PER_HEAD // groups), 32 * groups,
        *ops.layout, *ops.q, *ops.k, *ops.v, *ops.gates, ops.scale, l2norm, *ops.values(o), *rest,
    )  # fmt: skip


def recur(
    ops: Operands, o: Tensor, initial: Tensor | None, final: bool, l2norm: bool = False, v_first: bool = False
) -> Tensor | None:
    """Fills the dense `o`, and returns the final state if it is wanted. With `v_first` states are [N, Hv, V, K]."""
    state = ops.new_state() if final else None
    initial = None if initial is None else initial.contiguous()
    _launch("recurrent", ops, l2norm, o, *_states(initial, v_first), *_states(state, v_first), *integers(None))
    return state


def recurrent_rule(args: RuleArgs) -> list[Tensor]:
    """See `spec`. A state that is a transposed view keeps its layout, so neither end needs a copy."""
    o, initial, v_first = args.v.new_empty(args.v.shape), args.initial_state, False
    if initial is not None and initial.mT.is_contiguous():
        initial, v_first = initial.mT, True
    ops = operands_of(args.q, args.k, args.v, gates_of(args.g, args.beta), args.cu_seqlens, args.scale)
    state = recur(ops, o, initial, args.output_final_state, args.l2norm, v_first)
    zero_padding_(ops.sequences, o)
    return [o, absent(o) if state is None else state.mT if v_first else state]


def _decode(kernel: str, ops: Operands, l2norm: bool, output: Tensor, *rest: object) -> None:
    o = dense(output)
    _launch(kernel, ops, l2norm, o, *rest)
    if o is not output:
        output.copy_(o)


def decode_pool(
    mixed_qkv: Tensor, a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor,
    state: Tensor, state_indices: Tensor, output: Tensor, scale: float, l2norm: bool,
) -> None:  # fmt: skip
    """See `spec`."""
    sequences, pool = sequences_of(mixed_qkv.shape[0], 1, None), _states(state, True)
    ops = mixed_operands(mixed_qkv, state.shape[1], gates_of(a, b, A_log, dt_bias), sequences, scale)
    _decode("recurrent", ops, l2norm, output, *pool, *pool, *integers(state_indices))


def decode_tree(
    mixed_qkv: Tensor, a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor,
    state: Tensor, state_indices: Tensor, output: Tensor,
    parent_ids: Tensor, num_accepted_tokens: Tensor, cu_seqlens: Tensor, scale: float, l2norm: bool,
) -> None:  # fmt: skip
    """See `spec`."""
    sequences = sequences_of(1, mixed_qkv.shape[0], cu_seqlens)
    ops = mixed_operands(mixed_qkv, state.shape[1], gates_of(a, b, A_log, dt_bias), sequences, scale)
    tree = (*integers(state_indices), *integers(parent_ids), *integers(num_accepted_tokens), parent_ids.shape[1])
    _decode("tree", ops, l2norm, output, *_states(state, True), *tree)
