"""Registers the backends' functions as custom ops in `torch.ops.qwen_gdn`, so that torch.compile needs no break."""

from collections.abc import Callable
from typing import Any

import torch

from qwen_gdn import env
from qwen_gdn.compat.modes import has_tangent
from qwen_gdn.compat.torch import dispatch_mode_count, is_functorch_active, is_jit_tracing, is_profiling
from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.descriptors import Quantization
from qwen_gdn.kernels.spec import MixerArgs, RuleArgs

# The plain Library API: torch.library.custom_op costs several times as much per call, and imports Dynamo.
_library = torch.library.Library("qwen_gdn", "DEF")

_PLAIN = frozenset([torch.Tensor, torch.nn.Parameter, type(None), bool, int, float, str, list, tuple, torch.dtype])


def _needs_dispatcher(args: tuple[object, ...]) -> bool:
    """Whether a compiler, a profiler, a dispatch mode or a tensor subclass has to see the call as an op."""
    return bool(
        torch.compiler.is_compiling()
        or not _PLAIN.issuperset(map(type, args))
        or dispatch_mode_count()
        or is_functorch_active()
        or is_profiling()
        or is_jit_tracing()
    )


def register(
    name: str,
    schema: str,
    returns: str = "Tensor[]",
    record: type[RuleArgs | MixerArgs | Quantization] | None = None,
    following: int = 0,
) -> Callable[..., Any]:
    """Defines the op `name(backend, ...)`, which calls the backend's function of that name, and returns a caller.

    If the function takes a named tuple, `record` is its type, and `following` counts the arguments after it. The op
    takes its fields one by one, and `schema` lists them that way. The op's fake implementation is the same function
    under `tracing()`. The caller skips torch's dispatcher when it can, because that takes longer than a short kernel.
    """
    fields = len(record._fields) if record else 0

    def run(backend: str, *args: Any) -> Any:
        return getattr(dispatch.load(backend), name)(*args)

    def run_flat(backend: str, *args: Any) -> Any:
        if record is None:
            return run(backend, *args)
        end = len(args) - following
        return run(backend, *args[: end - fields], record(*args[end - fields : end]), *args[end:])

    def trace(backend: str, *args: Any) -> Any:
        with dispatch.load(backend).tracing():
            return run_flat(backend, *args)

    _library.define(f"{name}(str backend, {schema}) -> {returns}")
    _library.impl(name, run_flat, "CompositeExplicitAutograd")
    torch.library.register_fake(f"qwen_gdn::{name}", trace, lib=_library)
    op = getattr(torch.ops.qwen_gdn, name).default

    def call(*args: Any) -> Any:
        place = len(args) - following - 1
        flat = (*args[:place], *args[place], *args[place + 1 :]) if fields else args
        if has_tangent(flat):  # it would be dropped without a word
            raise NotImplementedError(
                f"The {args[0]} backend's {name} has no forward-mode derivative. "
                f"Pass backend='reference', or set {env.BACKEND}=reference."
            )
        return op(*flat) if _needs_dispatcher(flat) else run(*args)

    return call
