"""Finds a request's stop strings on the host, in the text of its last few tokens."""

from collections import defaultdict
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase


class StopStrings:
    """With `like_generate`, a string may start in the prompt, or lie inside a special token.

    Otherwise it is sought in the answer that an OpenAI client sees, unless it spells out a special token itself.
    """

    def __init__(self, strings: Sequence[str], tokenizer: PreTrainedTokenizerBase, like_generate: bool) -> None:
        self._decode, self._spans_prompt = tokenizer.backend_tokenizer.decode, like_generate
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._groups = defaultdict[bool, list[str]](list)  # by whether their text skips the special tokens
        for string in strings:
            self._groups[not (like_generate or any(token in string for token in special))].append(string)
        # A token has at least one byte, and a decoder may drop the space in front of the first.
        self._window = max(len(string.encode()) for string in strings) + 1

    def ends(self, tokens: list[int], prompt_length: int) -> bool:
        """Whether the last token completes a stop string."""
        recent = tokens[max(len(tokens) - self._window, 0 if self._spans_prompt else prompt_length) :]
        for skips, strings in self._groups.items():
            text = self._decode(recent, skip_special_tokens=skips)
            ends = [text.rfind(string) + len(string) for string in strings if string in text]
            # The tokens before the last may end in part of a character.
            if ends and max(ends) > len(self._decode(recent[:-1], skip_special_tokens=skips).rstrip("\ufffd")):
                return True
        return False
