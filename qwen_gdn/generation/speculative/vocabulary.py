"""The tokens that the MTP head may draft. Reading all of `lm_head` for each draft would cost more than the head.

They are the first ids, which a BPE vocabulary gives to its most frequent tokens; the last, which are the special
ones; and the others that were lately in a prompt or an answer. The model's own choice is never restricted.
"""

import contextlib
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from qwen_gdn.batch.transfer import upload

FREQUENT, SPECIAL, RECENT = 32768, 512, 4096
_MOST_MISSES = 0.25  # the share of generated tokens outside the slice from which on the whole vocabulary pays
_MEMORY = 1 / 64  # the weight of the newest token in that share


class DraftVocabulary:
    """`ids` lists the slice on the device, filled up with -1. It is None where the head always drafts over all."""

    def __init__(self, size: int, device: torch.device, may_slice: bool) -> None:
        self._rare, self._size = range(FREQUENT, size - SPECIAL), size
        self._recent = np.full(RECENT, -1, np.int32)
        self.ids: torch.Tensor | None = None
        if may_slice and size > 2 * (FREQUENT + SPECIAL + RECENT):
            fixed = np.concatenate([np.arange(FREQUENT), np.arange(size - SPECIAL, size)]).astype(np.int32)
            self.ids = torch.from_numpy(np.concatenate([self._recent, fixed])).to(device)
        self.reset()

    def reset(self) -> None:
        """Forgets the recent tokens."""
        self._recent.fill(-1)
        self._known, self._next, self._misses, self._is_stale = set[int](), 0, 0.0, True

    def take_over(self, other: "DraftVocabulary") -> None:
        self._recent[:], self._known = other._recent, set(other._known)
        self._next, self._misses, self._is_stale = other._next, other._misses, True

    @property
    def is_whole(self) -> bool:
        """Whether the next drafts take the whole vocabulary, as text in other scripts than Latin mostly needs."""
        return self.ids is None or self._misses > _MOST_MISSES

    @contextlib.contextmanager
    def whole(self) -> Iterator[None]:
        """Inside, drafts take the whole vocabulary."""
        before, self._misses = self._misses, 1.0
        try:
            yield
        finally:
            self._misses = before

    @property
    def share(self) -> float:
        return 1.0 if self.ids is None or self.is_whole else len(self.ids) / self._size

    def note_prompt(self, tokens: Iterable[int]) -> None:
        if self.ids is not None:
            for token in dict.fromkeys(tokens):
                self._add(token)

    def note_generated(self, tokens: Iterable[int]) -> None:
        if self.ids is not None:
            for token in tokens:
                self._misses += (self._add(token) - self._misses) * _MEMORY

    def update_device(self) -> None:
        """Queues a copy of the recent tokens, if they are new and in use. Never call it under a capture."""
        if self.ids is not None and self._is_stale and not self.is_whole:
            upload(self.ids[:RECENT], self._recent)
            self._is_stale = False

    def _add(self, token: int) -> bool:
        """Returns whether the slice lacked `token`, which then replaces the oldest of the recent ones."""
        if token not in self._rare or token in self._known:
            return False
        self._known.discard(int(self._recent[self._next]))
        self._known.add(token)
        self._recent[self._next], self._next, self._is_stale = token, (self._next + 1) % RECENT, True
        return True
