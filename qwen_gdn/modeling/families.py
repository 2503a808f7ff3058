"""The concrete classes: our behavior in front of each upstream class.

Those that replace a stock class keep its name, since Transformers decides by name how to shift labels, what to write
as `architectures` and which pipelines apply.
"""

# Our signatures cover two versions of upstream's, and so match neither.
# mypy: disable-error-code="misc"

from transformers.modeling_layers import GenericForSequenceClassification, GenericForTokenClassification
from transformers.models.qwen3_5 import modeling_qwen3_5 as dense
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as moe
from transformers.models.qwen3_next import modeling_qwen3_next as qwen3_next

from qwen_gdn.layers.attention import Attention
from qwen_gdn.layers.decoder import MLP, DecoderLayer
from qwen_gdn.layers.gdn import GatedDeltaNet, InterleavedGatedDeltaNet
from qwen_gdn.layers.moe import Experts
from qwen_gdn.layers.norm import RMSNorm
from qwen_gdn.modeling.auto import (
    QwenGDNForCausalLM,
    QwenGDNForConditionalGeneration,
    QwenGDNForSequenceClassification,
    QwenGDNForTokenClassification,
    QwenGDNModel,
)
from qwen_gdn.modeling.backbone import Backbone, MoeBackbone
from qwen_gdn.modeling.foreign import CheckedLayers
from qwen_gdn.modeling.registry import replaces_stock, speeds_up

# Qwen3.5 and Qwen3.6, dense


@speeds_up
class Qwen3_5RMSNorm(RMSNorm, dense.Qwen3_5RMSNorm):
    pass


@replaces_stock
class Qwen3_5GatedDeltaNet(GatedDeltaNet, dense.Qwen3_5GatedDeltaNet):
    pass


@replaces_stock
class Qwen3_5Attention(Attention, dense.Qwen3_5Attention):
    pass


@speeds_up
class Qwen3_5MLP(MLP, dense.Qwen3_5MLP):
    pass


@speeds_up
class Qwen3_5DecoderLayer(DecoderLayer, dense.Qwen3_5DecoderLayer):
    pass


@replaces_stock
class Qwen3_5TextModel(CheckedLayers, Backbone, dense.Qwen3_5TextModel):
    pass


@speeds_up
class Qwen3_5ForCausalLM(QwenGDNForCausalLM, dense.Qwen3_5ForCausalLM):
    pass


@speeds_up
class Qwen3_5ForConditionalGeneration(QwenGDNForConditionalGeneration, dense.Qwen3_5ForConditionalGeneration):
    pass


@speeds_up
class Qwen3_5ForSequenceClassification(QwenGDNForSequenceClassification, dense.Qwen3_5ForSequenceClassification):
    pass


@speeds_up
class Qwen3_5TextForSequenceClassification(
    QwenGDNForSequenceClassification, dense.Qwen3_5TextForSequenceClassification
):
    pass


@speeds_up
class Qwen3_5ForTokenClassification(QwenGDNForTokenClassification, dense.Qwen3_5ForTokenClassification):
    takes_text_config = True


class QwenGDNTextModel(QwenGDNModel, Qwen3_5TextModel):
    pass


class QwenGDNMultimodalModel(QwenGDNModel, dense.Qwen3_5Model):
    pass


# Qwen3.5 and Qwen3.6, MoE


@speeds_up
class Qwen3_5MoeRMSNorm(RMSNorm, moe.Qwen3_5MoeRMSNorm):
    pass


@replaces_stock
class Qwen3_5MoeGatedDeltaNet(GatedDeltaNet, moe.Qwen3_5MoeGatedDeltaNet):
    pass


@replaces_stock
class Qwen3_5MoeAttention(Attention, moe.Qwen3_5MoeAttention):
    pass


@speeds_up
class Qwen3_5MoeMLP(MLP, moe.Qwen3_5MoeMLP):
    pass


@speeds_up
class Qwen3_5MoeExperts(Experts, moe.Qwen3_5MoeExperts):
    pass


@speeds_up
class Qwen3_5MoeDecoderLayer(DecoderLayer, moe.Qwen3_5MoeDecoderLayer):
    pass


@replaces_stock
class Qwen3_5MoeTextModel(CheckedLayers, MoeBackbone, moe.Qwen3_5MoeTextModel):
    pass


@speeds_up
class Qwen3_5MoeForCausalLM(QwenGDNForCausalLM, moe.Qwen3_5MoeForCausalLM):
    pass


@speeds_up
class Qwen3_5MoeForConditionalGeneration(QwenGDNForConditionalGeneration, moe.Qwen3_5MoeForConditionalGeneration):
    pass


# Transformers has no classifiers for this family.
class Qwen3_5MoeForSequenceClassification(
    QwenGDNForSequenceClassification, GenericForSequenceClassification, moe.Qwen3_5MoePreTrainedModel
):
    takes_text_config = True


class Qwen3_5MoeForTokenClassification(
    QwenGDNForTokenClassification, GenericForTokenClassification, moe.Qwen3_5MoePreTrainedModel
):
    takes_text_config = True


class QwenGDNMoeTextModel(QwenGDNModel, Qwen3_5MoeTextModel):
    pass


class QwenGDNMoeMultimodalModel(QwenGDNModel, moe.Qwen3_5MoeModel):
    pass


# Qwen3-Next


@speeds_up
class Qwen3NextRMSNorm(RMSNorm, qwen3_next.Qwen3NextRMSNorm):
    pass


@replaces_stock
class Qwen3NextGatedDeltaNet(InterleavedGatedDeltaNet, qwen3_next.Qwen3NextGatedDeltaNet):
    pass


@replaces_stock
class Qwen3NextAttention(Attention, qwen3_next.Qwen3NextAttention):
    pass


@speeds_up
class Qwen3NextMLP(MLP, qwen3_next.Qwen3NextMLP):
    pass


@speeds_up
class Qwen3NextExperts(Experts, qwen3_next.Qwen3NextExperts):
    pass


@speeds_up
class Qwen3NextDecoderLayer(DecoderLayer, qwen3_next.Qwen3NextDecoderLayer):
    pass


@replaces_stock
class Qwen3NextModel(CheckedLayers, MoeBackbone, qwen3_next.Qwen3NextModel):
    rotary_axes = 0


@speeds_up
class Qwen3NextForCausalLM(QwenGDNForCausalLM, qwen3_next.Qwen3NextForCausalLM):
    pass


@speeds_up
class Qwen3NextForSequenceClassification(
    QwenGDNForSequenceClassification, qwen3_next.Qwen3NextForSequenceClassification
):
    pass


@speeds_up
class Qwen3NextForTokenClassification(QwenGDNForTokenClassification, qwen3_next.Qwen3NextForTokenClassification):
    pass


class QwenGDNNextTextModel(QwenGDNModel, Qwen3NextModel):
    pass
