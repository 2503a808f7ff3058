"""What may follow a call besides the caller: a compiler, a tracer, a function transform or a CUDA graph capture."""

from collections.abc import Iterable

import torch

from qwen_gdn.compat.torch import dispatch_mode_count, is_functorch_active, is_jit_tracing


def call_observer(*, modes: bool = False, device: torch.device | None = None) -> str | None:
    """Names what needs this call to be made of PyTorch's own ops, or returns None.

    Dispatch modes count only with `modes`: they see our custom ops, but not the replay of a CUDA graph. With a
    `device`, so does a capture on its current stream.
    """
    if torch.compiler.is_compiling():
        return "torch.compile"
    if is_jit_tracing():
        return "torch.jit.trace"
    if is_functorch_active() or torch.autograd.forward_ad._current_level >= 0:
        return "a function transform"
    if modes and dispatch_mode_count():
        return "a dispatch mode"
    if device is not None and device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return "another CUDA graph's capture"
    return None


def has_tangent(values: Iterable[object]) -> bool:
    """Whether forward-mode differentiation follows one of these values."""
    if torch.compiler.is_compiling() or torch.autograd.forward_ad._current_level < 0:
        return False
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    return any(torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)


def is_eager() -> bool:
    """Whether no compiler, tracer or function transform follows the call."""
    return call_observer() is None
