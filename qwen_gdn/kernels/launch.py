"""GPU properties and tensor layouts, for the kernel backends."""

import functools
from typing import NamedTuple

import torch

_WIDEST = 2**24  # offsets within a tile of up to 128 rows stay in 32 bits


class GpuInfo(NamedTuple):
    """The properties of a GPU that launch settings depend on."""

    capability: int  # 90 for SM90
    shared_bytes: int  # the most that one block may use
    processors: int  # streaming multiprocessors


@functools.cache
def gpu_info(device: torch.device) -> GpuInfo:
    """The properties of `device`. Kernels that are interpreted on the CPU get those of an H100."""
    if device.type != "cuda":
        return GpuInfo(90, 227 * 1024, 132)
    properties = torch.cuda.get_device_properties(device)
    capability = 10 * properties.major + properties.minor
    shared_bytes = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]  # torch's stub omits it
    return GpuInfo(capability, shared_bytes, properties.multi_processor_count)


def rows(tensor: torch.Tensor, leading: int = 2) -> tuple[torch.Tensor, int]:
    """`tensor` as evenly spaced dense rows, and their spacing in elements; the first `leading` axes count rows.

    A slice of a wider tensor is returned as it is. Any other layout is copied.
    """
    shape, strides = tensor.shape, tensor.stride()
    width = 1
    even = True
    for axis in range(len(shape) - 1, leading - 1, -1):
        even = even and (shape[axis] == 1 or strides[axis] == width)
        width *= shape[axis]
    spacing, count = strides[leading - 1], shape[leading - 1]
    for axis in range(leading - 2, -1, -1):
        even = even and (shape[axis] == 1 or strides[axis] == spacing * count)
        count *= shape[axis]
    if even and (spacing == width or width < spacing <= _WIDEST):
        return tensor, spacing
    return tensor.contiguous(), width
