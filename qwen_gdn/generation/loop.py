"""Greedy search and sampling as two graphs a token: the decode step, and the sampler with the head and the embedding.

The next step is queued before the host reads a token, so streamers and the caller's own processors and criteria run
while the GPU works. Those callbacks still get each token once, in the order that Transformers' loop gives it to them.
"""

import contextlib
import functools
from typing import cast

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.generation import BaseStreamer, LogitsProcessorList

from qwen_gdn.cache.pool import CacheLayers
from qwen_gdn.generation.bucket import DecodeBucket
from qwen_gdn.generation.cuda_graph import CapturedGraph, autocast_to, persistent_buffers, serialized
from qwen_gdn.generation.decode_persistent import PersistentStep, head_matrix
from qwen_gdn.generation.guards import Snapshot
from qwen_gdn.generation.host_loop import Generated, HostLoop, checked, stopped
from qwen_gdn.generation.plan import GenerationPlan
from qwen_gdn.generation.runner import GraphRunner
from qwen_gdn.generation.sampler import INVALID, Sampler, SamplerKind
from qwen_gdn.layers.types import TextBackbone

_ROOM = 512  # tokens; a cache that needs more moves to a larger pool later
_MOST_SAMPLERS = 8  # in one bucket
_FEW_ROWS = 32  # up to here, multiplying by an fp32 head takes less time than converting it for autocast


class Loop(HostLoop):
    """One call of `generate`, from the logits of its prefill on."""

    def __init__(
        self,
        runner: GraphRunner,
        backbone: TextBackbone,
        head: nn.Module,
        plan: GenerationPlan,
        autocast: torch.dtype | None,
        streamer: BaseStreamer | None,
    ) -> None:
        super().__init__(plan, streamer, runner.support.stages[-1].device)
        self._runner, self._backbone, self._head, self._autocast = runner, backbone, head, autocast
        self._calls_back = bool(plan.host_processors or plan.host_criteria)  # these read the sequences at each token

    def run(
        self,
        prompts: Tensor,
        logits: Tensor,
        processors: LogitsProcessorList,
        cache: Cache,
        positions: Tensor,
        padding: Tensor | None,
    ) -> Generated:
        """Continues `prompts`, which fill `cache`. The first new token takes `positions` [..., rows]."""
        plan, layers, self._sequences = self._plan, cast(CacheLayers, CacheLayers.of(cache)), prompts
        running, vocabulary = self._next_token(logits, processors)
        going = bool(running.any())
        if going and self._sequences.shape[1] < plan.max_length:
            self._place_head_and_embedding(len(prompts))
        while going and (length := self._sequences.shape[1]) < plan.max_length:
            bans_eos = length < plan.min_length
            kind = SamplerKind.of(plan.params, vocabulary, bans_eos, plan.stop_strings, bool(plan.host_criteria))
            with serialized(self._runner.support.stages[0].device):
                room = min(plan.max_length - length, _ROOM)
                bucket, binding = self._runner.bind(self._backbone, cache, layers, room, self._autocast)
                bucket.start(binding, positions, padding)
                self._embed(bucket, self._sequences[:, -1:], clamp=plan.params.pad_id is not None)
            count = min(plan.min_length if bans_eos else plan.max_length, plan.max_length) - length
            try:
                bucket.step()
                sampler = self._sampler(bucket, kind, vocabulary)
                sampler.start([plan.params] * len(prompts), self._sequences, running)
                going = self._decode(bucket, sampler, min(count, bucket.capacity - binding.length))
                running = sampler.running[:, 0].clone()
            finally:  # an interrupted call leaves a whole cache too
                bucket.finish(binding, layers)
            positions = positions + (self._sequences.shape[1] - length)
        return self._result()

    def _place_head_and_embedding(self, rows: int) -> None:
        """Decides which of the two the sampler's graph holds. The others are called as modules, from the host."""
        plan, stages = self._plan, self._runner.support.stages
        head, embedding = Snapshot([self._head]), Snapshot([self._backbone.embed_tokens])
        wants_logits = bool(plan.host_processors or plan.keeps_scores or plan.keeps_logits)
        self._graphs_head = not wants_logits and head.is_graphable(self._device)
        self._graphs_embedding = len(stages) == 1 and not plan.host_criteria and embedding.is_graphable(self._device)
        self._modules_key = repr(
            [head.state if self._graphs_head else 0, embedding.state if self._graphs_embedding else 0]
        )
        self._may_bypass_head = head.is_graphable(self._device)
        dtypes = {tensor.dtype for tensor in head.tensors} | {self._backbone.norm.weight.dtype}
        self._head_autocast = None if dtypes == {torch.float32} and rows <= _FEW_ROWS else self._autocast

    def _sampler(self, bucket: DecodeBucket, kind: SamplerKind, vocabulary: int) -> Sampler:
        rows = len(self._sequences)
        key = kind, rows, vocabulary, self._modules_key
        sampler = bucket.samplers.pop(key, None)
        if sampler is None:
            with persistent_buffers():
                graph = CapturedGraph(self._device, self._runner.memory, self._head_autocast)
                sampler = Sampler(kind, rows, vocabulary, graph, self._runner.support.weights is not None)
                if not self._graphs_head:
                    sampler.scores = torch.zeros((rows, vocabulary), dtype=torch.float32, device=self._device)
        bucket.samplers[key] = sampler
        if len(bucket.samplers) > _MOST_SAMPLERS:
            del bucket.samplers[next(iter(bucket.samplers))]
        return sampler

    def _decode(self, bucket: DecodeBucket, sampler: Sampler, count: int) -> bool:
        """Adds up to `count` tokens, the first of whose steps is queued. Returns whether any row is still running."""
        new, going = list[list[int]](), True
        while going and len(new) < count:
            self._choose(bucket, sampler, is_last=len(new) + 1 == count)
            sampler.report_copy.start()
            if len(new) + 1 < count:
                bucket.step()  # if every row has just finished, none is active, and the step changes nothing
            report = sampler.report_copy.wait()
            *tokens, any_running = report.tolist()
            new.append(checked(tokens))
            going = bool(any_running)
            if self._streamer is not None:
                self._streamer.put(report[:-1].clone())
        if not self._calls_back:
            self._sequences = torch.cat([self._sequences, torch.tensor(new, device=self._sequences.device).T], 1)
        return going

    def _choose(self, bucket: DecodeBucket, sampler: Sampler, is_last: bool) -> None:
        """Queues the work from a step's outputs to the next step's inputs."""
        plan, hidden = self._plan, bucket.outputs[: len(sampler.tokens)]
        clamp = sampler.kind.sample or sampler.kind.pads
        if sampler.scores is not None:
            with self._outside_graph(self._head_autocast):
                logits = self._apply_head(bucket, hidden)
            sampler.scores.copy_(self._process(logits, plan.host_processors))

        def work() -> None:
            sampler.choose(self._apply_head(bucket, hidden) if sampler.scores is None else sampler.scores)
            if self._graphs_embedding:
                self._note_running(bucket, sampler)
                self._embed(bucket, sampler.tokens, clamp)

        with serialized(self._device):
            sampler.graph.run(work)
        if self._calls_back:
            tokens = sampler.tokens.to(self._sequences.device)
            if plan.params.sample:  # a criterion may index with it, before the host has seen that it is invalid
                tokens = tokens.masked_fill(tokens == INVALID, 0)
            self._sequences = torch.cat([self._sequences, tokens], 1)
        for criterion in plan.host_criteria:
            sampler.running[:, 0] &= ~stopped(criterion(self._sequences, self._scores), sampler.running[:, 0])
        if not self._graphs_embedding:
            self._note_running(bucket, sampler)
            if not is_last:
                self._embed(bucket, sampler.tokens, clamp)

    @functools.cached_property
    def _head_matrix(self) -> Tensor | str:
        return head_matrix(self._backbone, self._head)

    def _apply_head(self, bucket: DecodeBucket, hidden: Tensor) -> Tensor:
        step = bucket.stages[-1].step
        if isinstance(step, PersistentStep) and self._may_bypass_head and isinstance(self._head_matrix, Tensor):
            return step.logits(hidden, self._head_matrix)
        return self._head(hidden[:, None])[:, 0]

    def _note_running(self, bucket: DecodeBucket, sampler: Sampler) -> None:
        """As in Transformers, finished rows keep stepping until all have finished."""
        if sampler.kind.stops or self._plan.host_criteria:
            going = sampler.running.any() if len(sampler.running) > 1 else sampler.running[0]
            sampler.report[-1:].copy_(going)
            for pool in bucket.pools:
                pool.metadata.active[: len(sampler.running)].copy_(going)

    def _embed(self, bucket: DecodeBucket, tokens: Tensor, clamp: bool) -> None:
        """With `clamp`, it takes tokens that may have no embedding: a pad, an EOS or an invalid one."""
        embedding = self._backbone.embed_tokens
        if clamp:
            tokens = tokens.clamp(0, embedding.weight.shape[0] - 1)
        if not embedding.weight.is_meta:
            tokens = tokens.to(embedding.weight.device)
        with self._outside_graph(self._autocast):
            bucket.inputs[: len(tokens)].copy_(embedding(tokens)[:, 0])

    def _outside_graph(self, autocast: torch.dtype | None) -> contextlib.AbstractContextManager[object]:
        """The autocast of the model's forward, which Accelerate's wrapper would have entered."""
        return contextlib.nullcontext() if self._autocast is None else autocast_to(self._device, autocast)
