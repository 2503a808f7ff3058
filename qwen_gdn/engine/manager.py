"""Transformers' `ContinuousBatchingManager` over our engine, which runs in a thread of its own.

It inherits the type alone. Transformers' scheduler and cache have no place for a recurrent state, so every public
method is ours, and the base class is never initialized.
"""

# Our signatures cover two versions of upstream's.
# mypy: disable-error-code="override"

import contextlib
import itertools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator

from torch import nn
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel
from transformers.generation import ContinuousBatchingManager

from qwen_gdn.compat.transformers import PERSISTENT_MANAGER
from qwen_gdn.engine.engine import Engine
from qwen_gdn.engine.options import RequestFactory, check_length, sequence_names
from qwen_gdn.engine.outputs import Handler, Outputs
from qwen_gdn.engine.request import Request, RequestOutput
from qwen_gdn.generation.speculative.acceptance import Acceptance


@contextlib.contextmanager
def evaluating(model: PreTrainedModel) -> Iterator[Callable[[], None]]:
    """Turns dropout off, and afterwards puts each module that was training back in that mode.

    It yields a function that turns dropout off again, for when `train()` may have been called in between.
    """
    training = set[nn.Module]()

    def evaluate() -> None:
        for module in model.modules():
            if module.training:
                training.add(module)
                module.training = False

    try:
        evaluate()
        yield evaluate
    finally:
        for module in training:
            module.training = True


class Manager(ContinuousBatchingManager):
    """Any thread may add, cancel and collect requests. Get one from `model.init_continuous_batching()`."""

    def __init__(
        self,
        model: PreTrainedModel,
        generation_config: GenerationConfig,
        continuous_batching_config: ContinuousBatchingConfig,
        factory: RequestFactory,
        engine: Engine,
    ) -> None:
        self.model, self.generation_config = model, generation_config  # type: ignore[assignment]
        self.continuous_batching_config, self.engine, self._factory = continuous_batching_config, engine, factory
        self.warmed_up = False
        self.fatal_error: BaseException | None = None  # what ended the engine's thread
        lock = threading.RLock()  # guards all of the following
        self._outputs, self._changed, self._ids = Outputs(lock), threading.Condition(lock), itertools.count()
        self._unfinished: dict[str, Request] = {}
        self._most_sequences = 1  # that any request has had
        self._added: list[Request] = []
        self._cancelled: list[Request] = []
        self._thread: threading.Thread | None = None
        self._is_looping = self._is_stepping = self._stopping = self._stopping_now = self._keeps_memory = False
        self._pauses: list[int] = []  # the threads that hold or wait for a pause

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # a copied or pickled model leaves its persistent manager behind

    @property
    def max_request_tokens(self) -> int:
        """The most tokens that a request may have, with its answer: the model's context, or all that fits."""
        return self.engine.capacity.max_length

    @property
    def acceptance(self) -> Acceptance | None:
        """How many drafts all of its requests have accepted, or None if it has no drafter."""
        return self.engine.acceptance

    def reconfigure(self, generation_config: GenerationConfig, factory: RequestFactory) -> None:
        """Makes a stopped manager take requests again, with other defaults."""
        self.generation_config, self._factory = generation_config, factory
        self._stopping, self.fatal_error = False, None

    def warmup(self) -> None:
        """Allocates the cache, compiles the kernels and captures the graphs, so that no request waits for that."""
        with self._holding_engine(), evaluating(self.model):  # type: ignore[arg-type]
            self.engine.warm_up()
        self.warmed_up = True

    def start(self) -> None:
        """Starts the engine's thread. The model is in evaluation mode until that stops."""
        with self._changed:
            if self._is_looping and self._stopping:
                raise RuntimeError("The manager is still stopping. Call join() before start().")
            if not self._is_looping:
                self._is_looping, self._stopping, self._stopping_now, self.fatal_error = True, False, False, None
                self._thread = threading.Thread(target=self._run, name="qwen_gdn engine", daemon=True)
                self._thread.start()

    def is_running(self) -> bool:
        return self._is_looping

    def stop(
        self,
        block: bool = True,
        timeout: float | None = None,
        keep_for_next_session: bool = False,
        hard_stop: bool = False,
    ) -> None:
        """Finishes the requests that were added, or with `hard_stop` fails them, and frees the engine's memory."""
        with self._changed:
            if threading.get_ident() in self._pauses:
                raise RuntimeError("A paused manager cannot finish its requests. Leave the pause before stop().")
            if self._unfinished and not self._is_looping:
                self.start()
            self._stopping, self._keeps_memory = True, keep_for_next_session
            self._stopping_now |= hard_stop
            self._changed.notify_all()
            if not self._is_looping and not keep_for_next_session:
                self.engine.release_memory()
                self.warmed_up = False
        if keep_for_next_session:
            vars(self.model)[PERSISTENT_MANAGER] = self
        try:
            if block:
                self.join(timeout=timeout)
        except KeyboardInterrupt:
            self._stopping_now = True  # or the engine would go on with requests that nobody waits for
            raise

    def join(self, stop_trigger_time: float = 0.0, timeout: float | None = None) -> None:
        """Waits for the engine's thread to end."""
        if self._thread is not None:
            self._thread.join(timeout)

    def destroy(self) -> None:
        self.stop()

    @contextlib.contextmanager
    def pause(self, release_memory: bool = False) -> Iterator[int | None]:
        """Holds the engine between two steps, so that the caller can change the model. The prefix cache is emptied.

        With `release_memory` it yields the bytes that were freed, and the running requests are prefilled again.
        """
        with self._holding_engine():
            with self._changed:
                self.engine.expect_changes()
                released = self.engine.release_memory() if release_memory else None
                self.warmed_up &= not release_memory
            yield released

    def add_request(
        self,
        input_ids: Iterable[int],
        request_id: str | None = None,
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        eos_token_id: int | list[int] | None = None,
        **options: object,
    ) -> str:
        """Queues a request and returns its id. `options` override the generation config for this request.

        A request that could never run raises ValueError at once. One that finds `max_queue_size` others waiting beyond
        those that can run raises `queue.Full`.
        """
        options |= {"max_new_tokens": max_new_tokens, "eos_token_id": eos_token_id}
        return self._add([(request_id, input_ids)], options, streaming, record_timestamps)[0]

    def add_requests(
        self,
        inputs: Iterable[Iterable[int]],
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        **options: object,
    ) -> list[str]:
        """Queues all of the prompts, or none if one is refused, and returns their ids."""
        options["max_new_tokens"] = max_new_tokens
        return self._add([(None, ids) for ids in inputs], options, streaming, record_timestamps)

    def cancel_request(self, request_id: str) -> None:
        """Ends a request and its further return sequences. None of them gives another result."""
        with self._changed:
            for name in sequence_names(request_id, self._most_sequences):
                if (request := self._unfinished.pop(name, None)) is not None:
                    self._cancelled.append(request)
                self._outputs.forget(name)
            self._changed.notify_all()

    def get_result(self, request_id: str | None = None, timeout: float | None = None) -> RequestOutput | None:
        """The next result of a request, or of any. None after `timeout` seconds, or if no result can come."""

        def is_coming() -> bool:
            coming = self._is_looping and (request_id is None or request_id in self._unfinished)
            if coming and timeout is None and threading.get_ident() in self._pauses:
                raise RuntimeError("A paused manager gives no result. Leave the pause before you wait for one.")
            return coming

        return self._outputs.get(request_id, timeout, is_coming)

    def __iter__(self) -> Iterator[RequestOutput]:
        """Yields every result until the manager stops."""
        return iter(self.get_result, None)

    def request_id_iter(self, request_id: str) -> Iterator[RequestOutput]:
        """Yields the results of one request: each token's if it streams, and otherwise the last."""
        return iter(lambda: self.get_result(request_id), None)

    def register_result_handler(self, request_id: str, callback: Handler) -> None:
        """Has the running event loop call `callback` with each of a request's results, earlier ones included."""
        self._outputs.register(request_id, callback)

    def _add(
        self,
        prompts: list[tuple[str | None, Iterable[int]]],
        options: dict[str, object],
        streaming: bool,
        timestamps: bool,
    ) -> list[str]:
        with self._changed:
            if self.fatal_error is not None:
                raise RuntimeError(f"The engine has stopped after an error: {self.fatal_error}") from self.fatal_error
            if self._stopping:
                raise RuntimeError("The manager was stopped, and takes no more requests. Call start() first.")
            unused = (name for number in self._ids if (name := f"req_{number}") not in self._unfinished)
            names, requests = [name or next(unused) for name, _ in prompts], list[Request]()
            for name, (_, ids) in zip(names, prompts, strict=True):
                sequences = self._factory.make(name, ids, options, streaming, timestamps)
                self._most_sequences = max(self._most_sequences, len(sequences))
                requests += sequences
            for request in requests:
                check_length(len(request.prompt), request.max_length, self.max_request_tokens, "the KV cache holds")
                if request.id in self._unfinished:
                    raise ValueError(f"A request with the id {request.id!r} is still running. Choose another id.")
            limit = self.continuous_batching_config.max_queue_size
            if limit and len(self._unfinished) + len(requests) > self.engine.capacity.rows + limit:
                raise queue.Full(f"The queue has room for {limit} waiting requests. Try again later.")
            self._unfinished |= {request.id: request for request in requests}
            self._added += requests
            self._changed.notify_all()
        return names

    @contextlib.contextmanager
    def _holding_engine(self) -> Iterator[None]:
        try:
            with self._changed:
                self._pauses.append(threading.get_ident())
                self._changed.wait_for(lambda: not self._is_stepping)
            yield
        finally:
            with self._changed:
                self._pauses.remove(threading.get_ident())
                self._changed.notify_all()

    def _run(self) -> None:
        error = "The manager was stopped before the request had finished."
        try:
            with evaluating(self.model) as evaluate:  # type: ignore[arg-type]
                while self._await_work(on_resuming=evaluate):
                    self._deliver(self.engine.step())
        except BaseException as exception:
            self.fatal_error, error = exception, f"{type(exception).__name__}: {exception}"
            raise
        finally:
            with self._changed:
                try:
                    self._fail_unfinished(error)
                finally:
                    self._is_looping = self._is_stepping = False
                    self._outputs.put([])  # wakes whoever waits for a result
                    self._changed.notify_all()

    def _await_work(self, on_resuming: Callable[[], None]) -> bool:
        """Waits until there is a step to run, and returns False if the thread is to end."""

        def has_work() -> bool:
            return bool(self._added or self._cancelled or self.engine.busy)

        with self._changed:
            self._is_stepping, rests = False, bool(self._pauses) or not self.engine.busy
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._pauses and (self._stopping or has_work()))
            self._is_stepping = has_work() and not self._stopping_now
            self._hand_over()
            if rests and self._is_stepping:
                on_resuming()
            return self._is_stepping

    def _hand_over(self) -> None:
        for request in self._added:
            self.engine.add(request)
        for request in self._cancelled:
            self.engine.finish(request, "cancelled")
        self._added, self._cancelled = [], []

    def _deliver(self, requests: list[Request]) -> None:
        if requests:
            with self._changed:
                requests = [request for request in requests if self._unfinished.get(request.id) is request]
                self._outputs.put([request.output() for request in requests])
                for request in requests:
                    if request.finish_reason is not None:
                        del self._unfinished[request.id]

    def _fail_unfinished(self, error: str) -> None:
        self._hand_over()
        requests = list(self._unfinished.values())
        try:
            if requests or self.fatal_error is not None or not self._keeps_memory:
                self.warmed_up = False
                self.engine.close()
        finally:  # after an error on the device, freeing its memory fails too
            for request in requests:
                self.engine.finish(request, "error", error)
            self._deliver(requests)
