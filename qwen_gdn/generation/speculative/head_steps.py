"""The MTP head on the fused kernels.

Its KV cache has the model's indices, pages and positions. Entry i comes from token i and the hidden state at i - 1, so
it depends on no later token, and a cached prefix holds for the head too. There is no entry 0.
"""

from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from qwen_gdn.cache.pool import Stores
from qwen_gdn.generation.decode import FusedStep
from qwen_gdn.generation.step_weights import AttentionWeights, HeadWeights
from qwen_gdn.kernels.descriptors import RowMetadata, TokenMetadata
from qwen_gdn.layers.types import TextBackbone

if TYPE_CHECKING:
    from qwen_gdn.kernels.decode import Embeddings


class HeadStep(FusedStep):
    """The head's layer for `width` tokens a row. `output` [rows, H] takes the result of a draft."""

    first_key, is_first = 1, False

    def __init__(
        self,
        backbone: TextBackbone,
        weights: HeadWeights,
        stores: Stores,
        metadata: RowMetadata,
        output: Tensor,
        width: int = 1,
    ) -> None:
        residual = output.new_zeros((len(output) * width, output.shape[1]), dtype=torch.float32)
        super().__init__(backbone, [weights.layer], weights.norm, stores, metadata, residual, output)
        self._weights, self._width = weights, width

    def draft(self, embeddings: "Embeddings", hidden: Tensor, slots: Tensor | None) -> None:
        """One token a row, which follows the hidden state that `hidden` has at its slot, or else at its row."""
        self._take_inputs(embeddings, hidden, slots, hidden)
        self.run()

    def extend(self, embeddings: Tensor, before: Tensor, outputs: Tensor, tokens: TokenMetadata) -> None:
        """Stores the keys and values of a round's tokens from the model's own hidden states, in place of the drafts'.

        `before` has each slot's state before the round, and `outputs` are the round's.
        """
        kernels, layer = self._kernels, self._weights.layer
        attention = cast(AttentionWeights, layer.mixer)
        projections = attention.inputs[1:]
        projected = self._buffer("heads", sum(weight.outputs for weight in projections))
        self._take_inputs(kernels.Embeddings(embeddings), before, self._metadata.slots, outputs)
        kernels.project(self._residual, self._norm(layer.input_norm), projections, self._low, projected)
        norms, (keys, values) = (attention.q_norm.weight, *attention.k_norm), self._stores.kv
        kernels.append(projected, *norms, self._rotary, None, keys, values, self._metadata, tokens)

    def _take_inputs(self, embeddings: "Embeddings", first: Tensor, slots: Tensor | None, later: Tensor) -> None:
        kernels, weights = self._kernels, self._weights
        joined = self._buffer("joined", weights.fc.inputs, dtype=self._dtype)
        kernels.join(embeddings, first, slots, later, self._width, weights.embedding_norm, weights.hidden_norm, joined)
        kernels.project(joined, None, [weights.fc], self._low, self._residual)
