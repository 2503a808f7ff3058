"""Launches Triton kernels. All uses of Triton's private API are here."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from qwen_gdn.compat.torch import current_device, current_stream

Observer = Callable[[Any, tuple[Any, ...], dict[str, Any]], None]
Variant = Callable[[int, list[Any]], None]  # takes the programs, and the arguments with addresses for tensors

_COMPILERS = 8  # threads; Triton holds the GIL for part of each compile


class Launch(NamedTuple):
    """The arguments of one `launch`."""

    kernel: Any  # or for `launch_native`, its variant
    programs: int
    args: tuple[Any, ...]
    constants: dict[str, Any]


_log: contextvars.ContextVar[list[Launch] | None] = contextvars.ContextVar("log", default=None)
_observer: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("observer", default=None)
_compiles_ahead = contextvars.ContextVar("compiles_ahead", default=False)
_variants: dict[tuple[Any, ...], Variant] = {}


@contextlib.contextmanager
def tracing(observer: Observer = lambda kernel, args, constants: None) -> Iterator[None]:
    """Sends each launch to `observer` instead of the device, so that launchers run on tensors without data."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


@contextlib.contextmanager
def compiling_ahead() -> Iterator[None]:
    """Launches inside do not reach the device. Their kernels compile on several threads, and are ready at the end.

    Inside another such block, they are ready at the end of that one. If one fails here, its first real launch
    compiles it again, and raises the error.
    """
    if _compiles_ahead.get():
        yield
        return
    started = set()

    def start(kernel: Any, args: tuple[Any, ...], constants: dict[str, Any]) -> None:
        if (index := _device_of(args[0])) < 0:
            return
        if (key := _specialize(kernel, index, args, constants)[0]) not in _variants and key not in started:
            started.add(key)
            _ = kernel.cache_key  # It depends on which kernels were hashed before, so it must not depend on timing.
            pool.submit(_compile, kernel, index, args, constants)

    token = _compiles_ahead.set(True)
    try:
        with ThreadPoolExecutor(_COMPILERS) as pool, tracing(start):
            yield
    finally:
        _compiles_ahead.reset(token)


def _compile(kernel: Any, index: int, args: tuple[Any, ...], constants: dict[str, Any]) -> None:
    """Fills Triton's caches. The launcher that it builds is dropped, and the first launch loads it again.

    In Triton 3.6 all launchers are modules of one name, so threads that load them at once may get each other's.
    """
    with torch.cuda.device(index):
        compiled = kernel.run(*args, grid=(1,), warmup=True, enable_fp_fusion=True, **constants)
        driver.active.launcher_cls(compiled.src, compiled.metadata)


def _device_of(arg: torch.Tensor | TensorDescriptor) -> int:
    return (arg if isinstance(arg, torch.Tensor) else arg.base).get_device()


def is_tracing() -> bool:
    """Whether launches go to an observer."""
    return _observer.get() is not None


@contextlib.contextmanager
def logged() -> Iterator[list[Launch]]:
    """Lists the launches that reach the device."""
    launches: list[Launch] = []
    token = _log.set(launches)
    try:
        yield launches
    finally:
        _log.reset(token)


def launch(kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
    """Runs `programs` programs on the device of `args[0]`. Grids have one axis, as the others stop at 65,535.

    `args` are the kernel's run-time arguments; `constants` are all its others, and Triton's options.
    """
    observer = _observer.get()
    if observer is not None:
        observer(kernel, args, constants)
    elif programs > 0:
        if (log := _log.get()) is not None:
            log.append(Launch(kernel, programs, args, constants))
        index = _device_of(args[0])
        if index < 0:
            _through_triton(kernel, programs, args, constants)
        elif index == current_device():
            _launch_compiled(kernel, programs, index, args, constants)
        else:
            with torch.cuda.device(index):
                _launch_compiled(kernel, programs, index, args, constants)


def launch_native(variant: Variant, programs: int, *args: Any) -> None:
    """Runs a kernel that Triton did not compile, so that it takes part in a plan."""
    if (log := _log.get()) is not None:
        log.append(Launch(variant, programs, args, {}))
    variant(programs, [arg.data_ptr() if isinstance(arg, torch.Tensor) else arg for arg in args])


def _through_triton(kernel: Any, programs: int, args: tuple[Any, ...], constants: dict[str, Any]) -> Any:
    return kernel.run(*args, grid=(programs,), warmup=False, enable_fp_fusion=True, **constants)


def _specialize(kernel: Any, index: int, args: tuple[Any, ...], constants: dict[str, Any]) -> tuple[tuple, list]:
    """All that Triton specializes on, and `args` with addresses in place of tensors."""
    key, values = [id(kernel), index, *constants, *constants.values()], []
    for arg in args:
        kind = type(arg)
        if kind is int:
            key.append(1 if arg == 1 else (arg % 16 == 0, -(2**31) <= arg < 2**31))
        elif kind is float or kind is bool or arg is None:
            key.append(kind)
        elif kind is TensorDescriptor:
            key.append((arg.base.dtype, *arg.block_shape))
        else:
            dtype, arg = arg.dtype, arg.data_ptr()
            key.append((dtype, arg % 16 == 0))
        values.append(arg)
    return tuple(key), values


def _launch_compiled(kernel: Any, programs: int, index: int, args: tuple[Any, ...], constants: dict[str, Any]) -> None:
    """Triton finds each variant once. Its search takes longer than a short kernel, so later calls skip it.

    Those calls also skip Triton's launch hooks.
    """
    key, values = _specialize(kernel, index, args, constants)
    variant = _variants.get(key)
    if variant is not None:
        variant(programs, values)
        return
    compiled = _through_triton(kernel, programs, args, constants)
    run = compiled.run
    rest = [constants[name] for name in kernel.arg_names[len(args) :]]

    def launch_variant(programs: int, values: list[Any]) -> None:
        stream = current_stream(index)
        run(programs, 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None, *values, *rest)

    _variants[key] = launch_variant


def variant_of(done: Launch) -> Variant:
    """The compiled kernel of a launch that has run. Its device must be current when it is called."""
    if not hasattr(done.kernel, "run"):
        return done.kernel
    return _variants[_specialize(done.kernel, _device_of(done.args[0]), done.args, done.constants)[0]]


def cdiv(count: int, size: int) -> int:
    """Division that rounds up. Unlike Triton's, it takes symbolic sizes and costs no more than the arithmetic."""
    return (count + size - 1) // size


def padded(size: int) -> int:
    """The smallest power of two that is at least `size`."""
    return 1 << (int(size) - 1).bit_length()
