"""One stage's decode step on the fused kernels."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from qwen_gdn.cache.pool import Stores
from qwen_gdn.generation.step_weights import (
    AttentionWeights,
    ExpertsWeights,
    GatedDeltaNetWeights,
    LayerWeights,
    MLPWeights,
    NormWeights,
)
from qwen_gdn.kernels.descriptors import MAX_LORA_RANK, RowMetadata, Weight
from qwen_gdn.layers.types import TextBackbone

if TYPE_CHECKING:
    from qwen_gdn.kernels.decode import Norm, SplitScratch

GROUPED_ROWS = 16  # from this batch size on, grouped GEMMs are faster for the routed experts (35B-A3B shape, H200)
# Up to these sizes, the GEMM of 16-bit weights also convolves. Otherwise a launch of its own is faster.
CONVOLVED_ROWS, _CONVOLVED_WIDTH = 16, 2048


class FusedStep:
    """Five launches for a dense Gated DeltaNet layer and six for attention; two more where the norms are not fused.

    LoRA adds up to four, and a separate convolution one. The step adds to the fp32 `residual` in place, and the last
    stage normalizes it into `output`.
    """

    first_key = 0  # attention skips the tokens before this one
    is_first = True  # false if an earlier launch has already waited for all work before the step
    _is_compiled = False

    def __init__(
        self,
        backbone: TextBackbone,
        layers: Sequence[LayerWeights],
        final_norm: NormWeights | None,
        stores: Stores,
        metadata: RowMetadata,
        residual: Tensor,
        output: Tensor,
    ) -> None:
        from qwen_gdn.kernels import decode  # it imports Triton

        self._kernels, self._layers, self._final_norm = decode, layers, final_norm
        self._stores, self._metadata, self._residual, self._output = stores, metadata, residual, output
        self._active = metadata.active  # of each row of `residual`
        self._dtype, self._buffers = stores.kv.dtype, dict[tuple[object, ...], Tensor]()
        rotary, self._heads = backbone.rotary_emb, backbone.config.num_attention_heads
        height, width = cast(list[int], rotary.mrope_section)[1:] if backbone.rotary_axes else (0, 0)
        self._rotary = decode.Rotary(
            rotary.inv_freq.to(residual.device), float(rotary.attention_scaling), height, width
        )

    def run(self) -> None:
        if not self._is_compiled and self._residual.is_cuda:
            self._is_compiled = True
            with self._kernels.compiling_ahead():
                self._launch_layers()
        self._launch_layers()

    def _launch_layers(self) -> None:
        convs, states, kv = (iter(store) for store in self._stores)
        for index, layer in enumerate(self._layers):
            norm, first = self._norm(layer.input_norm), self.is_first and index == 0
            if isinstance(layer.mixer, GatedDeltaNetWeights):
                self._gated_delta_net(layer.mixer, norm, next(convs), next(states), first)
            else:
                self._attention(layer.mixer, norm, next(kv), next(kv), first)
            self._mlp(layer.mlp, layer.experts, self._norm(layer.mlp_norm))
        self._normalize_output()

    def _normalize_output(self) -> None:
        if self._final_norm is not None:
            norm = self._kernels.Norm(*self._final_norm, self._output)
            self._kernels.normalize(self._residual, norm, first=not self._layers)

    def _buffer(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """A buffer [rows, *shape] that all layers share. The first run, which is never captured, allocates it."""
        key = name, *shape
        if key not in self._buffers:
            self._buffers[key] = self._residual.new_zeros((len(self._residual), *shape), dtype=dtype)
        return self._buffers[key]

    @functools.cached_property
    def _low(self) -> Tensor:
        return self._buffer("low", 4 * MAX_LORA_RANK)

    @functools.cached_property
    def _splits(self) -> Tensor:
        width = len(self._residual) // len(self._metadata.active)
        return self._kernels.attention_scratch(self._stores.kv[0], self._metadata, self._heads, width)

    @functools.cached_property
    def _split_scratch(self) -> "SplitScratch | None":
        return self._kernels.split_scratch(self._residual)

    def _scratch_for(self, *weights: Weight) -> "SplitScratch | None":
        return self._split_scratch if any(weight.quantization for weight in weights) else None

    def _project(
        self, x: Tensor, norm: "Norm | None", weights: Sequence[Weight], out: Tensor, first: bool = False
    ) -> None:
        self._kernels.project(x, norm, weights, self._low, out, None, first, self._scratch_for(*weights))

    def _project_onto(self, x: Tensor, weight: Weight, parts: int = 0) -> None:
        self._kernels.project_onto(x, weight, self._low, self._residual, parts, self._scratch_for(weight))

    def _norm(self, weights: NormWeights) -> "Norm":
        return self._kernels.Norm(*weights, self._buffer("normed", len(weights.weight), dtype=self._dtype))

    def _gated_delta_net(
        self, weights: GatedDeltaNetWeights, norm: "Norm", conv: Tensor, states: Tensor, first: bool
    ) -> None:
        kernels, metadata, size = self._kernels, self._metadata, sum(x.outputs for x in weights.inputs)
        convolution = kernels.Convolution(weights.taps, conv, metadata.slots, metadata.active)
        projected = self._buffer("projected", size)
        mixed = self._buffer("mixed", weights.output.inputs, dtype=self._dtype)
        is_quantized = any(weight.quantization for weight in weights.inputs)
        is_small = len(projected) <= CONVOLVED_ROWS and self._residual.shape[1] <= _CONVOLVED_WIDTH
        if weights.sources is None and is_small and not is_quantized:
            kernels.project(self._residual, norm, weights.inputs, self._low, projected, convolution, first)
        else:
            grouped = projected if weights.sources is None else self._buffer("grouped", size)
            self._project(self._residual, norm, weights.inputs, grouped, first)
            kernels.regroup(grouped, weights.sources, convolution, projected)
        gates, output = (weights.A_log, weights.dt_bias), weights.output
        parts = kernels.advance(projected, states, *gates, *weights.norm, metadata, output, self._low, mixed)
        self._project_onto(mixed, output, parts)

    def _attention(self, weights: AttentionWeights, norm: "Norm", keys: Tensor, values: Tensor, first: bool) -> None:
        projected, attended = self._attention_buffers(weights)
        self._project(self._residual, norm, weights.inputs, projected, first)
        self._project_onto(attended, weights.output, self._attend(weights, keys, values))

    def _attention_buffers(self, weights: AttentionWeights) -> tuple[Tensor, Tensor]:
        """The input and the output of `_attend`."""
        projected = self._buffer("heads", sum(weight.outputs for weight in weights.inputs))
        return projected, self._buffer("attended", weights.output.inputs, dtype=self._dtype)

    def _attend(self, weights: AttentionWeights, keys: Tensor, values: Tensor) -> int:
        """Returns the number of parts for `_project_onto`."""
        projected, attended = self._attention_buffers(weights)
        return self._kernels.attend(
            projected, weights.q_norm.weight, weights.k_norm.weight, weights.q_norm.eps, weights.scale, self._rotary,
            keys, values, self._metadata, self._splits, weights.output, self._low, attended, self.first_key,
        )  # fmt: skip

    def _mlp(self, dense: MLPWeights, experts: ExpertsWeights | None, norm: "Norm") -> None:
        kernels, residual, active = self._kernels, self._residual, self._active
        gated = self._buffer("gated", dense.up.outputs, dtype=self._dtype)
        if experts is None:
            kernels.project_gated(residual, norm, dense.gate, dense.up, self._low, gated, self._scratch_for(dense.up))
            self._project_onto(gated, dense.down)
            return
        top, count, hidden, width = experts.top_k, len(experts.down.data), experts.down.outputs, experts.down.inputs
        low = self._buffer("experts' low", top, MAX_LORA_RANK)
        routing = kernels.Routing(self._buffer("chosen", top, dtype=torch.int32), self._buffer("routing", top + 1))
        routed = self._buffer("routed", top, width, dtype=self._dtype)
        projected = self._buffer("logits", 2 * dense.up.outputs + count + 1)
        inputs, is_grouped = [dense.gate, dense.up, *experts.routers], len(residual) >= GROUPED_ROWS
        if is_grouped:  # the grouped GEMMs read the normalized rows too
            kernels.normalize(residual, norm)
            self._project(norm.output, None, inputs, projected)
        else:
            self._project(residual, norm, inputs, projected)
        kernels.route(projected, experts.renormalize, routing, gated)
        if not is_grouped:
            kernels.expand(residual, norm, experts.gate_up, routing, active, low, routed)
            kernels.contract(routed, experts.down, gated, dense.down, routing, active, low, self._low, residual)
            return
        members, counts = (self._buffer(name, count, dtype=torch.int32) for name in ("members", "counts"))
        groups = kernels.Groups(members.view(count, -1), counts[0])
        outputs, shared = self._buffer("outputs", top, hidden), self._buffer("shared", hidden)
        kernels.group(routing, active, groups)
        self._project(gated, None, [dense.down], shared)
        kernels.expand_grouped(norm.output, experts.gate_up, routing, groups, low, routed)
        kernels.contract_grouped(routed, experts.down, routing, groups, low, outputs)
        kernels.combine(outputs, shared, routing, active, residual)
