"""The precision of the reference, and what the chunked and recurrent forms share."""

import contextlib
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_gdn.kernels.reference.packing import Dense, by_length, pad, unpad
from qwen_gdn.kernels.spec import L2_EPS, RuleArgs


def working_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype of the arithmetic on `tensor`."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """Keeps matmuls on the device of `tensor` in the dtype of their operands."""
    return contextlib.nullcontext() if tensor.is_meta else torch.autocast(tensor.device.type, enabled=False)


def unit_length(x: Tensor) -> Tensor:
    """The L2 norm of q and k."""
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_EPS)


def log_decay(a: Tensor, A_log: Tensor, dt_bias: Tensor, dtype: torch.dtype) -> Tensor:
    """g = -exp(A_log) softplus(a + dt_bias)."""
    return -A_log.to(dtype).exp() * F.softplus(a.to(dtype) + dt_bias.to(dtype))


def split_heads(x: Tensor, key_dim: int, heads: int, value_dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v from [..., 2 Hk K + Hv V]."""
    key_heads = (x.shape[-1] - heads * value_dim) // (2 * key_dim)
    q, k, v = x.split([key_heads * key_dim, key_heads * key_dim, heads * value_dim], -1)
    return q.unflatten(-1, (key_heads, key_dim)), k.unflatten(-1, (key_heads, key_dim)), v.unflatten(-1, (heads, -1))


def run_rule(dense: Dense, padded: Callable[[int], int], args: RuleArgs) -> tuple[Tensor, Tensor | None]:
    """Runs the gated delta rule with `dense(q, k, v, g, beta, state, final)`, which takes unit keys and scaled queries.

    Extending a sequence with zeros is exact, because a token with g = beta = 0 leaves the state as it is.
    """
    dtype = working_dtype(args.v)
    tensors, cu_seqlens, padding = unpad((args.q, args.k, args.v, args.g, args.beta), args.cu_seqlens)
    with without_autocast(args.v):
        q, k, v, g, beta = (tensor.to(dtype) for tensor in tensors)
        if args.l2norm:
            q, k = unit_length(q), unit_length(k)
        state = None if args.initial_state is None else args.initial_state.to(dtype)
        tensors = (q * args.scale, k, v, g, beta)
        o, state = by_length(dense, padded, tensors, state, cu_seqlens, args.output_final_state)
    return pad(o.to(args.v.dtype), padding).contiguous(), None if state is None else state.contiguous()
