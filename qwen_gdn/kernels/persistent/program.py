"""Lists the phases of a launch, and launches it. `cuda/program.cuh` has the same two structures."""

import enum
import itertools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qwen_gdn.compat.torch import current_stream
from qwen_gdn.kernels.descriptors import RowMetadata
from qwen_gdn.kernels.launch import gpu_info
from qwen_gdn.kernels.native import driver
from qwen_gdn.kernels.persistent import build
from qwen_gdn.kernels.persistent.build import GROUP, MOST_PHASES, Sizes

MOST_ROWS = 8

_HEADING, _PHASE = struct.Struct("3Q 2i"), struct.Struct("6i f i 10Q")
_LAYER_PHASES = 5


class _Kind(enum.IntEnum):
    PROJECT, ADVANCE, OUTPUT, GATE, DOWN = range(5)


class Exchange:
    """The memory in which the phases of a step pass on their outputs. Each has a place of its own."""

    def __init__(self, sizes: Sizes, layers: int, residual: Tensor) -> None:
        words = len(residual) * (sizes.most_projected + sizes.mixed // 2 + sizes.inner // 2 + 2 * sizes.hidden)
        self._words, self._used = residual.new_empty(layers * words, dtype=torch.int32), 0

    def take(self, size: int) -> Tensor:
        """A place of `size` bytes."""
        self._used += size // 4
        return self._words.narrow(0, self._used - size // 4, size // 4)

    def clear(self) -> None:
        """Frees every place, and marks each word as unwritten. A step must start with this.

        The fill is an ordinary launch, so all earlier work is complete for every kernel that follows it.
        """
        self._used = 0
        self._words.fill_(-1)


class _Phase(NamedTuple):
    kind: _Kind
    weights: Sequence[Tensor]  # the matrices; or A_log and dt_bias
    x: Tensor
    out: Tensor
    gains: Tensor | None = None  # the weight of a norm
    eps: float = 0.0
    taps: Tensor | None = None
    states: Tensor | None = None  # of the convolution, or the recurrent ones

    def pack(self, polls: bool, result: Tensor | None) -> bytes:
        sizes = [len(weight) // GROUP for weight in self.weights[: 4 if self.kind is _Kind.PROJECT else 1]]
        ends, weights = itertools.accumulate([*sizes, 0, 0, 0][:4]), [*self.weights, None, None, None][:4]
        wide = sum((x is not None and x.dtype == torch.float32) << i for i, x in enumerate([*weights[:2], self.gains]))
        tensors = *weights, self.x, self.gains, self.taps, self.states, self.out, result
        return _PHASE.pack(
            self.kind, polls, *ends, self.eps, wide, *(0 if x is None else x.data_ptr() for x in tensors)
        )


class Program:
    """The phases of one launch, which adds to the fp32 `residual` [rows, H]. It reads every tensor in place."""

    def __init__(self, sizes: Sizes, exchange: Exchange, residual: Tensor, metadata: RowMetadata) -> None:
        self._sizes, self._exchange, self._residual, self._metadata = sizes, exchange, residual, metadata
        self._phases: list[_Phase] = []
        self._results: dict[str, tuple[int, Tensor]] = {}  # which phases also write to the caller's tensors

    @property
    def is_full(self) -> bool:
        """Whether another layer might not fit."""
        return len(self._phases) + _LAYER_PHASES > MOST_PHASES

    def gated_delta_net(
        self, norm: tuple[Tensor, float], inputs: Sequence[Tensor], taps: Tensor, conv: Tensor, A_log: Tensor,
        dt_bias: Tensor, states: Tensor, gated_norm: tuple[Tensor, float], output: Tensor,
    ) -> None:  # fmt: skip
        """Adds a mixer with its norm and projections. `inputs` are the matrices of x, z, a and b."""
        self._project(norm, inputs, taps, conv)
        x, out = self._phases[-1].out, self._take(2 * output.shape[1])
        self._phases.append(_Phase(_Kind.ADVANCE, (A_log, dt_bias), x, out, *gated_norm, states=states))
        self._add_to_residual(_Kind.OUTPUT, out, output)

    def before_attention(self, norm: tuple[Tensor, float], inputs: Sequence[Tensor], projected: Tensor) -> None:
        """Ends with a norm and the projections that fill the fp32 `projected`."""
        self._results["projected"] = len(self._phases), projected
        self._project(norm, inputs, None, None)

    def after_attention(self, attended: Tensor, output: Tensor) -> None:
        """Starts with the output projection."""
        self._add_to_residual(_Kind.OUTPUT, attended, output)

    def mlp(self, norm: tuple[Tensor, float], gate: Tensor, up: Tensor, down: Tensor) -> None:
        """Adds an MLP with its norm."""
        gated = self._take(2 * len(gate))
        self._phases.append(_Phase(_Kind.GATE, (gate, up), self._stream, gated, *norm))
        self._add_to_residual(_Kind.DOWN, gated, down)

    def launch(self) -> None:
        """Its blocks wait for each other, so the launch is cooperative: they all run at once, or the driver refuses."""
        residual, results = self._residual, dict(self._results.values())
        pointers = (tensor.data_ptr() for tensor in (self._metadata.slots, self._metadata.active, residual))
        phases = b"".join(phase.pack(index > 0, results.get(index)) for index, phase in enumerate(self._phases))
        heading = _HEADING.pack(*pointers, len(residual), len(self._phases))
        parameter = heading + phases.ljust(MOST_PHASES * _PHASE.size, b"\0")
        index, blocks = residual.get_device(), gpu_info(residual.device).processors
        sizes = blocks, build.THREADS, build.SHARED_BYTES
        function = build.function(self._sizes, blocks, index)
        driver.launch_cooperative(index, function, *sizes, current_stream(index), parameter)

    @property
    def _stream(self) -> Tensor:
        """The residual stream as the last phase left it."""
        return self._phases[-1].out if self._phases else self._residual

    def _take(self, row_bytes: int) -> Tensor:
        return self._exchange.take(len(self._residual) * row_bytes)

    def _project(
        self, norm: tuple[Tensor, float], inputs: Sequence[Tensor], taps: Tensor | None, conv: Tensor | None
    ) -> None:
        out = self._take(4 * sum(map(len, inputs)))
        self._phases.append(_Phase(_Kind.PROJECT, inputs, self._stream, out, *norm, taps, conv))

    def _add_to_residual(self, kind: _Kind, x: Tensor, weight: Tensor) -> None:
        self._results["residual"] = len(self._phases), self._residual
        self._phases.append(_Phase(kind, (weight,), x, self._take(4 * len(weight))))
