"""Argument checks that the ops share.

They run before every launch, so a check that passes formats no text and calls no tensor op.
"""

from typing import NoReturn

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INTEGERS = (torch.int32, torch.int64)


def check_float(name: str, tensor: Tensor, layout: str, rank: int | None) -> None:
    """Checks a floating-point tensor from which the op takes its sizes. A rank of None allows any rank but 0."""
    if not isinstance(tensor, Tensor):
        _not_a_tensor(name, tensor, layout)
    if tensor.ndim != rank if rank else tensor.ndim == 0:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be {layout}.")
    if tensor.dtype not in FLOATS:
        _wrong_dtype(name, tensor, FLOATS)


def check(
    name: str,
    tensor: Tensor,
    layout: str,
    shape: tuple[int, ...],
    device: torch.device,
    dtypes: tuple[torch.dtype, ...] = FLOATS,
) -> None:
    """Checks a tensor whose shape follows from the other arguments."""
    if not isinstance(tensor, Tensor):
        _not_a_tensor(name, tensor, layout)
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be {layout}, here {list(shape)}.")
    if tensor.dtype not in dtypes:
        _wrong_dtype(name, tensor, dtypes)
    if tensor.device != device:
        _wrong_device(name, tensor, device)


def check_count(name: str, count: int) -> None:
    """Checks an argument that must be a positive integer."""
    if isinstance(count, bool) or not isinstance(count, int) or count < 1:
        raise ValueError(f"{name} is {count!r}, but must be a positive int.")


def check_eps(eps: float) -> None:
    """Checks the constant under a norm's square root."""
    if not isinstance(eps, (int, float)) or not eps >= 0:
        raise ValueError(f"eps is {eps!r}, but must be a number that is not negative.")


def checked_scale(scale: float | None, key_dim: int) -> float:
    """Returns the factor of q."""
    if scale is None:
        return key_dim**-0.5
    if isinstance(scale, bool) or not isinstance(scale, (int, float)):
        raise ValueError(f"scale is a {type(scale).__name__}, but must be a Python number, or None for K ** -0.5.")
    return float(scale)


def checked_sequences(
    cu_seqlens: Tensor | None, batch: Tensor, cu_seqlens_cpu: Tensor | None = None
) -> tuple[Tensor | None, int]:
    """`cu_seqlens` on the device of the [B, T, ...] tensor `batch`, and the number of sequences.

    Values are checked only if they are on the host. Under torch.compile they are unknown, and are not checked.
    """
    rows, tokens = batch.shape[:2]
    if cu_seqlens is None:
        if cu_seqlens_cpu is not None:
            raise ValueError("cu_seqlens_cpu is given without cu_seqlens, of which it is the host copy. Pass both.")
        return None, rows
    if not isinstance(cu_seqlens, Tensor):
        _not_a_tensor("cu_seqlens", cu_seqlens, "[N + 1]")
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] < (2 if tokens > 0 else 1):
        raise ValueError(f"cu_seqlens has shape {list(cu_seqlens.shape)}, but must be [N + 1] for N sequences.")
    if cu_seqlens.dtype not in INTEGERS:
        _wrong_dtype("cu_seqlens", cu_seqlens, INTEGERS)
    if rows != 1:
        raise ValueError(f"cu_seqlens describes one packed row, but B is {rows}. Flatten the inputs to [1, B T, ...].")
    if cu_seqlens_cpu is not None:
        check("cu_seqlens_cpu", cu_seqlens_cpu, "like cu_seqlens", cu_seqlens.shape, torch.device("cpu"), INTEGERS)
        _check_boundaries("cu_seqlens_cpu", cu_seqlens_cpu, tokens)
    if cu_seqlens.is_cpu:
        _check_boundaries("cu_seqlens", cu_seqlens, tokens)
        if not batch.is_cpu:
            # The clone is not pinned, so the driver has read it on return and the caller may reuse the original.
            cu_seqlens = cu_seqlens.clone().to(batch.device, non_blocking=True)
    elif cu_seqlens.device != batch.device:
        _wrong_device("cu_seqlens", cu_seqlens, batch.device)
    return cu_seqlens, cu_seqlens.shape[0] - 1


def _check_boundaries(name: str, boundaries: Tensor, tokens: int) -> None:
    if torch.compiler.is_compiling():
        return
    values = boundaries.tolist()
    if values[0] < 0 or values[-1] > tokens:
        raise ValueError(f"{name} runs from {values[0]} to {values[-1]}, but must lie within 0 and T, here {tokens}.")
    if values != sorted(values):
        place = next(place for place in range(1, len(values)) if values[place] < values[place - 1])
        raise ValueError(
            f"{name} falls from {values[place - 1]} to {values[place]} at index {place}, "
            "but must be the running sum of the lengths."
        )


def _not_a_tensor(name: str, value: object, layout: str) -> NoReturn:
    raise ValueError(f"{name} is a {type(value).__name__}, but must be a tensor of shape {layout}.")


def _wrong_dtype(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...]) -> NoReturn:
    raise ValueError(f"{name} has dtype {tensor.dtype}, but must be cast to {' or '.join(map(str, dtypes))}.")


def _wrong_device(name: str, tensor: Tensor, device: torch.device) -> NoReturn:
    raise ValueError(f"{name} is on {tensor.device}, but must be on {device}. Move it with .to('{device}').")
