"""The answers to one HTTP request, as they come from the engine."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from typing import NamedTuple

from qwen_gdn.engine.request import RequestOutput
from qwen_gdn.generation.speculative.acceptance import Acceptance
from qwen_gdn.serving.detokenizer import Detokenizer
from qwen_gdn.serving.errors import ApiError
from qwen_gdn.serving.parsing import AnswerParser, Parsed

_WRITES_PER_SECOND = 4000  # of all streams together
_SHORTEST_PAUSE = 0.002  # seconds; the event loop's timers are no finer


class Delta(NamedTuple):
    """What a choice has gained since its last delta. An answer that is not streamed has only one."""

    choice: int
    text: Parsed
    tokens: list[int]
    logprobs: list[float]
    finish_reason: str | None


class Choice:
    """One answer. A plain completion has no `parser`."""

    def __init__(self, detokenizer: Detokenizer, parser: AnswerParser | None, eos_ids: Collection[int]) -> None:
        self._detokenizer, self._parser, self._eos_ids = detokenizer, parser, eos_ids
        self._has_calls = self.is_finished = False
        self.token_count = self.cached_tokens = 0
        self.acceptance: Acceptance | None = None

    def advance(self, index: int, output: RequestOutput) -> Delta:
        if output.error:
            raise ApiError(f"The model could not finish the answer. {output.error}", 500)
        tokens, logprobs = output.generated_tokens[self.token_count :], output.logprobs[self.token_count :]
        self.token_count, self.cached_tokens = len(output.generated_tokens), output.cached_tokens
        self.acceptance = output.acceptance
        reason: str | None = output.finish_reason
        shown = tokens[:-1] if reason and tokens and tokens[-1] in self._eos_ids else tokens
        text = self._detokenizer.add(shown, reason is not None)
        if self._detokenizer.stopped:  # the engine misses a stop string that has a special token in its middle
            reason = "stop"
        self.is_finished = reason is not None
        parsed = self._parser.add(text, self.is_finished) if self._parser else Parsed(text)
        self._has_calls |= bool(parsed.calls)
        return Delta(index, parsed, tokens, logprobs, "tool_calls" if reason == "stop" and self._has_calls else reason)


class Pacer:
    """Has many streams send several tokens at a time. A write costs far more than a token, and holds the GIL that the
    engine's thread needs."""

    def __init__(self) -> None:
        self._streams = 0

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        self._streams += 1
        try:
            yield
        finally:
            self._streams -= 1

    async def pause(self) -> None:
        if (seconds := self._streams / _WRITES_PER_SECOND) >= _SHORTEST_PAUSE:
            await asyncio.sleep(seconds)


class Reply:
    """Each result holds all tokens so far, so only the newest is kept, and a slow reader gets longer deltas.

    The choices of a prompt are next to each other, `n` of them.
    """

    def __init__(self, choices: Sequence[Choice], n: int, prompt_tokens: int, pacer: Pacer | None) -> None:
        self.choices, self._n, self._prompt_tokens, self._pacer = choices, n, prompt_tokens, pacer
        self._newest: dict[int, RequestOutput] = {}
        self._changed = asyncio.Event()
        self.generating = len(choices)  # the answers that the model has yet to end, whatever the client has read

    def receive(self, index: int, output: RequestOutput) -> None:
        """Called in the event loop."""
        self._newest[index] = output
        self.generating -= output.finish_reason is not None
        self._changed.set()

    async def deltas(self) -> AsyncIterator[list[Delta]]:
        unfinished = len(self.choices)
        while unfinished:
            await self._changed.wait()
            self._changed.clear()
            newest, self._newest = self._newest, {}
            deltas = [self.choices[i].advance(i, x) for i, x in newest.items() if not self.choices[i].is_finished]
            unfinished -= sum(delta.finish_reason is not None for delta in deltas)
            yield deltas
            if unfinished and self._pacer:
                await self._pacer.pause()

    def usage(self) -> dict[str, object]:
        """A prompt counts once, and as cached only so far as none of its choices had to compute it."""
        generated, n = sum(choice.token_count for choice in self.choices), self._n
        cached = [choice.cached_tokens for choice in self.choices]
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": self._prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": sum(min(cached[i : i + n]) for i in range(0, len(cached), n))},
            **self._draft_usage(),
        }

    def _draft_usage(self) -> dict[str, object]:
        """With a drafter, its drafts count as OpenAI's predicted tokens."""
        counts = [choice.acceptance for choice in self.choices if choice.acceptance is not None]
        accepted, drafted = sum(count.accepted for count in counts), sum(count.drafted for count in counts)
        details = {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": drafted - accepted}
        return {"completion_tokens_details": details} if counts else {}
