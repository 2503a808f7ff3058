"""The buffers that a graph reads and updates in place, and their loan to a cache.

While a cache steps under a graph, its tensors are views of a pool. The pool is free again once the last view is gone,
so nothing that a caller holds is ever overwritten by another sequence. Whatever replaces a cache's tensors, such as a
longer prompt or a reordering, ends the loan; the next step copies them into a pool again.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import dlpack
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from qwen_gdn.cache.state import StateLayer
from qwen_gdn.kernels.spec import CONV_WIDTH


class Stores(NamedTuple):
    """The tensors of a cache, each stacked over the layers of its kind."""

    conv: Tensor  # [layers, rows, channels, 4]
    states: Tensor  # [layers, rows, Hv, K, V]
    pairs: Tensor  # [2 layers, rows, key heads, capacity, D]: each layer's keys, then its values

    @classmethod
    def zeros(cls, config: Any, rows: int, capacity: int, like: Tensor) -> "Stores":
        kinds = config.layer_types[: config.num_hidden_layers]
        linear = kinds.count("linear_attention")
        state = config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim
        channels = 2 * config.linear_num_key_heads * state[1] + state[0] * state[2]
        return cls(
            like.new_zeros((linear, rows, channels, CONV_WIDTH)),
            like.new_zeros((linear, rows, *state), dtype=torch.float32),
            like.new_zeros((2 * (len(kinds) - linear), rows, config.num_key_value_heads, capacity, config.head_dim)),
        )

    def part(self, rows: int, length: int) -> "Stores":
        return Stores(self.conv[:, :rows], self.states[:, :rows], self.pairs[:, :rows, :, :length])


class Layers(NamedTuple):
    """A cache's layers, by kind."""

    linear: list[Any]
    attention: list[Any]

    @classmethod
    def of(cls, cache: Any) -> "Layers | None":
        """None unless the cache is a plain growing one that records nothing."""
        if type(cache) is not DynamicCache or getattr(cache, "offloading", False):
            return None
        linear = [layer for layer in cache.layers if type(layer) is StateLayer and not layer.record_past]
        attention = [layer for layer in cache.layers if type(layer) is DynamicLayer]
        return cls(linear, attention) if attention and len(linear) + len(attention) == len(cache.layers) else None

    @property
    def length(self) -> int:
        return self.attention[0].get_seq_length()

    def tensors(self) -> list[Tensor]:
        """In the order of `Stores`."""
        return [
            *(layer.conv_states[0] for layer in self.linear),
            *(layer.recurrent_states[0] for layer in self.linear),
            *(tensor for layer in self.attention for tensor in (layer.keys, layer.values)),
        ]

    def assign(self, tensors: list[Tensor], added: int) -> None:
        """Gives the cache `tensors`, in the order of `Stores`, which cover `added` more tokens than it had."""
        count = len(self.linear)
        for layer, conv, state in zip(self.linear, tensors, tensors[count:], strict=False):
            layer.write((conv, state), added)
        for layer, keys, values in zip(
            self.attention, tensors[2 * count :: 2], tensors[2 * count + 1 :: 2], strict=True
        ):
            if not layer.is_initialized:
                layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values


def unstack(stores: Stores) -> list[Tensor]:
    """Each layer's tensors, detached, as autograd forbids writing to the views that `unbind` returns."""
    return [tensor.detach() for store in stores for tensor in store.unbind()]


class Pool:
    """Room for `rows` sequences of `capacity` tokens, the step's input and output, and its counters."""

    def __init__(self, config: Any, rows: int, capacity: int, like: Tensor) -> None:
        self.rows, self.capacity = rows, capacity
        self.stores = Stores.zeros(config, rows, capacity, like)
        self.real = like.new_ones((rows, capacity), dtype=torch.bool)  # false for padding
        self.live = like.new_zeros(rows, dtype=torch.bool)  # rows that a step advances
        self.counters = like.new_zeros(1 + 3 * rows, dtype=torch.int64)
        self.length, self.positions = self.counters[:1], self.counters[1:].view(3, rows)
        self.inputs = like.new_zeros((rows, config.hidden_size), dtype=torch.float32)
        self.outputs = like.new_zeros((rows, config.hidden_size))
        self.nbytes = sum(store.nbytes for store in self.stores)
        self._lent: list[StorageWeakRef] = []

    @property
    def free(self) -> bool:
        return all(storage.expired() for storage in self._lent)

    def lend(self, rows: int) -> list[Tensor]:
        """Each layer's tensors under a storage of their own, whose end can be seen and which is all that is pickled."""
        # Attention may weigh the unfilled part by 0, which would not cancel an earlier NaN; and it is pickled too.
        self.stores.pairs.zero_()
        parts = self.stores.part(rows, self.capacity)
        lent = [dlpack.from_dlpack(dlpack.to_dlpack(tensor)) for store in parts for tensor in store.unbind()]
        self._lent = [StorageWeakRef(tensor.untyped_storage()) for tensor in lent]
        return lent


class CacheBinding:
    """Moves a cache into a free pool."""

    def __init__(self, pool: Pool, layers: Layers) -> None:
        tensors, self.length = layers.tensors(), layers.length
        self.rows = len(tensors[0])
        self.views = pool.lend(self.rows)
        self._pairs = self.views[-len(pool.stores.pairs) :]
        self._cut(self.length)
        if [view.shape for view in self.views] != [tensor.shape for tensor in tensors]:
            raise ValueError("The cache does not have this model's shapes. Pass one that this model returned.")
        torch._foreach_copy_(self.views, tensors)
        layers.assign(self.views, 0)

    def holds(self, layers: Layers) -> bool:
        return all(map(operator.is_, self.views, layers.tensors()))

    def publish(self, layers: Layers, length: int) -> None:
        """Shows the cache the tokens that steps have added."""
        self._cut(length)
        layers.assign(self.views, length - self.length)
        self.length = length

    def _cut(self, length: int) -> None:
        self.views[-len(self._pairs) :] = [tensor.narrow(2, 0, length).detach() for tensor in self._pairs]
