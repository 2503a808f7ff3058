"""The token-by-token ops. They have no backward, and say so to a backward pass that reaches them."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.autograd.registry import register

_rule = register(
    "recurrent_rule",
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? initial_state, Tensor? cu_seqlens, "
    "float scale, bool l2norm, bool final",
)
_pool = register(
    "decode_pool",
    "Tensor mixed_qkv, Tensor a, Tensor b, Tensor A_log, Tensor dt_bias, Tensor(a!) state, Tensor state_indices, "
    "Tensor(b!) output, float scale, bool l2norm",
    "()",
)


def _run_rule(backend: str, *args: Any) -> tuple[Tensor, Tensor | None]:
    if backend == "reference":
        return dispatch.load(backend).recurrent_rule(*args)
    o, state = _rule(backend, *args)
    return o, state if args[-1] else None


def _run_pool(backend: str, *args: Any) -> None:
    if backend == "reference":
        dispatch.load(backend).decode_pool(*args)
    else:
        _pool(backend, *args)


class _Rule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, *args: Any) -> tuple[Tensor, Tensor | None]:
        return _run_rule(backend, *args)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise RuntimeError(
            "fused_recurrent_gated_delta_rule has no backward. "
            "To train, call chunk_gated_delta_rule, which takes the same arguments."
        )


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, *args: Any) -> Tensor:
        _run_pool(backend, *args)
        ctx.mark_dirty(args[7])
        return args[7]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise RuntimeError("gdn_decode_pool has no backward. To train, call chunk_gated_delta_rule.")


def _recorded(tensors: tuple[Tensor | None, ...]) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def recurrent_rule(backend: str, *args: Any) -> tuple[Tensor, Tensor | None]:
    """Takes the arguments of `recurrent_rule` in `spec`; returns (o, final state or None)."""
    return _Rule.apply(backend, *args) if _recorded(args[:6]) else _run_rule(backend, *args)


def decode_pool(backend: str, *args: Any) -> Tensor:
    """Takes the arguments of `decode_pool` in `spec`; returns `output`."""
    if _recorded(args[:8]):
        return _Pool.apply(backend, *args)
    _run_pool(backend, *args)
    return args[7]
