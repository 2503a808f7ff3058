"""Greedy search and sampling as two graphs a token. The host queues each token before it reads the one before."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from qwen_gdn.cache.pool import Layers
from qwen_gdn.generation.cuda_graph import CapturedGraph, in_turn, lasting
from qwen_gdn.generation.guards import Snapshot
from qwen_gdn.generation.runner import DecodeBucket, GraphRunner
from qwen_gdn.generation.sampler import GenerationPlan, Sampler, SamplingParams

_ROOM = 512  # tokens; a cache that needs more moves to a larger pool later
_MOST_PICKERS = 8


class Loop:
    """One call of `generate`, from its first new token on."""

    def __init__(
        self, engine: GraphRunner, backbone: Any, head: Snapshot, course: GenerationPlan, streamer: Any
    ) -> None:
        self.engine, self.backbone, self.head, self.course, self.streamer = engine, backbone, head, course, streamer
        self.device = backbone.norm.weight.device
        self.ended: list[bool] = []

    def run(self, sequences: Tensor, vocabulary: int, cache: Any, positions: Tensor, padding: Tensor | None) -> Tensor:
        """Continues `sequences`, whose last token is new: it follows the cache, at `positions` [..., rows]."""
        (rules, least, most), self.ended = self.course, [False] * len(sequences)
        layers: Any = Layers.of(cache)
        self._note(sequences[:, -1].cpu())
        while sequences.shape[1] < most and not all(self.ended):
            may_end = sequences.shape[1] >= least
            count = (most if may_end else min(least, most)) - sequences.shape[1]
            with in_turn(self.device):
                slot, loan = self.engine.borrow(self.backbone, cache, layers, min(most - sequences.shape[1], _ROOM))
                slot.aim(loan, positions, padding)
                picker = self._picker(slot, rules._replace(may_end=may_end), loan.rows, vocabulary)
                picker.start(sequences, ~torch.tensor(self.ended))
                slot.pool.inputs[: loan.rows] = self.backbone.embed_tokens(sequences[:, -1])
            picked = []
            try:
                for tokens in self._tokens(slot, picker, min(count, slot.pool.capacity - loan.length)):
                    picked.append(tokens)
                    self._note(tokens)
                    if all(self.ended):
                        break
            finally:  # an interrupted call leaves a whole cache too
                loan.publish(layers, int(slot.pool.length))
            sequences = torch.cat([sequences, torch.stack(picked, 1).to(self.device)], 1)
            positions = positions + len(picked)
        return sequences

    def _note(self, tokens: Tensor) -> None:
        ends = self.course.rules.ends
        self.ended = [ended or token in ends for ended, token in zip(self.ended, tokens.tolist(), strict=True)]
        if self.streamer is not None:
            self.streamer.put(tokens)

    def _picker(self, slot: DecodeBucket, rules: SamplingParams, rows: int, vocabulary: int) -> Sampler:
        key = rules, rows, repr(self.head.reading)
        picker = slot.pickers.pop(key, None)
        if picker is None:
            with lasting():
                picker = Sampler(rules, rows, vocabulary, CapturedGraph(self.device, self.engine.scratch))
        slot.pickers[key] = picker
        if len(slot.pickers) > _MOST_PICKERS:
            del slot.pickers[next(iter(slot.pickers))]
        return picker

    def _tokens(self, slot: DecodeBucket, picker: Sampler, count: int) -> Iterator[Tensor]:
        """Up to `count` tokens for each row, on the host."""
        arrivals = [torch.cuda.Event() for _ in picker.inbox] if self.device.type == "cuda" else []
        inbox, head, embedding = picker.inbox.unbind(), self.head.roots[0], self.backbone.embed_tokens
        for index in range(count + 1):
            if index < count:
                with in_turn(self.device):
                    slot.step(self.backbone)
                    picker.pick(slot.pool, head, embedding)
                    inbox[index % 2].copy_(picker.tokens, non_blocking=True)
                    if arrivals:
                        arrivals[index % 2].record()
            if index > 0:
                if arrivals:
                    arrivals[(index - 1) % 2].synchronize()
                yield inbox[(index - 1) % 2][:, 0].clone()
