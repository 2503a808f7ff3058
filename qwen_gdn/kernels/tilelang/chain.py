"""Completes the states at the splits, in Triton; a program owns a few columns of one head's states.

`split_states` [splits, Hv, K, V] starts with each split's B. A split is linked if the state at the previous split still
reaches it, and then S = M S_before + B. Backward, if the next split is linked, dS = M_next^T dS_next + B. `links`
[splits, Hv, 2, K, K] holds M^T as its rounded value and the rounding error. The state is also taken in two such parts,
so the matmul keeps at least 16 bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.launch import gpu_info
from qwen_gdn.kernels.tilelang.formats import HEAD_SIZE
from qwen_gdn.kernels.triton.runtime import launch

_COLUMNS = (16, 32, 64)  # the fewest that leave each program an SM; every program reads all of M

_compiled: set[tuple[torch.device, torch.dtype, int, bool]] = set()


@triton.jit(do_not_specialize=["first", "splits"])
def _chain(
    split_states, links, linked, first, splits,
    HV: tl.constexpr, K: tl.constexpr, BV: tl.constexpr, REVERSE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    head, vs = tl.program_id(0) // (K // BV), tl.program_id(0) % (K // BV) * BV + tl.arange(0, BV)
    ks, places, head = tl.arange(0, K), tl.arange(0, 32), first * HV + head
    bits = tl.sum(tl.load(linked + places * HV + head, mask=places < splits, other=0) << places)
    if bits == 0:
        return
    split_states += head * (K * K) + ks[:, None] * K + vs[None, :]
    links += head * (2 * K * K) + ks[:, None] * K + ks[None, :]
    state = tl.load(split_states + (splits - 1 if REVERSE else 0) * (HV * K * K))
    for step in tl.range(1, splits, num_stages=STAGES):
        split = splits - 1 - step if REVERSE else step
        link = split + 1 if REVERSE else split
        is_linked = tl.full((K, 1), 1, tl.int32) & (bits >> link) != 0
        own = tl.load(split_states + split * (HV * K * K))
        high = tl.load(links + link * (HV * 2 * K * K), mask=is_linked, other=0.0)
        low = tl.load(links + link * (HV * 2 * K * K) + K * K, mask=is_linked, other=0.0)
        if not REVERSE:
            high, low = tl.trans(high), tl.trans(low)
        rounded = state.to(high.dtype)
        rest = (state - rounded.to(tl.float32)).to(high.dtype)
        through = tl.dot(high, rounded, tl.dot(high, rest, tl.dot(low, rounded)))
        state = own + tl.where(is_linked, through, 0.0)
        tl.store(split_states + split * (HV * K * K), state, mask=is_linked)


def chain(split_states: Tensor, links: Tensor, linked: Tensor, splits: range, heads: int, reverse: bool) -> None:
    """Updates `split_states` in place."""
    variant = links.device, links.dtype, heads, reverse
    if len(splits) < 2 and variant in _compiled:
        return  # There is nothing to do. The first call launches anyway, so that no later length has to compile.
    _compiled.add(variant)
    processors = gpu_info(links.device).processors
    columns = next((count for count in _COLUMNS if heads * HEAD_SIZE <= count * processors), _COLUMNS[-1])
    launch(
        _chain, heads * HEAD_SIZE // columns, split_states, links, linked, splits.start, len(splits),
        HV=heads, K=HEAD_SIZE, BV=columns, REVERSE=reverse, STAGES=3 if columns == _COLUMNS[0] else 2, num_warps=8,
    )  # fmt: skip
