"""The forward of the Gated DeltaNet layer. Parameters and their names are upstream's."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache
from transformers.integrations.accelerate import force_accelerate_hooks

from qwen_gdn import kernels
from qwen_gdn.batch.metadata import BatchMetadata, SequenceInfo, find_sequences
from qwen_gdn.cache.state import States, adopt, check_rows
from qwen_gdn.distributed.fsdp import Shardable
from qwen_gdn.layers.linear import project

Projections = tuple[Tensor, Tensor, Tensor, Tensor]  # x, z, a and b, as `gated_delta_mixer` takes them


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
        return mix(
            self, self.out_proj, hidden_states, metadata, norm_weight=self.norm.weight, eps=self.layer_norm_epsilon
        )


class InterleavedGatedDeltaNet(GatedDeltaNet):
    """Qwen3-Next has two projections, whose outputs are grouped by key head."""

    def project(self, hidden: Tensor) -> Projections:
        return self.ungroup(self.in_proj_qkvz(hidden), self.in_proj_ba(hidden))

    def ungroup(self, qkvz: Tensor, ba: Tensor) -> Projections:
        heads, group = self.num_k_heads, self.num_v_heads // self.num_k_heads
        sizes = [self.head_k_dim] * 2 + [group * self.head_v_dim] * 2
        q, k, v, z = qkvz.unflatten(-1, (heads, sum(sizes))).split(sizes, dim=-1)
        b, a = ba.unflatten(-1, (heads, 2 * group)).split(group, dim=-1)
        x = torch.cat([q.flatten(2), k.flatten(2), v.flatten(2)], dim=-1)
        return x, z.reshape(*x.shape[:2], self.num_v_heads, self.head_v_dim), a.flatten(2), b.flatten(2)


def mix(layer: Any, out_proj: Callable, hidden: Tensor, metadata: BatchMetadata, **options: Any) -> Tensor:
    """The output of a Gated DeltaNet layer. `options` are the mixer's arguments that differ among families."""
    if "base_layer" in layer.conv1d._modules:
        raise ValueError("An adapter on conv1d would have no effect. Take it out of target_modules, or merge it.")
    cache, sequences = metadata.cache, metadata.sequences
    rows, width = metadata.compacted or hidden.shape[:2]
    gathers = sequences is not None and metadata.compacted is None
    inputs = layer.project(sequences.gather(hidden)[None] if sequences is not None and gathers else hidden)
    mixer = functools.partial(
        kernels.gated_delta_mixer,
        conv_weight=layer.conv1d.weight.squeeze(1),
        A_log=layer.A_log,
        dt_bias=layer.dt_bias,
        key_dim=layer.head_k_dim,
        **options,
    )
    cu_seqlens = None if sequences is None else sequences.cu_seqlens
    if cache is None:
        mixed = mixer(*inputs, cu_seqlens=cu_seqlens)[0]
    else:
        stored: Any = cache.layers[layer.layer_idx]
        before = stored.read()
        check_rows(before, rows)
        mixed, states = _advance(mixer, inputs, cu_seqlens, before)
        if stored.record_past:
            stored.record(width, functools.partial(_replay, mixer, inputs, sequences, width))
        stored.write(states, width)
    (output,) = project(mixed.flatten(2), out_proj)
    return sequences.scatter(output.squeeze(0), rows, width) if sequences is not None and gathers else output


def _advance(mixer: Callable, inputs: Any, cu_seqlens: Tensor | None, before: States) -> tuple[Tensor, States]:
    mixed, conv, state = mixer(
        *inputs, cu_seqlens=cu_seqlens, conv_state=before[0], initial_state=before[1], output_final_state=True
    )
    return mixed, (conv, state)


def _replay(
    mixer: Callable, inputs: Projections, sequences: SequenceInfo | None, width: int, before: States, kept: int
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
    return BatchMetadata(cache, find_sequences(hidden, real, None, kwargs.get("seq_idx"), kwargs.get("cu_seq_lens_q")))
