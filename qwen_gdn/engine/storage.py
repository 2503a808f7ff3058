"""The engine's state slots and KV pages on the devices, and the views of them that the model's layers get."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from qwen_gdn.cache.pool import Stores
from qwen_gdn.cache.protocol import NoRollback, States
from qwen_gdn.engine.budget import Capacity
from qwen_gdn.generation.speculative.context import HeadStorage
from qwen_gdn.generation.stages import Stage
from qwen_gdn.kernels.descriptors import PAGE_TOKENS
from qwen_gdn.layers.types import DecoderLayerModule, TextBackbone


class Storage:
    """Each stage has all slots and pages of its own layers. Page p is the tokens from 256 p on, in every key head.

    The memory is not initialized, and nothing reads a token that was not written. The MTP head's keys and values are
    part of each page, and the hidden state that it continues from is part of each slot.
    """

    def __init__(
        self, backbone: TextBackbone, stages: Sequence[Stage], capacity: Capacity, dtype: torch.dtype, has_head: bool
    ) -> None:
        config, tokens = backbone.config, (capacity.pages + 1) * PAGE_TOKENS
        self.stages, self.dtype, self.stores, self.by_layer = stages, dtype, [], dict[int, tuple[Tensor, Tensor]]()
        for stage in stages:
            like = torch.empty(0, dtype=dtype, device=stage.device)
            self.stores.append(Stores.empty(config, stage.layers, capacity.slots + 1, 1, tokens, like))
            self.by_layer |= self.stores[-1].by_layer(config.layer_types, stage.layers)
        self.head = HeadStorage.beside(self.stores[-1], backbone.norm.weight) if has_head else None
        self.clear_state(0)

    def clear_state(self, slot: int) -> None:
        for conv, states, _ in self.stores:
            conv[:, slot].zero_()
            states[:, slot].zero_()
        if self.head is not None:
            self.head.hidden[slot].zero_()

    def copy_state(self, source: int, target: int) -> None:
        for conv, states, _ in self.stores if source != target else ():
            conv[:, target].copy_(conv[:, source])
            states[:, target].copy_(states[:, source])
        if self.head is not None and source != target:
            self.head.hidden[target].copy_(self.head.hidden[source])

    def copy_page(self, source: int, target: int) -> None:
        stores = self.stores if self.head is None else [*self.stores, self.head.stores]
        for _, _, kv in stores if source != target else ():
            kv.narrow(3, target * PAGE_TOKENS, PAGE_TOKENS).copy_(kv.narrow(3, source * PAGE_TOKENS, PAGE_TOKENS))


def places_of(pages: Tensor, tokens: Tensor) -> Tensor:
    """Where the KV cache holds the tokens with the indices `tokens` [..., T], given their page tables [..., pages]."""
    return pages.gather(-1, tokens // PAGE_TOKENS).long() * PAGE_TOKENS + tokens % PAGE_TOKENS


class _SlotStates(NoRollback):
    """One layer's states in some slots. The storage is on another device than a layer that is offloaded."""

    def __init__(self, layer: DecoderLayerModule, stored: States, slots: Tensor) -> None:
        self._layer, self._stored, self._slots = layer, stored, slots

    def read(self) -> States:
        device = self._layer.linear_attn.A_log.device
        conv, states = (stored.index_select(0, self._slots.to(stored.device)).to(device) for stored in self._stored)
        return conv, states

    def write(self, states: States, tokens: int) -> None:
        for stored, new in zip(self._stored, states, strict=True):
            stored.index_copy_(0, self._slots.to(stored.device, torch.int64), new.to(stored))


class PagedCache:
    """A `LayerCache` of the sequences in `slots`, which have `lengths` cached tokens in the page tables `pages`."""

    def __init__(self, backbone: TextBackbone, storage: Storage, slots: Tensor, lengths: Tensor, pages: Tensor) -> None:
        self._stored, self._lengths, self._pages = storage.by_layer, lengths, pages
        self.layers = {
            index: _SlotStates(cast(DecoderLayerModule, backbone.layers[index]), stored, slots)
            for index, stored in storage.by_layer.items()
            if backbone.config.layer_types[index] == "linear_attention"
        }

    def write(self, keys: Tensor, values: Tensor, index: int, places: Tensor) -> tuple[Tensor, Tensor]:
        """Stores [T, heads, D] at `places` [T], and returns all of the layer's keys and values."""
        for stored, new in zip(self._stored[index], (keys, values), strict=True):
            stored[0].index_copy_(1, places.to(stored.device), new.transpose(0, 1).to(stored))
        return self._stored[index]

    def read(self, index: int, places: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
        """The keys and values at `places` [B, T], as [B, heads, T, D]."""
        keys, values = (
            stored[0].index_select(1, places.flatten().to(stored.device)).unflatten(1, places.shape).transpose(0, 1)
            for stored in self._stored[index]
        )
        return keys.to(device), values.to(device)

    def update(self, keys: Tensor, values: Tensor, index: int) -> tuple[Tensor, Tensor]:
        """For one token a row. It repeats that token up to the page table's end, where a mask must hide it."""
        lengths = self._lengths[:, None]
        tokens = torch.arange(self._pages.shape[1] * PAGE_TOKENS, device=lengths.device)
        places = places_of(self._pages, torch.minimum(tokens, lengths))
        self.write(keys[:, :, 0], values[:, :, 0], index, places[:, -1])
        return self.read(index, places, keys.device)
