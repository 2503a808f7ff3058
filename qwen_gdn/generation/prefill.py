"""Prefill of short prompts under a CUDA graph, since launching its kernels takes several times as long as running them.

The prompts' real tokens are packed into one row, which is filled up to a round length. The filling counts as one more
sequence. The boundaries are on the device, so a graph serves any prompts of about that total length.
"""

import itertools

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from qwen_gdn.batch.metadata import BatchMetadata, SequenceInfo
from qwen_gdn.cache.pool import CacheLayers, Stores
from qwen_gdn.cache.protocol import MaybeStates, NoRollback, States
from qwen_gdn.compat.torch import foreach_copy_
from qwen_gdn.generation.cuda_graph import CapturedGraph, GraphMemory
from qwen_gdn.kernels.launch import gpu_info
from qwen_gdn.layers.types import TextBackbone

MAX_TOKENS = 2048  # in the whole batch; for most models, longer prompts keep the GPU busy without a graph
_BUSY_WIDTH = 4096  # the hidden size from which that holds on any GPU
_MAX_STATE_BYTES = 2**30  # the graphs keep a buffer for the states of a whole batch


def max_tokens(backbone: TextBackbone) -> int:
    """The most tokens whose prefill takes a graph. On Hopper and its like, the host holds up a narrow model longer."""
    config, device = backbone.config, backbone.norm.weight.device
    if device.type != "cuda" or gpu_info(device).shared_bytes < 227 * 1024 or hasattr(config, "num_experts"):
        return MAX_TOKENS
    return MAX_TOKENS * min(max(_BUSY_WIDTH // config.hidden_size, 1), 4)


def real_token_count(hidden: Tensor, sequences: SequenceInfo | None) -> int:
    """Those of the prompts `hidden` [B, T, H]."""
    return hidden.shape[0] * hidden.shape[1] if sequences is None else sum(sequences.lengths)


def prefill_capacity(backbone: TextBackbone, hidden: Tensor, sequences: SequenceInfo | None) -> int:
    """The tokens that the buffers must hold for these prompts. They grow only when a long prompt comes."""
    return _round_up(MAX_TOKENS if real_token_count(hidden, sequences) <= MAX_TOKENS else max_tokens(backbone))


def max_rows(config: PreTrainedConfig) -> int:
    """The largest batch whose prefill takes a graph."""
    heads = config.layer_types[: config.num_hidden_layers].count("linear_attention") * config.linear_num_value_heads
    rows = _MAX_STATE_BYTES // (4 * heads * config.linear_key_head_dim * config.linear_value_head_dim)
    return 1 << min(max(rows.bit_length() - 1, 0), 6)


def prefill_rows(rows: int) -> int:
    """The batch size of the graph that serves `rows` prompts."""
    return 1 << (rows - 1).bit_length()


def _round_up(length: int) -> int:
    step = max(1 << (length - 1).bit_length(), 1024) // 8
    return -(-length // step) * step


class PrefillGraphs:
    """For up to `rows` prompts of `capacity` tokens in all: a graph for each round size, and their shared buffers."""

    def __init__(
        self,
        backbone: TextBackbone,
        rows: int,
        memory: GraphMemory,
        autocast: torch.dtype | None,
        capacity: int = MAX_TOKENS,
    ) -> None:
        config, like = backbone.config, backbone.norm.weight
        self.max_rows, self.capacity, self._memory, self._autocast = rows, capacity, memory, autocast
        stored = like.new_empty(0, dtype=autocast)
        self._stores = Stores.empty(config, range(config.num_hidden_layers), rows, 1, capacity, stored).zeroed()
        self._hidden = like.new_zeros((1, capacity, config.hidden_size))
        self._positions = like.new_zeros((3, 1, capacity), dtype=torch.int64)
        self._cu_seqlens = like.new_zeros(rows + 2, dtype=torch.int32)
        self.graphs: dict[tuple[int, int, bool], CapturedGraph] = {}

    def run(
        self,
        backbone: TextBackbone,
        hidden: Tensor,
        positions: Tensor,
        sequences: SequenceInfo | None,
        layers: CacheLayers,
        last_only: bool = False,
    ) -> Tensor:
        """The last hidden states of `hidden` [B, T, H], which are zeros at the padding. Fills the empty cache."""
        rows, width, _ = hidden.shape
        lengths, real = ((width,) * rows, None) if sequences is None else (sequences.lengths, sequences.real)
        total = sum(lengths)
        size, tokens, places = _round_up(total), hidden.flatten(0, 1), positions.expand(3, rows, width).flatten(1)
        self._hidden[0, :total] = tokens if real is None else tokens.index_select(0, real)
        self._hidden[0, total:size] = 0
        self._positions[:, 0, :total] = places if real is None else places.index_select(1, real)
        slots = prefill_rows(rows)
        offsets = [0, *itertools.accumulate(lengths), *[total] * (slots - rows), size]
        self._cu_seqlens[: slots + 2].copy_(torch.tensor(offsets, dtype=torch.int32, device="cpu"), non_blocking=True)
        if (key := (slots, size, last_only)) not in self.graphs:
            self.graphs[key] = CapturedGraph(hidden.device, self._memory, self._autocast)
        self.graphs[key].run(lambda: self._work(backbone, *key))

        def unpack(packed: Tensor) -> Tensor:
            """A copy of [..., real tokens, D] as [..., B, T, D]."""
            if real is None:
                return packed.clone().unflatten(-2, (rows, width))
            padded = packed.new_zeros((*packed.shape[:-2], rows * width, packed.shape[-1]))
            return padded.index_copy_(-2, real, packed).unflatten(-2, (rows, width))

        conv, states, kv = self._stores.part(rows, total)
        layers.assign(Stores(conv.clone(), states.clone(), unpack(kv[:, 0]).transpose(1, 2)).unstack(), width)
        return self._hidden[:, :1].clone() if last_only else unpack(self._hidden[0, :total])

    def _work(self, backbone: TextBackbone, rows: int, size: int, last_only: bool) -> None:
        cache, sequences = _Collector(rows), SequenceInfo(self._cu_seqlens[: rows + 2], (), size, None, False)
        # One prompt needs no boundaries in attention, since no token attends to the filling that follows it.
        metadata = BatchMetadata(cache, sequences, varlen=rows > 1, last_only=last_only)
        positions = (self._positions if backbone.rotary_axes else self._positions[0])[..., :size]
        output = backbone.run_layers(self._hidden[:, :size], positions, None, metadata)
        self._hidden[:, : output.shape[1]] = output
        foreach_copy_(self._stores.part(rows, size).unstack(), [*cache.convs, *cache.states, *cache.kv])


class _Collector(NoRollback):
    """An empty `LayerCache`, and each of its layers, that keeps what it is given for the first `rows` sequences."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self.convs: list[Tensor] = []
        self.states: list[Tensor] = []
        self.kv: list[Tensor] = []

    @property
    def layers(self) -> "_Collector":
        return self

    def __getitem__(self, index: int) -> "_Collector":
        return self

    def read(self) -> MaybeStates:
        return None, None

    def write(self, states: States, tokens: int) -> None:
        self.convs.append(states[0][: self._rows])
        self.states.append(states[1][: self._rows])

    def update(self, keys: Tensor, values: Tensor, index: int) -> tuple[Tensor, Tensor]:
        self.kv += keys, values
        return keys, values
