"""Prompt lookup: drafts what followed the longest earlier match of a row's last tokens; a program owns a row.

Among equal matches the latest wins. Where its continuation reaches the end of the text, it repeats.
"""

import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.decode.sampling import MOST_TOKENS
from qwen_gdn.kernels.triton.runtime import launch


@triton.jit(do_not_specialize=["capacity"])
def _look_up(texts, slots, counts, lengths, ids, capacity, NGRAM: tl.constexpr, BT: tl.constexpr):
    row = tl.program_id(0)
    if tl.load(counts + row) == 0:
        return
    texts += tl.load(slots + row).to(tl.int64) * capacity
    last = tl.load(lengths + row).to(tl.int32)  # the index of the newest token
    best = tl.zeros((BT,), tl.int32)
    for first in range(0, last, BT):
        ends = first + tl.arange(0, BT)
        matches, size = ends < last, tl.zeros((BT,), tl.int32)
        for back in tl.static_range(NGRAM):
            earlier = tl.load(texts + ends - back, mask=(ends < last) & (ends >= back), other=-1)
            matches &= (earlier >= 0) & (earlier == tl.load(texts + tl.maximum(last - back, 0)))
            size += matches.to(tl.int32)
        best = tl.maximum(best, tl.where(ends < last, (size << 26) + ends, 0))
    start, depths = tl.minimum((tl.max(best) & (2**26 - 1)) + 1, last), tl.arange(0, MOST_TOKENS)
    drafts = tl.maximum(tl.load(texts + start + depths % (last + 1 - start)), 0)
    tl.store(ids + row * MOST_TOKENS + 1 + depths, drafts.to(tl.int64), mask=depths + 1 < MOST_TOKENS)


def look_up(texts: Tensor, slots: Tensor, counts: Tensor, lengths: Tensor, ids: Tensor, ngram: int) -> None:
    """Fills all but the first column of `ids`, from matches of up to `ngram` tokens. Negative tokens match nothing."""
    launch(_look_up, len(ids), texts, slots, counts, lengths, ids, texts.shape[1], NGRAM=ngram, BT=2048, num_warps=8)
