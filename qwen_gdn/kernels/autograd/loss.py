"""The three GEMMs of the output head, over blocks of tokens, around a backend's `softmax_loss`.

    logits = hidden weight^T      dlogits = dloss (softmax(logits) - onehot(label))
    dhidden = dlogits weight      dweight = dlogits^T hidden

A summed loss has the same dloss for every token. Its gradients are therefore computed in the forward pass, while a
block's logits exist, and are saved in fp32 until the backward pass supplies their factor. A per-token loss repeats the
first GEMM in its backward pass.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.autograd.context import Context
from qwen_gdn.kernels.autograd.registry import register

# About 4,096 tokens of Qwen's vocabulary: with fewer, dhidden has too few tiles to fill an H100.
_BLOCK_BYTES = 2**31
# Each block of a trained head passes over the whole of dweight. A frozen head has no such cost, and takes a batch in
# about four blocks, so that its logits stay small beside the checkpoints of the layers.
_FROZEN_BLOCKS, _FEWEST_ROWS = 4, 512
# dloss is scaled up to this, which lifts probabilities of one in a million into fp16's normal range.
_GRADIENT_SCALE = 2.0**14

_library = torch.library.Library("qwen_gdn", "FRAGMENT")
_library.define(
    "linear_cross_entropy(str backend, Tensor hidden, Tensor weight, Tensor labels, Tensor? dlosses, ScalarType dtype, "
    "int ignore_index, bool for_hidden, bool for_weight, Tensor? labels_cpu=None) -> (Tensor, Tensor, Tensor)"
)


def _results(
    backend: str, hidden: Tensor, weight: Tensor, labels: Tensor, dlosses: Tensor | None, dtype: torch.dtype,
    ignore_index: int, for_hidden: bool, for_weight: bool, labels_cpu: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Allocates (each token's loss, dhidden, dweight). A gradient that is not wanted is empty."""
    wide = torch.promote_types(dtype, torch.float32)
    return (
        hidden.new_zeros(labels.shape, dtype=wide),
        hidden.new_zeros(hidden.shape if for_hidden else (0,), dtype=wide),
        hidden.new_empty(weight.shape if for_weight else (0,), dtype=wide),
    )


def _by_blocks(
    backend: str, hidden: Tensor, weight: Tensor, labels: Tensor, dlosses: Tensor | None, dtype: torch.dtype,
    ignore_index: int, for_hidden: bool, for_weight: bool, labels_cpu: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    losses, dhidden, dweight = _results(
        backend, hidden, weight, labels, dlosses, dtype, ignore_index, for_hidden, for_weight
    )
    vocabulary, ignored = len(weight), labels == ignore_index
    places = _places(labels, labels_cpu, ignore_index, vocabulary)
    if not len(places):
        return losses, dhidden, dweight.zero_()
    if dlosses is not None:
        dlosses = dlosses.masked_fill(ignored, 0)
    elif for_hidden or for_weight:
        dlosses = ~ignored * _GRADIENT_SCALE
    labels, weight = labels.masked_fill(ignored, 0).long(), weight.to(dtype)
    blocks = places.split(block_rows(len(places), vocabulary * dtype.itemsize, for_weight))
    buffer = hidden.new_empty((len(blocks[0]), vocabulary), dtype=dtype)
    for number, block in enumerate(blocks):
        rows = hidden.index_select(0, block).to(dtype)
        logits = torch.mm(rows, weight.T, out=buffer[: len(block)])
        own = None if dlosses is None else dlosses.index_select(0, block)
        losses.index_copy_(0, block, dispatch.load(backend).softmax_loss(logits, labels.index_select(0, block), own))
        if for_hidden:
            dhidden.index_copy_(0, block, _matmul(dhidden.new_empty(rows.shape), logits, weight, add=False))
        if for_weight:
            _matmul(dweight, logits.T, rows, add=number > 0)
    return losses.masked_fill_(ignored, 0), dhidden, dweight


def block_rows(tokens: int, row_bytes: int, for_weight: bool) -> int:
    """The most tokens whose logits exist at a time: a power of two."""
    most = max(_BLOCK_BYTES // row_bytes, 1)
    if not for_weight:
        most = min(most, max(tokens // _FROZEN_BLOCKS, _FEWEST_ROWS))
    return 1 << (most.bit_length() - 1)


def _places(labels: Tensor, labels_cpu: Tensor | None, ignore_index: int, vocabulary: int) -> Tensor:
    """The rows to compute: those that count or, in a CUDA graph, which cannot depend on the labels, all."""
    if labels.is_cuda and torch.cuda.is_current_stream_capturing():
        return torch.arange(len(labels), device=labels.device)
    values = labels.cpu() if labels_cpu is None else labels_cpu
    places = (values != ignore_index).nonzero().squeeze(1)
    values = values[places]
    if len(wrong := values[(values < 0) | (values >= vocabulary)]):
        raise ValueError(
            f"labels holds {int(wrong[0])}, but must be from 0 to {vocabulary - 1}, or {ignore_index} to ignore it."
        )
    return (places.pin_memory() if labels.is_cuda else places).to(labels.device, non_blocking=True)


def _matmul(out: Tensor, left: Tensor, right: Tensor, add: bool) -> Tensor:
    """out = left right (+ out), with no rounding to the operands' dtype."""
    if left.dtype != out.dtype and left.is_cuda and (left.dtype == torch.float16 or _has_bfloat16(left.device)):
        return torch.addmm(out, left, right, out_dtype=out.dtype, beta=int(add), out=out)
    return torch.addmm(out, left.to(out.dtype), right.to(out.dtype), beta=int(add), out=out)


def _has_bfloat16(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


_library.impl("linear_cross_entropy", _by_blocks, "CompositeExplicitAutograd")
torch.library.register_fake("qwen_gdn::linear_cross_entropy", _results, lib=_library)
_compute = torch.ops.qwen_gdn.linear_cross_entropy.default
_scale = register("scaled", "Tensor x, Tensor factor, ScalarType dtype")


def _scaled(backend: str, grad: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    if torch.compiler.is_compiling():
        return (grad * factor).to(dtype)
    if backend != "reference":
        return _scale(backend, grad, factor, dtype)[0]
    return torch.mul(grad, factor, out=torch.empty_like(grad, dtype=dtype))  # with no second copy in fp32


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, backend: str, hidden: Tensor, weight: Tensor, labels: Tensor, *options: Any) -> Tensor:
        losses, *grads = _compute(backend, hidden, weight, labels, None, *options)
        ctx.save_for_backward(hidden, weight, labels, *grads)
        ctx.backend, ctx.options = backend, options[:-1]
        return losses.sum()

    @staticmethod
    def backward(ctx: Context, dloss: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels, *grads = ctx.saved_tensors
        if torch.is_grad_enabled():
            return _differentiable_gradients(ctx, hidden, weight, labels, dloss)
        return _gradients(ctx, hidden, weight, grads, dloss / _GRADIENT_SCALE)


class _EachToken(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, backend: str, hidden: Tensor, weight: Tensor, labels: Tensor, *options: Any) -> Tensor:
        ctx.save_for_backward(hidden, weight, labels)
        ctx.backend, ctx.options = backend, options[:-1]
        return _compute(backend, hidden, weight, labels, None, *options[:2], False, False, options[-1])[0]

    @staticmethod
    def backward(ctx: Context, dlosses: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels = ctx.saved_tensors
        if torch.is_grad_enabled():
            return _differentiable_gradients(ctx, hidden, weight, labels, dlosses)
        sizes = F.pad(dlosses.masked_fill(labels == ctx.options[1], 0).abs(), (0, 1), value=1e-30)
        unit = sizes.max() / _GRADIENT_SCALE
        grads = _compute(ctx.backend, hidden, weight, labels, dlosses / unit, *ctx.options)[1:]
        return _gradients(ctx, hidden, weight, grads, unit)


def _gradients(
    ctx: Context, hidden: Tensor, weight: Tensor, scaled: Sequence[Tensor], factor: Tensor
) -> tuple[Tensor | None, ...]:
    parts = zip(scaled, (hidden.dtype, weight.dtype), ctx.options[2:], strict=True)
    grads = [_scaled(ctx.backend, grad, factor, dtype) if wanted else None for grad, dtype, wanted in parts]
    return None, *grads, *[None] * 6


def _differentiable_gradients(
    ctx: Context, hidden: Tensor, weight: Tensor, labels: Tensor, dlosses: Tensor
) -> tuple[Tensor | None, ...]:
    """For `create_graph=True`, whose graph has to hold the whole logits."""
    dtype, ignore_index, *wanted = ctx.options
    # Views: a tied weight also leads to `hidden`, and that part of its gradient is not this function's.
    inputs = hidden.view_as(hidden), weight.view_as(weight)
    logits = F.linear(*(tensor.to(dtype) for tensor in inputs)).to(dlosses.dtype)
    losses = F.cross_entropy(logits, labels.long(), ignore_index=ignore_index, reduction="none")
    grads = torch.autograd.grad(losses, [*compress(inputs, wanted)], dlosses.expand_as(losses), create_graph=True)
    return None, grads[0] if wanted[0] else None, grads[-1] if wanted[1] else None, *[None] * 6


def linear_cross_entropy(
    backend: str, hidden: Tensor, weight: Tensor, labels: Tensor, labels_cpu: Tensor | None, dtype: torch.dtype,
    ignore_index: int, summed: bool,
) -> Tensor:  # fmt: skip
    """The loss of each row of `hidden` [tokens, D], or their sum. The GEMMs read their operands in `dtype`."""
    wanted = [torch.is_grad_enabled() and tensor.requires_grad for tensor in (hidden, weight)]
    if any(wanted):
        function = _Summed if summed else _EachToken
        return function.apply(backend, hidden, weight, labels, dtype, ignore_index, *wanted, labels_cpu)
    losses = _compute(backend, hidden, weight, labels, None, dtype, ignore_index, False, False, labels_cpu)[0]
    return losses.sum() if summed else losses
