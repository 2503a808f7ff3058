"""The fused decode step for several consecutive tokens a row."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from qwen_gdn.cache.pool import Stores
from qwen_gdn.generation.decode import FusedStep
from qwen_gdn.generation.step_weights import (
    AttentionWeights,
    GatedDeltaNetWeights,
    LayerWeights,
    NormWeights,
)
from qwen_gdn.kernels.descriptors import RECORD_TAIL, Records, RowMetadata, TokenMetadata
from qwen_gdn.layers.types import TextBackbone

if TYPE_CHECKING:
    from qwen_gdn.kernels.decode import Norm


def new_records(stores: Stores, tokens: int) -> Records:
    """Room for a step of up to so many tokens."""
    (layers, _, heads, key_dim, value_dim), channels = stores.states.shape, stores.conv.shape[2]
    return Records(
        stores.conv.new_empty((layers, tokens, channels)),
        stores.states.new_empty((layers, tokens, heads, key_dim + value_dim + RECORD_TAIL)),
    )


class VerifyStep(FusedStep):
    """The GEMMs and the MoE take each token as a row. The step fills `records` and leaves the states as they were."""

    def __init__(
        self,
        backbone: TextBackbone,
        layers: Sequence[LayerWeights],
        final_norm: NormWeights | None,
        stores: Stores,
        metadata: RowMetadata,
        tokens: TokenMetadata,
        records: Records,
        residual: Tensor,
        output: Tensor,
    ) -> None:
        super().__init__(backbone, layers, final_norm, stores, metadata, residual, output)
        self._tokens, self._active, self._records = tokens, tokens.active, records

    def _launch_layers(self) -> None:
        self._layer_records = map(Records, *self._records)
        super()._launch_layers()

    def _gated_delta_net(
        self, weights: GatedDeltaNetWeights, norm: "Norm", conv: Tensor, states: Tensor, first: bool
    ) -> None:
        kernels, (active, slots, *_), size = self._kernels, self._metadata, sum(x.outputs for x in weights.inputs)
        convolution, records = kernels.Convolution(weights.taps, conv, slots, active), next(self._layer_records)
        grouped, projected = self._buffer("grouped", size), self._buffer("projected", size)
        mixed = self._buffer("mixed", weights.output.inputs, dtype=self._dtype)
        self._project(self._residual, norm, weights.inputs, grouped, first)
        kernels.convolve_tokens(grouped, weights.sources, convolution, self._tokens, records.inputs, projected)
        gates = weights.A_log, weights.dt_bias
        kernels.verify(projected, states, *gates, *weights.norm, slots, self._tokens, records.updates, mixed)
        self._project_onto(mixed, weights.output)

    def _attention(self, weights: AttentionWeights, norm: "Norm", keys: Tensor, values: Tensor, first: bool) -> None:
        kernels, rows = self._kernels, (self._metadata, self._tokens)
        projected = self._buffer("heads", sum(weight.outputs for weight in weights.inputs))
        queries, attended = (self._buffer(x, weights.output.inputs, dtype=self._dtype) for x in ("queries", "attended"))
        self._project(self._residual, norm, weights.inputs, projected, first)
        norms = weights.q_norm.weight, *weights.k_norm
        kernels.append(projected, *norms, self._rotary, queries, keys, values, *rows)
        kernels.attend_tokens(
            projected, queries, weights.scale, keys, values, *rows, self._splits, weights.output, self._low, attended
        )
        self._project_onto(attended, weights.output)
