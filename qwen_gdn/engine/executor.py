"""Queues the scheduler's prefills and decode steps on the model's devices, each with its head and sampler."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from qwen_gdn.batch.transfer import fetch
from qwen_gdn.engine.budget import Capacity
from qwen_gdn.engine.context import StepContext, StepOutput
from qwen_gdn.engine.decode import Decoder
from qwen_gdn.engine.prefill import Prefiller
from qwen_gdn.engine.request import Request
from qwen_gdn.engine.sampler import SlotSampler
from qwen_gdn.engine.scheduler import Chunk
from qwen_gdn.engine.speculative import Drafter, Speculator
from qwen_gdn.engine.storage import Storage
from qwen_gdn.generation.cuda_graph import GraphMemory, autocast_to, persistent_buffers, serialized
from qwen_gdn.generation.fallback import Fallback
from qwen_gdn.generation.guards import Snapshot
from qwen_gdn.generation.paths import choose_decode, choose_prefill
from qwen_gdn.generation.runner import runner_of
from qwen_gdn.generation.speculative.support import RoundModel, round_model
from qwen_gdn.generation.stages import Stage
from qwen_gdn.generation.support import runs_triton
from qwen_gdn.layers.types import TextBackbone

Head = Callable[[], nn.Module]  # returns the model's head, which an adapter or a new vocabulary may replace


class Queued(NamedTuple):
    """Tokens that are being computed. `wait` returns each request's token and log-probability, as [requests, 2]."""

    requests: Sequence[Request]
    wait: Callable[[], Tensor]
    drafts: int | None = None  # for a round of speculative decoding, whose report `wait` returns instead


def storage_stages(backbone: TextBackbone) -> list[Stage]:
    """Where the layers' slots and pages lie. For a model that no graph serves, all lie on its first device."""
    devices = [weight.device for weight in backbone.layers.parameters() if not weight.is_meta]
    device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
    return runner_of(backbone).support.stages or [Stage(device, range(backbone.config.num_hidden_layers), True)]


def graphable_ends(backbone: TextBackbone, head: nn.Module, autocast: torch.dtype | None) -> Snapshot | Fallback:
    """A snapshot of the head and the embedding, or why the decode step's graph may not hold them."""
    stage, *others = storage_stages(backbone)
    if others or not runs_triton(backbone, stage.device):
        return Fallback("the model is not on one GPU with the Triton kernels")
    if autocast not in (None, backbone.norm.weight.dtype):
        return Fallback("under autocast, a graph would keep a second copy of the head", "Cast the model instead")
    ends = Snapshot([head, backbone.embed_tokens])
    if ends.is_graphable(stage.device):
        return ends
    return ends.fallback() or Fallback("the embedding or the head is on another device than the layers")


class Executor:
    """It holds all of the engine's device memory."""

    def __init__(
        self,
        backbone: TextBackbone,
        head: Head,
        capacity: Capacity,
        autocast: torch.dtype | None,
        graphs: bool,
        drafter: Drafter | None = None,
    ) -> None:
        self._backbone, self._head, self._capacity = backbone, head, capacity
        self._autocast, self._graphs, stages = autocast, graphs, storage_stages(backbone)
        self._device, self.fused = stages[0].device, all(runs_triton(backbone, stage.device) for stage in stages)
        self._drafter, self.speculator = drafter, cast(Speculator | None, None)
        found = self._find_round_model()
        if isinstance(found, Fallback):
            found.or_remedy("Turn drafting off").warn_once("Continuous batching decodes without drafts")
        self._round_model = found if isinstance(found, RoundModel) else None
        has_head = self._round_model is not None and self._round_model.head is not None
        with self.queueing():
            self.storage = Storage(backbone, stages, capacity, autocast or backbone.norm.weight.dtype, has_head)
            self._sampler = SlotSampler(capacity.slots + 1, backbone.config.vocab_size, stages[-1].device, self.fused)
        self.rebuild_steps()

    @property
    def storage_fits(self) -> bool:
        """Whether the model still has the devices, the dtype and the vocabulary of the slots and pages.

        Those of an engine that drafts hold the drafter's state too, and so serve only the model that they were for.
        """
        if self._round_model is not None or isinstance(self._find_round_model(), RoundModel):
            return False
        if self._sampler.tables.history.shape[1] != self._backbone.config.vocab_size:
            return False
        dtype = self._autocast or self._backbone.norm.weight.dtype
        return (self.storage.stages, self.storage.dtype) == (storage_stages(self._backbone), dtype)

    @property
    def has_head_and_embedding(self) -> bool:
        """Whether the model's are still those that the graphs hold, if they hold any."""
        if self._drafter is not None and self._round_model is not None:
            head = self._drafter.head()
            return self._round_model.ends.holds([self._head(), self._backbone.embed_tokens, *filter(None, [head])])
        return self._ends is None or self._ends.holds([self._head(), self._backbone.embed_tokens])

    def rebuild_steps(self) -> None:
        """Drops the graphs, and chooses the paths for the model as it is now."""
        backbone = self._backbone
        self.runner, decode = runner_of(backbone), choose_decode(backbone, None, self._autocast)
        if decode.fallback is not None and self._device.type == "cuda":
            how = "runs without a CUDA graph" if decode.runner is None else "cannot use the fused decode step"
            decode.fallback.warn_once(f"Continuous batching {how}")
        mtp_head = None if self._round_model is None else self._round_model.head
        context = StepContext(backbone, self.storage, self._capacity, self._autocast, GraphMemory(), mtp_head)
        graphs_prefill = self._graphs and self.fused and choose_prefill(backbone).runner is not None
        ends = graphable_ends(backbone, self._head(), self._autocast)
        self._ends = ends if isinstance(ends, Snapshot) else None
        sample = functools.partial(_choose, self._head(), self._sampler, requests=()) if self._ends else None
        with self.queueing():
            self.prefiller = Prefiller(context, self.fused, graphs_prefill)
            self.decoder = Decoder(context, decode.runner if self._graphs else None, sample)
            if self._drafter is not None and self._round_model is not None:
                self.speculator = Speculator(context, self._round_model, self._drafter.settings, self._sampler.tables)

    def _find_round_model(self) -> RoundModel | Fallback | None:
        if self._drafter is None:
            return None
        if not self._graphs:
            return Fallback("use_cuda_graph is False")
        headless = round_model(self._backbone, self._head(), None)
        if isinstance(headless, Fallback):  # so the MTP head is not loaded
            return headless
        return round_model(self._backbone, self._head(), self._drafter.head())

    @contextlib.contextmanager
    def queueing(self) -> Iterator[None]:
        """The methods below, and those of `storage`, are called inside this."""
        with serialized(self._device), persistent_buffers(), autocast_to(self._device, self._autocast):
            yield

    def prefill(self, chunks: Sequence[Chunk]) -> list[Queued]:
        requests = [chunk.request for chunk in chunks if chunk.samples]
        output = self.prefiller.run(sorted(chunks, key=lambda chunk: not chunk.samples))
        for request in requests:
            self._sampler.start(request)
            if self.speculator is not None:
                self.speculator.start(request)
        return [self._sample(output, requests)] if requests else []

    def choose_drafts(self, rows: int) -> int:
        """How many drafts each of up to `rows` rows takes in the next decode step."""
        return 0 if self.speculator is None or not rows else self.speculator.choose_drafts(rows)

    def decode(self, requests: list[Request], drafts: int = 0) -> list[Queued]:
        if self.speculator is not None:
            report = self.speculator.run(requests, drafts + 1)
            return [Queued(requests, fetch(report) or report.clone().cpu, drafts)]
        queued = []
        for batch in self.decoder.batches(requests):  # in a traceback, a comprehension's closure would keep `self`
            queued.append(self._sample(self.decoder.run(batch, self._sampler.tables.tokens), batch))
        return queued

    def warm_up(self) -> None:
        """Compiles the kernels and captures the graphs. Only the slot and the page of padding are written.

        The head and the sampler run last, on the most rows. torch's allocator then has blocks that fit every batch,
        and would otherwise reserve new ones each time that a batch is the largest so far.
        """
        if self._device.type == "cuda":
            self.prefiller.warm_up()
            if self.speculator is None:
                self.decoder.warm_up(self._sampler.tables.tokens)
            else:
                self.speculator.warm_up()
            request = Request("warm-up", [0], 3)
            request.pages = [0]
            self.prefill([Chunk(request, 0, 1, True)])
            self.decode([request])
            like, rows = self._backbone.norm.weight, self._capacity.rows
            slots = torch.zeros(rows, dtype=torch.int32, device=like.device)
            self._sample(StepOutput(like.new_zeros((rows, len(like))), slots, slots.long()), [request] * rows).wait()

    def _sample(self, output: StepOutput | Tensor, requests: Sequence[Request]) -> Queued:
        """Starts to copy the tokens to the host. It chooses them first, unless the step's graph has."""
        report = output if isinstance(output, Tensor) else _choose(self._head(), self._sampler, output, requests)
        return Queued(requests, fetch(report) or report.clone().cpu)


def _choose(head: nn.Module, sampler: SlotSampler, output: StepOutput, requests: Sequence[Request]) -> Tensor:
    return sampler.choose(head(output.hidden[:, None])[:, 0], output.slots, output.positions, requests)
