"""Shows the MTP head the inputs and last hidden states of the model's forwards, without a hook on the model."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

from torch import Tensor
from transformers import Cache


class Forward(NamedTuple):
    embeddings: Tensor  # [B, T, H]
    positions: Tensor  # [B, T] or [3, B, T], where B may be 1
    hidden: Tensor  # [B, T, H], after the final norm

    def part(self, tokens: slice) -> "Forward":
        return Forward(self.embeddings[:, tokens], self.positions[..., tokens], self.hidden[:, tokens])


_watched: ContextVar[tuple[Cache, Callable[[Forward], None]] | None] = ContextVar("watched", default=None)


@contextlib.contextmanager
def watching_forwards(cache: Cache, watcher: Callable[[Forward], None]) -> Iterator[None]:
    """Inside, `watcher` gets each forward that adds tokens to `cache`."""
    previous = _watched.set((cache, watcher))
    try:
        yield
    finally:
        _watched.reset(previous)


def report_forward(cache: Cache | None, embeddings: Tensor, positions: Tensor, hidden: Tensor) -> None:
    watched = _watched.get()
    if watched is not None and watched[0] is cache:
        watched[1](Forward(embeddings, positions, hidden))
