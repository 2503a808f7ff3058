"""The forwards of these models' Gated DeltaNet layers, called with upstream's arguments by a stock decoder layer."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.integrations.accelerate import force_accelerate_hooks

from qwen_gdn import kernels
from qwen_gdn.modeling.cache import StateLayer, adopt
from qwen_gdn.modeling.layers import GatedDeltaNet, Projections, _advance, _layout_of_lone_call, _replay
from qwen_gdn.modeling.layout import Layout
from qwen_gdn.modeling.others.cache import share
from qwen_gdn.modeling.projections import project
from qwen_gdn.modeling.swap import Mixin

GATES = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}  # the mixer's name for each of upstream's


class OtherGatedDeltaNet(Mixin):
    """The mixer over the real tokens. A subclass has the forward and names the modules around it."""

    beta_scale = 1.0

    def mix(
        self,
        norm: Any,
        out_proj: nn.Module,
        hidden_states: Tensor,
        cache: Cache | None = None,
        attention_mask: Tensor | None = None,
        *,
        cache_params: Cache | None = None,
        layout: Layout | None = None,
        **kwargs: Any,
    ) -> Tensor:
        if "base_layer" in self.conv1d._modules:
            raise ValueError("An adapter on conv1d would have no effect. Take it out of target_modules, or merge it.")
        spans = (layout or _layout_of_lone_call(hidden_states, None, attention_mask, **kwargs)).spans
        cache = cache_params if cache is None else cache  # not the layout's: gradient checkpointing withholds it
        rows, width, _ = hidden_states.shape
        inputs = self.project(hidden_states if spans is None else spans.gather(hidden_states)[None])
        cu_seqlens = None if spans is None else spans.cu_seqlens
        mixer = functools.partial(
            kernels.gated_delta_mixer,
            conv_weight=self.conv1d.weight.squeeze(1),
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            norm_weight=norm.weight,
            eps=norm.variance_epsilon,
            gate=GATES[norm.activation],
            beta_scale=self.beta_scale,
            key_dim=self.head_k_dim,
        )
        if cache is None:
            mixed = mixer(*inputs, cu_seqlens=cu_seqlens)[0]
        else:
            stored = self._states_in(cache, rows)
            mixed, states = _advance(mixer, inputs, cu_seqlens, stored.read())
            if stored.record_past:
                stored.record(width, functools.partial(_replay, mixer, inputs, spans, width))
            stored.write(states, width)
        output = out_proj(mixed.flatten(2))
        return output if spans is None else spans.scatter(output.squeeze(0), rows, width)

    def _states_in(self, cache: Cache, rows: int) -> StateLayer:
        stored: Any = cache.layers[self.layer_idx]
        if not isinstance(stored, StateLayer):  # the stock text model has just made this cache
            adopt(cache)
            share(cache)
        state = stored.read()[1]
        if state is not None and len(state) != rows:
            raise ValueError(f"The cache holds {len(state)} rows, but the input has {rows}. Pass a new cache.")
        return stored


class QwenLikeGatedDeltaNet(OtherGatedDeltaNet):
    """Qwen3.5's projections."""

    project = GatedDeltaNet.project

    @force_accelerate_hooks(["conv1d", "norm"])  # their weights are read without a call, and may be offloaded
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.mix(self.norm, self.out_proj, *args, **kwargs)


class OlmoGatedDeltaNet(OtherGatedDeltaNet):
    """One projection each for q, k and v, and a beta that may reach 2."""

    @property
    def beta_scale(self) -> float:  # type: ignore[override]
        return 2.0 if self.allow_neg_eigval else 1.0

    def project(self, hidden: Tensor) -> Projections:
        *qkv, z, a, b = project(hidden, self.q_proj, self.k_proj, self.v_proj, self.g_proj, self.a_proj, self.b_proj)
        return torch.cat(qkv, dim=-1), z.unflatten(-1, (self.num_v_heads, self.head_v_dim)), a, b

    @force_accelerate_hooks(["conv1d", "o_norm"])
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.mix(self.o_norm, self.o_proj, *args, **kwargs)
