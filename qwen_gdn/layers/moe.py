"""The forward of an MoE block's routed experts: Transformers' grouped GEMMs, with the steps around them fused."""

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from qwen_gdn import kernels
from qwen_gdn.compat.hooks import defining_module
from qwen_gdn.compat.mixin import Mixin
from qwen_gdn.compat.modes import is_eager
from qwen_gdn.compat.transformers import experts_implementation, grouped_linear, has_default_gate, is_expert_parallel
from qwen_gdn.layers.decoder import is_fusable_silu
from qwen_gdn.layers.types import ExpertsModule, MoEModule


class Experts(Mixin):
    """The sum over each token's chosen experts of routing_weight * down(silu(gate(x)) * up(x))."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if not is_eager() or self.customization() or not self._takes_grouped_gemm(hidden_states, top_k_index):
            return super().forward(hidden_states, top_k_index, top_k_weights)
        gate_up, down = self.gate_up_proj, self.down_proj
        routes = kernels.experts.sort_routes(top_k_index, len(gate_up))
        rows = kernels.experts.spread(hidden_states.to(gate_up.dtype), routes)
        rows = grouped_linear(rows, gate_up, routes.ends)
        rows = kernels.experts.weighted_swiglu(rows, top_k_weights.flatten().index_select(0, routes.order))
        return kernels.experts.collect(grouped_linear(rows, down, routes.ends), routes).to(hidden_states.dtype)

    def customization(self) -> str | None:
        """How these experts differ from Transformers' own, whole and in one process, or None."""
        if defining_module(super().forward) != moe.__name__ or not has_default_gate(self):
            return "the forward or the gate of the routed experts is replaced"
        count = self.config.num_experts
        if is_expert_parallel(self) or self.num_experts != count:
            return "the routed experts are spread over several processes"
        if not all(type(weight) is nn.Parameter and len(weight) == count for weight in self.parameters()):
            return "the routed experts are quantized or sharded"
        return None if is_fusable_silu(self.act_fn) else "the activation of the routed experts is hooked or replaced"

    def _takes_grouped_gemm(self, hidden: Tensor, chosen: Tensor) -> bool:
        """Whether Transformers would run its grouped GEMMs on this call."""
        implementation = experts_implementation(self.config)
        if implementation == "auto":
            implementation = moe.get_best_experts_implementation(self, hidden, chosen)
        return _is_stock_grouped(implementation) and type(hidden) is Tensor and chosen.numel() > 0


def experts_fallback(experts: ExpertsModule) -> str | None:
    """Why a forward of many tokens runs these experts on Transformers' code and not on our fused steps, or None."""
    if not isinstance(experts, Experts):
        return f"the routed experts are a {type(experts).__module__}.{type(experts).__name__}"
    implementation = experts_implementation(experts.config)
    if not _is_stock_grouped("grouped_mm" if implementation == "auto" else implementation):
        return f"experts_implementation is {implementation!r}, and not Transformers' own 'grouped_mm'"
    return experts.customization()


def is_stock_forward(module: nn.Module) -> bool:
    """Whether a router or an MoE block is Transformers' own class, with the forward that it was written with."""
    home = type(module).__module__
    return home.startswith("transformers.models.qwen3_") and defining_module(type(module).forward) == home


def host_wait(block: MoEModule) -> str | None:
    """Why a call of this MoE block may wait for the device, which no CUDA graph can hold, or None."""
    if reason := experts_fallback(block.experts):
        return reason
    if not (is_stock_forward(block) and is_stock_forward(block.gate)):
        return "the forward of an MoE block or its router is replaced"
    if not _has_grouped_kernel(block.experts.down_proj):
        return "torch's grouped GEMM reads the groups' sizes on the host, except in bf16 on Hopper"
    return None


def _has_grouped_kernel(weight: Tensor) -> bool:
    return (
        weight.is_cuda and weight.dtype == torch.bfloat16 and torch.cuda.get_device_capability(weight.device) == (9, 0)
    )


def _is_stock_grouped(implementation: str) -> bool:
    return moe.ALL_EXPERTS_FUNCTIONS.get(implementation) is moe.grouped_mm_experts_forward
