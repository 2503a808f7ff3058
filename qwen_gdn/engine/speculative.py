"""Runs a round of speculative decoding for the running requests, with a graph for each round number of rows and drafts.

How far a request has come is kept on the device, so the next round is queued before the host has read the last. With a
drafter, every decode step is such a round, even one without drafts: the drafter has to follow each token.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qwen_gdn.batch.transfer import upload
from qwen_gdn.engine.context import StepContext
from qwen_gdn.engine.decode import round_rows
from qwen_gdn.engine.inputs import StepInputs
from qwen_gdn.engine.pages import pages_for
from qwen_gdn.engine.request import Request
from qwen_gdn.generation.cuda_graph import CapturedGraph
from qwen_gdn.generation.speculative.acceptance import judge_head
from qwen_gdn.generation.speculative.context import RoundContext, counters_of, new_progress
from qwen_gdn.generation.speculative.policy import ROUND_TOKENS
from qwen_gdn.generation.speculative.rounds import Outcome, Rounds, outcomes_of
from qwen_gdn.generation.speculative.settings import Drafting
from qwen_gdn.generation.speculative.support import RoundModel
from qwen_gdn.generation.speculative.tally import tally
from qwen_gdn.kernels.descriptors import RowMetadata, SamplingTables
from qwen_gdn.layers.mtp import MTPHead


class Drafter(NamedTuple):
    """What an engine is asked to draft with."""

    settings: Drafting
    head: Callable[[], MTPHead | None]  # returns the model's, which a cast or a move replaces


class Speculator:
    def __init__(self, context: StepContext, model: RoundModel, drafting: Drafting, tables: SamplingTables) -> None:
        (stores,), head, capacity = context.storage.stores, context.storage.head, context.capacity
        self._capacity, self._device = capacity, context.device
        progress = new_progress(stores, drafting, capacity.max_length, head)
        tokens = min(round_rows(capacity.rows) * (drafting.most + 1), ROUND_TOKENS)
        new_graph = functools.partial(
            CapturedGraph, context.device, context.memory, model.graph_autocast(context.autocast)
        )
        self.context = RoundContext(model, drafting, stores, head, progress, tables, tokens, new_graph)
        self._policy = self.context.new_policy(drafting.most, probes=drafting.kind == "mtp")
        self.buckets: dict[int, tuple[StepInputs, Rounds]] = {}

    def start(self, request: Request) -> None:
        """Takes a request whose last chunk is queued."""
        counters, texts, _ = self.context.progress
        row = counters_of(len(request.tokens), request.max_length - 1, request.listed_eos_ids)
        upload(counters[request.slot], np.array(row, np.int64))
        if texts is not None:
            upload(texts[request.slot, : len(request.tokens)], np.array(request.tokens, np.int32))
        self.context.vocabulary.note_prompt(request.tokens)

    def choose_drafts(self, rows: int) -> int:
        return self._policy.choose(round_rows(rows))

    def run(self, requests: Sequence[Request], width: int) -> Tensor:
        """Queues one round, and returns its report. The next one may overwrite that."""
        return self._replay(round_rows(len(requests)), requests, width)[: len(requests)]

    def read(self, report: Tensor) -> list[Outcome]:
        """Takes the host's copy of a report."""
        outcomes = list(outcomes_of(report))
        acceptance, head = tally(self.context, self._policy, outcomes), self.context.model.head
        if head is not None and acceptance.rounds:
            judge_head(head, acceptance, acceptance.rounds)
        return outcomes

    def warm_up(self) -> None:
        """Captures the graph of every number of rows, with each number of drafts that could pay there."""
        for rows in sorted(set(map(round_rows, range(1, self._capacity.rows + 1))), reverse=True):
            for count in reversed(self._policy.useful_counts(rows)):
                self._replay(rows, [], count + 1)
                with self.context.vocabulary.whole():
                    self._replay(rows, [], count + 1)

    def _replay(self, rows: int, requests: Sequence[Request], width: int) -> Tensor:
        if rows not in self.buckets:
            self.buckets[rows] = self._new_bucket(rows)
        inputs, rounds = self.buckets[rows]
        with inputs.filling() as host:
            host["active"][: len(requests)] = True
            host["slots"][: len(requests)] = [request.slot for request in requests]
            for pages, request in zip(host["pages"], requests, strict=False):
                pages[: len(request.pages)] = request.pages
        return rounds.run(width)

    def _new_bucket(self, rows: int) -> tuple[StepInputs, Rounds]:
        fields = {
            "active": (torch.bool, (rows,)),
            "slots": (torch.int32, (rows,)),
            "pages": (torch.int32, (rows, pages_for(self._capacity.max_length))),
        }
        inputs, unused = StepInputs(self._device, fields), torch.empty(0, device=self._device)
        metadata = RowMetadata(inputs["active"], inputs["slots"], unused, unused, inputs["pages"], None)
        return inputs, Rounds(self.context, metadata)
