"""The cross-entropy of a block of logits."""

import torch
from torch import Tensor

from qwen_gdn.kernels.reference.maths import working_dtype

_ELEMENTS = 2**25  # widened at a time


def softmax_loss(logits: Tensor, labels: Tensor, dlosses: Tensor | None) -> Tensor:
    """`softmax_loss` of `spec`."""
    step, losses = max(_ELEMENTS // logits.shape[1], 1), []
    for first in range(0, len(logits), step):
        rows, label = logits[first : first + step], labels[first : first + step, None]
        logs = torch.log_softmax(rows, 1, dtype=working_dtype(logits))
        picked = logs.gather(1, label)
        losses.append(-picked.squeeze(1))
        if dlosses is not None:
            torch.mul(logs.exp_().scatter_(1, label, picked.expm1()), dlosses[first : first + step, None], out=rows)
    return torch.cat(losses)
