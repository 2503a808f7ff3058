"""Decides when a model's training graphs are captured, replayed and freed.

A graph keeps its activations' memory between steps, where nothing else can use it. So graphs exist only while the GPU
has room to spare, and a step that runs layer by layer frees them first.
"""

import operator
import threading
import weakref
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from qwen_gdn import env
from qwen_gdn.batch.metadata import BatchMetadata
from qwen_gdn.generation.cuda_graph import autocast_dtype, autocast_to, may_capture, serialized
from qwen_gdn.generation.fallback import Fallback
from qwen_gdn.generation.guards import Snapshot
from qwen_gdn.generation.runner import TRAINING_ATTRIBUTE
from qwen_gdn.layers.types import TextBackbone
from qwen_gdn.training.padding import LayerInputs, Shape, pad, round_shape, unpad
from qwen_gdn.training.segments import Segment, Workspace, call_layers, capture_segments, run_segments, warm_up
from qwen_gdn.training.support import call_fallback, decoder_layers, model_fallback, setting_fallback

_REPLAYS_TO_PAY = 4  # for one capture
_MOST_SHAPES = 128
_HEADROOM = 2  # the memory that must stay free, in units of the graphs' own
_ACTIVATIONS = 32  # about what a layer saves for its backward pass, in units of its input
_OPTIMIZER_COPIES = 3  # of the trained weights, which an optimizer may allocate later: two moments and a temporary
_NEGLIGIBLE = 0.1  # of the free memory; larger graphs make way for a forward without gradients
_REQUIRES_GRAD = operator.attrgetter("requires_grad")

WARMING_UP = Fallback("graphs are captured only once the model and the kind of call have stayed the same for a while")
NO_ROOM = Fallback("the GPU has too little free memory to keep the activations' memory between steps")

_living: "weakref.WeakSet[TrainingGraphs]" = weakref.WeakSet()
_lock = threading.RLock()  # for all of them, since one thread's forward may free the graphs of another's model


class TrainingGraphs:
    """The graphs of one model, for as long as neither it nor the kind of call changes."""

    def __init__(self) -> None:
        self.fallback: Fallback | None = None  # why the last step ran layer by layer
        self.shapes: dict[Shape, list[Segment]] = {}
        self.nbytes = 0  # that the graphs hold, and `torch.cuda.memory_allocated` does not count
        self._workspace: Workspace | None = None
        self._snapshot: Snapshot | None = None
        self._settings: list[object] = []
        self._model_fallback: Fallback | None = None
        self._too_many_tokens: int | None = None
        # So many steps in a row must qualify before a capture. It doubles when graphs are freed before they have paid.
        self._patience, self._streak, self._replays = 1, 0, 0
        _living.add(self)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # a copied or pickled model leaves its graphs behind

    def run(
        self, backbone: TextBackbone, inputs: LayerInputs, mask: Tensor | None, metadata: BatchMetadata
    ) -> Tensor | None:
        """The last layer's output, or None if the caller has to run the layers."""
        self.fallback = (
            setting_fallback(backbone)
            or call_fallback(backbone, inputs.hidden, inputs.cos, mask, metadata)
            or self._check_model(backbone, inputs)
        )
        if self.fallback is not None:
            self.release()
            make_way()
            return None
        shape = round_shape(inputs)
        if self._too_many_tokens is not None and shape.tokens >= self._too_many_tokens:
            self.fallback = NO_ROOM
            self.release()
            return None
        self._streak, padded = self._streak + 1, pad(inputs, shape)
        if self._streak <= self._patience:
            make_way()
            self.fallback = WARMING_UP
            return _run_padded(decoder_layers(backbone), padded, inputs.hidden)
        if shape not in self.shapes:
            self.fallback = self._capture(backbone, shape, padded)
            if self.fallback is not None:
                self.release()
                return None
        self._replays += 1
        return unpad(run_segments(self.shapes[shape], padded), inputs.hidden)

    def make_way(self) -> None:
        """Lets go of weights that the model has replaced, and of graphs that hold much of the spare memory."""
        if self._workspace is not None and _is_captured(self._workspace.device):
            return
        if self._snapshot is not None and not self._snapshot.has_same_members:
            self._snapshot = None
            self.release()
        if self._workspace is None:
            return
        if self.nbytes > _NEGLIGIBLE * spare_bytes(self._workspace.device, self.nbytes):
            self.release()

    def release(self) -> None:
        """Frees the graphs, and starts to count the qualifying steps again."""
        if self._workspace is not None and _is_captured(self._workspace.device):
            return
        if self._replays < _REPLAYS_TO_PAY * len(self.shapes):
            self._patience *= 2
        self._streak = 0
        self._free()

    def _free(self) -> None:
        """A backward pass that is still to come keeps its own graphs."""
        had_memory = self._workspace is not None
        self.shapes, self._workspace, self.nbytes, self._replays = {}, None, 0, 0
        if had_memory:
            torch.cuda.empty_cache()

    def _check_model(self, backbone: TextBackbone, inputs: LayerInputs) -> Fallback | None:
        layers = decoder_layers(backbone)
        if self._snapshot is None or not self._snapshot.holds(layers):
            self._snapshot, self._settings = Snapshot(layers, training=True), []
        if (settings := _settings(layers, self._snapshot, inputs)) != self._settings:
            self.release()
            self._settings, self._too_many_tokens = settings, None
            self._model_fallback = model_fallback(backbone, self._snapshot)
        return self._model_fallback

    def _capture(self, backbone: TextBackbone, shape: Shape, inputs: LayerInputs) -> Fallback | None:
        device, layers = inputs.hidden.device, decoder_layers(backbone)
        if len(self.shapes) >= _MOST_SHAPES:
            return Fallback("the batches come in too many shapes")
        if self._workspace is not None and shape.tokens > self._workspace.tokens:
            self._free()  # a smaller shape can split the blocks of a larger one, but a larger one cannot join them
        with serialized(device):
            if not may_capture():
                return Fallback("another thread is sampling tokens")
            try:
                self._capture_shape(layers, shape, inputs)
                trained = sum(
                    weight.nbytes for weight in cast(nn.Module, backbone).parameters() if weight.requires_grad
                )
                if spare_bytes(device, self.nbytes) >= _HEADROOM * self.nbytes + _OPTIMIZER_COPIES * trained:
                    return None
            except torch.OutOfMemoryError:
                pass  # the step may still fit layer by layer, and raises there if it does not
            except RuntimeError as error:
                cause = f"the capture of its graphs failed ({str(error).splitlines()[0]})"
                self._model_fallback = Fallback(cause, f"Set {env.GRAPHS}=0 to skip the attempt")
                self._model_fallback.warn_once("Training runs layer by layer")
                return self._model_fallback
        self._too_many_tokens = shape.tokens
        return NO_ROOM

    def _capture_shape(self, layers: Sequence[nn.Module], shape: Shape, inputs: LayerInputs) -> None:
        device, autocast = inputs.hidden.device, autocast_dtype(inputs.hidden.device)
        with autocast_to(device, autocast):
            warm_up(list({layer.block_type: layer for layer in layers}.values()), inputs)
        if self._workspace is None:
            self._workspace = Workspace(device, shape.tokens, autocast)
            torch.cuda.empty_cache()  # the graphs cannot reuse what the earlier steps left there
        self.shapes[shape] = capture_segments(layers, inputs, self._workspace, bool(layers[0].gradient_checkpointing))
        self.nbytes = self._workspace.memory.nbytes()


def _run_padded(layers: Sequence[nn.Module], padded: LayerInputs, hidden: Tensor) -> Tensor | None:
    """A step before a capture, padded so that a resumed run rounds and drops out as before. None if memory is short."""
    activations = len(layers) * padded.hidden.nbytes * _ACTIVATIONS
    if spare_bytes(hidden.device, 0) < (1 + _HEADROOM) * activations:
        return None
    return unpad(call_layers(layers, padded), hidden)


def _settings(layers: Sequence[nn.Module], snapshot: Snapshot, inputs: LayerInputs) -> list[object]:
    """All that a training graph depends on besides the snapshot and its shape."""
    cuda = torch.backends.cuda
    return [
        list(map(_REQUIRES_GRAD, (inputs.hidden, *snapshot.tensors))),
        (inputs.hidden.dtype, inputs.cos.dtype, autocast_dtype(inputs.hidden.device), layers[0].gradient_checkpointing),
        (env.read(env.BACKEND), env.read(env.EXACT)),
        (cuda.matmul.fp32_precision, torch.are_deterministic_algorithms_enabled()),
        (cuda.cudnn_sdp_enabled(), cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()),
    ]


def _is_captured(device: torch.device) -> bool:
    """Whether the caller is capturing a graph of its own, which freeing ours would spoil."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def spare_bytes(device: torch.device, graph_bytes: int) -> float:
    """What torch could still allocate on `device`, beside graphs that hold `graph_bytes`."""
    if device.type != "cuda":
        return float("inf")
    free, total = torch.cuda.mem_get_info(device)
    most = min(free + torch.cuda.memory_reserved(device), total * torch.cuda.get_per_process_memory_fraction(device))
    return most - torch.cuda.memory_allocated(device) - graph_bytes


def make_way() -> None:
    """Call it before a forward that takes no training graphs. It may count on the memory of any model's."""
    if _living and _lock.acquire(blocking=False):  # waiting could deadlock a caller inside `serialized`
        try:
            for graphs in list(_living):
                graphs.make_way()
        finally:
            _lock.release()


def existing_graphs(backbone: nn.Module | TextBackbone) -> TrainingGraphs | None:
    """None before the model's first training step."""
    return vars(backbone).get(TRAINING_ATTRIBUTE)


def run_graphed(
    backbone: TextBackbone, hidden: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None, metadata: BatchMetadata
) -> Tensor | None:
    """The output of the decoder layers in a training step, or None if the caller has to run them."""
    offsets = None if metadata.sequences is None else metadata.sequences.cu_seqlens
    with _lock:
        graphs = vars(backbone)[TRAINING_ATTRIBUTE] = existing_graphs(backbone) or TrainingGraphs()
        return graphs.run(backbone, LayerInputs(hidden, cos, sin, offsets), mask, metadata)
