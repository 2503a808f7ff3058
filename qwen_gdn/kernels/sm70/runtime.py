"""Launches this backend's kernels."""

import contextlib
import contextvars
import functools
import struct
from collections.abc import Callable, Iterator
from ctypes import c_void_p
from typing import Any

import torch
from torch import Tensor

from qwen_gdn.compat.torch import current_stream
from qwen_gdn.kernels.launch import gpu_info
from qwen_gdn.kernels.native import driver
from qwen_gdn.kernels.sm70 import build

Observer = Callable[[str, tuple[Any, ...]], None]

_observer: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("observer", default=None)


@contextlib.contextmanager
def tracing(observer: Observer = lambda kernel, args: None) -> Iterator[None]:
    """Sends each launch to `observer` instead of the device, so that launchers run on tensors without data."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def is_tracing() -> bool:
    """Whether launches go to an observer."""
    return _observer.get() is not None


def launch(kernel: str, like: Tensor, blocks: int, threads: int, *args: Any) -> None:
    """Runs the kernel's variant for the dtype of `like`, on torch's current stream of its device.

    `args` are the kernel's parameters with their structs spread out: a tensor or None for a pointer, an int for an
    i64 and a float for a float.
    """
    observer = _observer.get()
    if observer is not None:
        observer(kernel, args)
    elif blocks > 0:
        run(kernel, like, blocks, threads, args)


def packed(args: tuple[Any, ...]) -> bytes:
    """The parameters as C lays them out."""
    layout = "".join(["f" if type(arg) is float else "q" for arg in args])
    return struct.pack(
        layout, *[arg.data_ptr() if isinstance(arg, Tensor) else 0 if arg is None else arg for arg in args]
    )


def run(kernel: str, like: Tensor, blocks: int, threads: int, args: tuple[Any, ...]) -> None:
    """The part of `launch` that needs a GPU."""
    index = like.get_device()
    functions, shared_bytes = _loaded(build.FILE_OF[kernel], like.dtype, index)
    driver.launch(index, functions[kernel], blocks, threads, shared_bytes, current_stream(index), packed(args))


_images = functools.cache(build.build_pass)


@functools.cache
def _loaded(name: str, dtype: torch.dtype, index: int) -> tuple[dict[str, c_void_p], int]:
    target = build.target_for(gpu_info(torch.device("cuda", index)).capability)
    kernels, shared_bytes = build.FILES[name].kernels, build.shared_bytes(name, dtype)
    image = _images(next(names for names in build.PASSES if name in names), dtype, target)[name]
    try:
        return driver.load(index, image, kernels, shared_bytes), shared_bytes
    except driver.DriverError:  # a shared cache may hold an image from a compiler newer than this driver
        return driver.load(index, build.build(name, dtype, target), kernels, shared_bytes), shared_bytes


def cdiv(count: int, size: int) -> int:
    """Division that rounds up."""
    return (count + size - 1) // size
