"""Launches the TileLang kernels.

A tensor map makes TMA stop at a sequence's end. It has an axis of 2^30 rows and an axis of offsets with the same
stride. `count` tokens from `first` on are the last `count` of those rows at the offset first + count, so the rest of
the tile is past the end of the axis: it is loaded as zeros and is not stored. A last axis subtracts the 2^30 rows
again, by wrapping around in 64 bits. A base address before the tensor would be simpler, but TMA needs memory there.
"""

import ctypes
import functools
import itertools
import struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qwen_gdn.compat.torch import current_stream
from qwen_gdn.kernels.launch import rows
from qwen_gdn.kernels.native import driver
from qwen_gdn.kernels.tilelang import build
from qwen_gdn.kernels.tilelang.formats import CHUNK
from qwen_gdn.kernels.triton import runtime

_BLOCK_BYTES = 128  # of a row of half a head
_ROWS = 2**30
_CODES = {"map": f"{driver.TENSOR_MAP_BYTES}s", "pointer": "Q", "int": "i", "float": "f"}
_NOTHING = {"map": bytes(driver.TENSOR_MAP_BYTES), "pointer": 0, "int": 0, "float": 0.0}


class Tiles(NamedTuple):
    """A 16-bit [B, T, ...] tensor of heads of 128, for TMA."""

    tensor: Tensor
    shape: tuple[int, int, int]  # tokens, elements in a row, and the rows' spacing


def tiles(tensor: Tensor) -> Tiles:
    """`tensor` itself, unless its rows do not start at multiples of 16 bytes: then a copy."""
    tensor, spacing = rows(tensor)
    width = tensor.shape[2] * (tensor.shape[3] if tensor.ndim == 4 else 1)
    if runtime.is_tracing():
        return Tiles(tensor, (0, 0, 0))
    if not tensor.numel():
        return Tiles(tensor.new_empty(width), (0, width, width))
    if spacing % 8 or tensor.data_ptr() % 16:
        tensor, spacing = tensor.clone(memory_format=torch.contiguous_format), width
    return Tiles(tensor, (tensor.shape[0] * tensor.shape[1], width, spacing))


@functools.lru_cache(maxsize=4096)
def _tensor_map(index: int, dtype: torch.dtype, address: int, tokens: int, width: int, spacing: int) -> bytes:
    sizes = (64, _ROWS, width // 64, tokens + 1, _ROWS + 1)
    strides = (2 * spacing, _BLOCK_BYTES, 2 * spacing, 2**64 // _ROWS - 2 * spacing)
    return driver.tensor_map(index, build.ELEMENTS[dtype], address, sizes, strides, (64, CHUNK, 2, 1, 1))


class _Kernel:
    """A kernel on one device."""

    def __init__(self, name: str, dtype: torch.dtype, index: int) -> None:
        self.image, self.dtype, self.index = build.images(dtype)[name], dtype, index
        self.function = driver.load(index, self.image.cubin, (f"gdn_{name}",), self.image.shared_bytes)[f"gdn_{name}"]
        codes = [_CODES[kind] for kind in self.image.parameters.values()]
        self.layout = struct.Struct("=" + "".join(codes))
        self.offsets = [0, *itertools.accumulate(struct.calcsize(code) for code in codes[:-1])]

    def run(self, shapes: dict[int, tuple[int, int, int]], cluster: int, blocks: int, values: list[Any]) -> None:
        """`values` has an address for each tensor; those with a place in `shapes` become tensor maps."""
        for place, shape in shapes.items():
            values[place] = _tensor_map(self.index, self.dtype, values[place], *shape)
        packed = ctypes.create_string_buffer(self.layout.pack(*values))
        start = ctypes.addressof(packed)
        addresses = (ctypes.c_void_p * len(values))(*[start + offset for offset in self.offsets])
        sizes = blocks, cluster, self.image.threads, self.image.shared_bytes
        driver.launch_clusters(self.index, self.function, *sizes, current_stream(self.index), addresses)


_kernel = functools.cache(_Kernel)


def launch(name: str, like: Tensor, blocks: int, cluster: int = 1, **arguments: Any) -> None:
    """Runs the kernel's variant for the dtype of `like`, on torch's current stream of its device.

    A parameter that is not among the `arguments` is zero, and an argument that the kernel does not use is dropped.
    """
    if runtime.is_tracing() or blocks == 0:
        return
    kernel = _kernel(name, like.dtype, like.get_device())
    values = [arguments.get(parameter, _NOTHING[kind]) for parameter, kind in kernel.image.parameters.items()]
    shapes = {place: value.shape for place, value in enumerate(values) if type(value) is Tiles}
    values = [value.tensor if type(value) is Tiles else value for value in values]
    runtime.launch_native(functools.partial(kernel.run, shapes, cluster), blocks, *values)
