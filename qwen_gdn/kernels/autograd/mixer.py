"""The mixer, differentiable on every backend."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.autograd.context import Context
from qwen_gdn.kernels.autograd.registry import register
from qwen_gdn.kernels.spec import MixerArgs

_SCHEMA = (
    "Tensor x, Tensor z, Tensor a, Tensor b, Tensor conv_weight, Tensor A_log, Tensor dt_bias, Tensor norm_weight, "
    "Tensor? conv_state, Tensor? initial_state, Tensor? cu_seqlens, "
    "int key_dim, float eps, str gate, float beta_scale, bool output_final_state"
)
_forward = register("mixer_forward", _SCHEMA, record=MixerArgs)
_infer = register("mixer_infer", _SCHEMA, record=MixerArgs)
_step = register("mixer_step", _SCHEMA, record=MixerArgs)
_backward = register(
    "mixer_backward", f"Tensor dy, Tensor? dconv_state, Tensor? dstate, Tensor[] saved, {_SCHEMA}", record=MixerArgs
)
_TENSORS = MixerArgs._fields.index("key_dim")  # the tensors come first


class _Mixer(torch.autograd.Function):
    """Autograd tracks only the tensors that `apply` gets directly, so it gets the fields of `MixerArgs`."""

    @staticmethod
    def forward(ctx: Context, backend: str, *fields: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
        args = MixerArgs(*fields)
        y, conv_state, state, *saved = _forward(backend, args)
        ctx.save_for_backward(*fields[:_TENSORS], *saved)
        ctx.set_materialize_grads(False)
        ctx.backend, ctx.options = backend, fields[_TENSORS:]
        return (y, conv_state, state) if args.output_final_state else (y, None, None)

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Context, dy: Tensor | None, dconv_state: Tensor | None, dstate: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        fields: tuple[Any, ...] = tensors[:_TENSORS] + ctx.options
        args, saved = MixerArgs(*fields), list(tensors[_TENSORS:])
        dy = torch.zeros_like(args.z) if dy is None else dy
        *grads, dconv_state, dstate = _backward(ctx.backend, dy, dconv_state, dstate, saved, args)
        dstates = None if args.conv_state is None else dconv_state, None if args.initial_state is None else dstate
        return None, *grads, *dstates, None, *[None] * len(ctx.options)


def mixer(backend: str, args: MixerArgs, training: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns y, the convolution state or None, and the state or None. A backward pass may follow if `training`."""
    if backend == "reference":
        return dispatch.load(backend).mixer(args)
    if training:
        return _Mixer.apply(backend, *args)
    decoding = args.initial_state is not None and args.cu_seqlens is None and args.x.shape[1] == 1
    y, conv_state, state = (_step if decoding else _infer)(backend, args)[:3]
    return (y, conv_state, state) if args.output_final_state else (y, None, None)
