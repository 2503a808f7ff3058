"""Finishes the states that cross the cuts, in Triton; a program owns a few columns of one head's states.

`carried` [cuts, Hv, K, V] comes holding each cut's B. Where a cut is linked, S = M S_before + B. Backward, where the next
cut is linked, dS = M_next^T dS_next + B. The products are as good as fp32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.tilelang.formats import HEAD_SIZE
from qwen_gdn.kernels.triton.maths import dot
from qwen_gdn.kernels.triton.runtime import launch

_COLUMNS = 16

_compiled: set[tuple[torch.device, int, bool]] = set()


@triton.jit(do_not_specialize=["cuts"])
def _chain(carried, links, linked, cuts, HV: tl.constexpr, K: tl.constexpr, BV: tl.constexpr, REVERSE: tl.constexpr):
    head, vs = tl.program_id(0) // (K // BV), tl.program_id(0) % (K // BV) * BV + tl.arange(0, BV)
    ks, places = tl.arange(0, K), tl.arange(0, 32)
    flags = tl.load(linked + places * HV + head, mask=places < cuts, other=0)
    bits = tl.sum(flags << places)
    if bits == 0:
        return
    carried += head * (K * K) + ks[:, None] * K + vs[None, :]
    links += head * (K * K) + ks[:, None] * K + ks[None, :]
    state = tl.load(carried + (cuts - 1 if REVERSE else 0) * (HV * K * K))
    for step in tl.range(1, cuts, num_stages=2):
        cut = cuts - 1 - step if REVERSE else step
        link = cut + 1 if REVERSE else cut
        is_linked = (bits >> link) & 1 != 0
        own = tl.load(carried + cut * (HV * K * K))
        through = tl.load(links + link * (HV * K * K), mask=is_linked, other=0.0)
        state = tl.where(is_linked, dot(tl.trans(through) if REVERSE else through, state, own), own)
        tl.store(carried + cut * (HV * K * K), state, mask=is_linked)


def chain(carried: Tensor, links: Tensor, linked: Tensor, reverse: bool) -> None:
    """Updates `carried` in place."""
    cuts, heads = linked.shape[0], int(linked.shape[1])
    if cuts < 2 and (carried.device, heads, reverse) in _compiled:
        return  # nothing to do. The first call launches all the same, so that no later length has to compile.
    _compiled.add((carried.device, heads, reverse))
    launch(
        _chain, heads * HEAD_SIZE // _COLUMNS, carried, links, linked, cuts,
        HV=heads, K=HEAD_SIZE, BV=_COLUMNS, REVERSE=reverse, num_warps=8,
    )  # fmt: skip
