"""The vocabulary that ops, autograd and backends share, and the contract of a backend.

Letters: B rows, T tokens, N sequences, Hk key heads, Hv value heads, K key size, V value size. Value head h reads
key head h // (Hv // Hk). A state is [N, Hv, K, V]; a convolution state is [N, channels, 4], raw inputs, newest last.

A backend is a package with `decline(request) -> str | None` and the functions below, less those of the ops that it
always declines. Their arguments are already validated and have their public shapes, but may have any strides.
`cu_seqlens` is None for B sequences of T tokens, or else an int32 or int64 tensor on the inputs' device (B is then 1);
on a GPU its values are unchecked.

Every backend, without gradients:

    recurrent_rule(q, k, v, g, beta, initial_state, cu_seqlens, scale, l2norm, final) -> (o, state | None)
    decode_pool(mixed_qkv, a, b, A_log, dt_bias, state, state_indices, output, scale, l2norm) -> None
    decode_tree(mixed_qkv, a, b, A_log, dt_bias, state, state_indices, output,
                parent_ids, num_accepted_tokens, cu_seqlens, scale, l2norm) -> None
    chunk_cumsum(g, cu_seqlens, chunk_size, reverse) -> Tensor
    group_reduce(buffer, groups) -> Tensor
    softmax_loss(logits, labels, shares) -> each row's loss; with shares, the dense logits become their gradient

The reference gives `chunk_rule`, `mixer` and `norm` as plain PyTorch, which autograd differentiates. A kernel back
end gives a forward and a backward for each instead. A forward returns its results, then whatever its backward wants
kept. A backward takes the results' gradients, the kept list and the forward's arguments, and returns one gradient
for each floating input. In these lists an absent tensor is `absent(...)`, as a custom op cannot return None.

    rule_forward(q, k, v, g, beta, initial_state, cu_seqlens, scale, l2norm, final) -> [o, state, *kept]
    rule_backward(do, dstate, kept, <the forward's arguments>) -> [dq, dk, dv, dg, dbeta, dinitial_state]
    mixer_forward(x, z, a, b, conv_weight, A_log, dt_bias, norm_weight, conv_state, initial_state,
                  cu_seqlens, key_dim, eps, gate, beta_scale, final) -> [y, conv_state, state, *kept]
    mixer_backward(dy, dconv_state, dstate, kept, <the forward's arguments>) -> [dx, ..., dinitial_state]
    norm_forward(x, y, weight, bias, layer, eps, zero_centered) -> [out, *kept]
    norm_backward(dout, kept, <the forward's arguments>) -> [dx, dy, dweight, dbias]

`mixer_infer` is `mixer_forward` where no backward will follow, so it need keep nothing. `mixer_step` is the same for
one token.
A kernel backend's `recurrent_rule` also returns such a list. A norm's y is [B or 1, F, D or 1]: position s of S takes
frame s // (S // F).

A backend that serves `norm` also serves the decoder layer's steps of `ops/decoder.py`: the reference as `add_norm`,
`gated` and `norm_rotate`, a kernel backend as these. A result in brackets is left out where it is not wanted.

    add_norm_forward(x, update, weight, eps, dtype) -> [normed, (total)]
    add_norm_backward(dnormed, dtotal, total, weight, eps, for_weight) -> [dx, (dweight)]
    gated_forward(value, gate, silu) -> [out]
    gated_backward(dout, value, gate, silu) -> [dvalue, dgate]
    norm_rotate_forward(heads, weight, cos, signed_sin, eps) -> [out]
    norm_rotate_backward(dout, <the forward's arguments>, for_weight) -> [dheads, (dweight)]

Likewise the experts' steps of `ops/experts.py`, of which the reference has only `weighted_swiglu`:

    sum_routes(rows, places) -> [rows[places].sum(1)]
    weighted_swiglu_forward(gate_up, shares) -> [out]
    weighted_swiglu_backward(dout, gate_up, shares) -> [dgate_up, dshares]

A kernel backend that has `softmax_loss` also has `scaled(x, factor, dtype) -> [x factor]`, for a factor on the device.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import torch

CONV_WIDTH = 4
L2_EPS = 1e-6
WIDEST_RESIDUAL = 8192
GATES = ("silu", "sigmoid")
KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

Op = Literal[
    "chunk_gated_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "gated_delta_mixer",
    "gdn_decode_pool",
    "gdn_decode_tree",
    "chunk_local_cumsum",
    "group_reduce_vector",
    "norm",
    "fused_linear_cross_entropy",
]


class OpSignature(NamedTuple):
    """All that the choice of a backend depends on; never a length. The small ops leave the head sizes at 0."""

    op: Op
    device: torch.device
    dtype: torch.dtype
    key_dim: int = 0
    value_dim: int = 0


def needs_gradient(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Whether a backward pass may follow an op on these."""
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def absent(like: torch.Tensor) -> torch.Tensor:
    """The stand-in for None in a list that a custom op returns."""
    return like.new_empty(0)
