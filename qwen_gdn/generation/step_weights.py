"""A typed record of what the fused decode step reads from each decoder layer, built once for a model."""

import inspect
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from qwen_gdn.generation.guards import INERT_HOOKS, routing_rule
from qwen_gdn.kernels.descriptors import MAX_LORA_RANK, Weight
from qwen_gdn.kernels.spec import CONV_WIDTH
from qwen_gdn.layers.attention import Attention
from qwen_gdn.layers.decoder import MLP, DecoderLayer, is_silu
from qwen_gdn.layers.gdn import GatedDeltaNet, InterleavedGatedDeltaNet
from qwen_gdn.layers.moe import Experts, is_stock_forward
from qwen_gdn.layers.mtp import MTPHead
from qwen_gdn.layers.norm import RMSNorm, gated_norm_interception
from qwen_gdn.layers.types import DecoderLayerModule, MoEModule
from qwen_gdn.layers.weights import linear_weight, parameter_weight, unwrap_parameter_adapters


class UnfusableError(Exception):
    """The fused kernels would not compute what a module does. The message says why."""


class UnfusablePackingError(UnfusableError):
    """The kernels cannot decode a quantized weight."""


class NormWeights(NamedTuple):
    weight: Tensor
    eps: float


class GatedDeltaNetWeights(NamedTuple):
    inputs: list[Weight]  # of x, z, a and b; or Qwen3-Next's two, which are grouped by key head
    sources: Tensor | None  # for Qwen3-Next: the place of each column of x, z, a and b among its projections' outputs
    taps: Tensor
    A_log: Tensor
    dt_bias: Tensor
    norm: NormWeights
    output: Weight


class AttentionWeights(NamedTuple):
    inputs: list[Weight]  # of the queries with their gates, the keys and the values
    q_norm: NormWeights
    k_norm: NormWeights
    scale: float
    output: Weight


class MLPWeights(NamedTuple):
    gate: Weight
    up: Weight
    down: Weight


class ExpertsWeights(NamedTuple):
    routers: list[Weight]  # of the routed experts, and the gate of the shared one
    top_k: int
    renormalize: bool
    gate_up: Weight
    down: Weight


class LayerWeights(NamedTuple):
    input_norm: NormWeights
    mixer: GatedDeltaNetWeights | AttentionWeights
    mlp_norm: NormWeights
    mlp: MLPWeights  # beside routed experts, the shared expert
    experts: ExpertsWeights | None

    @property
    def dense_matrices(self) -> list[Weight]:
        """Those that every token is multiplied by, apart from a router's."""
        return [*self.mixer.inputs, self.mixer.output, *self.mlp]


class HeadWeights(NamedTuple):
    """Those of the MTP head."""

    fc: Weight
    layer: LayerWeights
    embedding_norm: NormWeights
    hidden_norm: NormWeights
    norm: NormWeights


def read_layer(layer: DecoderLayerModule, dtype: torch.dtype) -> LayerWeights:
    """Raises UnfusableError unless each module is the one that the kernels replace. The caller checks for hooks."""
    _expect(layer, DecoderLayer)
    if layer.block_type == "linear_attention":
        mixer: GatedDeltaNetWeights | AttentionWeights = _read_gated_delta_net(layer.linear_attn, dtype)
    else:
        mixer = _read_attention(layer.self_attn, dtype)
    block = cast(MoEModule, layer.mlp)
    experts = _read_experts(block, dtype) if hasattr(block, "experts") else None
    mlp = _read_mlp(block.shared_expert if experts else layer.mlp, dtype)
    if experts:
        _checked(dtype, mlp.gate, mlp.up, *experts.routers)
    return LayerWeights(
        read_norm(layer.input_layernorm), mixer, read_norm(layer.post_attention_layernorm), mlp, experts
    )


def read_head(head: MTPHead, dtype: torch.dtype) -> HeadWeights:
    """As `read_layer`."""
    norms = map(read_norm, (head.pre_fc_norm_embedding, head.pre_fc_norm_hidden, head.norm))
    layer = read_layer(cast(DecoderLayerModule, head.layers[0]), dtype)
    return HeadWeights(_projections(dtype, head.fc)[0], layer, *norms)


def read_norm(module: nn.Module) -> NormWeights:
    _expect(module, RMSNorm)
    norm = cast(RMSNorm, module)
    return NormWeights(norm.weight, float(norm.eps))


def _unexpected(module: nn.Module) -> UnfusableError:
    return UnfusableError(f"the kernels do not compute a {type(module).__name__} in its place")


def _expect(module: nn.Module, ours: type[DecoderLayer | RMSNorm | GatedDeltaNet | Attention | MLP | Experts]) -> None:
    if inspect.unwrap(type(module).forward) is not inspect.unwrap(ours.forward):  # Transformers decorates some
        raise _unexpected(module)


def _checked(dtype: torch.dtype, *found: Weight | str) -> list[Weight]:
    """The weights of one launch."""
    weights = []
    for weight in found:
        if isinstance(weight, str):
            raise UnfusableError(weight)
        if not weight.multiplies(dtype):
            raise UnfusableError("the projections and the norms differ in dtype")
        if reason := weight.why_not_in_vectors():
            raise UnfusablePackingError(reason)
        if weight.rank > MAX_LORA_RANK:
            raise UnfusableError(f"an adapter's rank is above {MAX_LORA_RANK}")
        weights.append(weight)
    if len({weight.adapter.down.dtype for weight in weights if weight.adapter}) > 1:
        raise UnfusableError("the adapters of one layer differ in dtype")
    return weights


def _projections(dtype: torch.dtype, *modules: nn.Module) -> list[Weight]:
    return _checked(dtype, *(linear_weight(module, INERT_HOOKS) for module in modules))


def _read_gated_delta_net(module: nn.Module, dtype: torch.dtype) -> GatedDeltaNetWeights:
    _expect(module, GatedDeltaNet)
    mixer, sources = cast(GatedDeltaNet, module), None
    if gated_norm_interception(mixer.norm) or mixer.norm.activation != "silu":
        raise _unexpected(mixer.norm)
    if type(mixer.conv1d) is not nn.Conv1d or mixer.conv1d.kernel_size != (CONV_WIDTH,):
        raise UnfusableError(f"the convolution is not a plain one of width {CONV_WIDTH}")
    if isinstance(mixer, InterleavedGatedDeltaNet):
        inputs = _projections(dtype, mixer.in_proj_qkvz, mixer.in_proj_ba)
        sizes = [weight.outputs for weight in inputs]
        places = torch.arange(sum(sizes), dtype=torch.int32, device=mixer.A_log.device)
        sources = torch.cat([part.flatten() for part in mixer.ungroup(*places[None, None].split(sizes, -1))])
    else:
        inputs = _projections(dtype, mixer.in_proj_qkv, mixer.in_proj_z, mixer.in_proj_a, mixer.in_proj_b)
    norm, (output,) = (
        NormWeights(mixer.norm.weight, float(mixer.norm.variance_epsilon)),
        _projections(dtype, mixer.out_proj),
    )
    return GatedDeltaNetWeights(inputs, sources, mixer.conv1d.weight, mixer.A_log, mixer.dt_bias, norm, output)


def _read_attention(module: nn.Module, dtype: torch.dtype) -> AttentionWeights:
    _expect(module, Attention)
    attention = cast(Attention, module)
    q_norm, k_norm = read_norm(attention.q_norm), read_norm(attention.k_norm)
    if q_norm.eps != k_norm.eps:
        raise UnfusableError("q_norm and k_norm differ in eps")
    inputs = _projections(dtype, attention.q_proj, attention.k_proj, attention.v_proj)
    return AttentionWeights(inputs, q_norm, k_norm, float(attention.scaling), _projections(dtype, attention.o_proj)[0])


def _read_mlp(module: nn.Module, dtype: torch.dtype) -> MLPWeights:
    _expect(module, MLP)
    mlp = cast(MLP, module)
    if not is_silu(mlp.act_fn):
        raise UnfusableError(f"an MLP's activation is {type(mlp.act_fn).__name__}, not SiLU")
    gate, up = _projections(dtype, mlp.gate_proj, mlp.up_proj)
    return MLPWeights(gate, up, _projections(dtype, mlp.down_proj)[0])


def _read_experts(block: MoEModule, dtype: torch.dtype) -> ExpertsWeights:
    router, experts = unwrap_parameter_adapters(block.gate), unwrap_parameter_adapters(block.experts)
    for module, name in ((block, "SparseMoeBlock"), (router, "Router")):
        if not (is_stock_forward(module) and type(module).__name__.endswith(name)):
            raise _unexpected(module)
    _expect(experts, Experts)
    if reason := cast(Experts, experts).customization():
        raise UnfusableError(reason)
    routers = _checked(
        dtype, parameter_weight(block.gate, "weight", INERT_HOOKS), linear_weight(block.shared_expert_gate, INERT_HOOKS)
    )
    top_k, renormalize = routing_rule(router)
    if not 1 <= top_k <= routers[0].outputs:
        raise UnfusableError("a router's top_k is not between 1 and its number of experts")
    gate_up, down = (
        _checked(dtype, parameter_weight(block.experts, name, INERT_HOOKS))[0] for name in ("gate_up_proj", "down_proj")
    )
    return ExpertsWeights(routers, top_k, renormalize, gate_up, down)
