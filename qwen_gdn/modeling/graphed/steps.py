"""The two forms of a one-token step on a pool: from `pool.inputs` to `pool.outputs`, with the stores in place."""

from typing import Any

import torch
from torch import Tensor, nn

from qwen_gdn.kernels.dispatch import explain
from qwen_gdn.kernels.spec import Request
from qwen_gdn.modeling.graphed.pool import Pool
from qwen_gdn.modeling.graphed.survey import Snapshot
from qwen_gdn.modeling.layout import Layout


def fusion_obstacle(backbone: Any, snapshot: Snapshot) -> str | None:
    """Why the fused kernels cannot take the place of the layers' modules, or None."""
    config, weight = backbone.config, backbone.norm.weight
    sizes = config.linear_key_head_dim, config.linear_value_head_dim
    if explain(Request("gated_delta_mixer", weight.device, weight.dtype, *sizes)).backend != "triton":
        return "the fused step needs the Triton back end"
    if snapshot.adapters:
        return "it has adapters; merge_and_unload() removes them"
    linears = [module for module in snapshot.modules if isinstance(module, nn.Linear)]
    if any(linear.bias is not None or linear.weight.dtype != weight.dtype for linear in linears):
        return "its projections have biases or differ in dtype"
    if not all(tensor.is_contiguous() for tensor in snapshot.tensors):
        return "a weight is not contiguous"
    if sizes[0] * sizes[1] > 128 * 256 or not 16 <= config.head_dim <= 256:
        return "its head sizes are beyond the fused step's"
    return None


class FusedStep:
    """Five launches for a Gated DeltaNet layer of one row, six for an attention layer; two more for several rows."""

    def __init__(self, config: Any, pool: Pool) -> None:
        from qwen_gdn.kernels import step

        rows, like, (_, _, heads, _, size) = pool.rows, pool.outputs, pool.stores.states.shape
        queries, keys = (count * config.head_dim for count in (config.num_attention_heads, config.num_key_value_heads))
        self.normed = torch.zeros_like(like)
        self.projected = pool.inputs.new_zeros((rows, pool.stores.conv.shape[2] + heads * (size + 2)))
        self.mixed = like.new_zeros((rows, heads * size))
        self.heads = pool.inputs.new_zeros((rows, 2 * (queries + keys)))
        self.stretches = step.attention_scratch(pool.stores.pairs[0], config.num_attention_heads)
        self.attended = like.new_zeros((rows, queries))
        self.gated = like.new_zeros((rows, config.intermediate_size))

    def run(self, backbone: Any, pool: Pool) -> None:
        from qwen_gdn.kernels import step

        residual, turning = pool.inputs, backbone.rotary_emb
        rotary = step.Rotary(turning.inv_freq, float(turning.attention_scaling), *turning.mrope_section[1:])
        convs, states, pairs = (iter(store) for store in pool.stores)
        for index, layer in enumerate(backbone.layers[: backbone.config.num_hidden_layers]):
            norm = step.Norm(layer.input_layernorm.weight, float(layer.input_layernorm.eps), self.normed)
            if hasattr(layer, "linear_attn"):
                mixer = layer.linear_attn
                weights = [x.weight for x in (mixer.in_proj_qkv, mixer.in_proj_z, mixer.in_proj_a, mixer.in_proj_b)]
                convolution = step.Convolution(mixer.conv1d.weight, next(convs), pool.live)
                step.project(residual, norm, weights, self.projected, convolution, first=index == 0)
                step.advance(
                    self.projected, next(states), mixer.A_log, mixer.dt_bias, mixer.norm.weight,
                    float(mixer.layer_norm_epsilon), pool.live, self.mixed,
                )  # fmt: skip
                step.project_onto(self.mixed, mixer.out_proj.weight, residual)
            else:
                mixer = layer.self_attn
                weights = [mixer.q_proj.weight, mixer.k_proj.weight, mixer.v_proj.weight]
                step.project(residual, norm, weights, self.heads, None, first=index == 0)
                step.attend(
                    self.heads, mixer.q_norm.weight, mixer.k_norm.weight, float(mixer.q_norm.eps), mixer.scaling,
                    rotary, next(pairs), next(pairs), pool.real, pool.counters, pool.live, self.stretches,
                    self.attended,
                )  # fmt: skip
                step.project_onto(self.attended, mixer.o_proj.weight, residual)
            after, mlp = layer.post_attention_layernorm, layer.mlp
            norm = step.Norm(after.weight, float(after.eps), self.normed)
            step.project_gated(residual, norm, mlp.gate_proj.weight, mlp.up_proj.weight, self.gated)
            step.project_onto(self.gated, mlp.down_proj.weight, residual)
        step.normalise(residual, backbone.norm.weight, float(backbone.norm.eps), pool.outputs)


class ModuleStep:
    """The model's own layers, on a cache whose tensors stay where they are."""

    def run(self, backbone: Any, pool: Pool) -> None:
        hidden = pool.inputs.to(pool.outputs.dtype)[:, None]
        seen = pool.real & (torch.arange(pool.capacity, device=hidden.device) <= pool.length)
        mask = torch.zeros_like(seen, dtype=hidden.dtype).masked_fill_(~seen, torch.finfo(hidden.dtype).min)
        cache: Any = _PoolCache(backbone.config, pool)
        hidden = backbone.run_layers(hidden, pool.positions[..., None], mask[:, None, None], Layout(cache, None))
        pool.outputs.copy_(hidden[:, 0])


class _PoolStates:
    record_past = False

    def __init__(self, live: Tensor, *stored: Tensor) -> None:
        self.live, self.stored = live, stored

    def read(self) -> tuple[Tensor, ...]:
        return self.stored

    def write(self, states: tuple[Tensor, Tensor], tokens: int) -> None:
        for stored, new in zip(self.stored, states, strict=True):
            torch.where(self.live.view(-1, *[1] * (new.ndim - 1)), new, stored, out=stored)


class _PoolCache:
    """What the layers ask of a cache."""

    def __init__(self, config: Any, pool: Pool) -> None:
        convs, states, pairs = (iter(store) for store in pool.stores)
        self.length = pool.length
        self.layers: list[Any] = [
            _PoolStates(pool.live, next(convs), next(states))
            if kind == "linear_attention"
            else (next(pairs), next(pairs))
            for kind in config.layer_types[: config.num_hidden_layers]
        ]

    def update(self, keys: Tensor, values: Tensor, index: int) -> tuple[Tensor, Tensor]:
        stored_keys, stored_values = self.layers[index]
        return stored_keys.index_copy_(2, self.length, keys), stored_values.index_copy_(2, self.length, values)
