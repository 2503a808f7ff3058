"""The forward of an MoE block's routed experts: Transformers' grouped GEMMs, with the steps around them fused."""

from typing import NoReturn

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from qwen_gdn import kernels
from qwen_gdn.compat.hooks import defining_module
from qwen_gdn.compat.mixin import Mixin
from qwen_gdn.compat.modes import is_eager
from qwen_gdn.compat.transformers import experts_implementation, grouped_linear, has_default_gate, is_expert_parallel
from qwen_gdn.kernels.autograd.context import Context
from qwen_gdn.kernels.descriptors import Quantization, Weight
from qwen_gdn.layers.decoder import is_fusable_silu
from qwen_gdn.layers.quantized import Quantized, expand
from qwen_gdn.layers.types import ExpertsModule, MoEModule


class Experts(Mixin):
    """The sum over each token's chosen experts of routing_weight * down(silu(gate(x)) * up(x))."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if self._runs_stock(hidden_states, top_k_index):
            return super().forward(hidden_states, top_k_index, top_k_weights)
        routes = kernels.experts.sort_routes(top_k_index, self.num_experts)
        rows = kernels.experts.spread(hidden_states.to(self._gemm_dtype(hidden_states)), routes)
        rows = self._multiply(rows, "gate_up_proj", routes.ends)
        rows = self._activate(rows, top_k_weights.flatten().index_select(0, routes.order))
        return kernels.experts.collect(self._multiply(rows, "down_proj", routes.ends), routes).to(hidden_states.dtype)

    def _runs_stock(self, hidden: Tensor, chosen: Tensor) -> bool:
        return not is_eager() or self.customization() is not None or not self._takes_grouped_gemm(hidden, chosen)

    def _gemm_dtype(self, hidden: Tensor) -> torch.dtype:
        return self.gate_up_proj.dtype

    def _multiply(self, rows: Tensor, name: str, ends: Tensor) -> Tensor:
        return grouped_linear(rows, getattr(self, name), ends)

    def _activate(self, gate_up: Tensor, routing_weights: Tensor) -> Tensor:
        return kernels.experts.weighted_swiglu(gate_up, routing_weights)

    def customization(self) -> str | None:
        """How these experts differ from Transformers' own, whole and in one process, or None."""
        if defining_module(super().forward) != moe.__name__ or not has_default_gate(self):
            return "the forward or the gate of the routed experts is replaced"
        count = self.config.num_experts
        if is_expert_parallel(self) or self.num_experts != count:
            return "the routed experts are spread over several processes"
        if not all(type(weight) is nn.Parameter and len(weight) == count for weight in self.parameters()):
            return "the routed experts are sharded, or quantized by another library"
        return None if is_fusable_silu(self.act_fn) else "the activation of the routed experts is hooked or replaced"

    def _takes_grouped_gemm(self, hidden: Tensor, chosen: Tensor) -> bool:
        """Whether Transformers would run its grouped GEMMs on this call."""
        implementation = experts_implementation(self.config)
        if implementation == "auto":
            implementation = moe.get_best_experts_implementation(self, hidden, chosen)
        return _is_stock_grouped(implementation) and type(hidden) is Tensor and chosen.numel() > 0


class QuantizedExperts(Experts, Quantized):
    """They always run on grouped GEMMs, as Transformers' other implementations cannot read the codes."""

    act_fn: nn.Module

    def _vacate(self, name: str, device: torch.device) -> None:
        """Leaves one byte under the weight's name. PEFT would pass over a missing target, and drop its adapter."""
        self.register_parameter(name, nn.Parameter(torch.zeros((1, 1, 1), dtype=torch.uint8, device=device), False))

    @property
    def is_transposed(self) -> NoReturn:
        """PEFT asks this of the experts that it is about to adapt. Nothing else does."""
        raise ValueError(
            "Quantized routed experts cannot take an adapter. Use target_modules=qwen_gdn.lora_targets(model) and no "
            "target_parameters. An adapter that was trained on the routed experts needs the 16-bit checkpoint."
        )

    def customization(self) -> str | None:
        return None if is_fusable_silu(self.act_fn) else "the activation of the routed experts is hooked or replaced"

    def _runs_stock(self, hidden: Tensor, chosen: Tensor) -> bool:
        return False

    def _gemm_dtype(self, hidden: Tensor) -> torch.dtype:
        return kernels.decoder.matmul_dtype(hidden)

    def _multiply(self, rows: Tensor, name: str, ends: Tensor) -> Tensor:
        weight = self.descriptor(name)
        if weight.quantization is None:
            return grouped_linear(rows, weight.data, ends).to(rows.dtype)
        return _QuantizedGroups.apply(rows, weight, ends)

    def _activate(self, gate_up: Tensor, routing_weights: Tensor) -> Tensor:
        if is_fusable_silu(self.act_fn):
            return super()._activate(gate_up, routing_weights)
        gate, up = gate_up.chunk(2, -1)
        return (self.act_fn(gate) * up * routing_weights[:, None]).to(gate_up.dtype)


class _QuantizedGroups(torch.autograd.Function):
    """A grouped GEMM whose backward pass dequantizes again, so that no expanded weight is kept for it."""

    @staticmethod
    def forward(ctx: Context, rows: Tensor, weight: Weight, ends: Tensor) -> Tensor:
        ctx.save_for_backward(ends)
        ctx.options = (weight,)
        if weight.quantization is not None and kernels.quantized.decodes_experts(weight, len(rows), rows.dtype):
            return kernels.quantized.grouped_linear(rows, ends, weight.data, weight.quantization)
        return grouped_linear(rows, *_expand_groups(weight, rows, ends))

    @staticmethod
    def backward(ctx: Context, doutput: Tensor) -> tuple[Tensor, None, None]:
        matrices, ends = _expand_groups(ctx.options[0], doutput, ctx.saved_tensors[0])
        return grouped_linear(doutput.contiguous(), matrices.mT, ends), None, None


def _expand_groups(weight: Weight, rows: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """The matrices and the ends of a grouped GEMM. With far fewer rows than experts, each row is a group."""
    assert weight.quantization is not None
    if 0 < 2 * len(rows) <= len(ends):
        numbers = torch.arange(len(rows), dtype=ends.dtype, device=ends.device)
        chosen, ends = torch.searchsorted(ends, numbers, right=True), numbers + 1
        format, block, scales, *optional = weight.quantization
        zero_points, factors = (None if part is None else part[chosen] for part in optional)
        weight = Weight(weight.data[chosen], None, Quantization(format, block, scales[chosen], zero_points, factors))
    return expand(weight, rows.dtype), ends


def experts_fallback(experts: ExpertsModule) -> str | None:
    """Why a forward of many tokens runs these experts on Transformers' code and not on our fused steps, or None."""
    if not isinstance(experts, Experts):
        return f"the routed experts are a {type(experts).__module__}.{type(experts).__name__}"
    implementation = experts_implementation(experts.config)
    is_grouped = _is_stock_grouped("grouped_mm" if implementation == "auto" else implementation)
    if not (is_grouped or isinstance(experts, QuantizedExperts)):
        return f"experts_implementation is {implementation!r}, and not Transformers' own 'grouped_mm'"
    return experts.customization()


def is_stock_forward(module: nn.Module) -> bool:
    """Whether a router or an MoE block is Transformers' own class, with the forward that it was written with."""
    home = type(module).__module__
    return home.startswith("transformers.models.qwen3_") and defining_module(type(module).forward) == home


def host_wait(block: MoEModule, tokens: int | None) -> str | None:
    """Why no CUDA graph may hold a call of this MoE block on up to `tokens`, or None. Most may wait for the device.

    Without `tokens`, the call is a training step's.
    """
    if reason := experts_fallback(block.experts):
        return reason
    if not (is_stock_forward(block) and is_stock_forward(block.gate)):
        return "the forward of an MoE block or its router is replaced"
    if isinstance(block.experts, QuantizedExperts):
        experts, rows = block.experts, (tokens or 0) * vars(block.gate)["top_k"]
        weights = map(experts.descriptor, ("gate_up_proj", "down_proj"))
        decodes = all(kernels.quantized.decodes_experts(weight, rows, experts.weight_dtype) for weight in weights)
        if tokens is None or not decodes:
            return "a graph would keep the memory into which the routed experts are dequantized"
        return None
    if not _has_grouped_kernel(block.experts.down_proj):
        return "torch's grouped GEMM reads the groups' sizes on the host, except in bf16 on Hopper"
    return None


def _has_grouped_kernel(weight: Tensor) -> bool:
    return (
        weight.is_cuda and weight.dtype == torch.bfloat16 and torch.cuda.get_device_capability(weight.device) == (9, 0)
    )


def _is_stock_grouped(implementation: str) -> bool:
    return moe.ALL_EXPERTS_FUNCTIONS.get(implementation) is moe.grouped_mm_experts_forward
