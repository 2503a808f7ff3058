"""Launches the kernel of `cuda/padding.cu`."""

import math

import torch
from torch import Tensor

from qwen_gdn.kernels.sm70.operands import Sequences
from qwen_gdn.kernels.sm70.runtime import cdiv, launch

_MOST_TENSORS = 5
_ROWS_PER_BLOCK, _MOST_BLOCKS = 64, 256


def zero_padding_(sequences: Sequences, *tensors: Tensor) -> None:
    """Zeroes the rows outside all sequences in up to five contiguous [B, T, ...] tensors.

    The first tensor has the op's dtype.
    """
    if sequences.cu is None:
        return
    words = [field for x in tensors for field in (x, math.prod(x.shape[2:]) * x.element_size() // 2)]
    unused = [None, 0] * (_MOST_TENSORS - len(tensors))
    blocks = torch.sym_min(cdiv(sequences.tokens, _ROWS_PER_BLOCK), _MOST_BLOCKS)
    launch("zero_padding", tensors[0], blocks, 256, *sequences, *words, *unused)
