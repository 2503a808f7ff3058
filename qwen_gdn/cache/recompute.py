"""Training on a long document in segments, through a cache."""

from typing import cast

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import CacheLayerMixin

from qwen_gdn.cache.protocol import MaybeStates, Replay, States, StateStore
from qwen_gdn.cache.state import StateLayer


def detach_cache(cache: Cache) -> None:
    """Detach the tensors of `cache` from the autograd graph, in place."""
    if not isinstance(cache, DynamicCache):
        raise TypeError(f"detach_cache takes a DynamicCache, not a {type(cache).__name__}.")
    for layer in cache.layers:
        if isinstance(layer, StateLayer):
            layer.journal = ()
            if (states := layer.read())[0] is not None:
                layer.write((states[0].detach(), states[1].detach()), 0)
        elif isinstance(layer, CacheLayerMixin) and layer.keys is not None and layer.values is not None:
            layer.keys, layer.values = layer.keys.detach(), layer.values.detach()


class RecomputeCache:
    """A cache for one forward under gradient checkpointing, which runs each layer again in the backward pass.

    Until `close`, calls reach the real cache and their results are saved. After it they get those results and change
    nothing. The saved tensors are detached, since the autograd graph holds this object and would never be freed.
    """

    def __init__(self, cache: Cache) -> None:
        if not isinstance(cache, DynamicCache):
            raise ValueError(
                f"A {type(cache).__name__} is overwritten in place, so gradient checkpointing cannot run a layer on it "
                f"again. Pass a DynamicCache."
            )
        self.layers = [_RecomputeLayer(cast(StateStore, layer)) for layer in cache.layers]
        self._cache: Cache | None = cache

    def update(self, keys: Tensor, values: Tensor, index: int) -> tuple[Tensor, Tensor]:
        if self._cache is None:
            return cast(tuple[Tensor, Tensor], self.layers[index].saved)
        _check_gradients()
        result = self._cache.update(keys, values, index)
        self.layers[index].save(result)
        return result

    def close(self) -> None:
        self._cache = None
        for layer in self.layers:
            layer.stored = None


class _RecomputeLayer:
    def __init__(self, stored: StateStore) -> None:
        self.stored: StateStore | None = stored
        self.saved: MaybeStates = None, None

    def save(self, tensors: MaybeStates) -> None:
        if tensors[0] is not None:
            first, second = (tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors)
            self.saved = first, second

    @property
    def record_past(self) -> bool:
        return self.stored is not None and self.stored.record_past

    def record(self, tokens: int, replay: Replay) -> None:
        if self.stored is not None:
            self.stored.record(tokens, replay)

    def read(self) -> MaybeStates:
        if self.stored is None:
            return self.saved
        _check_gradients()
        states = self.stored.read()
        self.save(states)
        return states

    def write(self, states: States, tokens: int) -> None:
        if self.stored is not None:
            self.stored.write(states, tokens)


def _check_gradients() -> None:
    if not torch.is_grad_enabled():
        raise ValueError(
            "Reentrant gradient checkpointing passes no gradient through a cache. Enable checkpointing with "
            "{'use_reentrant': False}."
        )
