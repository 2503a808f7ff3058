"""The gated delta rule as it is defined, one token at a time. In fp64 it is the oracle of the tests.

S <- exp(g) S;   u = beta (v - S^T k);   S <- S + k u^T;   o = S^T q
"""

from typing import Any

import torch
from torch import Tensor

from qwen_gdn.kernels.reference.maths import log_decay, run_rule, split_heads, working_dtype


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


def recurrent_rule(*args: Any) -> tuple[Tensor, Tensor | None]:
    """`recurrent_rule` of `spec`."""
    return run_rule(recurrence, lambda length: length, *args)


def decode_pool(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    state_indices: Tensor,
    output: Tensor,
    scale: float,
    l2norm: bool,
) -> None:
    """`decode_pool` of `spec`, with no host synchronisation."""
    slots, Hv, V, K = state.shape
    if slots == 0 or mixed_qkv.shape[0] == 0:
        output.zero_()
        return
    dtype = working_dtype(mixed_qkv)
    live = (state_indices >= 0) & (state_indices < slots)
    slot = state_indices.long().clamp(0, slots - 1)
    before = state[slot]
    q, k, v = split_heads(mixed_qkv[:, None], K, Hv, V)
    g, beta = log_decay(a[:, None], A_log, dt_bias, dtype), b[:, None].to(dtype).sigmoid()
    o, after = recurrent_rule(q, k, v, g, beta, before.mT, None, scale, l2norm, True)
    assert after is not None
    output.copy_(torch.where(live[:, None, None], o[:, 0], 0))
    # A row without a slot repeats the write of a live row or, if there is none, writes back what it read.
    writer = torch.where(live, torch.arange(len(live), device=live.device), live.int().argmax())
    state[slot[writer]] = torch.where(live[:, None, None, None], after.mT.to(state.dtype), before)[writer]
