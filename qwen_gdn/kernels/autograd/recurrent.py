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
_POOL = (
    "Tensor mixed_qkv, Tensor a, Tensor b, Tensor A_log, Tensor dt_bias, Tensor(a!) state, Tensor state_indices, "
    "Tensor(b!) output"
)
_TREE = f"{_POOL}, Tensor parent_ids, Tensor num_accepted_tokens, Tensor cu_seqlens"
_decoders = {
    "decode_pool": register("decode_pool", f"{_POOL}, float scale, bool l2norm", "()"),
    "decode_tree": register("decode_tree", f"{_TREE}, float scale, bool l2norm", "()"),
}


def _run_rule(backend: str, *args: Any) -> tuple[Tensor, Tensor | None]:
    if backend == "reference":
        return dispatch.load(backend).recurrent_rule(*args)
    o, state = _rule(backend, *args)
    return o, state if args[-1] else None


def _run_decode(name: str, backend: str, *args: Any) -> None:
    if backend == "reference":
        getattr(dispatch.load(backend), name)(*args)
    else:
        _decoders[name](backend, *args)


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


class _Decode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, backend: str, *args: Any) -> Tensor:
        _run_decode(name, backend, *args)
        ctx.op = name
        ctx.mark_dirty(args[7])
        return args[7]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise RuntimeError(f"gdn_{ctx.op} has no backward. To train, call chunk_gated_delta_rule.")


def _recorded(tensors: tuple[Tensor | None, ...]) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def recurrent_rule(backend: str, *args: Any) -> tuple[Tensor, Tensor | None]:
    """Takes the arguments of `recurrent_rule` in `spec`; returns (o, final state or None)."""
    return _Rule.apply(backend, *args) if _recorded(args[:6]) else _run_rule(backend, *args)


def decode(name: str, backend: str, *args: Any) -> Tensor:
    """Takes the arguments of `decode_pool` or `decode_tree`, whichever is named, in `spec`; returns `output`."""
    if _recorded(args[:8]):
        return _Decode.apply(name, backend, *args)
    _run_decode(name, backend, *args)
    return args[7]
