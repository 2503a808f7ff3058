"""Turns an answer's tokens into text as they arrive, at a cost that does not grow with the answer.

It joins bytes, since the `DecodeStream` of `tokenizers` decodes a run of special tokens or of stray bytes again at
every step.
"""

import codecs
from collections.abc import Sequence

from tokenizers import decoders
from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTES = {symbol: byte for byte, symbol in bytes_to_unicode().items()}


class Vocabulary(dict[int, bytes]):
    """Each token's UTF-8, which may be part of a character. An id that the tokenizer lacks has none."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._core, added = tokenizer.backend_tokenizer, tokenizer.added_tokens_decoder
        if not isinstance(self._core.decoder, decoders.ByteLevel):
            raise ValueError("The server needs a byte-level tokenizer, as Qwen's are. Use the model's own tokenizer.")
        super().__init__({number: token.content.encode() for number, token in added.items()})
        self.special = frozenset(number for number, token in added.items() if token.special)

    def __missing__(self, token: int) -> bytes:
        return self.setdefault(token, bytes(_BYTES[symbol] for symbol in self._core.id_to_token(token) or ""))


class Detokenizer:
    """It holds back half a character, and any text that may prove to be the start of a stop string."""

    def __init__(self, vocabulary: Vocabulary, stops: Sequence[str]) -> None:
        self._vocabulary, self._stops = vocabulary, tuple(stops)
        self._decoder, self._held = codecs.getincrementaldecoder("utf-8")("replace"), ""
        self.stopped = False  # a stop string has come

    def add(self, tokens: list[int], is_last: bool) -> str:
        """The text that these tokens make certain. Special tokens have none."""
        data = b"".join([self._vocabulary[token] for token in tokens if token not in self._vocabulary.special])
        text = self._decoder.decode(data, is_last)
        return self._before_stop(self._held + text, is_last) if self._stops else text

    def _before_stop(self, text: str, is_last: bool) -> str:
        if starts := [text.find(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(starts)]
        end = len(text) if is_last else min(_start_of_part(text, stop) for stop in self._stops)
        self._held = text[end:]
        return text[:end]


def _start_of_part(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    start = text.find(stop[0], max(len(text) - len(stop), 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
