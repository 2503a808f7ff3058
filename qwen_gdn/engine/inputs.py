"""Carries a step's small input tensors to the device in one copy that the host never waits for."""

import contextlib
import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 16  # Triton compiles another variant for a pointer that is less aligned
_DTYPES = {torch.bool: np.bool_, torch.int32: np.int32, torch.int64: np.int64}


class StepInputs:
    """Named tensors at fixed addresses in one device buffer."""

    def __init__(self, device: torch.device, fields: Mapping[str, tuple[torch.dtype, tuple[int, ...]]]) -> None:
        self._fields, self._spans, size = fields, dict[str, slice](), 0
        for name, (dtype, shape) in fields.items():
            self._spans[name] = slice(size, size + dtype.itemsize * math.prod(shape))
            size = -(-self._spans[name].stop // _ALIGNMENT) * _ALIGNMENT
        self._buffer = torch.zeros(size, dtype=torch.uint8, device=device)
        self._tensors = {
            name: self._buffer[self._spans[name]].view(x).view(shape) for name, (x, shape) in fields.items()
        }

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    @contextlib.contextmanager
    def filling(self) -> Iterator[dict[str, np.ndarray]]:
        """Yields arrays of zeros, and then queues their copy. torch reuses the pinned memory only after that copy."""
        host = torch.empty(len(self._buffer), dtype=torch.uint8, device="cpu", pin_memory=self._buffer.is_cuda)
        array = host.numpy()
        array.fill(0)
        yield {
            name: array[self._spans[name]].view(_DTYPES[x]).reshape(shape) for name, (x, shape) in self._fields.items()
        }
        self._buffer.copy_(host, non_blocking=True)
