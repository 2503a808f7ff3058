"""The forwards of these models' Gated DeltaNet layers, called with upstream's arguments by a stock decoder layer."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.integrations.accelerate import force_accelerate_hooks

from qwen_gdn.batch.metadata import BatchMetadata
from qwen_gdn.cache.protocol import LayerCache
from qwen_gdn.cache.state import StateLayer, adopt
from qwen_gdn.compat.mixin import Mixin
from qwen_gdn.layers.gdn import GatedDeltaNet, Projections, metadata_of_lone_call, mix
from qwen_gdn.layers.linear import project
from qwen_gdn.modeling.hybrids.cache import share


class HybridGatedDeltaNet(Mixin):
    """The mixer over the real tokens. A subclass has the forward and names the modules around it."""

    beta_scale = 1.0

    def run(
        self,
        norm: nn.Module,
        out_proj: nn.Module,
        hidden_states: Tensor,
        cache: Cache | None = None,
        attention_mask: Tensor | None = None,
        *,
        cache_params: Cache | None = None,
        metadata: BatchMetadata | None = None,
        **kwargs: object,
    ) -> Tensor:
        sequences = (metadata or metadata_of_lone_call(hidden_states, None, attention_mask, **kwargs)).sequences
        cache = cache_params if cache is None else cache  # not the metadata's: gradient checkpointing withholds it
        if cache is not None and not isinstance(cache.layers[self.layer_idx], StateLayer):
            adopt(cache)  # the stock text model has just made it
            share(cache)
        metadata = BatchMetadata(cast("LayerCache | None", cache), sequences)
        return mix(self, out_proj, hidden_states, metadata, norm=norm, beta_scale=self.beta_scale)


class QwenLikeGatedDeltaNet(HybridGatedDeltaNet):
    """Qwen3.5's projections."""

    project = GatedDeltaNet.project

    @force_accelerate_hooks(["conv1d", "norm"])  # their weights are read without a call, and may be offloaded
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.run(self.norm, self.out_proj, *args, **kwargs)


class OlmoGatedDeltaNet(HybridGatedDeltaNet):
    """One projection each for q, k and v, and a beta that may reach 2."""

    @property
    def beta_scale(self) -> float:  # type: ignore[override]
        return 2.0 if self.allow_neg_eigval else 1.0

    def project(self, hidden: Tensor) -> Projections:
        *qkv, z, a, b = project(hidden, self.q_proj, self.k_proj, self.v_proj, self.g_proj, self.a_proj, self.b_proj)
        return torch.cat(qkv, dim=-1), z.unflatten(-1, (self.num_v_heads, self.head_v_dim)), a, b

    @force_accelerate_hooks(["conv1d", "o_norm"])
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.run(self.o_norm, self.o_proj, *args, **kwargs)
