"""The timers and memory meters. Without a GPU the timers measure the CPU, which serves for dry runs."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"

Call = Callable[[], object]


def seconds(call: Call) -> float:
    """The wall time of one call, until the device has finished it."""
    if ON_GPU:
        torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def eager_ms(call: Call, calls: int = 10, rounds: int = 5) -> float:
    """The time of a call among back-to-back ones, host included: the median round, after one call to warm up."""
    call()

    def burst() -> None:
        for _ in range(calls):
            call()

    return statistics.median(seconds(burst) for _ in range(rounds)) / calls * 1e3


def kernel_times(call: Call, calls: int = 10) -> dict[str, dict[str, float]]:
    """Each kernel's launches and device time per call, in order of first launch. The L2 cache is not flushed."""
    for _ in range(2):
        seconds(call)
    with profile(activities=[ProfilerActivity.CUDA if ON_GPU else ProfilerActivity.CPU]) as trace:
        for _ in range(calls):
            call()
        if ON_GPU:
            torch.cuda.synchronize()
    spans = defaultdict(list)
    for event in trace.events() or []:
        if event.device_type.name == "CUDA" if ON_GPU else event.cpu_parent is None:
            spans[event.name].append(event.time_range.elapsed_us() / 1e3)
    if not spans:
        raise RuntimeError("The profiler recorded no kernel. Is another profiler attached to this process?")
    return {name: {"launches": len(times) / calls, "ms": sum(times) / calls} for name, times in spans.items()}


def copy_bandwidth() -> float:
    """Bytes read plus bytes written per millisecond in a large copy."""
    source = torch.randn(2**28 if ON_GPU else 2**20, device=DEVICE)
    target = torch.empty_like(source)
    return 2 * source.nbytes / eager_ms(lambda: target.copy_(source))


def peak_bytes(call: Call) -> int:
    """The most GPU memory that a call holds at once, beyond what was allocated before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    seconds(call)
    return torch.cuda.max_memory_allocated() - before


def saved_bytes(call: Call) -> int:
    """The size of the distinct storages that autograd saves during a call, the inputs' included."""
    storages: dict[int, Any] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        storages[storage.data_ptr()] = storage  # held, so that no address is used twice
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        call()
    return sum(storage.nbytes() for storage in storages.values())


def relative_error(got: torch.Tensor, want: torch.Tensor) -> float:
    """The relative L2 error; infinite if anything is not finite."""
    if got.shape != want.shape:
        raise ValueError(f"Expected a result of shape {tuple(want.shape)}, but got {tuple(got.shape)}.")
    error = (got.detach().double() - want.detach()).norm() / want.detach().double().norm()
    return error.item() if error.isfinite() else float("inf")
