"""Captures work as a CUDA graph and replays it, safely among threads and streams."""

import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

_lock = threading.RLock()
_last_streams: dict[torch.device, Any] = {}
_drawing: list[int] = []  # the threads inside `drawing`
_capture_streams: weakref.WeakKeyDictionary["Scratch", Any] = weakref.WeakKeyDictionary()
_TORCH_STREAMS = 32  # torch hands out this many for each priority, in rotation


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


class Scratch:
    """The memory that a model's graphs share for their intermediate results."""

    first: Any = None  # the graph that opened it, and keeps it open

    def stream(self, device: torch.device) -> Any:
        """The stream to capture on. Its cuBLAS workspace lies in this memory, so no other model may share it."""
        if self not in _capture_streams:
            taken = set(_capture_streams.values())
            streams = (torch.cuda.Stream(device, priority) for priority in (0, -1) for _ in range(_TORCH_STREAMS))
            if (free := next((stream for stream in streams if stream not in taken), None)) is None:
                raise RuntimeError(f"{len(taken)} models hold CUDA graphs. Call qwen_gdn.release_memory on idle ones.")
            _capture_streams[self] = free
        return _capture_streams[self]


class CapturedGraph:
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
            with lasting(), torch.cuda.stream(self.scratch.stream(self.device)):
                graph.capture_begin(self.scratch.first and self.scratch.first.pool(), capture_error_mode="relaxed")
                try:
                    work()
                finally:
                    graph.capture_end()
        finally:
            if collects:
                gc.enable()
        return graph
