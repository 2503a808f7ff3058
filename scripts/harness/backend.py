"""Finds out which backend a call really runs on."""

import warnings
from collections import Counter
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from harness.measure import DEVICE, ON_GPU, Call


def forbid_fallback() -> None:
    """Makes it an error that an op takes a slower backend than expected."""
    warnings.filterwarnings("error", message="qwen_gdn runs")


def forbid_slow_paths() -> None:
    """Makes it an error that generation leaves the graphs or the fused decode step."""
    from qwen_gdn.generation.fallback import SlowPathWarning

    warnings.simplefilter("error", SlowPathWarning)


def require_training_graphs(model: torch.nn.Module) -> None:
    """Makes it an error that the last training step of `model` ran layer by layer."""
    from qwen_gdn.training.graphs import existing_graphs

    graphs = next(filter(None, map(existing_graphs, model.modules())))
    if graphs.fallback is not None:
        raise RuntimeError(f"The training step took no CUDA graphs: {graphs.fallback}")


def fill_kernel_cache() -> None:
    """Inference does not wait for TileLang, so on an empty cache it would be timed on Triton."""
    from qwen_gdn.kernels import dispatch

    dispatch.choose(None, "gated_delta_mixer", DEVICE, torch.bfloat16, 128, 128, training=True)


class _KernelCalls(TorchDispatchMode):
    """Counts calls of `torch.ops.qwen_gdn.*`, whose first argument names the backend."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[tuple[str, str]] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "qwen_gdn":
            self.counts[args[0], func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


def observe_backend(call: Call) -> str:
    """Runs `call` and names its backend, with the calls of each kernel op. On a GPU, the mixer must be among them."""
    with _KernelCalls() as calls:
        call()
    if ON_GPU and not any(op.startswith("mixer") for _, op in calls.counts):
        raise SystemExit("No Gated DeltaNet layer ran on the fused kernels; see qwen_gdn.describe().")
    if not calls.counts:
        return "reference"  # plain PyTorch, with no op of its own
    backends = " and ".join(sorted({backend for backend, _ in calls.counts}))
    return f"{backends} ({', '.join(f'{count} {op}' for (_, op), count in calls.counts.items())})"
