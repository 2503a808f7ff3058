"""The buffers and graphs that decode batches of one rounded size and length."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from qwen_gdn.cache.pool import CacheBinding, CacheLayers, Pool
from qwen_gdn.generation.cuda_graph import CapturedGraph, serialized
from qwen_gdn.generation.sampler import Sampler

if TYPE_CHECKING:
    from qwen_gdn.generation.speculative.pool_rounds import PoolRounds


class Step(Protocol):
    def run(self) -> None:
        """Takes each active row through one stage's layers. Never waits for the device."""


class StageGraph:
    """One stage of a decode step: its pool, the fp32 residual stream [rows, H] that it updates, and its graph."""

    def __init__(self, pool: Pool, residual: Tensor, step: Step, graph: CapturedGraph) -> None:
        self.pool, self.residual, self.step, self.graph = pool, residual, step, graph
        self._warm = False

    def run(self) -> None:
        with serialized(self.graph.device):
            if not self._warm:
                self._warm_up()
            self.graph.run(self._work)

    def _work(self) -> None:
        self.step.run()
        self.pool.advance()

    def _warm_up(self) -> None:
        """Compiles and captures with no row active, since an interrupt meanwhile would leave half a step done."""
        active = self.pool.metadata.active
        saved = active.clone(), self.residual.clone()
        active.zero_()
        try:
            self.graph.run(self._work)
        finally:
            active.copy_(saved[0])
            self.residual.copy_(saved[1])
        self._warm = True


class DecodeBucket:
    """A step reads the embeddings in `inputs` and leaves the last hidden states in `outputs`, both [rows, H]."""

    def __init__(self, key: tuple[int, int, torch.dtype | None], stages: Sequence[StageGraph], outputs: Tensor) -> None:
        self.key = key  # rows, capacity and autocast dtype
        self.stages, self.inputs, self.outputs = stages, stages[0].residual, outputs
        self.pools = [stage.pool for stage in stages]
        self.capacity = self.pools[0].capacity
        self.samplers: dict[object, Sampler] = {}
        self.drafting: dict[str, PoolRounds] = {}  # by the kind of drafter

    @property
    def nbytes(self) -> int:
        return sum(pool.nbytes for pool in self.pools) + sum(rounds.nbytes for rounds in self.drafting.values())

    @property
    def free(self) -> bool:
        return all(pool.free for pool in self.pools)

    def start(self, binding: CacheBinding, positions: Tensor, padding: Tensor | None) -> None:
        """Sets the rows' metadata for the token that follows the cache, at `positions` [..., rows]."""
        for stage in self.stages:
            with serialized(stage.graph.device):
                stage.pool.start_rows(binding.rows, binding.length, positions, padding)

    def step(self, first_stage: int = 0) -> None:
        """Queues one decode step. A copy between two devices orders their streams by itself."""
        for index in range(first_stage, len(self.stages)):
            if index:
                self.stages[index].residual.copy_(self.stages[index - 1].residual)
            self.stages[index].run()

    def finish(self, binding: CacheBinding, layers: CacheLayers) -> None:
        """Waits for the queued steps, and shows the cache their tokens. It completes a step that was interrupted."""
        lengths = [int(pool.metadata.lengths[0]) for pool in self.pools]
        if lengths[-1] < lengths[0]:
            self.step(first_stage=lengths.index(lengths[-1]))
        binding.publish(layers, lengths[0])
