"""Writes zeros to the padding rows of a packed batch: those before `cu_seqlens[0]` and from `cu_seqlens[-1]` on.

The other kernels visit only the tokens of sequences. This one writes only the padding rows, so for a batch without
padding it costs one launch of a kernel that reads two integers.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.triton.runtime import is_tracing, launch
from qwen_gdn.kernels.triton.sequences import SIZES, Sequences, token_range

_MOST_TENSORS = 5
_ROWS_PER_PROGRAM, _MOST_PROGRAMS = 64, 256
BLOCK = tl.constexpr(1024)

_compiled: set[tuple[object, ...]] = set()


@triton.jit
def zero_row(tensor, row, WIDTH: tl.constexpr):
    """`tensor` may be None."""
    if tensor is not None:
        for first in range(0, WIDTH, BLOCK):
            columns = first + tl.arange(0, BLOCK)
            zeros = tl.zeros((BLOCK,), tl.float32).to(tensor.dtype.element_ty)
            tl.store(tensor + row * WIDTH + columns, zeros, mask=columns < WIDTH)


@triton.jit(do_not_specialize=SIZES)
def _zero_padding(
    t0, t1, t2, t3, t4, cu, sequences, tokens, length,
    W0: tl.constexpr, W1: tl.constexpr, W2: tl.constexpr, W3: tl.constexpr, W4: tl.constexpr,
):  # fmt: skip
    start, end = token_range(cu, sequences, tokens, length)
    for i in range(tl.program_id(0), tokens - (end - start), tl.num_programs(0)):
        row = tl.where(i < start, i, i + (end - start)).to(tl.int64)
        zero_row(t0, row, W0)
        zero_row(t1, row, W1)
        zero_row(t2, row, W2)
        zero_row(t3, row, W3)
        zero_row(t4, row, W4)


def zero_padding_(sequences: Sequences, *tensors: Tensor) -> None:
    """Zeroes the padding rows of up to five contiguous [B, T, ...] tensors."""
    widths = [math.prod(map(int, tensor.shape[2:])) for tensor in tensors]
    if not is_tracing():
        variant = tensors[0].device, *widths, *(tensor.dtype for tensor in tensors)
        if sequences.length >= 0 and variant in _compiled:
            return  # A dense batch has no padding. The first one launches anyway, so that no later call compiles.
        _compiled.add(variant)
    unused = _MOST_TENSORS - len(tensors)
    launch(
        _zero_padding, torch.sym_min(sequences.tokens // _ROWS_PER_PROGRAM + 1, _MOST_PROGRAMS),
        *tensors, *[None] * unused, *sequences, **{f"W{i}": width for i, width in enumerate(widths + [0] * unused)},
    )  # fmt: skip
