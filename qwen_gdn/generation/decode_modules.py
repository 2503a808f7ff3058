"""A one-token step through the model's own modules: from `pool.inputs` to `pool.outputs`, with the stores in place."""

from typing import Any

import torch
from torch import Tensor

from qwen_gdn.batch.metadata import BatchMetadata
from qwen_gdn.cache.pool import Pool


class ModuleStep:
    """The model's own layers, on a cache whose tensors stay where they are."""

    def run(self, backbone: Any, pool: Pool) -> None:
        hidden = pool.inputs.to(pool.outputs.dtype)[:, None]
        seen = pool.real & (torch.arange(pool.capacity, device=hidden.device) <= pool.length)
        mask = torch.zeros_like(seen, dtype=hidden.dtype).masked_fill_(~seen, torch.finfo(hidden.dtype).min)
        cache: Any = _PoolCache(backbone.config, pool)
        positions = pool.positions if backbone.rotary_axes else pool.positions[0]
        hidden = backbone.run_layers(hidden, positions[..., None], mask[:, None, None], BatchMetadata(cache, None))
        pool.outputs.copy_(hidden[:, 0])


class _PoolStates:
    record_past = False

    def __init__(self, live: Tensor, *stored: Tensor) -> None:
        self.live, self.stored = live, stored

    def read(self) -> tuple[Tensor, ...]:
        return self.stored

    def write(self, states: tuple[Tensor, Tensor], tokens: int) -> None:
        for stored, new in zip(self.stored, states, strict=True):
            torch.where(self.live.view(-1, *[1] * (new.ndim - 1)), new, stored, out=stored)


class _PoolCache:
    """What the layers ask of a cache."""

    def __init__(self, config: Any, pool: Pool) -> None:
        convs, states, pairs = (iter(store) for store in pool.stores)
        self.length = pool.length
        self.layers: list[Any] = [
            _PoolStates(pool.live, next(convs), next(states))
            if kind == "linear_attention"
            else (next(pairs), next(pairs))
            for kind in config.layer_types[: config.num_hidden_layers]
        ]

    def update(self, keys: Tensor, values: Tensor, index: int) -> tuple[Tensor, Tensor]:
        stored_keys, stored_values = self.layers[index]
        return stored_keys.index_copy_(2, self.length, keys), stored_values.index_copy_(2, self.length, values)
