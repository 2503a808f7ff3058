"""One request in the engine: its settings, its tokens so far, and the memory that holds them."""

import array
import dataclasses
import time
from typing import Literal, NamedTuple

from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from qwen_gdn.engine.stop_strings import StopStrings
from qwen_gdn.generation.speculative.acceptance import Acceptance
from qwen_gdn.kernels.descriptors import EOS_IDS

TOKEN_BYTES = 4  # in a request's key
FinishReason = Literal["stop", "length", "cancelled", "error"]


class Sampling(NamedTuple):
    """How a request's tokens are chosen. The defaults change no score."""

    temperature: float = 0.0  # 0 is greedy search
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    suppress_tokens: tuple[int, ...] = ()


@dataclasses.dataclass
class RequestOutput(GenerationOutput):
    """Transformers' result, with why it ended, its prompt's tokens from the prefix cache, and its accepted drafts."""

    finish_reason: FinishReason | None = None
    cached_tokens: int = 0
    acceptance: Acceptance | None = None  # if the engine drafts


@dataclasses.dataclass(eq=False)
class Request:
    """Lengths count the prompt."""

    id: str
    prompt: list[int]
    max_length: int
    min_length: int = 0  # a shorter sequence may not take an EOS token
    eos_ids: frozenset[int] = frozenset()
    stop_strings: tuple[StopStrings, ...] = ()
    sampling: Sampling = Sampling()  # noqa: RUF009
    seed: int = 0  # a signed 64-bit number
    streaming: bool = False
    logprobs: list[float] | None = None
    timestamps: list[float] | None = None

    def __post_init__(self) -> None:
        self.tokens = list(self.prompt)  # the prompt, and the generated tokens that the host has read
        self.key = key_of(self.prompt)
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None
        self.created, self.started, self.ended = time.perf_counter(), -1.0, -1.0
        self.acceptance: Acceptance | None = None
        # The scheduler keeps the rest.
        self.slot, self.pages = 0, list[int]()
        self.computed = 0  # the tokens that its state will cover once the queued work has run
        self.unread_drafts = 0  # those in queued rounds, by which it may cover more
        self.decoding = False
        self.checkpoints: list[int] = []  # the lengths at which its state is still to be cached, the next one last
        self.cached_tokens = 0
        self.epoch = 0  # that of the prefix cache when it was admitted

    @property
    def listed_eos_ids(self) -> list[int]:
        """Those at which a round of speculative decoding stops on the device. The host finds any others."""
        return sorted(self.eos_ids)[:EOS_IDS]

    def add_token(self, token: int, logprob: float) -> FinishReason | None:
        """Returns why the request ends with this token, if it does."""
        self.tokens.append(token)
        if self.logprobs is not None:
            self.logprobs.append(logprob)
        if self.timestamps is not None:
            self.timestamps.append(time.perf_counter())
        if token in self.eos_ids:
            return "stop"
        for strings in self.stop_strings:
            if strings.ends(self.tokens, len(self.prompt)):
                return "stop"
        return "length" if len(self.tokens) == self.max_length else None

    def output(self) -> RequestOutput:
        """All that it has generated so far."""
        status = RequestStatus.DECODING if self.finish_reason is None else RequestStatus.FINISHED
        return RequestOutput(
            request_id=self.id,
            prompt_ids=self.prompt,
            generated_tokens=self.tokens[len(self.prompt) :],
            logprobs=list(self.logprobs or ()),
            error=self.error,
            status=RequestStatus.FAILED if self.error else status,
            created_time=self.created,
            lifespan=(self.started, self.ended),
            timestamps=None if self.timestamps is None else list(self.timestamps),
            finish_reason=self.finish_reason,
            cached_tokens=self.cached_tokens,
            acceptance=self.acceptance,
        )


def key_of(tokens: list[int]) -> bytes:
    """The tokens as bytes, whose prefixes compare at the speed of memory."""
    return array.array("i", tokens).tobytes()
