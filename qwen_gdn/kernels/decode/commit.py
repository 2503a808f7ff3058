"""Advances the states of all Gated DeltaNet layers by the n tokens that each row has accepted, in one launch.

    S' = e^G_n S + sum_{j <= n} e^(G_n - G_j) k_j u_j^T

`verify_gdn.py` has recorded k, u and G. A program owns a tile of one head's state, or a block of one convolution state.
"""

import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.decode.verify_gdn import TAIL
from qwen_gdn.kernels.descriptors import Records
from qwen_gdn.kernels.triton.maths import within
from qwen_gdn.kernels.triton.runtime import cdiv, launch, padded

_STATE_TILE, _CHANNELS = 4096, 512  # the elements of a state, and the channels, that one program owns


@triton.jit(do_not_specialize=["rows", "width", "slot_count", "recorded"])
def _commit(
    history, states, inputs, updates, slots, kept, rows, width, slot_count, recorded,
    CHANNELS: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BC: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    TILES: tl.constexpr = (K + BK - 1) // BK
    BLOCKS: tl.constexpr = HV * TILES + (CHANNELS + BC - 1) // BC
    RECORD: tl.constexpr = K + V + TAIL
    pair, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    layer, row = (pair // rows).to(tl.int64), pair % rows
    count, slot = tl.load(kept + row), layer * slot_count + tl.load(slots + row)
    first = layer * recorded + row * width
    if count == 0:
        return
    if block < HV * TILES:
        head, ks, vs = block // TILES, block % TILES * BK + tl.arange(0, BK), tl.arange(0, BV)
        k_mask, v_mask, ks, vs = within(ks, K)[:, None], within(vs, V)[None, :], ks[:, None], vs[None, :]
        places, record = states + (slot * HV + head) * (K * V) + (ks * V + vs), updates + (first * HV + head) * RECORD
        state = tl.load(places, mask=k_mask & v_mask, other=0.0, eviction_policy="evict_first")
        last, added = tl.load(record + (count - 1) * (HV * RECORD) + K + V), tl.zeros((BK, BV), tl.float32)
        for _ in range(count):
            update = tl.load(record + K + vs, mask=v_mask, other=0.0) * tl.exp(last - tl.load(record + K + V))
            added += tl.load(record + ks, mask=k_mask, other=0.0) * update
            record += HV * RECORD
        tl.store(places, state * tl.exp(last) + added, mask=k_mask & v_mask, eviction_policy="evict_first")
    else:
        channels = (block - HV * TILES) * BC + tl.arange(0, BC)
        inside, columns = within(channels, CHANNELS)[:, None], tl.arange(0, 4)[None, :]
        window, ts = history + (slot * CHANNELS + channels[:, None]) * 4 + columns, count - 4 + columns
        older = tl.load(window + count, mask=inside & (ts < 0))
        newer = tl.load(inputs + (first + ts) * CHANNELS + channels[:, None], mask=inside & (ts >= 0))
        tl.debug_barrier()  # another thread may read what this one overwrites
        tl.store(window, tl.where(ts < 0, older, newer), mask=inside)


def commit(history: Tensor, states: Tensor, records: Records, slots: Tensor, kept: Tensor, width: int) -> None:
    """Adds the first `kept` of each row's `width` tokens to `history` and `states`, both [layers, slots, ...]."""
    (layers, slot_count, heads, key_dim, value_dim), channels = states.shape, history.shape[2]
    tile = min(max(_STATE_TILE // padded(value_dim), 1), padded(key_dim))
    launch(
        _commit, layers * len(slots) * (heads * cdiv(key_dim, tile) + cdiv(channels, _CHANNELS)),
        history, states, *records, slots, kept, len(slots), width, slot_count, records.inputs.shape[1],
        CHANNELS=channels, HV=heads, K=key_dim, V=value_dim, BC=_CHANNELS, BK=tile, BV=padded(value_dim), num_warps=4,
    )  # fmt: skip
