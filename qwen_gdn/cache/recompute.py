"""Training on a long document in pieces, through a cache."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from qwen_gdn.cache.state import StateLayer, States


def detach_cache(cache: Cache) -> None:
    """Cut the tensors of `cache` from the graph that made them, in place."""
    if not isinstance(cache, DynamicCache):
        raise TypeError(f"detach_cache takes a DynamicCache, not a {type(cache).__name__}.")
    layer: Any
    for layer in cache.layers:
        if isinstance(layer, StateLayer):
            layer.journal = ()
            if (states := layer.read())[1] is not None:
                layer.write((states[0].detach(), states[1].detach()), 0)
        elif getattr(layer, "keys", None) is not None:
            layer.keys, layer.values = layer.keys.detach(), layer.values.detach()


class RecomputeCache:
    """A cache for one forward under gradient checkpointing, which runs each layer again in the backward.

    Until `close`, calls reach the real cache and their answers are noted. After it they get those answers and change
    nothing. The notes are cut from the graph, which holds this object and would otherwise never be freed.
    """

    def __init__(self, cache: Cache) -> None:
        if not isinstance(cache, DynamicCache):
            raise ValueError(
                f"A {type(cache).__name__} is overwritten in place, so gradient checkpointing cannot run a layer on it "
                f"again. Pass a DynamicCache."
            )
        self.layers = [_RepeatableLayer(layer) for layer in cache.layers]
        self._cache: Cache | None = cache

    def update(self, keys: Tensor, values: Tensor, index: int) -> tuple[Tensor, Tensor]:
        cache = self._cache
        return self.layers[index].answer(None if cache is None else lambda: cache.update(keys, values, index))

    def close(self) -> None:
        self._cache = None
        for layer in self.layers:
            layer.stored = None


class _RepeatableLayer:
    def __init__(self, stored: Any) -> None:
        self.stored = stored
        self.noted: Any = None

    def answer(self, ask: Any) -> Any:
        if ask is None:
            return self.noted
        if not torch.is_grad_enabled():
            raise ValueError(
                "Reentrant gradient checkpointing passes no gradient through a cache. Call "
                "model.gradient_checkpointing_enable({'use_reentrant': False})."
            )
        tensors = ask()
        self.noted = tuple(None if x is None else x.detach().requires_grad_(x.requires_grad) for x in tensors)
        return tensors

    @property
    def record_past(self) -> bool:
        return self.stored is not None and self.stored.record_past

    def record(self, *args: Any) -> None:
        self.stored.record(*args)

    def read(self) -> States:
        return self.answer(None if self.stored is None else self.stored.read)

    def write(self, states: States, tokens: int) -> None:
        if self.stored is not None:
            self.stored.write(states, tokens)
