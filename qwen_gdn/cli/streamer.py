"""Prints generated text as it arrives."""

import sys
import time
from collections.abc import Collection

from torch import Tensor
from transformers import PreTrainedTokenizerBase, TextStreamer

from qwen_gdn.terminal import printable


class Streamer(TextStreamer):
    """`generate` gives it the prompt, then each new token. A pipe gets the text exactly as the model wrote it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, hidden: Collection[int] = ()) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._hidden = hidden  # new tokens that count, but are not printed
        self.on_terminal = sys.stdout.isatty()
        self.arrivals: list[tuple[float, int]] = []

    def put(self, value: Tensor) -> None:
        self.arrivals.append((time.perf_counter(), value.numel()))
        if self.next_tokens_are_prompt or not self._hidden or int(value) not in self._hidden:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(printable(text) if self.on_terminal else text, stream_end)

    def summary(self, cached_tokens: int = 0) -> str:
        """The time to the first token, and the speed of the rest."""
        (start, prompt), (first, _), *rest = self.arrivals
        new = sum(count for _, count in self.arrivals[1:])
        cached = f" ({cached_tokens:,} cached)" if cached_tokens else ""
        line = f"{prompt:,} prompt tokens{cached} in {first - start:.2f} s; {new:,} new tokens"
        return f"{line} at {sum(count for _, count in rest) / (rest[-1][0] - first):,.1f} tokens/s" if rest else line
