"""Estimates the time of a round from the bytes that it reads. Launches and arithmetic are counted as bytes too."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from qwen_gdn.cache.pool import Stores
from qwen_gdn.generation.decode import GROUPED_ROWS
from qwen_gdn.generation.speculative.vocabulary import DraftVocabulary
from qwen_gdn.generation.step_weights import HeadWeights, LayerWeights
from qwen_gdn.kernels.descriptors import Weight

# Fitted to the rounds in docs/benchmarks.md on an H200, which reads 3.5 MB of weights in a microsecond.
_LAYER_OF_ONE_TOKEN, _LAYER_OF_TOKENS, _DRAFT = 25e6, 65e6, 120e6  # the gaps between launches
_LAYER_OF_FEW_TOKENS, _FEW_TOKENS, _SMALL_LAYER = 40e6, 8, 100e6  # the weights of such a layer wait in registers
_PERSISTENT_SAVING = 15e6  # of a layer's gaps, in a step without drafts that takes the persistent kernel
_BYTES_AN_OPERATION = 1 / 200
_DECODING_CODES = 0.5  # for each quantized weight in a GEMM of several tokens, which is bound by that work
_STATE_UPDATE = 1.7  # a plain step reads and writes the states somewhat faster than it reads weights
_LOGIT_BYTES = 12
_CONTEXT = 1024  # tokens; a longer one only makes drafts pay sooner, since a round reads the KV cache once


class _Size(NamedTuple):
    """Of some matrices."""

    bytes: float
    weights: float
    quantized: float

    @classmethod
    def of(cls, matrices: Sequence[Weight]) -> "_Size":
        counts = [x.data.numel() // x.data.shape[-1] * x.inputs for x in matrices]
        quantized = sum(count for count, x in zip(counts, matrices, strict=True) if x.quantization)
        return cls(sum(x.data.nbytes for x in matrices), sum(counts), quantized)

    def cost(self, tokens: float) -> float:
        """Of multiplying them by so many tokens."""
        reading = self.bytes if tokens <= 1 else self.bytes + self.quantized * _DECODING_CODES
        return math.hypot(reading, 2 * self.weights * tokens * _BYTES_AN_OPERATION)


class _Layers:
    def __init__(self, layers: Sequence[LayerWeights], *others: Weight) -> None:
        routed = [layer.experts for layer in layers if layer.experts]
        self._dense = _Size.of([*others, *(matrix for layer in layers for matrix in layer.dense_matrices)])
        self._experts = _Size.of([matrix for experts in routed for matrix in (experts.gate_up, experts.down)])
        self._share = routed[0].top_k / len(routed[0].down.data) if routed else 0.0
        self._launches = len(layers) + len(routed) / 2
        self._is_small = 2 * self._dense.weights == self._dense.bytes < _SMALL_LAYER * len(layers)  # and in 16 bits

    def cost(self, tokens: int) -> float:
        if tokens < GROUPED_ROWS or not self._share:  # each token reads its experts by itself
            experts = tokens * self._share * self._experts.cost(1)
        else:
            used = 1 - (1 - self._share) ** tokens
            experts = used * self._experts.cost(max(tokens * self._share / used, 2))
        gap = _LAYER_OF_FEW_TOKENS if self._is_small and tokens <= _FEW_TOKENS else _LAYER_OF_TOKENS
        return self._dense.cost(tokens) + experts + self._launches * (_LAYER_OF_ONE_TOKEN if tokens == 1 else gap)


class RoundCost:
    """The `Cost` of the fused rounds of one model. Steps of up to `persistent_rows` take the persistent kernel."""

    def __init__(
        self,
        layers: Sequence[LayerWeights],
        lm_head: nn.Module,
        stores: Stores,
        vocabulary: int,
        head: tuple[HeadWeights, DraftVocabulary] | None,
        persistent_rows: int = 0,
    ) -> None:
        self._persistent_rows, self._saving = persistent_rows, _PERSISTENT_SAVING * len(layers)
        self._layers, self._logits = _Layers(layers), vocabulary
        self._head = head and (_Layers([head[0].layer], head[0].fc), head[1])
        size = sum(tensor.nbytes for tensor in lm_head.parameters())
        self._lm_head = _Size(size, vocabulary * layers[0].mixer.output.outputs, 0)
        self._state, self._kv = stores.states[:, 0].nbytes, stores.kv[:, 0, :, 0].nbytes * _CONTEXT
        self._estimate = functools.cache(self._compute)

    def __call__(self, rows: int, drafts: int) -> float:
        return self._estimate(rows, drafts, self._head[1].share if self._head else 0.0)

    def _compute(self, rows: int, drafts: int, share: float) -> float:
        """The head drafts over that `share` of the vocabulary."""
        tokens, sampling = rows * (drafts + 1), self._logits * _LOGIT_BYTES
        # With drafts the states are read twice, and each token's arithmetic on them takes a quarter of a read's time.
        cache = rows * ((3 + (drafts + 1) / 4 if drafts else _STATE_UPDATE) * self._state + self._kv)
        total = self._layers.cost(tokens) + self._lm_head.cost(tokens) + tokens * sampling + cache
        if not drafts and rows <= self._persistent_rows:
            total -= self._saving
        if self._head:
            total += drafts * (self._head[0].cost(rows) + share * self._lm_head.cost(rows) + rows * sampling + _DRAFT)
        return total


def cost_without_graphs(rows: int, drafts: int) -> float:
    """The `Cost` of a round through the model's forward, whose time hardly depends on its few tokens."""
    return 1.3 + 0.1 * drafts if drafts else 1.0
