"""What the layers ask of a cache.

Transformers' caches meet it once `open_cache` has given them our state layers. So do the cache of a checkpointed
forward, and the fixed buffers behind the CUDA graphs of prefill and decode.
"""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

States = tuple[Tensor, Tensor]  # convolution [N, channels, width] and recurrent [N, Hv, K, V]
MaybeStates = States | tuple[None, None]  # both are None before the first token
Replay = Callable[[MaybeStates, int], States]  # the states after only so many of a call's tokens
# Takes the queries, keys and values [1, T, heads, D] of new tokens, the layer's index and the scale of the scores. It
# stores the keys and values, and returns the attention of each query over its own sequence so far.
PagedAttention = Callable[[Tensor, Tensor, Tensor, int, float], Tensor]


class StateStore(Protocol):
    """The states of one Gated DeltaNet layer."""

    @property
    def record_past(self) -> bool:
        """Whether the caller may roll tokens back, in which case each `write` follows a `record`."""

    def read(self) -> MaybeStates:
        """The states that the next token starts from."""

    def record(self, tokens: int, replay: Replay) -> None:
        """Makes the coming `write` one that can be rolled back, wholly or in part."""

    def write(self, states: States, tokens: int) -> None:
        """Stores the states after `tokens` more columns of the batch, padding included."""


class StateStores(Protocol):
    def __getitem__(self, index: int, /) -> StateStore:
        """The store of the Gated DeltaNet layer with this index among all decoder layers."""


class LayerCache(Protocol):
    """The cache of a whole model."""

    @property
    def layers(self) -> StateStores: ...

    def update(self, keys: Tensor, values: Tensor, index: int, /) -> tuple[Tensor, Tensor]:
        """Appends [B, heads, T, D] to the KV cache of layer `index`, and returns all that the layer attends to."""


class NoRollback:
    """The part of a `StateStore` that never rolls tokens back."""

    record_past = False

    def record(self, tokens: int, replay: Replay) -> None:
        raise RuntimeError("This cache cannot roll tokens back.")
