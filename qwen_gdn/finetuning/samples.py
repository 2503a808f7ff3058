"""From records to tokens, each marked as trained on or not, in samples no longer than a limit."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from qwen_gdn.data.records import Chat, Pair, Record, Text
from qwen_gdn.finetuning.chat_template import ChatTemplate

_RECORDS_AT_ONCE = 256
# A tokenizer needs about a hundred bytes for each character, so a long text goes in blocks. They end where a line
# does and a word follows, which no token spans.
_BLOCK = re.compile(r".{65536,}?\n(?=\w)|.+", re.DOTALL)


class Sample(NamedTuple):
    """The first token is never `trained`: nothing predicts it."""

    ids: np.ndarray
    trained: np.ndarray


@dataclasses.dataclass
class Overlong:
    """The places of the records that passed the limit, by what became of them."""

    split: list[str] = dataclasses.field(default_factory=list)
    cut: list[str] = dataclasses.field(default_factory=list)
    dropped: list[str] = dataclasses.field(default_factory=list)

    def lines(self, limit: int) -> list[str]:
        fates = {
            "split into pieces, with nothing lost": self.split,
            "cut at the end": self.cut,
            "left out, as the answer starts too late": self.dropped,
        }
        return [
            f"Longer than --max-length {limit} and {fate}: {len(places):,} (the first is {places[0]})."
            for fate, places in fates.items()
            if places
        ]


def make_samples(records: Sequence[Record], tokenizer: Any, limit: int, overlong: Overlong) -> list[Sample]:
    """The samples of `records`, in order. Those past `limit` tokens are noted in `overlong`."""
    if tokenizer.eos_token is None:
        raise ValueError(
            f"The tokenizer of {tokenizer.name_or_path} has no eos_token. Set it in tokenizer_config.json."
        )
    samples = []
    for record, ids, trained in _encode(records, tokenizer):
        # Pieces of a text share one token, so that every token but the first is predicted once.
        starts = range(0, len(ids) - 1, limit - 1) if isinstance(record, Text) else [0]
        pieces = [Sample(ids[start : start + limit], trained[start : start + limit].copy()) for start in starts]
        for piece in pieces:
            piece.trained[0] = False
        pieces = [piece for piece in pieces if piece.trained.any()]
        if len(ids) > limit:
            fate = overlong.split if isinstance(record, Text) else overlong.cut if pieces else overlong.dropped
            fate.append(record.place)
        samples += pieces
    if not samples:
        raise ValueError(
            f"{records[0].place}: neither this record nor any other has an answer that starts within {limit} tokens. "
            f"Raise --max-length."
        )
    return samples


def _encode(records: Sequence[Record], tokenizer: Any) -> Iterator[tuple[Record, np.ndarray, np.ndarray]]:
    chatty = tokenizer.chat_template and not all(isinstance(record, Text) for record in records)
    turns = ChatTemplate(tokenizer) if chatty else None
    for first in range(0, len(records), _RECORDS_AT_ONCE):
        group = records[first : first + _RECORDS_AT_ONCE]
        rendered = [_render(record, turns, tokenizer.eos_token) for record in group]
        blocks = [_BLOCK.findall(text) for text, _ in rendered]
        encoded = _tokenize(tokenizer, [block for parts in blocks for block in parts])
        for record, (_, ranges), parts in zip(group, rendered, blocks, strict=True):
            ids, trained, offset = [], [], 0
            for part in parts:
                part_ids, starts, ends = next(encoded)
                ids.append(part_ids)
                trained.append(np.any([(ends > low - offset) & (starts < high - offset) for low, high in ranges], 0))
                offset += len(part)
            yield record, np.concatenate(ids), np.concatenate(trained)


def _tokenize(tokenizer: Any, texts: list[str]) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The tokens of each text, and the characters at which they start and end."""
    for first in range(0, len(texts), _RECORDS_AT_ONCE):
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        batch = tokenizer(texts[first : first + _RECORDS_AT_ONCE], **options)
        for ids, offsets in zip(batch["input_ids"], batch["offset_mapping"], strict=True):
            starts, ends = np.array(offsets).reshape(-1, 2).T
            yield np.array(ids, np.int32), starts, ends


def _render(record: Record, turns: ChatTemplate | None, end: str) -> tuple[str, list[tuple[int, int]]]:
    """The record as one string, and the ranges of its characters to train on."""
    if isinstance(record, Text):
        text = record.text if record.text.rstrip().endswith(end) else record.text + end
        return text, [(0, len(text) + 1)]
    if turns is not None:
        if isinstance(record, Pair):
            said = [{"role": "user", "content": record.prompt}, {"role": "assistant", "content": record.completion}]
            record = Chat(record.place, said)
        return turns(record)
    if isinstance(record, Chat):
        raise ValueError(
            f"{record.place} is a chat, but the model has no chat template. Put a chat_template.jinja in its folder, "
            f"or give text, or prompt and completion."
        )
    text = record.prompt + record.completion.removesuffix(end) + end
    return text, [(len(record.prompt), len(text))]
