"""The one way in which this back end launches a kernel."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch

Observer = Callable[[Any, tuple[Any, ...], dict[str, Any]], None]

_observer: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("observer", default=None)
_variants: dict[tuple[Any, ...], tuple[Any, Callable[..., None], list[Any]]] = {}


@contextlib.contextmanager
def tracing(observer: Observer = lambda kernel, args, constants: None) -> Iterator[None]:
    """Hands each launch to `observer` in place of the device, so that launchers run on tensors without data."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def launch(kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
    """Runs `programs` programs on the device of `args[0]`. Grids have one axis, as the others stop at 65,535.

    `args` are the kernel's run-time arguments; `constants` are all its others, and Triton's options.
    """
    observer = _observer.get()
    if observer is not None:
        observer(kernel, args, constants)
    elif programs > 0:
        index = args[0].get_device()
        if index < 0:
            _through_triton(kernel, programs, args, constants)
        elif index == torch._C._cuda_getDevice():
            _launch_compiled(kernel, programs, index, args, constants)
        else:
            with torch.cuda.device(index):
                _launch_compiled(kernel, programs, index, args, constants)


def _through_triton(kernel: Any, programs: int, args: tuple[Any, ...], constants: dict[str, Any]) -> Any:
    return kernel.run(*args, grid=(programs,), warmup=False, enable_fp_fusion=True, **constants)


def _launch_compiled(kernel: Any, programs: int, index: int, args: tuple[Any, ...], constants: dict[str, Any]) -> None:
    """Triton finds each variant once. Its search takes longer than a short kernel, so later calls skip it.

    The key holds all that Triton specialises on. Those calls also skip Triton's launch hooks.
    """
    key, values = [id(kernel), index, *constants, *constants.values()], []
    for arg in args:
        kind = type(arg)
        if kind is int:
            key.append(1 if arg == 1 else (arg % 16 == 0, -(2**31) <= arg < 2**31))
        elif kind is float or kind is bool or arg is None:
            key.append(kind)
        else:
            dtype, arg = arg.dtype, arg.data_ptr()
            key.append((dtype, arg % 16 == 0))
        values.append(arg)
    variant = _variants.get(known := tuple(key))
    if variant is None:
        compiled = _through_triton(kernel, programs, args, constants)
        rest = [constants[name] for name in kernel.arg_names[len(args) :]]
        _variants[known] = compiled, compiled.run, rest
    else:
        compiled, run, rest = variant
        stream = torch._C._cuda_getCurrentRawStream(index)
        run(programs, 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None, *values, *rest)


def cdiv(count: int, size: int) -> int:
    """Division that rounds up. Unlike Triton's, it takes symbolic sizes and costs no more than the arithmetic."""
    return (count + size - 1) // size


def padded(size: int) -> int:
    """The smallest power of two that is at least `size`."""
    return 1 << (int(size) - 1).bit_length()
