"""The multi-token prediction (MTP) head. With h[t] the model's hidden state after its final norm:

    x[t] = fc(concat(pre_fc_norm_embedding(embed(token[t + 1])), pre_fc_norm_hidden(h[t])))
    m[t] = norm(layer(x, at position t))

lm_head(m[t]) predicts token[t + 2]. A further draft takes m[t] in place of h[t + 1]. The embedding, the rotary tables
and lm_head are the model's own.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from qwen_gdn.batch.metadata import BatchMetadata
from qwen_gdn.layers.attention import rotation
from qwen_gdn.layers.decoder import layer_call
from qwen_gdn.layers.types import NormModule, TextBackbone

KEPT_HEAD = "_mtp_head"  # the attribute in which a text model keeps its head between calls


class MTPHead(nn.Module):
    """Its attributes have the names of a checkpoint's `mtp.*` tensors. `config` describes its one attention layer."""

    def __init__(self, config: PreTrainedConfig, layer: nn.Module, norm: Callable[[int, float], NormModule]) -> None:
        super().__init__()
        width, eps = config.hidden_size, config.rms_norm_eps
        self.config = config
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = norm(width, eps), norm(width, eps)
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = nn.ModuleList([layer])
        self.norm = norm(width, eps)

    def layer_input(self, embeddings: Tensor, hidden: Tensor) -> Tensor:
        """x, from the embeddings of the next tokens and the model's last hidden states, both [..., H]."""
        return self.fc(torch.cat((self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(hidden)), dim=-1))

    def forward(
        self,
        embeddings: Tensor,
        hidden: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        metadata: BatchMetadata | None = None,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        """m [B, T, H]. Without `metadata`, each row is one whole sequence. A cache in it is used at layer 0."""
        output = layer_call(self.layers[0])(
            self.layer_input(embeddings, hidden).to(hidden.dtype),  # autocast must not narrow the residual stream
            position_embeddings=position_embeddings,
            attention_mask=attention_mask,
            metadata=BatchMetadata(None, None) if metadata is None else metadata,
        )
        return self.norm(output)


def rotary_tables(backbone: TextBackbone, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The head's `position_embeddings` for `hidden` at `positions` [B, T] or [3, B, T]."""
    if positions.ndim == 2 and backbone.rotary_axes:
        positions = positions.expand(backbone.rotary_axes, -1, -1)
    cos, sin = backbone.rotary_emb(hidden, positions)
    return rotation(cos.to(hidden.device), sin.to(hidden.device))
