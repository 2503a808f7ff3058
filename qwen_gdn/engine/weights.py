"""Notices when a model's weights have changed, which makes every cached state stale."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from qwen_gdn.compat.torch import version_of
from qwen_gdn.generation.guards import Snapshot

_PLAIN = (Tensor, nn.Parameter)  # a snapshot notices when one of these moves


class WeightWatch:
    """Version counters are quick to read, but miss writes through `.data` and some fused optimizers.

    Checksums miss none of those, and take as long as one decode step. With `fused`, a kernel computes them.
    """

    def __init__(self, backbone: nn.Module, fused: bool) -> None:
        self._backbone, self._snapshot = backbone, Snapshot([backbone])
        tensors = [tensor for tensor in self._snapshot.tensors if not tensor.is_meta]
        self._counted = [tensor for tensor in tensors if not tensor.is_inference()]
        self._versions, self._checksums = self._read_versions(), list[bytes]()
        tensors = [tensor for tensor in tensors if type(tensor.data) is Tensor]
        devices = dict.fromkeys(tensor.device for tensor in tensors)
        self._readers = [_reader([x for x in tensors if x.device == device], fused) for device in devices]

    @property
    def holds(self) -> bool:
        """Whether the model still has the modules, hooks, adapters and tensors that it had at first."""
        return self._snapshot.holds([self._backbone])

    def changed(self, read_values: bool) -> bool:
        """Whether a weight was written to since the last call. Call it only while `holds` is true.

        With `read_values`, it waits for the device.
        """
        before, self._versions = (self._versions, self._checksums), self._read_versions()
        if read_values:
            self._checksums = [read().cpu().numpy().tobytes() for read in self._readers]
        return before != (self._versions, self._checksums)

    def _read_versions(self) -> list[int]:
        return list(map(version_of, self._counted))


def _reader(tensors: list[Tensor], fused: bool) -> Callable[[], Tensor]:
    """A function that computes the checksums of tensors on one device."""
    if fused and all(tensor.is_cuda and tensor.is_contiguous() and type(tensor) in _PLAIN for tensor in tensors):
        from qwen_gdn.kernels.decode import checksums, spans_of  # it imports Triton

        return functools.partial(checksums, spans_of(tensors))
    return lambda: torch.stack([_words(tensor.data).sum() for tensor in tensors])


def _words(tensor: Tensor) -> Tensor:
    """The bytes of a tensor, as 64-bit integers if they divide into those."""
    flat = tensor.reshape(-1).view(torch.uint8)
    return flat if len(flat) % 8 or flat.storage_offset() % 8 or flat.data_ptr() % 8 else flat.view(torch.int64)
