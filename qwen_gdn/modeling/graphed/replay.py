"""Captures work as a CUDA graph and replays it, safely among threads and streams."""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

_lock = threading.RLock()
_last_streams: dict[torch.device, Any] = {}
_drawing: list[int] = []  # the threads inside `drawing`


@contextlib.contextmanager
def in_turn(device: torch.device) -> Iterator[None]:
    """Work that is queued inside runs after all that was queued in earlier turns, on whichever stream.

    Graphs share their scratch memory, so two may never run at once.
    """
    with _lock, contextlib.ExitStack() as stack:
        if device.type == "cuda":
            if device.index != torch.cuda.current_device():
                stack.enter_context(torch.cuda.device(device))
            stream = torch._C._cuda_getCurrentRawStream(device.index)
            last = _last_streams.get(device)
            if last is None or last.cuda_stream != stream:
                _last_streams[device] = torch.cuda.current_stream()
                _last_streams[device].wait_stream(last or _last_streams[device])
        yield


@contextlib.contextmanager
def drawing() -> Iterator[None]:
    """For code that draws random numbers out of turn, which torch refuses while another thread captures."""
    with _lock:
        _drawing.append(threading.get_ident())
    try:
        yield
    finally:
        _drawing.remove(threading.get_ident())


@contextlib.contextmanager
def lasting() -> Iterator[None]:
    """For buffers that outlive a call: those made in inference mode could not be written outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


@functools.cache
def _capture_stream(device: int) -> Any:
    return torch.cuda.Stream(device)  # one for all, as cuBLAS keeps a workspace for each stream


class Scratch:
    """The memory that a model's graphs share for their intermediate results."""

    first: Any = None  # the graph that opened it, and keeps it open


class Replay:
    """One graph. Its work reads and writes only tensors that outlive it, and is run in a turn."""

    def __init__(self, device: torch.device, scratch: Scratch) -> None:
        self.device, self.scratch = device, scratch
        self.graph: Any = None

    def run(self, work: Callable[[], None]) -> None:
        """The first run is a plain call, which also compiles and loads all that the capture needs."""
        if self.graph is not None:
            self.graph.replay()
            return
        work()
        if self.device.type == "cuda" and set(_drawing) <= {threading.get_ident()}:
            self.graph = self._capture(work)
            self.scratch.first = self.scratch.first or self.graph

    def _capture(self, work: Callable[[], None]) -> Any:
        # Not torch.cuda.graph, which collects garbage and empties the allocator's cache: longer than many tokens.
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # freeing another graph would spoil the capture
        try:
            with lasting(), torch.cuda.stream(_capture_stream(self.device.index)):
                graph.capture_begin(self.scratch.first and self.scratch.first.pool(), capture_error_mode="relaxed")
                try:
                    work()
                finally:
                    graph.capture_end()
        finally:
            if collects:
                gc.enable()
        return graph
