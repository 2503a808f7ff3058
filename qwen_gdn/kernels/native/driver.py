"""Loads images and launches kernels through the CUDA driver, in the context that torch uses.

This uses ctypes rather than `cuda-bindings`. The driver requires a tensor map to be aligned to 64 bytes, but that
package (12.9 to 13.5) allocates it inside a Python object, which is aligned to 16; see NVIDIA/cuda-python#1692. Its
launches also still need ctypes for their arrays of parameters.
"""

import contextlib
import ctypes
import functools
import os
import struct
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

_MAX_DYNAMIC_SHARED_BYTES = 8  # a CUfunction_attribute
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0  # the keys of cuLaunchKernel's `extra`
_CONFIG, _ATTRIBUTE = struct.Struct("7I 2P I 4x"), struct.Struct("I 4x 3I 52x")  # CUlaunchConfig, CUlaunchAttribute
_COOPERATIVE, _CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 2, 4, 6  # kinds of CUlaunchAttribute
_ELEMENTS, _SWIZZLE_128, _L2_PROMOTION_128 = {"f16": 6, "bf16": 9}, 3, 2  # options of a tensor map
TENSOR_MAP_BYTES = 128
_Extra = c_void_p * 5


class DriverError(RuntimeError):
    """A call of the CUDA driver failed."""


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    library.cuLaunchKernel.argtypes = [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p]
    return library


def _call(name: str, *args: object) -> None:
    if status := getattr(_library(), name)(*args):
        text = c_char_p()
        _library().cuGetErrorString(status, byref(text))
        raise DriverError(f"{name} failed with CUDA error {status}: {(text.value or b'unknown').decode()}.")


@functools.cache
def _primary_context(index: int) -> c_void_p:
    device, context = c_int(), c_void_p()
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(device), index)
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


@contextlib.contextmanager
def _on(index: int) -> Iterator[None]:
    """The calling thread may be on another device, or have no context yet."""
    _call("cuCtxPushCurrent_v2", _primary_context(index))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


def _call_on(index: int, name: str, *args: object) -> None:
    current = c_void_p()
    _call("cuCtxGetCurrent", byref(current))
    with contextlib.nullcontext() if current.value == _primary_context(index).value else _on(index):
        _call(name, *args)


def load(index: int, image: bytes, kernels: tuple[str, ...], shared_bytes: int) -> dict[str, c_void_p]:
    """The kernels of an image, on device `index`. They stay loaded, as a captured graph may hold them."""
    module, functions = c_void_p(), {kernel: c_void_p() for kernel in kernels}
    with _on(index):
        _call("cuModuleLoadData", byref(module), image)
        for kernel, function in functions.items():
            _call("cuModuleGetFunction", byref(function), module, kernel.encode())
            _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
    return functions


def launch(
    index: int, function: c_void_p, blocks: int, threads: int, shared_bytes: int, stream: int, parameters: bytes
) -> None:
    """Enqueues a kernel. `parameters` are laid out as a C struct, and are copied before this returns."""
    size = c_size_t(len(parameters))
    extra = _Extra(
        _BUFFER_POINTER, ctypes.cast(c_char_p(parameters), c_void_p), _BUFFER_SIZE, ctypes.addressof(size), _END
    )
    _call_on(index, "cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, None, extra)


def launch_clusters(
    index: int, function: c_void_p, blocks: int, cluster: int, threads: int, shared_bytes: int, stream: int,
    addresses: ctypes.Array,
) -> None:  # fmt: skip
    """Like `launch`, in clusters of blocks that run at once, and given the address of each parameter."""
    attribute = ctypes.create_string_buffer(_ATTRIBUTE.pack(_CLUSTER_DIMENSION, cluster, 1, 1))
    sizes = blocks, 1, 1, threads, 1, 1, shared_bytes
    config = _CONFIG.pack(*sizes, stream, ctypes.addressof(attribute), cluster > 1)
    _call_on(index, "cuLaunchKernelEx", config, function, addresses, None)


def launch_cooperative(
    index: int, function: c_void_p, blocks: int, threads: int, shared_bytes: int, stream: int, parameter: bytes
) -> None:
    """Like `launch`, with one parameter and with PDL, for blocks that must all run at once."""
    kinds = _COOPERATIVE, _PROGRAMMATIC_STREAM_SERIALIZATION
    attributes = ctypes.create_string_buffer(b"".join(_ATTRIBUTE.pack(kind, 1, 0, 0) for kind in kinds))
    config = _CONFIG.pack(blocks, 1, 1, threads, 1, 1, shared_bytes, stream, ctypes.addressof(attributes), len(kinds))
    _call_on(index, "cuLaunchKernelEx", config, function, (c_char_p * 1)(parameter), None)


def tensor_map(
    index: int, element: str, address: int, sizes: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...]
) -> bytes:
    """Describes f16 or bf16 elements for TMA, with the 128-byte swizzle and zeros outside of `sizes`.

    `strides` are in bytes, and leave out the first axis, which is dense.
    """
    rank, buffer = len(sizes), ctypes.create_string_buffer(TENSOR_MAP_BYTES + 64)
    start = -ctypes.addressof(buffer) % 64
    _call_on(
        index, "cuTensorMapEncodeTiled", byref(buffer, start), _ELEMENTS[element], rank, c_void_p(address),
        (c_uint64 * rank)(*sizes), (c_uint64 * rank)(*strides), (c_uint * rank)(*box), (c_uint * rank)(*[1] * rank),
        0, _SWIZZLE_128, _L2_PROMOTION_128, 0,
    )  # fmt: skip
    return buffer.raw[start : start + TENSOR_MAP_BYTES]
