"""Captures work as a CUDA graph and replays it, safely among threads and streams."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

from qwen_gdn.compat.torch import current_stream

_lock = threading.RLock()
_last_streams: dict[torch.device, torch.cuda.Stream] = {}
_capture_streams: dict[torch.device, tuple[torch.cuda.Stream, torch.cuda.MemPool]] = {}
_rng_threads: list[int] = []  # the threads inside `using_rng`


@contextlib.contextmanager
def serialized(device: torch.device) -> Iterator[None]:
    """Work that is queued inside runs after all that was queued in earlier such blocks, on whichever stream.

    Graphs share their scratch memory, so two may never run at once.
    """
    with _lock:
        if device.type == "cuda":
            last = _last_streams.get(device)
            if last is None or last.cuda_stream != current_stream(device.index):
                _last_streams[device] = torch.cuda.current_stream(device)
                _last_streams[device].wait_stream(last or _last_streams[device])
        yield


@contextlib.contextmanager
def using_rng() -> Iterator[None]:
    """For code that draws random numbers outside `serialized`, which torch refuses during another's capture."""
    with _lock:
        _rng_threads.append(threading.get_ident())
    try:
        yield
    finally:
        _rng_threads.remove(threading.get_ident())


def may_capture() -> bool:
    """Whether no other thread is inside `using_rng`. Call it inside `serialized`."""
    return set(_rng_threads) <= {threading.get_ident()}


@contextlib.contextmanager
def persistent_buffers() -> Iterator[None]:
    """For buffers that outlive a call: those made in inference mode could not be written outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype of the autocast that is on for `device`, or None."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def autocast_to(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    """Autocast, or none, without its cache of converted weights: a graph would go on reading those after an update."""
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


class GraphMemory:
    """The memory that a model's graphs share for their intermediate results, on each device."""

    def __init__(self) -> None:
        self.first_graphs: dict[torch.device, torch.cuda.CUDAGraph] = {}  # each opened its pool, and keeps it open

    def nbytes(self) -> int:
        pools = [graph.pool() for graph in self.first_graphs.values()]
        return sum(segment["total_size"] for pool in pools for segment in torch.cuda.memory_snapshot(pool))


class CapturedGraph:
    """One graph. Its work reads and writes only tensors that outlive it, and is run inside `serialized`."""

    def __init__(self, device: torch.device, memory: GraphMemory, autocast: torch.dtype | None) -> None:
        self.device, self._memory, self._autocast = device, memory, autocast
        self.graph: torch.cuda.CUDAGraph | None = None

    def run(self, work: Callable[[], None]) -> None:
        """The first run is a plain call, which also compiles and loads all that the capture needs."""
        if self.graph is not None:
            self.graph.replay()
            return
        with persistent_buffers(), autocast_to(self.device, self._autocast):
            work()
            if self.device.type == "cuda" and may_capture():
                self._capture(work)

    def record(self, work: Callable[[], None]) -> None:
        """Captures `work` without running it, for a caller who has loaded all that it needs. Off a GPU, it runs."""
        with persistent_buffers(), autocast_to(self.device, self._autocast):
            if self.device.type == "cuda":
                self._capture(work)
            else:
                work()

    def _capture(self, work: Callable[[], None]) -> None:
        # Not torch.cuda.graph, which collects garbage and empties the allocator's cache: longer than many tokens.
        graph, first, collects = torch.cuda.CUDAGraph(), self._memory.first_graphs.get(self.device), gc.isenabled()
        gc.disable()  # freeing another graph would spoil the capture
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(_capture_stream(self.device)):
                graph.capture_begin(None if first is None else first.pool(), capture_error_mode="relaxed")
                try:
                    work()
                finally:
                    graph.capture_end()
        finally:
            if collects:
                gc.enable()
        self.graph = graph
        self._memory.first_graphs.setdefault(self.device, graph)


def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """The one stream that all models capture on, with its cuBLAS workspaces allocated.

    torch keeps a workspace for each stream and thread, and graphs hold its address. In a model's own graph memory it
    would outlive the model, and in ordinary memory it could be freed under a graph, so it gets a pool of its own.
    """
    if device not in _capture_streams:
        _capture_streams[device] = torch.cuda.Stream(device), torch.cuda.MemPool()
    stream, pool = _capture_streams[device]
    with torch.cuda.stream(stream):
        matrix = torch.empty((16, 16), dtype=torch.float16, device=device)
        bias = matrix[0]
        with torch.cuda.use_mem_pool(pool, device), autocast_to(device, None):
            F.linear(matrix, matrix)
            F.linear(matrix, matrix, bias)  # cuBLASLt may have a workspace of its own
    stream.synchronize()
    return stream
