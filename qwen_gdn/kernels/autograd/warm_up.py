"""Compiles the kernels of the chunked rule or the mixer side by side, before the first call needs them one by one.

Under torch.compile, tracing, function transforms and dispatch modes nothing happens here, and each kernel compiles at
its first launch.
"""

from typing import cast

import torch
from torch import Tensor

from qwen_gdn.compat.modes import call_observer, is_eager
from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.spec import ChunkedKernels, MixerArgs, MixerKernels, OpSignature, RuleArgs

MOST_TRITON_HEADS = 16  # with more value heads, TileLang is faster at every length

_seen: set[tuple[object, ...]] = set()


def is_first(purpose: str, args: RuleArgs | MixerArgs, training: bool) -> bool:
    """Whether this is the first call with tokens that needs these variants of the kernels, for that purpose."""
    inputs, gates = (args.q, args.g) if isinstance(args, RuleArgs) else (args.x, args.a)
    if type(gates) is not Tensor or call_observer(modes=True, device=gates.device) or not gates.numel():
        return False
    layout = gates.shape[2], inputs.dtype, inputs.shape[2], inputs.stride(1)
    if (variant := (purpose, type(args), training, gates.device, *layout)) in _seen:
        return False
    _seen.add(variant)
    return True


@torch.no_grad()
def run_first_token(backend: str, args: RuleArgs | MixerArgs, training: bool) -> None:
    """That takes the same kernels as any other length."""
    kernels = dispatch.load(backend)
    if isinstance(args, RuleArgs):
        q, k, v, g, beta = (tensor[:1, :1] for tensor in (args.q, args.k, args.v, args.g, args.beta))
        args = args._replace(q=q, k=k, v=v, g=g, beta=beta, initial_state=None, cu_seqlens=None)
        o, _, *saved = cast(ChunkedKernels, kernels).rule_forward(args)
        if training:
            cast(ChunkedKernels, kernels).rule_backward(o, None, saved, args)
        return
    x, z, a, b = (tensor[:1, :1] for tensor in (args.x, args.z, args.a, args.b))
    args = args._replace(x=x, z=z, a=a, b=b, conv_state=None, initial_state=None, cu_seqlens=None)
    if training:
        y, _, _, *saved = cast(MixerKernels, kernels).mixer_forward(args)
        cast(MixerKernels, kernels).mixer_backward(y, None, None, saved, args)
    else:
        cast(MixerKernels, kernels).mixer_infer(args)


def compile_kernels(signature: OpSignature, args: RuleArgs | MixerArgs, training: bool) -> None:
    """For a call that names no backend. A training call waits for TileLang, which compiles in the meantime."""
    if signature.device.type != "cuda" or not is_eager():
        return
    length = (args.g if isinstance(args, RuleArgs) else args.a).shape[1]
    if length != 1 and is_first("compile", args, training):  # one token may be a decode step, with other kernels
        compile_variants(signature, args, training)


def compile_variants(signature: OpSignature, args: RuleArgs | MixerArgs, training: bool) -> None:
    """Compiles the Triton kernels that such a call needs at any length, and starts TileLang's compiler."""
    heads = (args.g if isinstance(args, RuleArgs) else args.a).shape[2]
    op, device, dtype, key_dim, value_dim, width = signature
    backends = [dispatch.choose(None, op, device, dtype, key_dim, value_dim, False, width)]
    if training and dispatch.explain(signature).backend == "tilelang":
        backends = ["tilelang"]
    if backends == ["tilelang"] and heads <= MOST_TRITON_HEADS:
        backends.append("triton")
    if backends[0] in ("tilelang", "triton"):
        with dispatch.load(backends[0]).compiling_ahead():
            for backend in backends:
                run_first_token(backend, args, training)
