"""The forward of a mixture's routed experts: Transformers' grouped products, with the steps around them fused."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from qwen_gdn import kernels
from qwen_gdn.compat.hooks import is_eager
from qwen_gdn.compat.mixin import Mixin
from qwen_gdn.layers.decoder import is_fusable_silu


class Experts(Mixin):
    """The sum over each token's chosen experts of share down(silu(gate(x)) up(x))."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        stock = super().forward
        if not (is_eager() and _is_plain(self, stock) and _takes_groups(self, hidden_states, top_k_index)):
            return stock(hidden_states, top_k_index, top_k_weights)
        gate_up, down = self.gate_up_proj, self.down_proj
        routes = kernels.experts.sort_routes(top_k_index, len(gate_up))
        rows = kernels.experts.spread(hidden_states.to(gate_up.dtype), routes)
        rows = moe._grouped_linear(rows, gate_up, routes.ends)
        rows = kernels.experts.weighted_swiglu(rows, top_k_weights.flatten().index_select(0, routes.order))
        return kernels.experts.collect(moe._grouped_linear(rows, down, routes.ends), routes).to(hidden_states.dtype)


def never_waits(block: Any) -> bool:
    """Whether a CUDA graph can hold a call of a mixture's block. A forward that someone has replaced may wait."""
    experts = block.experts
    if not isinstance(experts, Experts) or not _is_plain(experts, super(Experts, experts).forward):
        return False
    if not _is_stock_grouped("grouped_mm") or experts.config._experts_implementation not in ("grouped_mm", "auto"):
        return False
    untouched = all(_file_of(type(module).forward) == inspect.getfile(type(module)) for module in (block, block.gate))
    return untouched and _has_grouped_kernel(experts.down_proj)


def _has_grouped_kernel(weight: Tensor) -> bool:
    """Elsewhere torch reads the groups' sizes back, and loops."""
    return (
        weight.is_cuda and weight.dtype == torch.bfloat16 and torch.cuda.get_device_capability(weight.device) == (9, 0)
    )


def _file_of(function: Any) -> str | None:
    return getattr(getattr(function, "__code__", None), "co_filename", None)


def _is_plain(experts: Any, stock: Any) -> bool:
    """Whether the experts are Transformers' own, and all here. Under expert parallelism some routes lead nowhere."""
    if _file_of(stock) != inspect.getfile(moe):
        return False
    if getattr(experts._apply_gate, "__func__", None) is not moe._default_apply_gate:
        return False
    count, weights = experts.config.num_experts, experts.parameters()
    if getattr(experts, "_is_expert_parallel", False) or experts.num_experts != count:
        return False
    whole = all(type(weight) is nn.Parameter and len(weight) == count for weight in weights)
    return whole and is_fusable_silu(experts.act_fn)


def _is_stock_grouped(implementation: str) -> bool:
    return moe.ALL_EXPERTS_FUNCTIONS.get(implementation) is moe.grouped_mm_experts_forward


def _takes_groups(experts: Any, hidden: Tensor, chosen: Tensor) -> bool:
    """Whether Transformers would run its grouped products on this call."""
    implementation = experts.config._experts_implementation
    if implementation == "auto":
        implementation = moe.get_best_experts_implementation(experts, hidden, chosen)
    return _is_stock_grouped(implementation) and type(hidden) is Tensor and chosen.numel() > 0
