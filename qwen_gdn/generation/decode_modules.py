"""One stage's decode step through the model's own modules, for what the fused kernels do not compute."""

import copy

import torch
from torch import Tensor

from qwen_gdn.batch.metadata import BatchMetadata
from qwen_gdn.cache.pool import Pool
from qwen_gdn.cache.protocol import LayerCache, NoRollback, States
from qwen_gdn.generation.stages import Stage
from qwen_gdn.kernels.descriptors import RowMetadata
from qwen_gdn.layers.attention import rotation
from qwen_gdn.layers.decoder import layer_call
from qwen_gdn.layers.types import TextBackbone


class ModuleStep:
    """As `FusedStep`. `cache` gives each row's states, and as many keys of `dtype` as its page table has room for."""

    def __init__(
        self,
        backbone: TextBackbone,
        stage: Stage,
        cache: LayerCache,
        dtype: torch.dtype,
        rows: RowMetadata,
        residual: Tensor,
        output: Tensor,
    ) -> None:
        self._layers = [backbone.layers[index] for index in stage.layers]
        self._norm = backbone.norm if stage.is_last else None
        self._rotary = copy.copy(backbone.rotary_emb)  # without Accelerate's hook, which may name another device
        vars(self._rotary).pop("forward", None)
        vars(self._rotary)["inv_freq"] = backbone.rotary_emb.inv_freq.to(stage.device)
        self._positions = (rows.positions if backbone.rotary_axes else rows.positions[0])[..., None]
        self._cache, self._dtype, self._rows, self._residual, self._output = cache, dtype, rows, residual, output

    def run(self) -> None:
        hidden, mask = self._residual.to(self._output.dtype)[:, None], step_mask(self._rows, self._dtype)
        embeddings, metadata = rotation(*self._rotary(hidden, self._positions)), BatchMetadata(self._cache, None)
        for layer in self._layers:
            hidden = layer_call(layer)(hidden, position_embeddings=embeddings, attention_mask=mask, metadata=metadata)
        if self._norm is None:
            self._residual.copy_(hidden[:, 0])
        else:
            self._output.copy_(self._norm(hidden)[:, 0])


def step_mask(rows: RowMetadata, dtype: torch.dtype) -> Tensor:
    """The additive attention mask [rows, 1, 1, capacity] of one more token a row."""
    seen = torch.arange(rows.capacity, device=rows.lengths.device) <= rows.lengths[:, None]
    if rows.token_mask is not None:
        seen &= rows.token_mask
    return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, torch.finfo(dtype).min)[:, None, None]


class _PoolStates(NoRollback):
    def __init__(self, active: Tensor, stored: States) -> None:
        self._active, self._stored = active, stored

    def read(self) -> States:
        return self._stored

    def write(self, states: States, tokens: int) -> None:
        for stored, new in zip(self._stored, states, strict=True):
            torch.where(self._active.view(-1, *[1] * (new.ndim - 1)), new, stored, out=stored)


class PoolCache:
    """A `LayerCache` whose tensors stay where they are. Each row has the slot and pages that a pool starts out with."""

    def __init__(self, layer_types: list[str], layers: range, pool: Pool) -> None:
        self._lengths, self._stored = pool.metadata.lengths.view(-1, 1, 1, 1), pool.stores.by_layer(layer_types, layers)
        linear = (index for index in layers if layer_types[index] == "linear_attention")
        self.layers = {index: _PoolStates(pool.metadata.active, self._stored[index]) for index in linear}

    def update(self, keys: Tensor, values: Tensor, index: int) -> tuple[Tensor, Tensor]:
        """An inactive row writes just past its length, where no token is yet."""
        places, (stored_keys, stored_values) = self._lengths.expand(keys.shape), self._stored[index]
        return stored_keys.scatter_(2, places, keys), stored_values.scatter_(2, places, values)
