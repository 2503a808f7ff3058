"""Turns an answer's tokens into text as they arrive, at a cost that does not grow with the answer.

It joins bytes, since the `DecodeStream` of `tokenizers` decodes a run of special tokens or of stray bytes again at
every step.
"""

import codecs
import re
from collections.abc import Sequence

from tokenizers import decoders
from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTES = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")  # as SentencePiece names them


class Vocabulary(dict[int, bytes]):
    """Each token's UTF-8, which may be part of a character. An id that the tokenizer lacks has none."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._core, added = tokenizer.backend_tokenizer, tokenizer.added_tokens_decoder
        self._is_byte_level = isinstance(self._core.decoder, decoders.ByteLevel)
        verbatim = {number: token for number, token in added.items() if self._is_byte_level or token.special}
        super().__init__({number: token.content.encode() for number, token in verbatim.items()})
        self.special = frozenset(number for number, token in added.items() if token.special)

    def __missing__(self, token: int) -> bytes:
        name = self._core.id_to_token(token) or ""
        if self._is_byte_level:
            data = bytes(_BYTES[symbol] for symbol in name)
        elif byte := _BYTE_TOKEN.fullmatch(name):
            data = bytes.fromhex(byte[1])
        else:  # what it adds after another token, which may begin with a space
            data = self._core.decode([token, token]).removeprefix(self._core.decode([token])).encode()
        return self.setdefault(token, data)

    def at_start(self, token: int) -> bytes:
        """Decoders of words put no space in front of a text's first token."""
        return self[token] if "\ufffd" in (alone := self._core.decode([token])) else alone.encode()


class Detokenizer:
    """It holds back half a character, and any text that may prove to be the start of a stop string."""

    def __init__(self, vocabulary: Vocabulary, stops: Sequence[str]) -> None:
        self._vocabulary, self._stops = vocabulary, tuple(stops)
        self._decoder, self._held = codecs.getincrementaldecoder("utf-8")("replace"), ""
        self._has_begun = False
        self.stopped = False  # a stop string has come

    def add(self, tokens: list[int], is_last: bool) -> str:
        """The text that these tokens make certain. Special tokens have none."""
        tokens = [token for token in tokens if token not in self._vocabulary.special and self._vocabulary[token]]
        pieces = [self._vocabulary[token] for token in tokens]
        if tokens and not self._has_begun:
            pieces[0], self._has_begun = self._vocabulary.at_start(tokens[0]), True
        text = self._decoder.decode(b"".join(pieces), is_last)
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
