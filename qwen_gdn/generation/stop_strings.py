"""Keeps the criteria for stop strings between calls. Building one sorts the vocabulary, which is slow."""

import functools
import weakref
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase, StopStringCriteria


def stop_string_criterion(tokenizer: PreTrainedTokenizerBase, strings: str | Sequence[str]) -> StopStringCriteria:
    """Transformers' own criterion. It has no state, so calls may share it."""
    added = tuple((index, token.content) for index, token in tokenizer.added_tokens_decoder.items())
    return _build(weakref.ref(tokenizer), added, (strings,) if isinstance(strings, str) else tuple(strings))


@functools.lru_cache(maxsize=4)
def _build(
    tokenizer: "weakref.ref[PreTrainedTokenizerBase]", added: tuple[tuple[int, str], ...], strings: tuple[str, ...]
) -> StopStringCriteria:
    """`added` is only part of the key, since a tokenizer can gain tokens."""
    return StopStringCriteria(tokenizer(), list(strings))  # type: ignore[arg-type]
