"""The tokens that end a chat turn.

Qwen's configs and base tokenizers name only `<|endoftext|>`, the end of a document. A turn ends with `<|im_end|>`, and
the chat template is the only file that always says so.
"""

import warnings

from jinja2 import TemplateError
from transformers import GenerationConfig, PreTrainedTokenizerBase

_ANSWER = "<the answer>"
_CHAT = [{"role": "user", "content": "<the question>"}, {"role": "assistant", "content": _ANSWER}]


def end_of_turn_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The token with which the chat template closes an assistant's turn, and the tokenizer's EOS, where they exist."""
    return _distinct([_closing_token(tokenizer), tokenizer.eos_token_id])


def stop_at_end_of_turn(generation_config: GenerationConfig, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Add `end_of_turn_ids` to the EOS ids of `generation_config`, in place. Returns all its EOS ids."""
    known = generation_config.eos_token_id
    ids = _distinct([*(known if isinstance(known, list | tuple) else [known]), *end_of_turn_ids(tokenizer)])
    if not all(isinstance(token, int) and token >= 0 for token in ids):
        raise ValueError(f"The model's eos_token_id is {known!r}. Give token ids there, in generation_config.json.")
    if ids:
        generation_config.eos_token_id = ids
    return ids


def _closing_token(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """The first special token after an answer, or else the first added one. Ordinary text also occurs in answers."""
    if not tokenizer.chat_template:
        return None
    try:
        rendered = str(tokenizer.apply_chat_template(_CHAT, tokenize=False))
    except (TemplateError, TypeError, ValueError) as error:
        warnings.warn(
            f"The chat template of {tokenizer.name_or_path} cannot render a question and its answer ({error}), so "
            f"generation may run past the end of a turn. Repair the template, or list that token under eos_token_id "
            f"in generation_config.json.",
            stacklevel=4,
        )
        return None
    added = tokenizer.added_tokens_decoder
    closing = tokenizer.encode(rendered.partition(_ANSWER)[2], add_special_tokens=False, split_special_tokens=False)
    markers = [token for token in closing if token in added and added[token].content.strip()]
    return min(markers, key=lambda token: not added[token].special, default=None)


def _distinct(ids: list[int | None]) -> list[int]:
    return [token for token in dict.fromkeys(ids) if token is not None]
