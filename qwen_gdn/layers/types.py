"""The attributes of the stock modules, for the type checker. The dense, MoE and Qwen3-Next classes all have them."""

from typing import TYPE_CHECKING, Protocol

from torch import Tensor, nn
from transformers import PreTrainedConfig

from qwen_gdn.batch.metadata import BatchMetadata

if TYPE_CHECKING:
    from transformers.models.qwen3_5 import modeling_qwen3_5 as dense
    from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as moe

    AttentionModule = dense.Qwen3_5Attention
    DecoderLayerModule = dense.Qwen3_5DecoderLayer
    GatedDeltaNetModule = dense.Qwen3_5GatedDeltaNet
    MLPModule = dense.Qwen3_5MLP
    NormModule = dense.Qwen3_5RMSNorm
    RotaryModule = dense.Qwen3_5TextRotaryEmbedding
    ExpertsModule = moe.Qwen3_5MoeExperts
    MoEModule = moe.Qwen3_5MoeSparseMoeBlock
else:
    AttentionModule = DecoderLayerModule = GatedDeltaNetModule = MLPModule = nn.Module
    NormModule = RotaryModule = ExpertsModule = MoEModule = nn.Module


class TextBackbone(Protocol):
    """What generation needs of `modeling.backbone.Backbone`."""

    config: PreTrainedConfig
    embed_tokens: nn.Embedding
    layers: nn.ModuleList
    norm: NormModule
    rotary_emb: RotaryModule
    rotary_axes: int
    training: bool

    def run_layers(self, hidden: Tensor, positions: Tensor, mask: Tensor | None, metadata: BatchMetadata) -> Tensor: ...
