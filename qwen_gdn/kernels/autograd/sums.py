"""The chunked running sum and the group sum. Both are linear, so each backward is the transposed map."""

import torch
from torch import Tensor

from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.autograd.context import Context
from qwen_gdn.kernels.autograd.registry import register

_cumsum = register("chunk_cumsum", "Tensor g, Tensor? cu_seqlens, int chunk_size, bool reverse", "Tensor")
_group_reduce = register("group_reduce", "Tensor buffer, int groups", "Tensor")


class _Cumsum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, backend: str, g: Tensor, cu_seqlens: Tensor | None, chunk_size: int, reverse: bool
    ) -> Tensor:
        ctx.save_for_backward(cu_seqlens)
        ctx.backend, ctx.options = backend, (chunk_size, reverse)
        return _cumsum(backend, g, cu_seqlens, chunk_size, reverse)

    @staticmethod
    def backward(ctx: Context, dout: Tensor) -> tuple[Tensor | None, ...]:
        chunk_size, reverse = ctx.options
        dg = chunk_cumsum(ctx.backend, dout, ctx.saved_tensors[0], chunk_size, not reverse)
        return None, dg, None, None, None


class _GroupReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, backend: str, buffer: Tensor, groups: int) -> Tensor:
        ctx.options = (buffer.shape[2] // groups,)
        return _group_reduce(backend, buffer, groups)

    @staticmethod
    def backward(ctx: Context, dout: Tensor) -> tuple[Tensor | None, ...]:
        (members,) = ctx.options
        return None, dout.repeat_interleave(members, dim=2), None


def chunk_cumsum(backend: str, g: Tensor, cu_seqlens: Tensor | None, chunk_size: int, reverse: bool) -> Tensor:
    """`chunk_cumsum` of `spec`, with its gradient."""
    if backend == "reference":
        return dispatch.load(backend).chunk_cumsum(g, cu_seqlens, chunk_size, reverse)
    if g.requires_grad and torch.is_grad_enabled():
        return _Cumsum.apply(backend, g, cu_seqlens, chunk_size, reverse)
    return _cumsum(backend, g, cu_seqlens, chunk_size, reverse)


def group_reduce(backend: str, buffer: Tensor, groups: int) -> Tensor:
    """`group_reduce` of `spec`, with its gradient."""
    if backend == "reference":
        return dispatch.load(backend).group_reduce(buffer, groups)
    if buffer.requires_grad and torch.is_grad_enabled():
        return _GroupReduce.apply(backend, buffer, groups)
    return _group_reduce(backend, buffer, groups)
