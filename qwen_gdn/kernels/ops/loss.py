"""The output head and the cross-entropy of its logits, as one op."""

import math

import torch
from torch import Tensor

from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.autograd.loss import linear_cross_entropy
from qwen_gdn.kernels.ops.checks import INTEGERS, check, check_float

_REDUCTIONS = ("mean", "sum", "none")


def fused_linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    backend: str | None = None,
    labels_cpu: Tensor | None = None,
) -> Tensor:
    """`cross_entropy(hidden @ weight.T, labels)`, with at most 2 GiB of logits at a time.

    The logits are rounded to the dtype of `hidden`, or to autocast's, as a linear layer's are. The softmax and the
    sums are in fp32. The labels are read on the host, so that ignored tokens cost nothing. A backward with
    `create_graph=True` holds the whole logits.

    Args:
        hidden: [..., D].
        weight: [vocabulary, D], in the dtype of `hidden` unless autocast is on. A frozen one costs no gradient.
        labels: [...], int32 or int64: the class that each row of `hidden` should predict. Nothing is shifted.
        ignore_index: the label of rows that do not count.
        reduction: "mean" over the rows that count (NaN, with zero gradients, if there is none), "sum" or "none".
        backend: the backend to use, which raises if it cannot run the call. None chooses the fastest.
        labels_cpu: a copy of `labels` on the host, which avoids a host synchronization.

    Returns:
        The loss in fp32 (fp64 for fp64): a scalar, or with "none" one for each label.
    """
    check_float("hidden", hidden, "[..., D]", None)
    check_float("weight", weight, "[vocabulary, D]", 2)
    device, size = hidden.device, hidden.shape[-1]
    check("weight", weight, "[vocabulary, D]", (weight.shape[0], size), device)
    check("labels", labels, "hidden's without the last axis", hidden.shape[:-1], device, INTEGERS)
    if labels_cpu is not None:
        check("labels_cpu", labels_cpu, "like labels", labels.shape, torch.device("cpu"), INTEGERS)
        labels_cpu = labels_cpu.reshape(-1)
    if 0 in weight.shape:
        raise ValueError(f"weight has shape {list(weight.shape)}, but neither axis may be empty.")
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction is {reduction!r}, but must be one of {', '.join(_REDUCTIONS)}.")
    if isinstance(ignore_index, bool) or not isinstance(ignore_index, int):
        raise ValueError(f"ignore_index is {ignore_index!r}, but must be an int.")
    dtype = matmul_dtype(hidden)
    if matmul_dtype(weight) != dtype:
        raise ValueError(f"weight has dtype {weight.dtype}, but must be cast to that of hidden, {hidden.dtype}.")

    backend = dispatch.choose(backend, "fused_linear_cross_entropy", device, dtype)
    rows, summed = hidden.reshape(-1, size), reduction != "none"
    loss = linear_cross_entropy(backend, rows, weight, labels.reshape(-1), labels_cpu, dtype, ignore_index, summed)
    if reduction != "mean":
        return loss if reduction == "sum" else loss.view(labels.shape)
    count = (labels != ignore_index).sum()
    return torch.where(count > 0, loss / count.clamp_min(1), math.nan)


def matmul_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a linear layer would read `tensor`."""
    kind = "cuda" if tensor.is_cuda else tensor.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(kind)
    return tensor.dtype
