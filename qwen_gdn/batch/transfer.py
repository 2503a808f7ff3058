"""Reads a small input on the host without waiting for the layers that were queued in the meantime."""

from collections.abc import Callable

import torch
from torch import Tensor

from qwen_gdn.compat.hooks import is_eager


def fetch(tensor: Tensor) -> Callable[[], Tensor] | None:
    """Starts a copy to the host; the result waits for it alone. None off a GPU, and where a call is being recorded."""
    if not is_eager() or type(tensor) is not Tensor or not tensor.is_cuda or torch.cuda.is_current_stream_capturing():
        return None
    copy = tensor.to("cpu", non_blocking=True)
    arrival = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> Tensor:
        arrival.synchronize()
        return copy

    return wait
