"""Registers the functions of the back-end contract as `torch.ops.qwen_gdn.*`, which torch.compile leaves whole."""

from collections.abc import Callable
from typing import Any

import torch

from qwen_gdn.kernels import dispatch

# The plain Library API: torch.library.custom_op costs several times as much a call, and imports Dynamo.
_library = torch.library.Library("qwen_gdn", "DEF")


def register(name: str, arguments: str, returns: str = "Tensor[]") -> Callable[..., Any]:
    """Defines the op `name(backend, *arguments)`, which calls the function of that name in the back end.

    Its shape function is that same function under `tracing()`, where it allocates but launches nothing.
    """

    def run(backend: str, *args: Any) -> Any:
        return getattr(dispatch.load(backend), name)(*args)

    def trace(backend: str, *args: Any) -> Any:
        with dispatch.load(backend).tracing():
            return run(backend, *args)

    _library.define(f"{name}(str backend, {arguments}) -> {returns}")
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"qwen_gdn::{name}", trace, lib=_library)
    return getattr(torch.ops.qwen_gdn, name).default
