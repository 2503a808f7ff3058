"""A one-token step on the fused kernels: from `pool.inputs` to `pool.outputs`, with the stores in place."""

from typing import Any

import torch
from torch import Tensor, nn

from qwen_gdn.cache.pool import Pool
from qwen_gdn.generation.guards import Snapshot, routing_rule
from qwen_gdn.kernels.dispatch import explain
from qwen_gdn.kernels.spec import OpSignature
from qwen_gdn.layers.gdn import InterleavedGatedDeltaNet


def fusion_obstacle(backbone: Any, snapshot: Snapshot) -> str | None:
    """Why the fused kernels cannot take the place of the layers' modules, or None."""
    config, weight = backbone.config, backbone.norm.weight
    sizes = config.linear_key_head_dim, config.linear_value_head_dim
    if explain(OpSignature("gated_delta_mixer", weight.device, weight.dtype, *sizes)).backend not in (
        "tilelang",
        "triton",
    ):
        return "the fused step needs the Triton backend"
    if snapshot.adapters:
        return "it has adapters; merge_and_unload() removes them"
    linears = [module for module in snapshot.modules if isinstance(module, nn.Linear)]
    matrices = [matrix for module in (*linears, *snapshot.mixtures) for matrix in module.parameters()]
    if any(linear.bias is not None for linear in linears) or any(matrix.dtype != weight.dtype for matrix in matrices):
        return "its projections have biases or differ in dtype"
    if not all(tensor.is_contiguous() for tensor in snapshot.tensors):
        return "a weight is not contiguous"
    if sizes[0] * sizes[1] > 128 * 256 or not 16 <= config.head_dim <= 256:
        return "its head sizes are beyond the fused step's"
    if any(not 1 <= router.top_k <= len(router.weight) for router in snapshot.routers):
        return "a router's top_k is not between 1 and its number of experts"
    return None


class FusedStep:
    """Five launches for a dense Gated DeltaNet layer of one row, six for attention; two more for several rows."""

    def __init__(self, backbone: Any, pool: Pool) -> None:
        from qwen_gdn.kernels import decode

        config, rows, like, (_, _, heads, _, size) = backbone.config, pool.rows, pool.outputs, pool.stores.states.shape
        queries, keys = (count * config.head_dim for count in (config.num_attention_heads, config.num_key_value_heads))
        self.normed = torch.zeros_like(like)
        self.projected = pool.inputs.new_zeros((rows, pool.stores.conv.shape[2] + heads * (size + 2)))
        self.mixed = like.new_zeros((rows, heads * size))
        self.heads = pool.inputs.new_zeros((rows, 2 * (queries + keys)))
        self.stretches = decode.attention_scratch(pool.stores.pairs[0], config.num_attention_heads)
        self.attended = like.new_zeros((rows, queries))
        self.mlps = {sizes: _MLP(like, *sizes) for sizes in {_sizes(layer.mlp) for layer in backbone.layers}}
        mixer = backbone.layers[config.layer_types.index("linear_attention")].linear_attn
        if isinstance(mixer, InterleavedGatedDeltaNet):
            self.grouped, self.sources = torch.zeros_like(self.projected), _sources(mixer)

    def run(self, backbone: Any, pool: Pool) -> None:
        from qwen_gdn.kernels import decode

        residual, turning = pool.inputs, backbone.rotary_emb
        sections = turning.mrope_section[1:] if backbone.rotary_axes else (0, 0)
        rotary = decode.Rotary(turning.inv_freq, float(turning.attention_scaling), *sections)
        convs, states, pairs = (iter(store) for store in pool.stores)
        for index, layer in enumerate(backbone.layers[: backbone.config.num_hidden_layers]):
            norm = decode.Norm(layer.input_layernorm.weight, float(layer.input_layernorm.eps), self.normed)
            if hasattr(layer, "linear_attn"):
                mixer = layer.linear_attn
                convolution = decode.Convolution(mixer.conv1d.weight, next(convs), pool.live)
                if isinstance(mixer, InterleavedGatedDeltaNet):
                    weights = [mixer.in_proj_qkvz.weight, mixer.in_proj_ba.weight]
                    decode.project(residual, norm, weights, self.grouped, None, first=index == 0)
                    decode.regroup(self.grouped, self.sources, convolution, self.projected)
                else:
                    weights = [x.weight for x in (mixer.in_proj_qkv, mixer.in_proj_z, mixer.in_proj_a, mixer.in_proj_b)]
                    decode.project(residual, norm, weights, self.projected, convolution, first=index == 0)
                decode.advance(
                    self.projected, next(states), mixer.A_log, mixer.dt_bias, mixer.norm.weight,
                    float(mixer.layer_norm_epsilon), pool.live, self.mixed,
                )  # fmt: skip
                decode.project_onto(self.mixed, mixer.out_proj.weight, residual)
            else:
                mixer = layer.self_attn
                weights = [mixer.q_proj.weight, mixer.k_proj.weight, mixer.v_proj.weight]
                decode.project(residual, norm, weights, self.heads, None, first=index == 0)
                decode.attend(
                    self.heads, mixer.q_norm.weight, mixer.k_norm.weight, float(mixer.q_norm.eps), mixer.scaling,
                    rotary, next(pairs), next(pairs), pool.real, pool.counters, pool.live, self.stretches,
                    self.attended,
                )  # fmt: skip
                decode.project_onto(self.attended, mixer.o_proj.weight, residual)
            after = layer.post_attention_layernorm
            norm = decode.Norm(after.weight, float(after.eps), self.normed)
            self.mlps[_sizes(layer.mlp)].run(layer.mlp, norm, pool)
        decode.normalize(residual, backbone.norm.weight, float(backbone.norm.eps), pool.outputs)


def _sources(mixer: Any) -> Tensor:
    """For each column of x, z, a and b, its place among the outputs of Qwen3-Next's two projections."""
    sizes = [len(linear.weight) for linear in (mixer.in_proj_qkvz, mixer.in_proj_ba)]
    places = torch.arange(sum(sizes), dtype=torch.int32, device=mixer.A_log.device)
    return torch.cat([part.flatten() for part in mixer.ungroup(*places[None, None].split(sizes, -1))])


def _sizes(mlp: Any) -> tuple[int, ...]:
    if not hasattr(mlp, "experts"):
        return (len(mlp.up_proj.weight),)
    experts, _, width = mlp.experts.down_proj.shape
    return len(mlp.shared_expert.up_proj.weight), experts, mlp.gate.top_k, width


class _MLP:
    """The buffers and launches of the MLPs of one size. Beside routed experts, the dense part is the shared expert."""

    def __init__(self, like: Tensor, dense: int, experts: int = 0, top: int = 0, width: int = 0) -> None:
        rows = len(like)
        self.gated = like.new_zeros((rows, dense))
        if experts:
            self.logits = like.new_zeros((rows, experts + 1), dtype=torch.float32)
            self.chosen = like.new_zeros((rows, top), dtype=torch.int32)
            self.shares = self.logits.new_zeros((rows, top + 1))
            self.routed = like.new_zeros((rows, top, width))

    def run(self, mlp: Any, norm: Any, pool: Pool) -> None:
        from qwen_gdn.kernels import decode

        residual, dense = pool.inputs, getattr(mlp, "shared_expert", mlp)
        decode.project_gated(residual, norm, dense.gate_proj.weight, dense.up_proj.weight, self.gated)
        if dense is mlp:
            decode.project_onto(self.gated, mlp.down_proj.weight, residual)
            return
        routing, experts = decode.Routing(self.chosen, self.shares), mlp.experts
        decode.project(residual, norm, [mlp.gate.weight, mlp.shared_expert_gate.weight], self.logits, None, first=False)
        decode.route(self.logits, routing_rule(mlp.gate)[1], routing)
        decode.expand(residual, norm, experts.gate_up_proj, routing, pool.live, self.routed)
        decode.contract(
            self.routed, experts.down_proj, self.gated, dense.down_proj.weight, routing, pool.live, residual
        )
