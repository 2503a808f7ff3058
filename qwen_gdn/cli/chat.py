"""`qwen-gdn chat`. Each turn is a request with the whole conversation, whose start the prefix cache holds."""

import argparse
import contextlib
import importlib
import io
import sys
from collections.abc import Iterator

import torch

from qwen_gdn.cli.encoding import Encoder, check_utf8
from qwen_gdn.cli.engine_requests import Requests, running
from qwen_gdn.cli.messages import one_line, say
from qwen_gdn.cli.streamer import Streamer
from qwen_gdn.data.messages import Message
from qwen_gdn.engine.request import RequestOutput


def run(args: argparse.Namespace) -> None:
    encoder, on_terminal = Encoder(args), sys.stdin.isatty()
    if not encoder.uses_template:
        raise ValueError(f"{args.model} has no chat template. Use a chat model, or continue a text with generate.")
    encoder.encode([{"role": "user", "content": "Hello"}])  # a broken template shows before the weights load
    with running(args, encoder.tokenizer, rows=1) as requests:
        chat = _Chat(encoder, requests, args.max_new_tokens, on_terminal)
        for number, line in enumerate(_typed_lines() if on_terminal else _piped_lines()):
            try:
                chat.take_turn(line)
            except ValueError as error:
                if not on_terminal:
                    raise ValueError(f"Line {number + 1}: {error}") from None
                say(one_line("chat", "error", f"{error} That turn was left out."))


def _piped_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    return (line.removesuffix("\n") for line in sys.stdin)


def _typed_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    if sys.stdout.isatty():
        with contextlib.suppress(ImportError):  # Windows has none, as its console edits lines itself
            importlib.import_module("readline")
    say("Ctrl-C stops a reply, and Ctrl-D ends the chat.")
    while True:
        try:
            if not sys.stdout.isatty():  # `input` would write its prompt among the replies
                print("> ", end="", file=sys.stderr, flush=True)
            yield input("> " if sys.stdout.isatty() else "")
        except KeyboardInterrupt:
            say("\nCtrl-D ends the chat.")
        except EOFError:
            say("")
            return


class _Chat:
    def __init__(self, encoder: Encoder, requests: Requests, max_new_tokens: int, on_terminal: bool) -> None:
        self._encoder, self._requests = encoder, requests
        self._max_new_tokens, self._on_terminal = max_new_tokens, on_terminal
        self._messages: list[Message] = []
        self._turns = 0

    def take_turn(self, line: str) -> None:
        """Streams the reply. What was shown of one that Ctrl-C stops stays in the conversation."""
        if not line.strip():
            return
        check_utf8(line, "The message")
        messages: list[Message] = [*self._messages, {"role": "user", "content": line}]
        number, self._turns = self._turns, self._turns + 1
        streamer, result, shown = Streamer(self._encoder.tokenizer, self._requests.eos_ids), None, 0
        try:
            ids = self._encode(messages)
            streamer.put(torch.tensor(ids))
            self._requests.add(number, ids, streaming=True)
            while result is None or result.finish_reason is None:
                result = self._requests.next_result()
                for token in result.generated_tokens[shown:]:
                    streamer.put(torch.tensor([token]))
                shown = len(result.generated_tokens)
            streamer.end()
            if result.error:
                raise ValueError(result.error)
            say(streamer.summary(result.cached_tokens) + self._ending(result))
            if result.acceptance is not None:
                say(str(result.acceptance))
        except KeyboardInterrupt:
            if not self._on_terminal:
                raise
            self._requests.manager.cancel_request(str(number))
            streamer.end()
            say("Stopped." if result else "Stopped before the reply began, so that turn was left out.")
        if result is not None:
            self._messages = [*messages, {"role": "assistant", "content": self._requests.answer(result)}]

    def _encode(self, messages: list[Message]) -> list[int]:
        ids, limit = self._encoder.encode(messages), self._requests.manager.max_request_tokens
        if len(ids) >= limit:
            holder = "the model's context is" if limit == self._encoder.context else "the free memory holds"
            raise ValueError(
                f"With this message the conversation has {len(ids):,} tokens, but {holder} {limit:,}, so there is no "
                f"room for a reply. Shorten the message, or start a new chat."
            )
        return ids

    def _ending(self, result: RequestOutput) -> str:
        if result.finish_reason != "length":
            return ""
        if len(result.generated_tokens) == self._max_new_tokens:
            return "; stopped by --max-new-tokens"
        return "; stopped because the conversation fills the context, so start a new chat"
