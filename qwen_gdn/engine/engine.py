"""The loop of continuous batching: it queues one prefill or decode step, and then reads the tokens of the one before.

So the device never waits for the host. A request that ends at an EOS token or a stop string has one more step queued
by then, whose token is dropped.
"""

import contextlib
import time
import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from transformers import ContinuousBatchingConfig

from qwen_gdn.engine.budget import Lengths, plan_capacity
from qwen_gdn.engine.executor import Executor, Head, Queued, storage_stages
from qwen_gdn.engine.request import FinishReason, Request
from qwen_gdn.engine.scheduler import Scheduler
from qwen_gdn.engine.speculative import Drafter, Speculator
from qwen_gdn.engine.weights import WeightWatch
from qwen_gdn.generation.cuda_graph import persistent_buffers, serialized
from qwen_gdn.generation.runner import runner_of
from qwen_gdn.generation.speculative.acceptance import Acceptance
from qwen_gdn.generation.speculative.settings import Drafting
from qwen_gdn.layers.types import TextBackbone

_NAN = "The logits are NaN or infinite, or every token is banned. Check the weights; in float16, try bfloat16."
_Gain = Iterable[tuple[int, float]]  # the tokens that a step gives one request, each with its log-probability


@dataclass
class _Loaded:
    """The engine's memory, and the scheduler that shares it out."""

    executor: Executor
    scheduler: Scheduler
    watch: WeightWatch | None


@contextlib.contextmanager
def _clearing_tracebacks() -> Iterator[None]:
    """A notebook keeps the last exception, whose frames would keep all of the engine's memory."""
    try:
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        raise


class Engine:
    """One thread at a time may use it.

    `lengths` are those of all requests that will ever come, where they are known.
    """

    def __init__(
        self,
        backbone: TextBackbone,
        head: Head,
        options: ContinuousBatchingConfig,
        autocast: torch.dtype | None,
        lengths: Sequence[Lengths] | None = None,
        drafter: Drafter | None = None,
    ) -> None:
        self._backbone, self._head, self._options, self._autocast = backbone, head, options, autocast
        self._is_open_ended, self._stages = lengths is None, storage_stages(backbone)
        self._weight_dtype = backbone.norm.weight.dtype
        fused, dtype = runner_of(backbone).support.fused is None, autocast or self._weight_dtype
        self._drafter, self._drafting = drafter, None if drafter is None else drafter.settings
        drafting = self._drafting if fused else None
        self.capacity = plan_capacity(backbone.config, self._stages, dtype, fused, options, lengths, drafting)
        self.loaded: _Loaded | None = None
        self.acceptance = None if drafter is None else Acceptance()  # of all requests so far
        self._arrived: dict[Request, None] = {}  # those that the scheduler does not have yet
        self._queued: list[Queued] = []
        self._updated: list[Request] = []
        self._was_idle = True

    @property
    def busy(self) -> bool:
        return bool(self._queued or self._updated or self._has_requests)

    @property
    def _has_requests(self) -> bool:
        return bool(self._arrived or (self.loaded and (self.loaded.scheduler.running or self.loaded.scheduler.waiting)))

    def suits(self, options: ContinuousBatchingConfig, autocast: torch.dtype | None, drafting: Drafting | None) -> bool:
        """Whether it was planned for these settings, and for the devices and the dtype that the model has now."""
        planned, backbone = (
            (self._options, self._autocast, self._drafting, self._stages, self._weight_dtype),
            self._backbone,
        )
        return planned == (options, autocast, drafting, storage_stages(backbone), backbone.norm.weight.dtype)

    def add(self, request: Request) -> None:
        """Takes a request whose `max_length` is within the capacity."""
        self._was_idle |= not self._has_requests
        self._arrived[request] = None
        if self._drafter is not None:
            request.acceptance = Acceptance()

    def finish(self, request: Request, reason: FinishReason, error: str | None = None) -> None:
        """Ends a request, unless it has ended already."""
        if request.finish_reason is None:
            request.finish_reason, request.error, request.ended = reason, error, time.perf_counter()
            if request in self._arrived:
                del self._arrived[request]
            elif self.loaded is not None:
                self.loaded.scheduler.remove(request)

    @_clearing_tracebacks()
    def step(self) -> list[Request]:
        """Does one round of work. Returns the requests that have ended, and those that stream and have a new token."""
        queued = self._queue() if self._has_requests else []
        self._read()
        self._queued = queued
        updated, self._updated = self._updated, []
        return list(dict.fromkeys(updated))

    @_clearing_tracebacks()
    def warm_up(self) -> None:
        executor = self._refresh().executor
        with executor.queueing():
            executor.warm_up()

    def expect_changes(self) -> None:
        """Waits for the device and empties the prefix cache, as the caller may now change the model."""
        self._read()
        if self.loaded is not None:
            self.loaded.scheduler.clear_cache()
        self._was_idle = True

    def release_memory(self) -> int:
        """Frees the slots, pages and graphs, and returns the cache's size. Unfinished requests start again."""
        if self.loaded is None:
            return 0
        self._read()
        self._arrived = dict.fromkeys([*self.loaded.scheduler.requeue(), *self._arrived])
        size = sum(store.nbytes for stores in self.loaded.executor.storage.stores for store in stores)
        self.close()
        return size

    def close(self) -> None:
        """Drops the device memory and whatever was running in it."""
        self.loaded, self._queued, self._was_idle = None, [], True
        if self._stages[0].device.type == "cuda":
            torch.cuda.empty_cache()  # or a small tensor that outlives a training step would pin the whole KV cache

    def _queue(self) -> list[Queued]:
        loaded = self.loaded
        if loaded is None or self._was_idle or self._arrived or loaded.scheduler.prefill_is_due:
            del loaded  # it may be replaced, and there is no room for two
            loaded = self._refresh()
        executor, scheduler = loaded.executor, loaded.scheduler
        with executor.queueing():
            if scheduler.prefill_is_due and (chunks := scheduler.next_prefill()):
                queued = executor.prefill(chunks)
                scheduler.after_prefill(chunks)
                return queued
            drafts = executor.choose_drafts(scheduler.decoding)
            rows = scheduler.next_decode(drafts)
            queued = executor.decode(rows, drafts) if rows else []
            scheduler.after_decode(rows, drafts)
            return queued

    def _refresh(self) -> _Loaded:
        """Brings the graphs and the prefix cache up to date with the model, and hands over the new requests."""
        if self.loaded is not None and self._is_outdated(self.loaded):
            if self.loaded.executor.storage_fits:
                self.loaded.executor.rebuild_steps()
                self.loaded.scheduler.clear_cache()
                self.loaded.watch = self._new_watch(self.loaded.executor)
            else:
                self.release_memory()
        if self.loaded is None:
            self.loaded = self._load()
        loaded = self.loaded
        if loaded.watch is not None:
            with serialized(self._stages[0].device):
                if loaded.watch.changed(read_values=self._was_idle):
                    loaded.scheduler.clear_cache()
        for request in self._arrived:
            loaded.scheduler.add(request)
        self._arrived, self._was_idle = {}, False
        return loaded

    def _is_outdated(self, loaded: _Loaded) -> bool:
        has_layers = loaded.watch.holds if loaded.watch else loaded.executor.runner is runner_of(self._backbone)
        return not (has_layers and loaded.executor.has_head_and_embedding)

    def _load(self) -> _Loaded:
        options, backbone = self._options, self._backbone
        graphs = options.use_cuda_graph is not False
        executor = Executor(backbone, self._head, self.capacity, self._autocast, graphs, self._drafter)
        scheduler = Scheduler(self.capacity, executor.storage, options.allow_block_sharing, self._is_open_ended)
        return _Loaded(executor, scheduler, self._new_watch(executor))

    def _new_watch(self, executor: Executor) -> WeightWatch | None:
        """None where no state outlives the call that computed it."""
        watches = self._is_open_ended and self._options.allow_block_sharing
        with persistent_buffers():
            return WeightWatch(cast(nn.Module, self._backbone), executor.fused) if watches else None

    def _read(self) -> None:
        queued, self._queued = self._queued, []
        for requests, wait, drafts in queued:
            gains = wait()[:, None].tolist() if drafts is None else self._count_round(requests, wait(), drafts)
            for request, gain in zip(requests, gains, strict=True):
                if request.finish_reason is not None:
                    continue
                for token, logprob in gain:
                    if reason := "error" if token < 0 else request.add_token(int(token), logprob):
                        self.finish(request, reason, _NAN if token < 0 else None)
                        break
                if request.streaming or request.finish_reason is not None:
                    self._updated.append(request)

    def _count_round(self, requests: Sequence[Request], report: Tensor, drafts: int) -> list[_Gain]:
        """Notes how far a round has taken each request and how many drafts it kept. Returns the requests' tokens."""
        loaded = cast(_Loaded, self.loaded)
        outcomes = cast(Speculator, loaded.executor.speculator).read(report)
        for request, outcome in zip(requests, outcomes, strict=True):
            if request.finish_reason is None:
                loaded.scheduler.after_reading(request, drafts, outcome.tokens)
                if outcome.drafted:
                    request.acceptance = outcome.acceptance.plus(request.acceptance or Acceptance())
                    self.acceptance = outcome.acceptance.plus(self.acceptance or Acceptance())
        return [zip(outcome.tokens, outcome.logprobs, strict=True) for outcome in outcomes]
