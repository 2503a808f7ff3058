"""The `Verifier` over the model's forward, for where no graph runs: on a CPU, or under hooks."""

import contextlib
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor, nn

from qwen_gdn.cache.state import StateLayer
from qwen_gdn.generation.speculative.cost import cost_without_graphs
from qwen_gdn.generation.speculative.forwards import Forward, watching_forwards
from qwen_gdn.generation.speculative.policy import DraftPolicy
from qwen_gdn.generation.speculative.session import Prompt
from qwen_gdn.generation.speculative.settings import Drafting
from qwen_gdn.layers.types import TextBackbone


class Stepper(Protocol):
    """Calls the model as `generate` does."""

    def forward(self, sequences: Tensor, count: int) -> Tensor:
        """The logits of the last `count` tokens of `sequences`, which it adds to the cache."""

    def advance(self, count: int) -> None:
        """Notes that the sequences have so many more tokens."""


class ForwardVerifier:
    def __init__(
        self, backbone: TextBackbone, lm_head: nn.Module, stepper: Stepper, drafting: Drafting, prompt: Prompt
    ) -> None:
        self._lm_head, self._stepper, self._drafting, self._prompt = lm_head, stepper, drafting, prompt
        self.device, self.embedded = prompt.positions.device, backbone.embed_tokens.weight.shape[0]
        self.rows, self.policy = 1, DraftPolicy(drafting.most, cost_without_graphs, probes=True)
        self._positions, self._length = prompt.positions[..., None], int(prompt.cache.get_seq_length())
        self._states = [layer for layer in prompt.cache.layers if isinstance(layer, StateLayer)]

    @contextlib.contextmanager
    def running(self, sequences: Tensor, vocabulary: int, count: int) -> Iterator[None]:
        self.rows = len(sequences)
        try:
            yield
        finally:
            self._stop_recording()

    def draft(self, sequences: Tensor, count: int) -> Tensor:
        head_cache, self._sequences = self._prompt.head_cache, sequences
        if not count:
            return sequences[:, :0]
        if head_cache is None:
            return look_up(sequences, count, self._drafting.ngram)
        newest, visible = (
            sequences[:, -1:].clamp(0, self.embedded - 1),
            head_cache.visible(self._length, self._prompt.padding),
        )
        return head_cache.draft(self._lm_head, newest, self._positions, visible, count)

    def verify(self, drafts: Tensor) -> Tensor:
        self._width, self._forwards = drafts.shape[1] + 1, list[Forward]()
        for layer in self._states:
            layer.record_past = self._width > 1
        with watching_forwards(self._prompt.cache, self._forwards.append):
            return self._stepper.forward(torch.cat([self._sequences, drafts], 1), self._width)

    def commit(self, tokens: Tensor) -> None:
        count = tokens.shape[1]
        if count < self._width:
            self._prompt.cache.crop(count - self._width)
        self._stop_recording()
        self._stepper.advance(count)
        self._positions, self._length = self._positions + count, self._length + count
        if self._prompt.head_cache is not None:
            self._prompt.head_cache.extend(self._forwards[-1].part(slice(count)))

    def _stop_recording(self) -> None:
        for layer in self._states:
            layer.stop_recording()


def look_up(texts: Tensor, count: int, ngram: int) -> Tensor:
    """`count` drafts after each row of `texts`, as `kernels/decode/lookup.py` finds them."""
    last = texts.shape[1] - 1
    ends, sizes = torch.arange(last, device=texts.device), texts.new_zeros((len(texts), last))
    matches = torch.ones_like(sizes, dtype=torch.bool)
    for back in range(min(ngram, last)):
        matches &= (ends >= back) & (texts[:, :last].roll(back, 1) == texts[:, last - back, None])
        sizes += matches
    start = (sizes * last + ends).argmax(1, keepdim=True) + 1 if last else texts.new_zeros((len(texts), 1))
    return texts.gather(1, start + torch.arange(count, device=texts.device) % (last + 1 - start))
