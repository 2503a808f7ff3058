"""Finishes the states that cross the cuts, in Triton; a program owns a few columns of one head's states.

`carried` [cuts, Hv, K, V] comes holding each cut's B. Where a cut is linked, S = M S_before + B. Backward, where the
next cut is linked, dS = M_next^T dS_next + B. `links` [cuts, Hv, 2, K, K] holds M^T as its rounded value and the rest.
The state is split likewise, so a product keeps 16 bits or more.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.tilelang.formats import HEAD_SIZE
from qwen_gdn.kernels.triton.runtime import launch

_COLUMNS = 16

_compiled: set[tuple[torch.device, torch.dtype, int, bool]] = set()


@triton.jit(do_not_specialize=["cuts"])
def _chain(carried, links, linked, cuts, HV: tl.constexpr, K: tl.constexpr, BV: tl.constexpr, REVERSE: tl.constexpr):
    head, vs = tl.program_id(0) // (K // BV), tl.program_id(0) % (K // BV) * BV + tl.arange(0, BV)
    ks, places = tl.arange(0, K), tl.arange(0, 32)
    bits = tl.sum(tl.load(linked + places * HV + head, mask=places < cuts, other=0) << places)
    if bits == 0:
        return
    carried += head * (K * K) + ks[:, None] * K + vs[None, :]
    links += head * (2 * K * K) + ks[:, None] * K + ks[None, :]
    state = tl.load(carried + (cuts - 1 if REVERSE else 0) * (HV * K * K))
    for step in range(1, cuts):
        cut = cuts - 1 - step if REVERSE else step
        link = cut + 1 if REVERSE else cut
        is_linked = tl.full((K, 1), 1, tl.int32) & (bits >> link) != 0
        own = tl.load(carried + cut * (HV * K * K))
        high = tl.load(links + link * (HV * 2 * K * K), mask=is_linked, other=0.0)
        low = tl.load(links + link * (HV * 2 * K * K) + K * K, mask=is_linked, other=0.0)
        if not REVERSE:
            high, low = tl.trans(high), tl.trans(low)
        rounded = state.to(high.dtype)
        rest = (state - rounded.to(tl.float32)).to(high.dtype)
        through = tl.dot(high, rounded, tl.dot(high, rest, tl.dot(low, rounded)))
        state = own + tl.where(is_linked, through, 0.0)
        tl.store(carried + cut * (HV * K * K), state, mask=is_linked)


def chain(carried: Tensor, links: Tensor, linked: Tensor, cuts: int, heads: int, reverse: bool) -> None:
    """Updates `carried` in place."""
    variant = links.device, links.dtype, heads, reverse
    if cuts < 2 and variant in _compiled:
        return  # nothing to do. The first call launches all the same, so that no later length has to compile.
    _compiled.add(variant)
    launch(
        _chain, heads * HEAD_SIZE // _COLUMNS, carried, links, linked, cuts,
        HV=heads, K=HEAD_SIZE, BV=_COLUMNS, REVERSE=reverse, num_warps=8, num_stages=3,
    )  # fmt: skip
