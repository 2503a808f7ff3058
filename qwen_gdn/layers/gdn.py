"""The forward of the Gated DeltaNet layer. Parameters and their names are upstream's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache
from transformers.integrations.accelerate import force_accelerate_hooks

from qwen_gdn import kernels
from qwen_gdn.batch.metadata import BatchMetadata, SequenceInfo, find_sequences
from qwen_gdn.batch.shard import TokenShard
from qwen_gdn.cache.protocol import LayerCache, MaybeStates, States
from qwen_gdn.cache.state import adopt, check_rows
from qwen_gdn.compat.mixin import Mixin
from qwen_gdn.distributed.fsdp import Shardable
from qwen_gdn.layers.linear import project
from qwen_gdn.layers.norm import GATES, gated_norm_interception
from qwen_gdn.layers.unfused_mixer import unfused_mixer

Projections = tuple[Tensor, Tensor, Tensor, Tensor]  # x, z, a and b, as `gated_delta_mixer` takes them
Mixer = Callable[..., tuple[Tensor, Tensor | None, Tensor | None]]


class GatedDeltaNet(Shardable):
    """Projections, one fused mixer, output projection.

    Padding is taken out beforehand: zeroing it, as upstream does, would still decay the state and shift the
    convolution's window.
    """

    def project(self, hidden: Tensor) -> Projections:
        x, z, a, b = project(hidden, self.in_proj_qkv, self.in_proj_z, self.in_proj_a, self.in_proj_b)
        return x, z.unflatten(-1, (self.num_v_heads, self.head_v_dim)), a, b

    @force_accelerate_hooks(["conv1d", "norm"])  # their weights are read without a call, and may be offloaded
    def forward(
        self, hidden_states: Tensor, *unnamed: Any, metadata: BatchMetadata | None = None, **kwargs: Any
    ) -> Tensor:
        if metadata is None:
            metadata = metadata_of_lone_call(hidden_states, *unnamed, **kwargs)
        return mix(self, self.out_proj, hidden_states, metadata, norm=self.norm)


class InterleavedGatedDeltaNet(GatedDeltaNet):
    """Qwen3-Next has two projections, whose outputs are grouped by key head."""

    def project(self, hidden: Tensor) -> Projections:
        return self.ungroup(*project(hidden, self.in_proj_qkvz, self.in_proj_ba))

    def ungroup(self, qkvz: Tensor, ba: Tensor) -> Projections:
        heads, group = self.num_k_heads, self.num_v_heads // self.num_k_heads
        sizes = [self.head_k_dim] * 2 + [group * self.head_v_dim] * 2
        q, k, v, z = qkvz.unflatten(-1, (heads, sum(sizes))).split(sizes, dim=-1)
        b, a = ba.unflatten(-1, (heads, 2 * group)).split(group, dim=-1)
        x = torch.cat([q.flatten(2), k.flatten(2), v.flatten(2)], dim=-1)
        return x, z.reshape(*x.shape[:2], self.num_v_heads, self.head_v_dim), a.flatten(2), b.flatten(2)


def mix(
    layer: Mixin,
    out_proj: nn.Module,
    hidden: Tensor,
    metadata: BatchMetadata,
    *,
    norm: Mixin,
    beta_scale: float = 1.0,
) -> Tensor:
    """The output of a Gated DeltaNet layer. `norm` is its gated norm, whose name and class differ among families."""
    if hasattr(layer.conv1d, "base_layer"):
        raise ValueError("An adapter on conv1d would have no effect. Take it out of target_modules, or merge it.")
    cache, sequences = metadata.cache, metadata.sequences
    rows, width = metadata.compacted or hidden.shape[:2]
    gathers = sequences is not None and metadata.compacted is None
    inputs = layer.project(sequences.gather(hidden)[None] if sequences is not None and gathers else hidden)
    options = {
        "conv_weight": layer.conv1d.weight.squeeze(1),
        "A_log": layer.A_log,
        "dt_bias": layer.dt_bias,
        "key_dim": layer.head_k_dim,
        "beta_scale": beta_scale,
    }
    if metadata.shard is not None:
        inputs, sliced = _own_heads(layer, inputs, metadata.shard)
        options |= sliced
    mixer: Mixer
    if gated_norm_interception(norm):
        mixer = functools.partial(unfused_mixer, norm=norm, **options)
    else:
        options |= {"norm_weight": norm.weight, "eps": norm.variance_epsilon, "gate": GATES[norm.activation]}
        mixer = functools.partial(kernels.gated_delta_mixer, **options)
    cu_seqlens = None if sequences is None else sequences.cu_seqlens
    if cache is None:
        mixed = mixer(*inputs, cu_seqlens=cu_seqlens)[0]
    else:
        stored = cache.layers[layer.layer_idx]
        before = stored.read()
        check_rows(before, rows if cu_seqlens is None else len(cu_seqlens) - 1)
        mixed, states = _advance(mixer, inputs, cu_seqlens, before)
        if stored.record_past:
            stored.record(width, functools.partial(_replay, mixer, inputs, sequences, width))
        stored.write(states, width)
    if metadata.shard is not None:
        mixed = metadata.shard.to_tokens(mixed)
    (output,) = project(mixed.flatten(2), out_proj)
    return sequences.scatter(output.squeeze(0), rows, width) if sequences is not None and gathers else output


def _own_heads(layer: Mixin, inputs: Projections, shard: TokenShard) -> tuple[Projections, dict[str, Tensor]]:
    """Under context parallelism, all tokens of this rank's heads, and the mixer's parameters for those heads."""
    (x, z, a, b), qkv = inputs, (layer.key_dim, layer.key_dim, layer.value_dim)
    parameters = {
        "conv_weight": shard.own_heads(layer.conv1d.weight.squeeze(1), qkv),
        "A_log": shard.own_heads(layer.A_log),
        "dt_bias": shard.own_heads(layer.dt_bias),
    }
    return (shard.to_heads(x, qkv), shard.to_heads(z), shard.to_heads(a), shard.to_heads(b)), parameters


def _advance(
    mixer: Mixer, inputs: Sequence[Tensor], cu_seqlens: Tensor | None, before: MaybeStates
) -> tuple[Tensor, States]:
    mixed, conv, state = mixer(
        *inputs, cu_seqlens=cu_seqlens, conv_state=before[0], initial_state=before[1], output_final_state=True
    )
    return mixed, cast("States", (conv, state))


def _replay(
    mixer: Mixer, inputs: Projections, sequences: SequenceInfo | None, width: int, before: MaybeStates, kept: int
) -> States:
    """The states after the first `kept` of a call's `width` columns."""
    if sequences is None or sequences.real is None:
        return _advance(mixer, [part[:, :kept] for part in inputs], None, before)[1]
    stays = sequences.real % width < kept
    cu_seqlens = F.pad(stays.cumsum(0), (1, 0))[sequences.cu_seqlens]
    return _advance(mixer, [part[:, stays] for part in inputs], cu_seqlens, before)[1]


def metadata_of_lone_call(
    hidden: Tensor, cache: Cache | None = None, attention_mask: Tensor | None = None, **kwargs: Any
) -> BatchMetadata:
    """For a layer that is called with upstream's arguments, outside our backbone."""
    cache = kwargs.get("cache_params") if cache is None else cache
    real = None if attention_mask is None else attention_mask[:, -hidden.shape[1] :]
    if cache is not None:
        adopt(cache)
    return BatchMetadata(
        cast("LayerCache | None", cache),
        find_sequences(hidden, real, None, kwargs.get("seq_idx"), kwargs.get("cu_seq_lens_q")),
    )
