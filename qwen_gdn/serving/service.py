"""Starts the answers to a request: its text goes to the engine, and a chat with images to their thread."""

import asyncio
import contextlib
import copy
import functools
import queue
from collections.abc import Callable, Iterator
from typing import cast

from transformers import ContinuousBatchingConfig, PreTrainedModel, PreTrainedTokenizerBase

from qwen_gdn.checkpoint.end_of_turn import stop_at_end_of_turn
from qwen_gdn.engine.manager import Manager
from qwen_gdn.serving.bodies import Body, ChatBody, CompletionBody
from qwen_gdn.serving.config import ServerConfig
from qwen_gdn.serving.detokenizer import Detokenizer, Vocabulary
from qwen_gdn.serving.errors import ApiError
from qwen_gdn.serving.images import ImageRequests
from qwen_gdn.serving.parsing import AnswerParser
from qwen_gdn.serving.prompts import Prompts
from qwen_gdn.serving.reply import Choice, Pacer, Reply
from qwen_gdn.serving.responses import ChatWriter, CompletionWriter, Writer


class Service:
    """Building it allocates the cache and warms the engine up.

    `chat` and `completion` put on their `cleanup` stack whatever cancels the answers that are still running.
    """

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, config: ServerConfig) -> None:
        self._tokenizer, self._vocabulary, self._config = tokenizer, Vocabulary(tokenizer), config
        settings = copy.deepcopy(model.generation_config)
        self._eos_ids = frozenset(stop_at_end_of_turn(settings, tokenizer))
        # Where the model has no setting, OpenAI's holds and not that of `generate`, which is greedy with a top-k of 50.
        settings.do_sample, settings.top_k = settings.do_sample is not False, settings.top_k or 0
        options = ContinuousBatchingConfig(
            max_requests_per_batch=config.max_running,
            max_queue_size=config.max_queue,
            max_memory_percent=config.memory_share,
            max_batch_tokens=config.prefill_tokens,
            allow_block_sharing=config.prefix_cache,
            return_logprobs=True,
            disable_nccl_graph_mixing=False,
        )
        self.manager = cast(Manager, model.init_continuous_batching(settings, options))  # type: ignore[operator]
        self.limit = config.context_length or self.manager.max_request_tokens
        if self.limit > self.manager.max_request_tokens:
            raise ValueError(
                f"The context length is set to {self.limit:,} tokens, but the model's context and the memory allow "
                f"{self.manager.max_request_tokens:,}. Lower it, or leave it unset."
            )
        self._prompts = Prompts(tokenizer, self.limit)
        self._images = ImageRequests(model, self.manager, self._prompts)
        self._pacer, self._replies = Pacer(), set[Reply]()
        self.manager.warmup()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.manager.start()
        try:
            yield
        finally:  # every connection has ended by now, so nobody waits for what may be left
            self._images.close()
            self.manager.stop(hard_stop=True)

    @property
    def is_generating(self) -> bool:
        return any(reply.generating for reply in self._replies)

    def check_health(self) -> None:
        if not self.manager.is_running():
            raise ApiError(f"The engine has stopped ({self.manager.fatal_error!r}). Restart the server.", 503)

    async def chat(self, body: ChatBody, cleanup: contextlib.ExitStack) -> Writer:
        self._check(body, 1)
        with _refusals():
            prompt = await asyncio.to_thread(self._prompts.of_chat, body)
            ids = await asyncio.to_thread(self._images.expand, prompt) if prompt.images else prompt.ids
            parallel = body.parallel_tool_calls is not False
            parsers = [AnswerParser(prompt.in_reasoning, body.offered_tools, parallel) for _ in range(body.n or 1)]
            reply = self._start(body, [ids], prompt.images, [self._choice(body, x) for x in parsers], cleanup)
        return ChatWriter(reply, self._config.served_model_name, self._vocabulary, bool(body.logprobs))

    async def completion(self, body: CompletionBody, cleanup: contextlib.ExitStack) -> Writer:
        self._check(body, len(body.prompts))
        with _refusals():
            prompts = await asyncio.to_thread(
                lambda: [self._prompts.encode(x, True) if isinstance(x, str) else x for x in body.prompts]
            )
            choices = [self._choice(body, None) for _ in range(len(prompts) * (body.n or 1))]
            reply = self._start(body, prompts, [], choices, cleanup)
        return CompletionWriter(reply, self._config.served_model_name, self._vocabulary, body.wants_logprobs)

    def check_model(self, name: str | None) -> None:
        if name not in (None, served := self._config.served_model_name):
            message = f"This server has no model {name!r:.200}. It serves only {served!r}."
            raise ApiError(message, 404, "model", "model_not_found")

    def _check(self, body: Body, prompts: int) -> None:
        self.check_model(body.model)
        room = self.manager.engine.capacity.rows + self._config.max_queue
        if (answers := prompts * (body.n or 1)) > room:
            raise ApiError(f"The request asks for {answers:,} answers, but the server holds {room:,}. Split it up.")

    def _choice(self, body: Body, parser: AnswerParser | None) -> Choice:
        detokenizer = Detokenizer(self._vocabulary, body.stops)
        return Choice(detokenizer, parser, () if body.ignore_eos else self._eos_ids)

    def _start(
        self,
        body: Body,
        prompts: list[list[int]],
        images: list[bytes],
        choices: list[Choice],
        cleanup: contextlib.ExitStack,
    ) -> Reply:
        self.check_health()
        self._prompts.check_length(max(map(len, prompts)), body.new_tokens)
        n, streaming = body.n or 1, bool(body.stream)
        options: dict = body.engine_options(self.limit) | {"tokenizer": self._tokenizer}
        reply = Reply(choices, n, sum(map(len, prompts)), self._pacer if streaming else None)
        self._replies.add(reply)
        cleanup.callback(self._replies.remove, reply)
        if streaming:
            cleanup.enter_context(self._pacer.counting())
        if images:
            in_loop: Callable[..., object] = asyncio.get_running_loop().call_soon_threadsafe
            deliver = functools.partial(in_loop, reply.receive)
            cleanup.callback(self._images.add(prompts[0], images, options, streaming, deliver))
            return reply
        for number, name in enumerate(self.manager.add_requests(prompts, streaming=streaming, **options)):
            cleanup.callback(self.manager.cancel_request, name)
            for index, sequence in enumerate([name, *(f"{name}__child#{i}" for i in range(n - 1))], number * n):
                self.manager.register_result_handler(sequence, functools.partial(reply.receive, index))
        return reply


@contextlib.contextmanager
def _refusals() -> Iterator[None]:
    """The engine and the image processor raise ValueError for what a request got wrong."""
    try:
        yield
    except ValueError as error:
        raise ApiError(str(error)) from None
    except queue.Full as error:
        raise ApiError(str(error), 503, code="queue_full") from None
