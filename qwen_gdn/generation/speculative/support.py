"""Whether the fused kernels can run rounds for a model as it is now, and all of the model that those rounds read."""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qwen_gdn.generation.decode_persistent import head_matrix
from qwen_gdn.generation.fallback import Fallback
from qwen_gdn.generation.guards import Snapshot
from qwen_gdn.generation.runner import runner_of
from qwen_gdn.generation.step_weights import HeadWeights, UnfusableError, read_head
from qwen_gdn.generation.support import ModelWeights
from qwen_gdn.layers.mtp import MTPHead
from qwen_gdn.layers.types import TextBackbone


class RoundModel(NamedTuple):
    backbone: TextBackbone  # a weak reference, as it keeps its graphs and they keep this
    weights: ModelWeights
    lm_head: nn.Module
    head: MTPHead | None
    head_weights: HeadWeights | None
    ends: Snapshot  # of the modules that the runner's own does not cover

    @property
    def plain_lm_head(self) -> Tensor | None:
        """Its weight, if some rows of that alone give their tokens' logits."""
        matrix = head_matrix(self.backbone, self.lm_head)
        return None if isinstance(matrix, str) else matrix

    @property
    def plain_embedding(self) -> Tensor | None:
        """Its weight, if a token's row of that is its embedding."""
        module = self.backbone.embed_tokens
        is_plain = type(module) is nn.Embedding and module.max_norm is None and module.weight.is_contiguous()
        return module.weight if is_plain else None

    def graph_autocast(self, autocast: torch.dtype | None) -> torch.dtype | None:
        """None for an fp32 `lm_head`, of which each graph would otherwise make a 16-bit copy in every round."""
        dtypes = {tensor.dtype for tensor in (*self.lm_head.parameters(), self.backbone.norm.weight)}
        return None if dtypes == {torch.float32} else autocast


def round_model(backbone: TextBackbone, lm_head: nn.Module, head: MTPHead | None) -> RoundModel | Fallback:
    support = runner_of(backbone).support
    if support.weights is None:
        return support.fused or Fallback("the fused decode step does not run")
    if len(support.stages) > 1:
        return Fallback("the model is split over several devices", "Load it on one GPU")
    ends = Snapshot([lm_head, backbone.embed_tokens, *([] if head is None else [head])])
    if fallback := ends.fallback():
        return fallback
    if not ends.is_graphable(support.stages[0].device):
        return Fallback("the embedding or lm_head is not on the layers' device", "Load the model on one GPU")
    try:
        head_weights = None if head is None else read_head(head, backbone.norm.weight.dtype)
    except UnfusableError as error:
        return Fallback(f"in the MTP head, {error}")
    return RoundModel(weakref.proxy(backbone), support.weights, lm_head, head, head_weights, ends)
