"""Chooses between TileLang and Triton by length, for calls that ask for neither.

A short sequence with few heads fills the GPU only if it is split, and TileLang's splits have a fixed cost. The limits
below are where the two backends measure alike on an H100. Under torch.compile the choice never depends on a length.
"""

from typing import cast

import torch
from torch import Tensor

from qwen_gdn import env
from qwen_gdn.compat.torch import dispatch_mode_count
from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.spec import ChunkedKernels, MixerArgs, MixerKernels, RuleArgs

_MOST_TOKENS = {False: 3072, True: 1024}  # in inference, and in training
_SHORTEST_MEAN = 128  # tokens per sequence; shorter sequences need no split
_MOST_HEADS = 16

_compiled: set[tuple[object, ...]] = set()


def _compile_rule(backend: str, args: RuleArgs, training: bool) -> None:
    kernels = cast(ChunkedKernels, dispatch.load(backend))
    q, k, v, g, beta = (tensor[:1, :1] for tensor in (args.q, args.k, args.v, args.g, args.beta))
    args = args._replace(q=q, k=k, v=v, g=g, beta=beta, initial_state=None, cu_seqlens=None)
    o, _, *saved = kernels.rule_forward(args)
    if training:
        kernels.rule_backward(o, None, saved, args)


def _compile_mixer(backend: str, args: MixerArgs, training: bool) -> None:
    kernels = cast(MixerKernels, dispatch.load(backend))
    x, z, a, b = (tensor[:1, :1] for tensor in (args.x, args.z, args.a, args.b))
    args = args._replace(x=x, z=z, a=a, b=b, conv_state=None, initial_state=None, cu_seqlens=None)
    if training:
        y, _, _, *saved = kernels.mixer_forward(args)
        kernels.mixer_backward(y, None, None, saved, args)
    else:
        kernels.mixer_infer(args)


def faster_backend(args: RuleArgs | MixerArgs, sequences: int, training: bool) -> str:
    """Returns the backend for a call that would take TileLang by default.

    The first call also runs its first token on the other backend. That compiles the kernels of any length, so no
    later call has to.
    """
    if torch.compiler.is_compiling():
        return "tilelang"
    inputs, gates = (args.q, args.g) if isinstance(args, RuleArgs) else (args.x, args.a)
    batch_size, length, heads = gates.shape
    if heads > _MOST_HEADS or env.read(env.BACKEND):
        return "tilelang"
    tokens = batch_size * length
    short = _SHORTEST_MEAN * sequences <= tokens <= _MOST_TOKENS[training]
    chosen, other = ("triton", "tilelang") if short else ("tilelang", "triton")
    variant = type(args), training, gates.device, heads, inputs.dtype, inputs.shape[2], inputs.stride(1)
    if tokens and variant not in _compiled and type(gates) is Tensor and not dispatch_mode_count():
        _compiled.add(variant)
        with torch.no_grad():
            if isinstance(args, RuleArgs):
                _compile_rule(other, args, training)
            else:
                _compile_mixer(other, args, training)
    return chosen
