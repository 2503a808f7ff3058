"""A checksum of each span of any number of tensors, in one launch; a program owns a span."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.triton.runtime import launch

_SPAN_BYTES = 2**20


@triton.jit
def _checksum(spans, sums, BLOCK: tl.constexpr):
    address, size = tl.load(spans + 2 * tl.program_id(0)), tl.load(spans + 2 * tl.program_id(0) + 1).to(tl.int32)
    places, total = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.int64)
    blocks = tl.where(address % 8 == 0, size // (8 * BLOCK), 0)
    for block in range(blocks):
        total += tl.load(address.to(tl.pointer_type(tl.int64)) + block * BLOCK + places)
    for first in range(blocks * (8 * BLOCK), size, BLOCK):
        rest = tl.load(address.to(tl.pointer_type(tl.uint8)) + first + places, mask=first + places < size, other=0)
        total += rest.to(tl.int64)
    tl.store(sums + tl.program_id(0), tl.sum(total * (2 * places + 1)))


def spans_of(tensors: Sequence[Tensor]) -> Tensor:
    """int64 [spans, 2]: the address and the bytes of each span of these contiguous tensors, on their one device."""
    spans = [
        (tensor.data_ptr() + start, min(tensor.nbytes - start, _SPAN_BYTES))
        for tensor in tensors
        for start in range(0, tensor.nbytes, _SPAN_BYTES)
    ]
    return torch.tensor(spans, dtype=torch.int64, device=tensors[0].device)


def checksums(spans: Tensor) -> Tensor:
    """int64 [spans]. The tensors must still be where they were."""
    sums = spans.new_empty(len(spans))
    launch(_checksum, len(spans), spans, sums, BLOCK=2048, num_warps=8)
    return sums
