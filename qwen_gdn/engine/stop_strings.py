"""Finds a request's stop strings on the host, in the text of its last few tokens."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase


class StopStrings:
    """With `spans_prompt`, a string may start in the prompt, as in `generate`. OpenAI's API reads only the answer."""

    def __init__(self, strings: Sequence[str], tokenizer: PreTrainedTokenizerBase, spans_prompt: bool) -> None:
        self._strings, self._spans_prompt = strings, spans_prompt
        self._decode = tokenizer.backend_tokenizer.decode
        # A token has at least one byte, and a decoder may drop the space in front of the first.
        self._window = max(len(string.encode()) for string in strings) + 1

    def ends(self, tokens: list[int], prompt_length: int) -> bool:
        """Whether the last token completes a stop string."""
        recent = tokens[max(len(tokens) - self._window, 0 if self._spans_prompt else prompt_length) :]
        text = self._decode(recent, skip_special_tokens=False)
        ends = [text.rfind(string) + len(string) for string in self._strings if string in text]
        # The tokens before the last may end in part of a character.
        return bool(ends) and max(ends) > len(self._decode(recent[:-1], skip_special_tokens=False).rstrip("\ufffd"))
