"""The gated delta rule as it is defined, one token at a time. In fp64 it is the oracle of the tests.

S <- exp(g) S;   u = beta (v - S^T k);   S <- S + k u^T;   o = S^T q
"""

import torch
from torch import Tensor

from qwen_gdn.kernels.reference.maths import log_decay, run_rule, split_heads, working_dtype
from qwen_gdn.kernels.spec import RuleArgs


def recurrence(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None, final: bool = True
) -> tuple[Tensor, Tensor | None]:
    """A dense batch, in the dtype of its arguments; q includes the scale. Autograd differentiates it."""
    B, T, Hv, V = v.shape
    S = v.new_zeros(B, Hv, k.shape[3], V) if state is None else state
    if T == 0:
        return v.clone(), S.clone() if final else None
    q, k = (x.repeat_interleave(Hv // k.shape[2], dim=2)[..., None, :] for x in (q, k))
    steps = (q, k, v[..., None, :], g.exp()[..., None, None], beta[..., None, None])
    outputs = []
    for q_t, k_t, v_t, decay_t, beta_t in zip(*(x.unbind(1) for x in steps), strict=True):
        S = decay_t * S
        u = beta_t * (v_t - k_t @ S)
        S = torch.addcmul(S, k_t.mT, u)
        outputs.append((q_t @ S).squeeze(2))
    return torch.stack(outputs, 1), S if final else None


def recurrent_rule(args: RuleArgs) -> tuple[Tensor, Tensor | None]:
    """Returns o, and the final state or None."""
    return run_rule(recurrence, lambda length: length, args)


def _step(
    mixed_qkv: Tensor, a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor, before: Tensor, scale: float, l2norm: bool
) -> tuple[Tensor, Tensor]:
    """One token for each row, from and to [T, Hv, V, K] states."""
    _, Hv, V, K = before.shape
    dtype = working_dtype(mixed_qkv)
    q, k, v = split_heads(mixed_qkv[:, None], K, Hv, V)
    g, beta = log_decay(a[:, None], A_log, dt_bias, dtype), b[:, None].to(dtype).sigmoid()
    o, after = recurrent_rule(RuleArgs(q, k, v, g, beta, before.mT, None, scale, l2norm, True))
    assert after is not None
    return o[:, 0], after.mT


def _inside(target: Tensor, indices: Tensor) -> Tensor:
    return (indices >= 0) & (indices < target.shape[0])


def _read(pool: Tensor, slots: Tensor) -> Tensor:
    """The slots' states; zeros for those outside the pool."""
    if pool.shape[0] == 0:
        return pool.new_zeros(slots.shape[0], *pool.shape[1:])
    return torch.where(_inside(pool, slots)[:, None, None, None], pool[slots.long().clamp(0, pool.shape[0] - 1)], 0)


def _write(target: Tensor, indices: Tensor, values: Tensor) -> None:
    """target[indices] = values, for the indices inside `target`, with no host synchronisation."""
    if target.shape[0] == 0:
        return
    live, places = _inside(target, indices), indices.long().clamp(0, target.shape[0] - 1)
    # A row without a place repeats the write of a live row or, if there is none, writes back what is there.
    writer = torch.where(live, torch.arange(live.shape[0], device=live.device), live.int().argmax())
    values = torch.where(live.view(-1, *[1] * (target.ndim - 1)), values.to(target.dtype), target[places])
    target[places[writer]] = values[writer]


def decode_pool(
    mixed_qkv: Tensor, a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor,
    state: Tensor, state_indices: Tensor, output: Tensor, scale: float, l2norm: bool,
) -> None:  # fmt: skip
    """`decode_pool` of `spec`, with no host synchronisation."""
    if mixed_qkv.shape[0] > 0:
        o, after = _step(mixed_qkv, a, b, A_log, dt_bias, _read(state, state_indices), scale, l2norm)
        output.copy_(torch.where(_inside(state, state_indices)[:, None, None], o, 0))
        _write(state, state_indices, after)


def decode_tree(
    mixed_qkv: Tensor, a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor,
    state: Tensor, state_indices: Tensor, output: Tensor,
    parent_ids: Tensor, num_accepted_tokens: Tensor, cu_seqlens: Tensor, scale: float, l2norm: bool,
) -> None:  # fmt: skip
    """`decode_tree` of `spec`, a column at a time, with no host synchronisation."""
    T, (N, W) = mixed_qkv.shape[0], state_indices.shape
    if T == 0 or N == 0:
        return
    bounds = cu_seqlens.long().clamp(0, T)
    for node in range(W):
        column = parent_ids[:, node].long() if node else num_accepted_tokens.long() - 1
        before = _read(state, state_indices.gather(1, column.clamp(0, W - 1)[:, None])[:, 0])
        runs, row = bounds[:-1] + node < bounds[1:], (bounds[:-1] + node).clamp_max(T - 1)
        o, after = _step(mixed_qkv[row], a[row], b[row], A_log, dt_bias, before, scale, l2norm)
        _write(output, torch.where(runs, row, -1), o)
        _write(state, torch.where(runs, state_indices[:, node], -1), after)
