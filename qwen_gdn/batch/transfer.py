"""Moves small tensors between the host and the device without waiting for the work that is queued."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from qwen_gdn.compat.modes import call_observer


def upload(target: Tensor, values: np.ndarray) -> None:
    """Queues a copy of `values` into `target`."""
    host = torch.from_numpy(values)
    target.copy_(host.pin_memory() if target.is_cuda else host, non_blocking=True)


def fetch(tensor: Tensor) -> Callable[[], Tensor] | None:
    """Starts a copy to the host; the result waits for it alone. None off a GPU, and where a call is being recorded."""
    if call_observer(device=tensor.device) or type(tensor) is not Tensor or not tensor.is_cuda:
        return None
    copy = tensor.to("cpu", non_blocking=True)
    arrival = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> Tensor:
        arrival.synchronize()
        return copy

    return wait


class HostCopy:
    """Copies one device buffer to the host again and again, on a side stream, so that later work never waits for it."""

    def __init__(self, source: Tensor) -> None:
        self._source, self._copy = source, torch.empty_like(source, device="cpu", pin_memory=source.is_cuda)
        self._events = (torch.cuda.Event(), torch.cuda.Event()) if source.is_cuda else None

    def start(self) -> None:
        """Copies the buffer as the work queued so far leaves it. Queue no write to it before `wait` returns."""
        if self._events is None:
            self._copy.copy_(self._source)
            return
        (written, copied), stream = self._events, _copy_stream(self._source.device)
        written.record(torch.cuda.current_stream(self._source.device))
        stream.wait_event(written)
        with torch.cuda.stream(stream):
            self._copy.copy_(self._source, non_blocking=True)
        copied.record(stream)

    def wait(self) -> Tensor:
        """The copy, which the next `start` overwrites."""
        if self._events is not None:
            self._events[1].synchronize()
        return self._copy


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)  # torch's streams of this priority never include the capture stream
