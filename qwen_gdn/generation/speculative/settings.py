"""Which drafter a generation config asks for."""

import numbers
from typing import Literal, NamedTuple

from transformers import GenerationConfig

from qwen_gdn.kernels.descriptors import MOST_TOKENS

MOST_DRAFTS = MOST_TOKENS - 1
_MOST_HEAD_DRAFTS = 7  # each further draft is less often right, as it follows the head's own output
_NGRAM, _LONGEST_NGRAM = 5, 16


class Drafting(NamedTuple):
    kind: Literal["mtp", "lookup", "assistant"]
    most: int  # drafts in a round
    ngram: int = 0  # for prompt lookup, the most tokens that it matches


def drafting_of(config: GenerationConfig) -> Drafting | None:
    """None unless `config` asks for prompt lookup or the MTP head. As in Transformers, lookup takes precedence."""
    if config.prompt_lookup_num_tokens is not None:
        ngram = _count(config, "max_matching_ngram_size", _NGRAM, _LONGEST_NGRAM)
        return Drafting("lookup", _count(config, "prompt_lookup_num_tokens", 0, MOST_DRAFTS), ngram)
    if config.use_mtp:
        return Drafting("mtp", _count(config, "num_assistant_tokens", _MOST_HEAD_DRAFTS, _MOST_HEAD_DRAFTS))
    return None


def _count(config: GenerationConfig, name: str, default: int, most: int) -> int:
    value = getattr(config, name)
    if value is None:
        return default
    if not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name} is {value!r}, but must be a positive integer or None.")
    return min(int(value), most)
