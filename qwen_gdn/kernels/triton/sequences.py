"""Finds sequences and their chunks on the device, with no table and no read-back.

Sequence n owns the slots from cu[n] // C + n up to those of the next one: at least one, and enough for its chunks of
C tokens. That is T // C + N slots in all, known on the host; a slot that holds no chunk has `count` <= 0. Dense
batches take the same compiled code, with `length` >= 0 in place of `cu`.

Boundaries are clamped to the tokens that exist, so that malformed ones give wrong numbers but never a stray access.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.triton.runtime import cdiv

# Kernels pass these names as `do_not_specialize`, so that no length compiles a new variant.
SIZES = ["cu", "sequences", "tokens", "length"]


class Sequences(NamedTuple):
    """The four arguments by which a kernel finds its tokens."""

    cu: Tensor
    sequences: int
    tokens: int
    length: int  # of each row of a dense batch; -1 for a packed batch

    def slots(self, chunk: int) -> int:
        """How many chunk slots there are."""
        if self.length < 0:
            return self.tokens // chunk + self.sequences
        return self.sequences * torch.sym_max(cdiv(self.length, chunk), 1)


def sequences_of(batch: Tensor, cu_seqlens: Tensor | None) -> Sequences:
    """The sequences in a [B, T, ...] tensor."""
    rows, length = batch.shape[:2]
    if cu_seqlens is None:
        return Sequences(batch.new_empty(1, dtype=torch.int32), rows, rows * length, length)
    return Sequences(cu_seqlens.to(torch.int32).contiguous(), cu_seqlens.shape[0] - 1, length, -1)


@triton.jit
def token_range(cu, sequences, tokens, length):
    """The first token of the first sequence and the end of the last one. The tokens outside them are padding."""
    start = tl.minimum(tl.maximum(tl.load(cu, mask=length < 0, other=0), 0), tokens)
    end = tl.minimum(tl.maximum(tl.load(cu + sequences, mask=length < 0, other=tokens), start), tokens)
    return start, end


@triton.jit
def find_sequence(n, cu, tokens, length, C: tl.constexpr):
    """(first token, token count, first slot) of sequence n. The first token and slot are 64-bit."""
    if length < 0:
        start = tl.minimum(tl.maximum(tl.load(cu + n), 0), tokens)
        count = tl.minimum(tl.maximum(tl.load(cu + n + 1), start), tokens) - start
        slot = start // C + n
    else:
        start = n * length
        count = length
        slot = n * tl.maximum(tl.cdiv(length, C), 1)
    return start.to(tl.int64), count, slot.to(tl.int64)


@triton.jit
def find_chunk(slot, cu, sequences, tokens, length, C: tl.constexpr):
    """(sequence, first token, tokens before it in the sequence, tokens from it to the sequence's end) of a slot."""
    if length < 0:
        n = 0
        high = sequences
        while high - n > 1:
            middle = (n + high) // 2
            reached = tl.minimum(tl.maximum(tl.load(cu + middle), 0), tokens) // C + middle <= slot
            n = tl.where(reached, middle, n)
            high = tl.where(reached, high, middle)
    else:
        n = slot // tl.maximum(tl.cdiv(length, C), 1)
    start, count, first_slot = find_sequence(n, cu, tokens, length, C)
    before = (slot - first_slot).to(tl.int32) * C
    return n, start + before, before, tl.where(before < 0, 0, count - before)
