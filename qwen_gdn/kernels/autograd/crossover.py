"""Hands Triton the short calls that it runs faster than TileLang, where the caller has asked for neither.

A few heads of a short sequence fill the card only if the sequence is cut, and TileLang's cuts have a fixed cost. The
limits are where the two measure alike on an H100. Under torch.compile nothing depends on a length.
"""

from typing import Any

import torch
from torch import Tensor

from qwen_gdn import env
from qwen_gdn.compat.torch import dispatch_mode_count
from qwen_gdn.kernels import dispatch

_MOST_TOKENS = {False: 3072, True: 1024}  # in inference, and in training
_SHORTEST_MEAN = 128  # tokens in a sequence; shorter ones need no cut
_MOST_HEADS = 16

# For each op: how many of its first arguments have a row for each token, and the places of its states and boundaries.
_ARGUMENTS = {"rule": (5, (5, 6)), "mixer": (4, (8, 9, 10))}

_compiled: set[tuple[Any, ...]] = set()


def _compile(op: str, backend: str, args: tuple[Any, ...], training: bool) -> None:
    """Runs the first token alone, which takes the same kernels as any length."""
    by_token, by_sequence = _ARGUMENTS[op]
    small = [arg[:1, :1] if i < by_token else None if i in by_sequence else arg for i, arg in enumerate(args)]
    backend_module = dispatch.load(backend)
    with torch.no_grad():
        results = getattr(backend_module, "mixer_infer" if op == "mixer" and not training else f"{op}_forward")(*small)
        if training:
            states = len(by_sequence) - 1
            getattr(backend_module, f"{op}_backward")(results[0], *[None] * states, results[1 + states :], *small)


def faster(op: str, args: tuple[Any, ...], gates: Tensor, sequences: int, training: bool) -> str:
    """The backend for a call that would take TileLang by default. `op` is "rule" or "mixer"; `gates` are [B, T, Hv].

    The first call compiles the other backend too, so that no later length has to.
    """
    if torch.compiler.is_compiling() or gates.shape[2] > _MOST_HEADS or env.read(env.BACKEND):
        return "tilelang"
    tokens = gates.shape[0] * gates.shape[1]
    short = _SHORTEST_MEAN * sequences <= tokens <= _MOST_TOKENS[training]
    chosen, other = ("triton", "tilelang") if short else ("tilelang", "triton")
    variant = op, training, gates.device, gates.shape[2], args[0].dtype, args[0].shape[2], args[0].stride(1)
    if tokens and variant not in _compiled and type(gates) is Tensor and not dispatch_mode_count():
        _compiled.add(variant)
        _compile(op, other, args, training)
    return chosen
