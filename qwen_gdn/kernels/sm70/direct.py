"""The direct entry points, under the names that V100 serving code calls. They are for inference, and compute in fp32.

All tensors are on one NVIDIA GPU and are contiguous, and heads have 128 columns. "Float" is fp16, bf16 or fp32.
"""

import torch
from torch import Tensor

from qwen_gdn.kernels.sm70 import recurrent, support
from qwen_gdn.kernels.sm70.operands import dense, gates_of, operands_of
from qwen_gdn.kernels.sm70.padding import zero_padding_
from qwen_gdn.kernels.sm70.support import HEAD_SIZE
from qwen_gdn.kernels.spec import KERNEL_DTYPES

_INT32 = (torch.int32,)


class _Checker:
    """Holds tensors to the device of the first one. In a shape, a letter stands for any size."""

    def __init__(self, name: str, first: Tensor) -> None:
        self.device = first.device if isinstance(first, Tensor) else None
        if self.device is not None and (reason := support.unusable(self.device)):
            raise ValueError(f"{name} is on {self.device}, where the sm70 backend cannot run: {reason}.")

    def __call__(
        self, name: str, tensor: Tensor, shape: tuple[int | str, ...],
        dtypes: tuple[torch.dtype, ...] = KERNEL_DTYPES, spaced_rows: bool = False,
    ) -> torch.Size:  # fmt: skip
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{name} is a {type(tensor).__name__}, but must be a tensor.")
        sizes = tensor.shape
        if len(sizes) != len(shape) or any(want != got for want, got in zip(shape, sizes) if type(want) is int):  # noqa: B905
            raise ValueError(f"{name} has shape {list(sizes)}, but must be [{', '.join(map(str, shape))}].")
        if tensor.dtype not in dtypes:
            raise ValueError(f"{name} has dtype {tensor.dtype}, but must be cast to {' or '.join(map(str, dtypes))}.")
        if tensor.device != self.device:
            raise ValueError(f"{name} is on {tensor.device}, but must be on {self.device}.")
        if not tensor.is_contiguous():
            if not spaced_rows:
                raise ValueError(f"{name} has strides {list(tensor.stride())}, but must be contiguous.")
            if not tensor[0].is_contiguous() or tensor.stride(0) < tensor[0].numel():
                raise ValueError(f"{name} has strides {list(tensor.stride())}, but its rows must be dense and apart.")
        return sizes


def _check_heads(key_heads: int, value_heads: int) -> None:
    if key_heads < 1 or value_heads < 1 or value_heads % key_heads:
        raise ValueError(f"There are {value_heads} value heads, but must be a multiple of the {key_heads} q heads.")


def _checked_scale(scale: float | None) -> float:
    if scale is not None and (isinstance(scale, bool) or not isinstance(scale, (int, float))):
        raise ValueError(f"scale is a {type(scale).__name__}, but must be a Python number, or None for 128 ** -0.5.")
    return HEAD_SIZE**-0.5 if scale is None else float(scale)


def _checked_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, rows: int | str) -> _Checker:
    check = _Checker("q", q)
    B, T, Hq, _ = check("q", q, (rows, "T", "Hq", HEAD_SIZE))
    check("k", k, (B, T, Hq, HEAD_SIZE), (q.dtype,))
    Hv = check("v", v, (B, T, "Hv", HEAD_SIZE), (q.dtype,))[2]
    _check_heads(Hq, Hv)
    check("g", g, (B, T, Hv))
    check("beta", beta, (B, T, Hv))
    return check


def _check_decode(
    mixed_qkv: Tensor, a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor, state: Tensor, output: Tensor
) -> _Checker:
    check = _Checker("mixed_qkv", mixed_qkv)
    T, width = check("mixed_qkv", mixed_qkv, ("T", "width"), spaced_rows=True)
    Hv = check("state", state, ("slots", "Hv", HEAD_SIZE, HEAD_SIZE), spaced_rows=True)[1]
    Hq, rest = divmod(width - Hv * HEAD_SIZE, 2 * HEAD_SIZE)
    if Hq < 1 or rest:
        raise ValueError(
            f"mixed_qkv has {width} columns, but must have 256 Hq + 128 Hv, where the state has Hv = {Hv}."
        )
    _check_heads(Hq, Hv)
    check("a", a, (T, Hv), (mixed_qkv.dtype,))
    check("b", b, (T, Hv), (mixed_qkv.dtype,))
    check("A_log", A_log, (Hv,), (torch.float32,))
    check("dt_bias", dt_bias, (Hv,))
    check("output", output, (T, Hv, HEAD_SIZE), (mixed_qkv.dtype,))
    return check


def chunk_gated_delta_rule_fwd_sm70(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = True,
    gate_is_exp: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule over a dense batch. No L2 norm or sigmoid is applied.

    Args:
        q, k: [B, T, Hq, 128], and v: [B, T, Hv, 128], in one float dtype.
        g, beta: [B, T, Hv], in any float dtype. g is the log decay, or with `gate_is_exp` the decay itself.
        scale: the factor of q; 128 ** -0.5 if None.
        initial_state: [B, Hv, K, V] in any float dtype, or None for zeros.

    Returns:
        o, like v, and a new fp32 state [B, Hv, K, V] or None.
    """
    check = _checked_rule(q, k, v, g, beta, "B")
    if initial_state is not None:
        check("initial_state", initial_state, (v.shape[0], v.shape[2], HEAD_SIZE, HEAD_SIZE))
    ops = operands_of(q, k, v, gates_of(g, beta, decay_is_factor=bool(gate_is_exp)), None, _checked_scale(scale))
    o = v.new_empty(v.shape)
    return o, recurrent.recur(ops, o, initial_state, bool(output_final_state))


def chunk_gated_delta_rule_fwd_sm70_vlk_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = True,
    validate_cu_seqlens: bool = True,
    gate_is_exp: bool = False,
    output: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gated_delta_rule_fwd_sm70` over one packed row, with both states [N, Hv, V, K]: value axis first.

    Args:
        cu_seqlens: int32 [N + 1], rising from 0 to T. Sequences may be empty.
        validate_cu_seqlens: check those values, which waits for the GPU. If they are not checked, the tokens outside
            all sequences get zero outputs. Malformed values then give wrong numbers, but no access out of bounds.
        output: a tensor like v, to fill and return.
    """
    check = _checked_rule(q, k, v, g, beta, 1)
    N = check("cu_seqlens", cu_seqlens, ("N + 1",), _INT32)[0] - 1
    if N < 1:
        raise ValueError(f"cu_seqlens has shape {list(cu_seqlens.shape)}, but must hold 0 and at least one end.")
    if initial_state is not None:
        check("initial_state", initial_state, (N, v.shape[2], HEAD_SIZE, HEAD_SIZE))
    if output is None:
        output = v.new_empty(v.shape)
    check("output", output, tuple(v.shape), (v.dtype,))
    if validate_cu_seqlens:
        bounds = cu_seqlens.tolist()
        if bounds[0] != 0 or bounds[-1] != v.shape[1]:
            raise ValueError(f"cu_seqlens runs from {bounds[0]} to {bounds[-1]}, but must run from 0 to {v.shape[1]}.")
        if bounds != sorted(bounds):
            raise ValueError("cu_seqlens falls, but must be the running sum of the lengths.")
    gates = gates_of(g, beta, decay_is_factor=bool(gate_is_exp))
    ops, o = operands_of(q, k, v, gates, cu_seqlens, _checked_scale(scale)), dense(output)
    state = recurrent.recur(ops, o, initial_state, bool(output_final_state), v_first=True)
    if not validate_cu_seqlens:
        zero_padding_(ops.sequences, o)
    return output if o is output else output.copy_(o), state


def gdn_decode_mixed_qkv_global_state_sm70(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    state_indices: Tensor,
    output: Tensor,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = True,
) -> Tensor:
    """`gdn_decode_pool` on this backend; fills and returns `output`.

    a, b and `output` have the dtype of `mixed_qkv`, `A_log` is fp32 and `state_indices` int32. The rows of `mixed_qkv`
    and the slots of `state` may be any distance apart.
    """
    check = _check_decode(mixed_qkv, a, b, A_log, dt_bias, state, output)
    check("state_indices", state_indices, (mixed_qkv.shape[0],), _INT32)
    tensors = (mixed_qkv, a, b, A_log, dt_bias, state, state_indices, output)
    recurrent.decode_pool(*tensors, _checked_scale(scale), bool(use_qk_l2norm_in_kernel))
    return output


def gdn_decode_mixed_qkv_ddtree_state_sm70(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    state_indices: Tensor,
    parent_ids: Tensor,
    num_accepted_tokens: Tensor,
    cu_seqlens: Tensor,
    output: Tensor,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = True,
) -> Tensor:
    """`gdn_decode_tree` on this backend, with the dtypes of the function above and int32 trees."""
    check = _check_decode(mixed_qkv, a, b, A_log, dt_bias, state, output)
    N, W = check("state_indices", state_indices, ("N", "W"), _INT32)
    if W == 0:
        raise ValueError(f"state_indices has shape {[N, W]}, but must have at least one column.")
    check("parent_ids", parent_ids, (N, W), _INT32)
    check("num_accepted_tokens", num_accepted_tokens, (N,), _INT32)
    check("cu_seqlens", cu_seqlens, (N + 1,), _INT32)
    tensors = (mixed_qkv, a, b, A_log, dt_bias, state, state_indices, output)
    tree = (parent_ids, num_accepted_tokens, cu_seqlens)
    recurrent.decode_tree(*tensors, *tree, _checked_scale(scale), bool(use_qk_l2norm_in_kernel))
    return output


def resolve_column_groups_per_block_sm70(tokens: int, q_heads: int, v_heads: int) -> int:
    """The warps in a block of the functions above: 1, 2, 4 or 8, each for eight value columns.

    One choice serves all sizes, and QWEN_GDN_SM70_COLUMN_GROUPS overrides it. This needs no GPU.
    """
    for name, count in (("tokens", tokens), ("q_heads", q_heads), ("v_heads", v_heads)):
        if isinstance(count, bool) or not isinstance(count, int) or count < 0:
            raise ValueError(f"{name} is {count!r}, but must be an int that is not negative.")
    _check_heads(q_heads, v_heads)
    return recurrent.column_groups()
