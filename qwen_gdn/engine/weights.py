"""Notices when a model's weights have changed, which makes every cached state stale."""

import torch
from torch import Tensor, nn

from qwen_gdn.compat.torch import version_of
from qwen_gdn.generation.cuda_graph import CapturedGraph, GraphMemory
from qwen_gdn.generation.guards import Snapshot


class WeightWatch:
    """Version counters are quick to read, but miss writes through `.data` and some fused optimizers.

    Checksums miss none of those, and take as long as one decode step.
    """

    def __init__(self, backbone: nn.Module) -> None:
        self._backbone, self._snapshot = backbone, Snapshot([backbone])
        tensors = [tensor for tensor in self._snapshot.tensors if not tensor.is_meta]
        self._counted = [tensor for tensor in tensors if not tensor.is_inference()]
        self._versions, self._checksums = self._read_versions(), list[int]()
        self._groups, tensors = [], [tensor for tensor in tensors if type(tensor.data) is Tensor]
        for device in dict.fromkeys(tensor.device for tensor in tensors):
            group = [tensor for tensor in tensors if tensor.device == device]
            sums = torch.zeros(len(group), dtype=torch.int64, device=device)
            self._groups.append((group, sums, CapturedGraph(device, GraphMemory(), None)))

    @property
    def holds(self) -> bool:
        """Whether the model still has the modules, hooks, adapters and tensors that it had at first."""
        return self._snapshot.holds([self._backbone])

    def changed(self, read_values: bool) -> bool:
        """Whether a weight was written to since the last call. With `read_values`, it waits for the device."""
        before, self._versions = (self._versions, self._checksums), self._read_versions()
        if read_values:
            self._checksums = [checksum for group in self._groups for checksum in _checksums(*group)]
        return before != (self._versions, self._checksums)

    def _read_versions(self) -> list[int]:
        return list(map(version_of, self._counted))


def _checksums(tensors: list[Tensor], sums: Tensor, graph: CapturedGraph) -> list[int]:
    def work() -> None:
        torch.stack([_words(tensor.data).sum() for tensor in tensors], out=sums)

    graph.run(work)
    return sums.tolist()


def _words(tensor: Tensor) -> Tensor:
    """The bytes of a tensor, as 64-bit integers if they divide into those."""
    flat = tensor.reshape(-1).view(torch.uint8)
    return flat if len(flat) % 8 or flat.storage_offset() % 8 or flat.data_ptr() % 8 else flat.view(torch.int64)
