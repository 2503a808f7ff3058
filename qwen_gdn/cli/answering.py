"""Feeds a file's prompts to the engine, and writes their answers in the same order."""

import argparse
import collections
import dataclasses
import time
from collections.abc import Iterator, Mapping

from qwen_gdn.cli.answers import Answers, line_end, line_start
from qwen_gdn.cli.encoding import Encoder
from qwen_gdn.cli.engine_requests import Requests, running
from qwen_gdn.cli.messages import say
from qwen_gdn.cli.prompt_file import PromptFile, progress_bar
from qwen_gdn.data.prompts import Prompt

_MOST_HELD_BYTES = 2**29  # of the records that have been read and not yet written
_RECORD_BYTES, _TOKEN_BYTES = 400, 56  # of Python's objects for a record, and for a token of an unfinished request
_FEW = 64  # fewer prompts than this get no more state slots than they can use


@dataclasses.dataclass
class _Answer:
    place: str
    line: bytes  # only its start, until the request has finished
    prompt_tokens: int
    new_tokens: int = 0
    finish_reason: str | None = None
    error: str | None = None

    @property
    def size(self) -> int:
        return _RECORD_BYTES + len(self.line) + (0 if self.finish_reason else _TOKEN_BYTES * self.prompt_tokens)


def answer_rest(
    args: argparse.Namespace, prompts: PromptFile, answers: Answers, settings: Mapping[str, object]
) -> None:
    """Answers the prompts that `answers` lacks. All of them are tokenized once before the weights load."""
    encoder, first, count = Encoder(args), answers.count, prompts.count - answers.count
    with progress_bar("Tokenizing", count, " records", delay=1) as bar:
        longest = (0, "")
        for prompt in prompts.prompts(first):
            longest = max(longest, (len(_encode(encoder, prompt)), prompt.place))
            bar.update()

    with running(args, encoder.tokenizer, count if count < _FEW else None) as requests:
        needed, limit = min(longest[0] + args.max_new_tokens, encoder.context), requests.manager.max_request_tokens
        if needed > limit:
            raise MemoryError(
                f"{longest[1]}: the prompt and its answer may take {needed:,} tokens, but the free memory holds "
                f"{limit:,}. Lower --max-new-tokens, shorten that prompt, or free some memory."
            )
        start, tokens, cut_by_flag, cut_by_context = time.perf_counter(), 0, 0, 0
        with answers.appending(settings) as file, progress_bar("Generating", prompts.count, " records", first) as bar:
            for answer in _in_order(requests, encoder, prompts.prompts(first), first):
                if answer.error:
                    raise ValueError(f"{answer.place}: {answer.error} The answers before it are in {answers.path}.")
                file.write(answer.line)
                file.flush()
                tokens += answer.new_tokens
                cut_by_flag += answer.finish_reason == "length" and answer.new_tokens == args.max_new_tokens
                cut_by_context += answer.finish_reason == "length" and answer.new_tokens < args.max_new_tokens
                bar.update()
        speed = tokens / (time.perf_counter() - start)
    say(
        f"Wrote {count:,} {'more ' if first else ''}answers to {answers.path}: {tokens:,} new tokens at {speed:,.1f} "
        f"tokens/s. {cut_by_flag:,} of them were cut off by --max-new-tokens {args.max_new_tokens}"
        + (f", and {cut_by_context:,} by the end of the model's context." if cut_by_context else ".")
    )
    if (acceptance := requests.manager.acceptance) is not None:
        say(str(acceptance))


def _encode(encoder: Encoder, prompt: Prompt) -> list[int]:
    try:
        ids = encoder.encode(prompt.content, prompt.tools)
    except ValueError as error:
        raise ValueError(f"{prompt.place}: {error}") from None
    if len(ids) >= encoder.context:
        raise ValueError(
            f"{prompt.place}: the prompt has {len(ids):,} tokens, but the model's context is {encoder.context:,}, so "
            f"there is no room for an answer. Shorten or remove that record."
        )
    return ids


def _in_order(requests: Requests, encoder: Encoder, prompts: Iterator[Prompt], first: int) -> Iterator[_Answer]:
    """The answers to `prompts`, of which the first is record number `first`.

    A long answer does not leave the engine idle: later prompts keep running, and their answers wait here.
    """
    held, unfinished, size = collections.deque[_Answer](), 0, 0
    most_unfinished = 2 * requests.manager.engine.capacity.rows  # one waits for each that runs
    while True:
        while unfinished < most_unfinished and size < _MOST_HELD_BYTES and (prompt := next(prompts, None)):
            ids = _encode(encoder, prompt)
            requests.add(first + len(held), ids)
            held.append(_Answer(prompt.place, line_start(prompt), len(ids)))
            unfinished, size = unfinished + 1, size + held[-1].size
        if not held:
            return
        result = requests.next_result()
        answer = held[int(result.request_id) - first]
        unfinished, size = unfinished - 1, size - answer.size
        answer.line += line_end(requests.answer(result))
        answer.new_tokens = len(result.generated_tokens)
        answer.finish_reason, answer.error = result.finish_reason, result.error
        size += answer.size
        while held and held[0].finish_reason:
            first, size = first + 1, size - held[0].size
            yield held.popleft()
