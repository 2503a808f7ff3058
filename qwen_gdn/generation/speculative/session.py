"""Keeps the cache of one `generate` call in a pool with room for its rounds, and shows it the result."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor
from transformers import Cache

from qwen_gdn.cache.pool import CacheLayers
from qwen_gdn.generation.cuda_graph import persistent_buffers, serialized
from qwen_gdn.generation.runner import GraphRunner
from qwen_gdn.generation.speculative.head_cache import HeadCache
from qwen_gdn.generation.speculative.pool_rounds import PoolRounds
from qwen_gdn.generation.speculative.rounds import Rounds
from qwen_gdn.generation.speculative.settings import Drafting
from qwen_gdn.generation.speculative.support import RoundModel

_ROOM = 512  # tokens; a cache that needs more moves to a larger pool later


class Prompt(NamedTuple):
    """What a call has after its prefill."""

    cache: Cache
    positions: Tensor  # [..., rows], of the first new token
    padding: Tensor | None
    head_cache: HeadCache | None


class Session:
    def __init__(
        self, runner: GraphRunner, model: RoundModel, drafting: Drafting, autocast: torch.dtype | None, prompt: Prompt
    ) -> None:
        self._runner, self.model, self.drafting, self.autocast = runner, model, drafting, autocast
        self._prompt, self._layers = prompt, cast(CacheLayers, CacheLayers.of(prompt.cache))
        self.device, self.first_length = runner.support.stages[0].device, self._layers.length
        self._is_torn = False

    @contextlib.contextmanager
    def running(self, sequences: Tensor, vocabulary: int, count: int) -> Iterator[None]:
        """For up to `count` more tokens after `sequences`, whose last is not in the cache yet.

        A cache has one length. So if the rows end at different ones, or an interrupt splits a round, it is emptied.
        """
        (_, positions, padding, head_cache), length = self._prompt, self.first_length
        self._vocabulary, self._last_length = vocabulary, length + count
        with serialized(self.device):
            self._bind()
            self.pool_rounds.start(sequences, length, positions, padding)
            if head_cache is not None:
                self.pool_rounds.start_head(head_cache, length, padding)
        self.rounds.context.vocabulary.reset()
        if head_cache is not None:
            self.rounds.context.vocabulary.note_prompt(sequences.flatten().tolist())
        try:
            yield
        finally:
            lengths = set(self.pool_rounds.progress.counters[: len(sequences), 0].tolist())
            if self._is_torn or len(lengths) > 1:
                self._layers.clear()
            else:
                self._binding.publish(self._layers, lengths.pop())

    @property
    def rounds(self) -> Rounds:
        return self.pool_rounds.rounds

    @contextlib.contextmanager
    def queueing(self) -> Iterator[Rounds]:
        with serialized(self.device):
            was_torn, self._is_torn = self._is_torn, True
            yield self.rounds
            self._is_torn = was_torn

    def grow(self) -> None:
        """Moves to a larger pool, once a row has filled this one."""
        with self.queueing():
            smaller = self.pool_rounds
            self._binding.publish(self._layers, self.capacity)
            self._bind()
            self.pool_rounds.take_over(smaller)
            self.rounds.context.vocabulary.take_over(smaller.rounds.context.vocabulary)

    def _bind(self) -> None:
        runner, model, drafting, (cache, positions, padding, _) = self._runner, self.model, self.drafting, self._prompt
        room = min(self._last_length - self._layers.length, _ROOM)
        bucket, self._binding = runner.bind(model.backbone, cache, self._layers, room, self.autocast)
        bucket.start(self._binding, positions, padding)
        kept = bucket.drafting.get(drafting.kind)
        if kept is None or not kept.suits(model, drafting, self._vocabulary):
            with persistent_buffers():
                kept = PoolRounds(model, drafting, self._vocabulary, bucket.pools[0], runner.memory, self.autocast)
        self.pool_rounds = bucket.drafting[drafting.kind] = kept
        self.rows, self.capacity = bucket.pools[0].rows, bucket.capacity
