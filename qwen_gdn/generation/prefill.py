"""One short prompt under a graph, since launching its kernels takes several times as long as running them.

The prompt is padded on the right to a round length. Causal attention never looks there, and the mixer takes the padding
for a second sequence.
"""

from typing import Any

import torch
from torch import Tensor

from qwen_gdn.batch.metadata import BatchMetadata, SequenceInfo
from qwen_gdn.cache.pool import Layers, Stores, unstack
from qwen_gdn.generation.cuda_graph import CapturedGraph, Scratch

LONGEST = 2048


def _round_up(length: int) -> int:
    step = 128 if length <= 1024 else 256
    return -(-length // step) * step


class PrefillGraphs:
    """A graph for each round length, and the buffers that they share."""

    def __init__(self, config: Any, like: Tensor, scratch: Scratch) -> None:
        self.scratch = scratch
        self.stores = Stores.zeros(config, 1, LONGEST, like)
        self.hidden = like.new_zeros((1, LONGEST, config.hidden_size))
        self.positions = like.new_zeros((3, 1, LONGEST), dtype=torch.int64)
        self.cuts = like.new_zeros(3, dtype=torch.int32)
        self.replays: dict[int, CapturedGraph] = {}

    def run(self, backbone: Any, hidden: Tensor, positions: Tensor, layers: Layers) -> Tensor:
        """The last hidden states of `hidden` [1, T, H]. Fills the empty cache."""
        length = hidden.shape[1]
        width = _round_up(length)
        self.hidden[:, :length] = hidden
        self.hidden[:, length:width] = 0
        self.positions[..., :length] = positions
        self.cuts[1], self.cuts[2] = length, width
        if width not in self.replays:
            self.replays[width] = CapturedGraph(hidden.device, self.scratch)
        self.replays[width].run(lambda: self._work(backbone, width))
        layers.assign(unstack(Stores(*(store.clone() for store in self.stores.part(1, length)))), length)
        return self.hidden[:, :length].clone()

    def _work(self, backbone: Any, width: int) -> None:
        cache: Any = _Collector(backbone.config)
        metadata = BatchMetadata(cache, SequenceInfo(self.cuts, (width, 0), width, None, False))
        positions = (self.positions if backbone.rotary_axes else self.positions[0])[..., :width]
        self.hidden[:, :width] = backbone.run_layers(self.hidden[:, :width], positions, None, metadata)
        torch._foreach_copy_(unstack(self.stores.part(1, width)), [*cache.convs, *cache.states, *cache.pairs])


class _Collector:
    """An empty cache, and each of its layers, that notes what it is given."""

    record_past = False

    def __init__(self, config: Any) -> None:
        self.count = config.num_hidden_layers
        self.convs: list[Tensor] = []
        self.states: list[Tensor] = []
        self.pairs: list[Tensor] = []

    @property
    def layers(self) -> list["_Collector"]:
        return [self] * self.count

    def read(self) -> tuple[None, None]:
        return None, None

    def write(self, states: tuple[Tensor, Tensor], tokens: int) -> None:
        self.convs.append(states[0][:1])
        self.states.append(states[1][:1])

    def update(self, keys: Tensor, values: Tensor, index: int) -> tuple[Tensor, Tensor]:
        self.pairs += keys, values
        return keys, values
