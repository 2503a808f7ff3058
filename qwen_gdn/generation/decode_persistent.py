"""The decode step of a small model on Hopper, and the choice between it and the step of separate kernels."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from qwen_gdn.cache.pool import Stores
from qwen_gdn.generation.decode import FusedStep
from qwen_gdn.generation.fallback import Fallback
from qwen_gdn.generation.guards import INERT_HOOKS
from qwen_gdn.generation.step_weights import AttentionWeights, GatedDeltaNetWeights, LayerWeights, NormWeights
from qwen_gdn.generation.support import mixer_backend
from qwen_gdn.kernels import persistent
from qwen_gdn.kernels.descriptors import RowMetadata, Weight
from qwen_gdn.kernels.launch import gpu_info
from qwen_gdn.kernels.persistent import build
from qwen_gdn.layers.types import TextBackbone
from qwen_gdn.layers.weights import plain_matrix

MOST_ROWS = persistent.MOST_ROWS
_failures: dict[persistent.Sizes, str] = {}  # why the kernel did not compile or load


class PersistentStep(FusedStep):
    """One launch for all that lies between two attention calls."""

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
        super().__init__(backbone, layers, final_norm, stores, metadata, residual, output)
        self._sizes = _sizes_of(backbone)
        self._exchange = persistent.Exchange(self._sizes, len(layers), residual)

    def compile(self, vocabulary: int) -> bool:
        """Whether the kernel loads. While NVRTC builds it, Triton compiles attention, the head and greedy search."""
        with self._kernels.compiling_ahead():
            self._launch_layers()
            stand_in = self._output[:1].expand(vocabulary, -1)
            self._kernels.argmax(self.logits(self._output, stand_in))
            return _loads(self._sizes, self._residual)

    def _launch_layers(self) -> None:
        convs, states, kv = (iter(store) for store in self._stores)
        self._exchange.clear()
        program = self._new_program()
        for layer in self._layers:
            if program.is_full:
                self._launch(program)
                program = self._new_program()
            mixer, inputs = layer.mixer, [weight.data for weight in layer.mixer.inputs]
            if isinstance(mixer, GatedDeltaNetWeights):
                gates = mixer.A_log, mixer.dt_bias
                program.gated_delta_net(
                    layer.input_norm, inputs, mixer.taps, next(convs), *gates, next(states), mixer.norm,
                    mixer.output.data,
                )  # fmt: skip
            else:
                projected, attended = self._attention_buffers(mixer)
                program.before_attention(layer.input_norm, inputs, projected)
                self._launch(program)
                self._attend(mixer, next(kv), next(kv))
                program = self._new_program()
                program.after_attention(attended, mixer.output.data)
            program.mlp(layer.mlp_norm, *(weight.data for weight in layer.mlp))
        self._launch(program)
        self._normalize_output()

    def logits(self, hidden: Tensor, head: Tensor) -> Tensor:
        """The head is a fifth of such a model's step, and the decode GEMM reads it faster than cuBLAS does."""
        logits = hidden.new_empty((len(hidden), len(head)))
        self._kernels.project(hidden, None, [Weight(head)], self._low, logits, first=True)
        return logits

    def _new_program(self) -> persistent.Program:
        return persistent.Program(self._sizes, self._exchange, self._residual, self._metadata)

    def _launch(self, program: persistent.Program) -> None:
        if not self._kernels.is_tracing():
            program.launch()


def head_matrix(backbone: TextBackbone, head: nn.Module) -> Tensor | str:
    """The matrix that a kernel may multiply the backbone's output by, or why the head has to be called."""
    matrix = plain_matrix(head, backbone.norm.weight.dtype, INERT_HOOKS)
    fits = isinstance(matrix, str) or matrix.shape[1] == backbone.config.hidden_size
    return matrix if fits else "the head's size is not that of the config"


def _sizes_of(backbone: TextBackbone) -> persistent.Sizes:
    config = backbone.config
    return persistent.Sizes(
        config.hidden_size, config.intermediate_size, config.linear_num_key_heads, config.linear_num_value_heads,
        config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim,
    )  # fmt: skip


def _vector_operands(layers: Sequence[LayerWeights]) -> Iterator[Tensor]:
    """The tensors that the kernel reads 16 bytes at a time."""
    for layer in layers:
        yield from (layer.input_norm.weight, layer.mlp_norm.weight, *(weight.data for weight in layer.dense_matrices))
        if isinstance(layer.mixer, GatedDeltaNetWeights):
            yield layer.mixer.taps


def why_not_persistent(
    backbone: TextBackbone, layers: Sequence[LayerWeights], rows: int, dtype: torch.dtype
) -> str | None:
    """Why a step of `rows` rows through `layers`, with a cache in `dtype`, takes separate kernels; or None."""
    if rows > MOST_ROWS:
        return f"it takes up to {MOST_ROWS} rows"
    if not layers or mixer_backend(backbone, device := layers[0].input_norm.weight.device) != "tilelang":
        return "it goes with the TileLang backend"
    mixers = [layer.mixer for layer in layers if isinstance(layer.mixer, GatedDeltaNetWeights)]
    if any(layer.experts for layer in layers) or any(mixer.sources is not None for mixer in mixers):
        return "it takes dense Qwen3.5 models"
    if reason := persistent.why_not(sizes := _sizes_of(backbone), gpu_info(device), rows):
        return reason
    if any(weight.adapter or weight.quantization for layer in layers for weight in layer.dense_matrices):
        return "it takes no adapter and no quantized weights"
    scalars = {x.dtype for mixer in mixers for x in (mixer.A_log, mixer.dt_bias, mixer.norm.weight)}
    if {dtype, *(x.dtype for x in _vector_operands(layers))} | (scalars - {torch.float32}) != {torch.bfloat16}:
        return "it takes bf16"
    if any(x.data_ptr() % 16 for x in _vector_operands(layers)):
        return "a weight does not start at a multiple of 16 bytes"
    if any(_shapes(layer) != sizes.shapes(isinstance(layer.mixer, AttentionWeights)) for layer in layers):
        return "a layer's sizes are not those of the config"
    return _failures.get(sizes)


def persistent_rows(backbone: TextBackbone, layers: Sequence[LayerWeights], dtype: torch.dtype) -> int:
    """The most rows whose step takes the persistent kernel, or 0. A step's rows are rounded up to a power of two."""
    counts = (MOST_ROWS >> shift for shift in range(MOST_ROWS.bit_length()))
    return next((rows for rows in counts if not why_not_persistent(backbone, layers, rows, dtype)), 0)


def _shapes(layer: LayerWeights) -> list[tuple[int, int]]:
    return [(weight.outputs, weight.inputs) for weight in layer.dense_matrices]


def _loads(sizes: persistent.Sizes, residual: Tensor) -> bool:
    try:
        build.function(sizes, gpu_info(residual.device).processors, residual.get_device())
    except RuntimeError as error:
        _failures[sizes] = reason = f"it could not be built ({str(error).splitlines()[0]})"
        remedy = "Reinstall torch's CUDA build, which brings NVRTC"
        Fallback(reason, remedy).warn_once("Decode does not take the persistent kernel")
    return sizes not in _failures


def fused_step(
    backbone: TextBackbone,
    layers: Sequence[LayerWeights],
    final_norm: NormWeights | None,
    stores: Stores,
    metadata: RowMetadata,
    residual: Tensor,
    output: Tensor,
) -> FusedStep:
    """The fastest step of one token a row."""
    arguments = backbone, layers, final_norm, stores, metadata, residual, output
    is_able = not why_not_persistent(backbone, layers, len(residual), stores.kv.dtype)
    if is_able and (step := PersistentStep(*arguments)).compile(backbone.config.vocab_size):
        return step
    return FusedStep(*arguments)
