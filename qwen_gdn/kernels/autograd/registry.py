"""Registers the functions of the backend contract as `torch.ops.qwen_gdn.*`, which torch.compile leaves whole."""

from collections.abc import Callable
from typing import Any

import torch

from qwen_gdn.compat.torch import dispatch_mode_count, is_functorch_active, is_jit_tracing, is_profiling
from qwen_gdn.kernels import dispatch

# The plain Library API: torch.library.custom_op costs several times as much a call, and imports Dynamo.
_library = torch.library.Library("qwen_gdn", "DEF")

_PLAIN = frozenset([torch.Tensor, torch.nn.Parameter, type(None), bool, int, float, str, list, torch.dtype])


def _watched(args: tuple[Any, ...]) -> bool:
    """Whether anything needs to see a call as an op: a compiler, a profiler, a mode or a tensor subclass."""
    return bool(
        torch.compiler.is_compiling()
        or not _PLAIN.issuperset(map(type, args))
        or dispatch_mode_count()
        or is_functorch_active()
        or is_profiling()
        or is_jit_tracing()
    )


def register(name: str, arguments: str, returns: str = "Tensor[]") -> Callable[..., Any]:
    """Defines the op `name(backend, *arguments)`, which calls the function of that name in the backend.

    Its shape function is that same function under `tracing()`, where it allocates but launches nothing. A call
    that nothing watches skips torch's dispatcher, which takes longer than a short kernel.
    """

    def run(backend: str, *args: Any) -> Any:
        return getattr(dispatch.load(backend), name)(*args)

    def trace(backend: str, *args: Any) -> Any:
        with dispatch.load(backend).tracing():
            return run(backend, *args)

    _library.define(f"{name}(str backend, {arguments}) -> {returns}")
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"qwen_gdn::{name}", trace, lib=_library)
    op = getattr(torch.ops.qwen_gdn, name).default

    def call(*args: Any) -> Any:
        return op(*args) if _watched(args) else run(*args)

    return call
