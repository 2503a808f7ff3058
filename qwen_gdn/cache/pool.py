"""The preallocated states and KV cache that a CUDA graph updates in place, and their binding to a `DynamicCache`.

While a cache decodes under a graph, its tensors are views of a pool. The pool is free again once the last view is gone,
so nothing that a caller holds is ever overwritten by another sequence. Whatever replaces a cache's tensors, such as a
longer prompt or a reordering, ends the binding, and the next step copies them into a pool again.
"""

import operator
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import dlpack
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer

from qwen_gdn.cache.protocol import States
from qwen_gdn.cache.state import StateLayer
from qwen_gdn.compat.torch import foreach_copy_
from qwen_gdn.kernels.descriptors import PAGE_TOKENS, RowMetadata


class Stores(NamedTuple):
    """The tensors of a cache, each stacked over the layers of its kind."""

    conv: Tensor  # [layers, slots, channels, convolution width]
    states: Tensor  # [layers, slots, Hv, K, V]
    kv: Tensor  # [2 layers, blocks, key heads, capacity, D]: each layer's keys, then its values

    @classmethod
    def empty(
        cls, config: PreTrainedConfig, layers: range, slots: int, blocks: int, capacity: int, like: Tensor
    ) -> "Stores":
        """Uninitialized, for the decoder layers `layers`, with the device and dtype of `like`."""
        linear = sum(config.layer_types[index] == "linear_attention" for index in layers)
        state = config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim
        channels = 2 * config.linear_num_key_heads * state[1] + state[0] * state[2]
        return cls(
            like.new_empty((linear, slots, channels, config.linear_conv_kernel_dim)),
            like.new_empty((linear, slots, *state), dtype=torch.float32),
            like.new_empty((2 * (len(layers) - linear), blocks, config.num_key_value_heads, capacity, config.head_dim)),
        )

    def zeroed(self) -> "Stores":
        return Stores(*(store.zero_() for store in self))

    def by_layer(self, layer_types: Sequence[str], layers: range) -> dict[int, tuple[Tensor, Tensor]]:
        """Each layer's convolution and recurrent states, or its keys and values."""
        convs, states, kv = (iter(store) for store in self)
        return {
            index: (next(convs), next(states)) if layer_types[index] == "linear_attention" else (next(kv), next(kv))
            for index in layers
        }

    def part(self, rows: int, length: int) -> "Stores":
        return Stores(self.conv[:, :rows], self.states[:, :rows], self.kv[:, :rows, :, :length])

    def unstack(self) -> list[Tensor]:
        """Each layer's tensors, detached, as autograd forbids writing to the views that `unbind` returns."""
        return [tensor.detach() for store in self for tensor in store.unbind()]


class CacheLayers(NamedTuple):
    """A cache's layers, by kind."""

    linear: list[StateLayer]
    attention: list[DynamicLayer]

    @classmethod
    def of(cls, cache: object) -> "CacheLayers | None":
        """None unless the cache is a plain growing one that records nothing."""
        if type(cache) is not DynamicCache or getattr(cache, "offloading", False):
            return None
        linear = [layer for layer in cache.layers if type(layer) is StateLayer and not layer.record_past]
        attention = [layer for layer in cache.layers if type(layer) is DynamicLayer]
        return cls(linear, attention) if attention and len(linear) + len(attention) == len(cache.layers) else None

    @property
    def length(self) -> int:
        return self.attention[0].get_seq_length()

    @property
    def first_keys(self) -> Tensor:
        """The keys [B, heads, T, D] of the first attention layer, once the cache holds a token."""
        return cast(Tensor, self.attention[0].keys)

    def tensors(self) -> list[Tensor]:
        """In the order of `Stores`, once the cache holds a token."""
        tensors = [
            *(layer.conv_states[0] for layer in self.linear),
            *(layer.recurrent_states[0] for layer in self.linear),
            *(tensor for layer in self.attention for tensor in (layer.keys, layer.values)),
        ]
        return cast(list[Tensor], tensors)

    def assign(self, tensors: Sequence[Tensor], added: int) -> None:
        """Gives the cache `tensors`, in the order of `Stores`, which cover `added` more tokens than it had."""
        count = len(self.linear)
        for state_layer, states in zip(self.linear, zip(tensors, tensors[count:], strict=False), strict=False):
            state_layer.write(cast(States, states), added)
        kv = tensors[2 * count :]
        for layer, keys, values in zip(self.attention, kv[::2], kv[1::2], strict=True):
            if not layer.is_initialized:
                layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values

    def clear(self) -> None:
        """Leaves the cache without a token."""
        for state_layer in self.linear:
            state_layer.reset()
        for layer in self.attention:
            layer.keys, layer.values = (cast(Tensor, x)[:, :, :0].clone() for x in (layer.keys, layer.values))


class Pool:
    """Room on one device for `rows` sequences of `capacity` tokens in some decoder layers, and each row's metadata.

    Each row starts out with its own state slot and with consecutive pages, so that a `DynamicCache` can be a view.
    """

    def __init__(self, config: PreTrainedConfig, layers: range, rows: int, capacity: int, like: Tensor) -> None:
        self.rows, self.capacity = rows, capacity
        self.stores = Stores.empty(config, layers, rows, rows, capacity, like).zeroed()
        self.nbytes = sum(store.nbytes for store in self.stores)
        self._counters = like.new_zeros((4, rows), dtype=torch.int64)
        slots, row_pages = torch.arange(rows, dtype=torch.int32, device=like.device), capacity // PAGE_TOKENS
        pages = torch.arange(row_pages, dtype=torch.int32, device=like.device)
        self._token_mask = like.new_ones((rows, capacity), dtype=torch.bool)
        self.metadata = RowMetadata(
            active=like.new_zeros(rows, dtype=torch.bool),
            slots=slots,
            lengths=self._counters[0],
            positions=self._counters[1:],
            pages=slots[:, None] * (config.num_key_value_heads * row_pages) + pages,
            token_mask=self._token_mask,
        )
        self._lent: list[StorageWeakRef] = []

    @property
    def free(self) -> bool:
        return all(storage.expired() for storage in self._lent)

    def start_rows(self, rows: int, length: int, positions: Tensor, padding: Tensor | None) -> None:
        """Makes the first `rows` rows active, with `length` cached tokens and the next at `positions` [..., rows]."""
        metadata = self.metadata
        metadata.lengths.fill_(length)
        metadata.positions[:, :rows].copy_(positions)
        metadata.active[:rows] = True
        if rows < self.rows:
            metadata.active[rows:] = False
        self._token_mask.fill_(True)
        if padding is not None:
            self._token_mask[:rows, : padding.shape[1]].copy_(padding)

    def advance(self) -> None:
        """Counts one more token in each active row."""
        self._counters.add_(self.metadata.active)

    def lend(self, rows: int) -> list[list[Tensor]]:
        """By store, each layer's tensor with a storage of its own, whose release is seen and which is pickled alone."""
        # Attention may weigh the unfilled part by 0, which would not cancel an earlier NaN; and it is pickled too.
        self.stores.kv.zero_()
        parts = self.stores.part(rows, self.capacity)
        lent = [[dlpack.from_dlpack(dlpack.to_dlpack(tensor)) for tensor in store.unbind()] for store in parts]
        self._lent = [StorageWeakRef(tensor.untyped_storage()) for store in lent for tensor in store]
        return lent


class CacheBinding:
    """Moves a cache into free pools, which together hold its layers in order."""

    def __init__(self, pools: Sequence[Pool], layers: CacheLayers) -> None:
        tensors, self.length, self.rows = layers.tensors(), layers.length, len(layers.first_keys)
        by_store = zip(*(pool.lend(self.rows) for pool in pools), strict=True)
        conv, states, self._kv = ([tensor for part in parts for tensor in part] for parts in by_store)
        self.views = [*conv, *states, *self._kv]
        self._narrow(self.length)
        if [view.shape for view in self.views] != [tensor.shape for tensor in tensors]:
            raise ValueError("The cache does not have this model's shapes. Pass one that this model returned.")
        foreach_copy_(self.views, tensors)
        layers.assign(self.views, 0)

    def holds(self, layers: CacheLayers) -> bool:
        return all(map(operator.is_, self.views, layers.tensors()))

    def publish(self, layers: CacheLayers, length: int) -> None:
        """Shows the cache the tokens that steps have added."""
        self._narrow(length)
        layers.assign(self.views, length - self.length)
        self.length = length

    def _narrow(self, length: int) -> None:
        self.views[-len(self._kv) :] = [tensor.narrow(2, 0, length).detach() for tensor in self._kv]
