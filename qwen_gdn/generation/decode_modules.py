"""One stage's decode step through the model's own modules, for what the fused kernels do not compute."""

import copy

import torch
from torch import Tensor

from qwen_gdn.batch.metadata import BatchMetadata
from qwen_gdn.cache.pool import Pool
from qwen_gdn.cache.protocol import NoRollback, States
from qwen_gdn.generation.stages import Stage
from qwen_gdn.layers.attention import rotation
from qwen_gdn.layers.decoder import layer_call
from qwen_gdn.layers.types import TextBackbone


class ModuleStep:
    """As `FusedStep`. It reads each row's length, but needs the state slots and pages that a pool starts out with."""

    def __init__(self, backbone: TextBackbone, stage: Stage, pool: Pool, residual: Tensor, output: Tensor) -> None:
        self._layers = [backbone.layers[index] for index in stage.layers]
        self._norm = backbone.norm if stage.is_last else None
        self._rotary = copy.copy(backbone.rotary_emb)  # without Accelerate's hook, which may name another device
        vars(self._rotary).pop("forward", None)
        vars(self._rotary)["inv_freq"] = backbone.rotary_emb.inv_freq.to(stage.device)
        self._cache = _PoolCache(backbone.config.layer_types, stage.layers, pool)
        self._positions = (pool.metadata.positions if backbone.rotary_axes else pool.metadata.positions[0])[..., None]
        self._pool, self._residual, self._output = pool, residual, output

    def run(self) -> None:
        hidden, rows = self._residual.to(self._output.dtype)[:, None], self._pool.metadata
        seen = rows.token_mask & (torch.arange(self._pool.capacity, device=hidden.device) <= rows.lengths[:, None])
        dtype = self._pool.stores.kv.dtype
        mask = torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, torch.finfo(dtype).min)[:, None, None]
        embeddings, metadata = rotation(*self._rotary(hidden, self._positions)), BatchMetadata(self._cache, None)
        for layer in self._layers:
            hidden = layer_call(layer)(hidden, position_embeddings=embeddings, attention_mask=mask, metadata=metadata)
        if self._norm is None:
            self._residual.copy_(hidden[:, 0])
        else:
            self._output.copy_(self._norm(hidden)[:, 0])


class _PoolStates(NoRollback):
    def __init__(self, active: Tensor, stored: States) -> None:
        self._active, self._stored = active, stored

    def read(self) -> States:
        return self._stored

    def write(self, states: States, tokens: int) -> None:
        for stored, new in zip(self._stored, states, strict=True):
            torch.where(self._active.view(-1, *[1] * (new.ndim - 1)), new, stored, out=stored)


class _PoolCache:
    """A `LayerCache` whose tensors stay where they are."""

    def __init__(self, layer_types: list[str], layers: range, pool: Pool) -> None:
        convs, states, kv = (iter(store) for store in pool.stores)
        self._lengths = pool.metadata.lengths.view(-1, 1, 1, 1)
        self.layers, self._kv = dict[int, _PoolStates](), dict[int, tuple[Tensor, Tensor]]()
        for index in layers:
            if layer_types[index] == "linear_attention":
                self.layers[index] = _PoolStates(pool.metadata.active, (next(convs), next(states)))
            else:
                self._kv[index] = next(kv), next(kv)

    def update(self, keys: Tensor, values: Tensor, index: int) -> tuple[Tensor, Tensor]:
        """An inactive row writes just past its length, where no token is yet."""
        places, (stored_keys, stored_values) = self._lengths.expand(keys.shape), self._kv[index]
        return stored_keys.scatter_(2, places, keys), stored_values.scatter_(2, places, values)
