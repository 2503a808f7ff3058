"""Reads a small input on the host without waiting for the layers that were queued in the meantime."""

from collections.abc import Callable

import torch
from torch import Tensor

from qwen_gdn.compat.modes import call_observer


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
