"""From records to tokens, each marked as trained on or not. Only a batch of text is in memory at a time."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from qwen_gdn.data.messages import Image
from qwen_gdn.data.records import Chat, Record, Text
from qwen_gdn.finetuning.chat_template import ChatTemplate, RenderedChat

# A tokenizer needs about a hundred bytes for each character, so a long text goes in blocks. A block ends between a word
# and a space or a punctuation mark, which no token spans. A text without such a place is split at twice the size.
_BLOCK = 2**14
_WORD_END = re.compile(r"(?<=[^\W_])(?=[\s,.;:!?\u3001\u3002\uff0c])")
_BATCH = 2**18  # characters for one call of the tokenizer, which spreads them over the cores


class Tokens(NamedTuple):
    ids: list[int]
    trained: bytes  # 1 or 0 for each


class Tokenized(NamedTuple):
    """One sequence, in parts that have to be read before the next sequence."""

    record: Record
    images: tuple[Image, ...]
    parts: Iterable[Tokens]


class _Block(NamedTuple):
    number: int  # of its sequence
    record: Record
    images: tuple[Image, ...]
    text: str
    trained: bool


def tokenize(records: Iterable[Record], tokenizer: PreTrainedTokenizerBase) -> Iterator[Tokenized]:
    """A prompt and its answer are tokenized apart, as in generation, so that no token spans the two."""
    encoded = _encode(_blocks(records, tokenizer), tokenizer)
    for _, group in itertools.groupby(encoded, key=lambda pair: pair[0].number):
        block, first = next(group)
        yield Tokenized(block.record, block.images, itertools.chain([first], (tokens for _, tokens in group)))  # noqa: B031


def _encode(blocks: Iterator[_Block], tokenizer: PreTrainedTokenizerBase) -> Iterator[tuple[_Block, Tokens]]:
    backend = tokenizer.backend_tokenizer  # its fast call skips the offsets, which take as long as the tokens
    backend.no_truncation()
    backend.no_padding()
    while True:
        batch, size = [], 0
        for block in blocks:
            batch.append(block)
            if (size := size + len(block.text)) >= _BATCH or block.images:  # images can be large
                break
        if not batch:
            return
        texts = list({block.text: None for block in batch})
        encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
        ids = {text: encoding.ids for text, encoding in zip(texts, encodings, strict=True)}
        for block in batch:
            yield block, Tokens(ids[block.text], bytes([block.trained]) * len(ids[block.text]))


def _blocks(records: Iterable[Record], tokenizer: PreTrainedTokenizerBase) -> Iterator[_Block]:
    end, template, numbers = str(tokenizer.eos_token), None, itertools.count()
    for record in records:
        if isinstance(record, Text):
            number = next(numbers)
            for text, is_last in _split(record.blocks):
                ending = end if is_last and not text.rstrip().endswith(end) else ""
                yield _Block(number, record, (), text + ending, True)
            continue
        if template is None and tokenizer.chat_template:
            template = ChatTemplate(tokenizer)
        for rendered in [join_pair(record, end)] if template is None else template(record):
            number, images = next(numbers), record.images[: rendered.images]
            edges = [0, *itertools.chain.from_iterable(rendered.spans), len(rendered.text)]
            for place, (start, stop) in enumerate(itertools.pairwise(edges)):
                for text, _ in _split([rendered.text[start:stop]]):
                    yield _Block(number, record, images, text, place % 2 == 1)


def join_pair(chat: Chat, end: str) -> RenderedChat:
    """For a model without a chat template."""
    if not chat.is_pair:
        raise ValueError(
            f"{chat.place} is a chat, but the model has no chat template. Put a chat_template.jinja in its folder, "
            f"or give text, or just prompt and completion."
        )
    prompt, completion = (str(message["content"]) for message in chat.messages)
    text = prompt + completion.removesuffix(end) + end
    return RenderedChat(text, [(len(prompt), len(text))], 0)


def _split(parts: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """The same text in blocks for the tokenizer, each with whether it is the last."""
    text, start = "", 0
    for part in parts:
        text, start = text[start:] + part, 0
        while len(text) - start > 3 * _BLOCK:
            found = _WORD_END.search(text, start + _BLOCK, start + 2 * _BLOCK)
            stop = found.start() if found else start + 2 * _BLOCK
            yield text[start:stop], False
            start = stop
    yield text[start:], True
