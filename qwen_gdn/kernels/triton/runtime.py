"""The one way in which this back end launches a kernel."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch

Observer = Callable[[Any, tuple[Any, ...], dict[str, Any]], None]

_observer: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("observer", default=None)


@contextlib.contextmanager
def tracing(observer: Observer = lambda kernel, args, constants: None) -> Iterator[None]:
    """Hands each launch to `observer` in place of the device, so that launchers run on tensors without data."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def launch(kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
    """Runs `programs` programs on the device of `args[0]`. Grids have one axis, as the others stop at 65,535."""
    observer = _observer.get()
    if observer is not None:
        observer(kernel, args, constants)
    elif programs > 0:
        index = args[0].get_device()
        if index < 0 or index == torch.cuda.current_device():
            kernel.run(*args, grid=(programs,), warmup=False, enable_fp_fusion=True, **constants)
        else:
            with torch.cuda.device(index):
                kernel.run(*args, grid=(programs,), warmup=False, enable_fp_fusion=True, **constants)


def cdiv(count: int, size: int) -> int:
    """Division that rounds up. Unlike Triton's, it takes symbolic sizes and costs no more than the arithmetic."""
    return (count + size - 1) // size


def padded(size: int) -> int:
    """The smallest power of two that is at least `size`."""
    return 1 << (int(size) - 1).bit_length()
