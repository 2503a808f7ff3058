"""A few decoder layers as one autograd node, which replays one CUDA graph forward and another backward.

The graphs of all shapes share their memory, so it holds the activations of one forward pass at most. A backward pass
that finds its own overwritten first replays the forward graph, with the same inputs and the same random state. That
serves two forwards before one backward, `retain_graph=True` and gradient checkpointing alike.

Each node hands over its gradients as soon as it has them, so DDP reduces them while the earlier layers run, and the
graphs never hold the gradients of more than one node.
"""

import collections
import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from qwen_gdn.compat.torch import borrow, foreach_copy_, keeps_graph
from qwen_gdn.generation.cuda_graph import CapturedGraph, GraphMemory, autocast_dtype, persistent_buffers, serialized
from qwen_gdn.kernels.autograd.context import Context
from qwen_gdn.training.padding import LayerInputs

_SEGMENT_LAYERS = 4


class Workspace:
    """The memory that a model's training graphs share, for shapes of up to `tokens`."""

    def __init__(self, device: torch.device, tokens: int, autocast: torch.dtype | None) -> None:
        self.device, self.tokens, self.autocast, self.memory = device, tokens, autocast, GraphMemory()
        self._buffers: dict[tuple[str, int, torch.dtype], Tensor] = {}
        # The segments of one chain keep their activations side by side. For each depth, this says whose they now are.
        self.chain: object = None
        self.holders: dict[int, object] = {}

    def buffer(self, name: str, depth: int, like: Tensor) -> Tensor:
        """A tensor like `like` [B, T, ...], whose address is the same for every B and T."""
        if (key := (name, depth, like.dtype)) not in self._buffers:
            self._buffers[key] = like.new_zeros((self.tokens, *like.shape[2:]))
        return self._buffers[key][: like.shape[0] * like.shape[1]].view(like.shape)

    def overwrite(self, chain: object, depth: int) -> None:
        """Notes that a graph at `depth` of `chain` has run. It spares only the activations before it in its chain."""
        self.holders = {
            place: holder for place, holder in self.holders.items() if chain is self.chain and place < depth
        }
        self.chain = chain


class Segment:
    """The two graphs of some layers, for inputs like `example`. Making one captures the forward graph."""

    def __init__(
        self, layers: Sequence[nn.Module], example: LayerInputs, workspace: Workspace, chain: object, depth: int
    ) -> None:
        self._layers, self._workspace, self._chain, self._depth = layers, workspace, chain, depth
        hidden, cos, sin = (workspace.buffer(name, depth, getattr(example, name)) for name in ("hidden", "cos", "sin"))
        self._inputs = LayerInputs(hidden, cos, sin, None if example.cu_seqlens is None else example.cu_seqlens.clone())
        self._for_hidden = example.hidden.requires_grad
        self._forward_graph = CapturedGraph(workspace.device, workspace.memory, workspace.autocast)
        self._backward_graph = CapturedGraph(workspace.device, workspace.memory, None)
        self._recorded: list[Tensor] = []  # between the two passes: the output, then the leaves of its autograd graph
        self._output: Tensor
        self.parameters = _trained(layers)
        self._grads: list[Tensor | None] = [None] * (1 + len(self.parameters))  # that of the hidden states first
        self._forward_graph.record(self._forward)
        self._doutput = workspace.buffer("doutput", 0, self._output)
        self.example = example._replace(hidden=self._recorded[0])  # for the next segment

    def capture_backward(self) -> None:
        """Frees the activations for the graphs that are captured later, so those must not run while they matter."""
        if self._recorded[0].requires_grad:
            self._backward_graph.record(self._backward)
        self._recorded, self._output = [], borrow(self._output)
        self._grads = [None if grad is None else borrow(grad) for grad in self._grads]
        # DDP's `find_unused_parameters` takes every input of a node for used.
        self.parameters = [x for x, grad in zip(self.parameters, self._grads[1:], strict=True) if grad is not None]
        del self.example

    def _forward(self) -> None:
        hidden = self._inputs.hidden.detach().requires_grad_(self._for_hidden)
        self._recorded = _run_layers(self._layers, self._inputs._replace(hidden=hidden))
        self._output = self._recorded[0].detach()

    def _backward(self) -> None:
        self._grads = _differentiate(self._recorded, self._doutput)

    def replay_forward(self, inputs: LayerInputs, holder: object) -> Tensor:
        """The output, which the next replay of any graph may overwrite."""
        self._workspace.overwrite(self._chain, self._depth)
        for buffer, given in zip(self._inputs, inputs, strict=True):
            if buffer is not None and given is not None:
                buffer.copy_(given)
        self._forward_graph.run(self._forward)
        self._workspace.holders[self._depth] = holder
        return self._output

    def holds(self, holder: object) -> bool:
        """Whether the activations of the forward pass that `holder` stands for are still there."""
        return self._workspace.holders.get(self._depth) is holder

    def replay_backward(self, doutput: Tensor) -> list[Tensor | None]:
        """New tensors with the gradients of the hidden states and of `parameters`."""
        self._workspace.overwrite(self._chain, self._depth)
        self._doutput.copy_(doutput)
        self._backward_graph.run(self._backward)
        dhidden, *grads = self._grads
        copies = _copies([grad for grad in grads if grad is not None], [weight.dtype for weight in self.parameters])
        return [None if dhidden is None else dhidden.clone(), *copies]


def capture_segments(
    layers: Sequence[nn.Module], example: LayerInputs, workspace: Workspace, checkpointing: bool
) -> list[Segment]:
    """The segments of one shape. With `checkpointing`, each is one layer, and their activations share memory."""
    size, segments, chain = 1 if checkpointing else _SEGMENT_LAYERS, list[Segment](), object()
    workspace.overwrite(chain, 0)
    with persistent_buffers(), _forked_rng(workspace.device):
        for depth, start in enumerate(range(0, len(layers), size)):
            place = (object(), 0) if checkpointing else (chain, depth)
            segments.append(Segment(layers[start : start + size], example, workspace, *place))
            example = segments[-1].example
            if checkpointing:
                segments[-1].capture_backward()
        for segment in () if checkpointing else reversed(segments):
            segment.capture_backward()
    return segments


def warm_up(layers: Sequence[nn.Module], inputs: LayerInputs) -> None:
    """Runs each layer alone, so that its kernels are loaded and cuDNN has planned the shape before a capture."""
    with _forked_rng(inputs.hidden.device):
        for layer in layers:
            recorded = _run_layers([layer], inputs._replace(hidden=inputs.hidden.detach().requires_grad_()))
            with torch.autocast(inputs.hidden.device.type, enabled=False):
                _differentiate(recorded, recorded[0].detach())


def call_layers(layers: Sequence[nn.Module], inputs: LayerInputs) -> Tensor:
    hidden, metadata = inputs.hidden, inputs.metadata()
    for layer in layers:
        hidden = layer(hidden, position_embeddings=(inputs.cos, inputs.sin), attention_mask=None, metadata=metadata)
    return hidden


def run_segments(segments: Sequence[Segment], inputs: LayerInputs) -> Tensor:
    hidden, *shared = inputs
    for segment in segments:
        hidden = _Replay.apply(segment, hidden, *shared, *segment.parameters)
    return hidden


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, segment: Segment, hidden: Tensor, cos: Tensor, sin: Tensor, offsets: Tensor | None,
        *trained: Tensor,
    ) -> Tensor:  # fmt: skip
        ctx.save_for_backward(hidden, cos, sin, offsets, *trained)  # autograd then refuses weights that have changed
        with serialized(hidden.device):
            random_state = _generator(hidden.device).get_state()
            ctx.options = segment, random_state
            return segment.replay_forward(LayerInputs(hidden, cos, sin, offsets), random_state).clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, doutput: Tensor) -> tuple[Tensor | None, ...]:
        inputs, (segment, random_state) = LayerInputs(*ctx.saved_tensors[:4]), ctx.options
        if not keeps_graph():
            ctx.options = ()  # a loss that the caller keeps must not keep the graphs' memory
        with serialized(doutput.device):
            if not segment.holds(random_state):
                with _forked_rng(doutput.device):
                    _generator(doutput.device).set_state(random_state)
                    segment.replay_forward(inputs, random_state)
            dhidden, *grads = segment.replay_backward(doutput)
        return None, dhidden, None, None, None, *grads


def _trained(layers: Sequence[nn.Module]) -> list[nn.Parameter]:
    return [parameter for parameter in nn.ModuleList(layers).parameters() if parameter.requires_grad]


def _run_layers(layers: Sequence[nn.Module], inputs: LayerInputs) -> list[Tensor]:
    """The output, and then the leaves of its autograd graph: the hidden states and an alias of each trained weight."""
    with _aliased(layers) as aliases, torch.enable_grad():
        return [call_layers(layers, inputs), inputs.hidden, *aliases]


def _differentiate(recorded: Sequence[Tensor], doutput: Tensor) -> list[Tensor | None]:
    """The gradient of each leaf that `_run_layers` returned, or None."""
    output, hidden, *aliases = recorded
    leaves = [hidden, *aliases] if hidden.requires_grad else aliases
    # Autograd's own thread would allocate a cuBLAS workspace in the graphs' memory.
    with torch.autograd.set_multithreading_enabled(False):
        grads = torch.autograd.grad(output, leaves, doutput, allow_unused=True)
    return [*grads] if hidden.requires_grad else [None, *grads]


@contextlib.contextmanager
def _aliased(layers: Sequence[nn.Module]) -> Iterator[list[nn.Parameter]]:
    """Inside, the layers do no checkpointing, and hold stand-ins with the same values for the trained weights.

    Autograd would run the hooks of the real ones, and wait for their stream, which a capture does not allow. The
    weights that autocast would convert one by one are converted together, and their gradients stay in 16 bits.
    """
    trained, modules = _trained(layers), list(nn.ModuleList(layers).modules())
    values: dict[Tensor, Tensor] = {weight: weight.detach() for weight in trained}
    if trained and (dtype := autocast_dtype(trained[0].device)):
        linear = {module.weight for module in modules if type(module) is nn.Linear}
        wide = [weight for weight in trained if weight in linear and weight.dtype == torch.float32]
        values |= zip(wide, _copies([values[weight] for weight in wide], [dtype] * len(wide)), strict=True)
    aliases = {weight: nn.Parameter(value) for weight, value in values.items()}
    changes: list[tuple[nn.Module, str, object, object]] = [
        (module, name, parameter, aliases[parameter])
        for module in modules
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        if parameter in aliases
    ]
    changes += [(layer, "gradient_checkpointing", True, False) for layer in layers if layer.gradient_checkpointing]
    try:
        for module, name, _, inside in changes:
            setattr(module, name, inside)
        yield list(aliases.values())
    finally:
        for module, name, outside, _ in changes:
            setattr(module, name, outside)


def _copies(tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    """Contiguous copies in `dtypes`, made in a few launches for each kind of conversion.

    Strided tensors are copied apart, since one of them makes torch launch a kernel for every tensor of its list.
    """
    copies: list[Tensor] = []
    kinds = collections.defaultdict[tuple[torch.dtype, torch.dtype, bool], list[int]](list)
    for place, (tensor, dtype) in enumerate(zip(tensors, dtypes, strict=True)):
        copies.append(torch.empty_like(tensor, dtype=dtype, memory_format=torch.contiguous_format))
        kinds[tensor.dtype, dtype, tensor.is_contiguous()].append(place)
    for places in kinds.values():
        foreach_copy_([copies[place] for place in places], [tensors[place] for place in places])
    return copies


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def _forked_rng(device: torch.device) -> contextlib.AbstractContextManager[None]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])
