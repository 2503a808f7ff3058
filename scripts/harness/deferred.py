"""Finds the kernels that the baselines would compile, without compiling or launching any, and compiles one elsewhere.

It reaches into Triton's and TileLang's JIT classes. A kernel that it misses is merely compiled on its first real call.
"""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

Submit = Callable[..., None]  # takes a function of this module, the kernel's module and name, then its variant


def compile_triton(module: str, name: str, source: tuple[Any, ...], target: Any, options: dict[str, Any]) -> None:
    import triton

    triton.knobs.compilation.store_binary_only = True  # no intermediate code: a much smaller cache
    kernel = getattr(importlib.import_module(module), name)
    while not isinstance(kernel, triton.JITFunction):  # under its heuristics and its autotuner
        kernel = kernel.fn
    triton.compile(triton.compiler.ASTSource(kernel, *source), target=target, options=options)


def compile_tilelang(module: str, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    getattr(importlib.import_module(module), name)(*args, **kwargs)


@contextlib.contextmanager
def defer_triton(submit: Submit) -> Iterator[None]:
    """Inside, an uncompiled Triton kernel is submitted, in every configuration that its autotuner would try."""
    import triton
    from triton.runtime.autotuner import Autotuner

    def note(
        kernel: Any, _key: str, signature: Any, device: int, constants: Any, options: Any, attrs: Any, *_: Any
    ) -> None:
        target = kernel.device_caches[device][2]
        source = (signature, constants, attrs)
        submit(compile_triton, kernel.fn.__module__, kernel.fn.__name__, source, target, vars(options))

    def visit_all(tuner: Any, *args: Any, **kwargs: Any) -> None:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        for config in tuner.prune_configs(kwargs):
            tuner.fn.run(*args, **kwargs, **config.all_kwargs())

    with mock.patch.object(triton.JITFunction, "_do_compile", note), mock.patch.object(Autotuner, "run", visit_all):
        yield


@contextlib.contextmanager
def defer_tilelang(submit: Submit) -> Iterator[None]:
    """Inside, a TileLang kernel factory is submitted, and returns a kernel that does nothing."""

    def note(factory: Any, *args: Any, **kwargs: Any) -> Callable[..., None]:
        function = factory.func.orig_func
        submit(compile_tilelang, function.__module__, function.__name__, args, kwargs)
        return lambda *_: None

    with mock.patch.object(importlib.import_module("tilelang.jit").JITImpl, "__call__", note):
        yield
