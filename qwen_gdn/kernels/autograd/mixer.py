"""The mixer, differentiable on every backend."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.autograd.registry import register
from qwen_gdn.kernels.spec import needs_gradient

_ARGUMENTS = (
    "Tensor x, Tensor z, Tensor a, Tensor b, Tensor conv_weight, Tensor A_log, Tensor dt_bias, Tensor norm_weight, "
    "Tensor? conv_state, Tensor? initial_state, Tensor? cu_seqlens, "
    "int key_dim, float eps, str gate, float beta_scale, bool final"
)
_forward = register("mixer_forward", _ARGUMENTS)
_infer = register("mixer_infer", _ARGUMENTS)
_step = register("mixer_step", _ARGUMENTS)
_backward = register("mixer_backward", f"Tensor dy, Tensor? dconv_state, Tensor? dstate, Tensor[] kept, {_ARGUMENTS}")


class _Mixer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, *args: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
        tensors, options = args[:11], args[11:]
        y, conv_state, state, *kept = _forward(backend, *args)
        ctx.save_for_backward(*tensors, *kept)
        ctx.set_materialize_grads(False)
        ctx.backend, ctx.options = backend, options
        return (y, conv_state, state) if options[-1] else (y, None, None)

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, dy: Tensor | None, dconv_state: Tensor | None, dstate: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        tensors, kept = saved[:11], list(saved[11:])
        dy = torch.zeros_like(tensors[1]) if dy is None else dy
        grads = _backward(ctx.backend, dy, dconv_state, dstate, kept, *tensors, *ctx.options)
        present = [None if tensor is None else grad for tensor, grad in zip(tensors[:10], grads, strict=True)]
        return None, *present, None, None, None, None, None, None


def mixer(backend: str, *args: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Takes the arguments of `mixer_forward` in `spec`; returns (y, convolution state or None, state or None)."""
    if backend == "reference":
        return dispatch.load(backend).mixer(*args)
    if needs_gradient(args[:10]):
        return _Mixer.apply(backend, *args)
    x, initial_state, cu_seqlens, final = args[0], args[9], args[10], args[-1]
    decoding = initial_state is not None and cu_seqlens is None and x.shape[1] == 1
    y, conv_state, state = (_step if decoding else _infer)(backend, *args)[:3]
    return (y, conv_state, state) if final else (y, None, None)
