"""Plans a call on the device, in one Triton kernel: each chunk's gates, the table of chunks, and its splits.

Each head's chunks, over all sequences, are split into ranges of equal length, and each range goes to one block. A split
may fall inside a sequence. Long ranges are split further into segments, so that more blocks can share the summaries of
the heads that hardly decay. `formats.py` has the layout of the results.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.tilelang import formats
from qwen_gdn.kernels.triton.maths import L2_EPS, LOG2_E, gates, load_tile
from qwen_gdn.kernels.triton.operands import Operands
from qwen_gdn.kernels.triton.padding import zero_row
from qwen_gdn.kernels.triton.prepare import STRONGEST_DECAY
from qwen_gdn.kernels.triton.runtime import cdiv, launch, padded
from qwen_gdn.kernels.triton.sequences import SIZES, find_chunk, token_range

_SHORTEST_RANGE = 4  # chunks
_MOST_RANGES = 32  # the states at the splits are chained serially
_SHORTEST_SEGMENT = 16  # chunks
_MOST_SEGMENTS, _MOST_IN_RANGE = 16, 4  # of a head, where its ranges have several; and of each
_HEADS = 8  # to a program

C, K = tl.constexpr(formats.CHUNK), tl.constexpr(formats.HEAD_SIZE)
TABLE_WIDTH, SPLIT_WIDTH, RECORD_ROWS = map(
    tl.constexpr, (formats.TABLE_WIDTH, formats.SPLIT_WIDTH, formats.RECORD_ROWS)
)
FIRST, EXTENT, SEQUENCE = map(tl.constexpr, (formats.FIRST, formats.EXTENT, formats.SEQUENCE))
SLOT, BEFORE, AFTER, OPENS, CLOSES = map(
    tl.constexpr, (formats.SLOT, formats.BEFORE, formats.AFTER, formats.OPENS, formats.CLOSES)
)
SPLIT_CHUNK, SPLIT_SLOT, SPLIT_BEFORE, SPLIT_AFTER = map(
    tl.constexpr, (formats.SPLIT_CHUNK, formats.SPLIT_SLOT, formats.SPLIT_BEFORE, formats.SPLIT_AFTER)
)
G, STRENGTH, Q_SCALE, K_SCALE = map(tl.constexpr, (formats.G, formats.STRENGTH, formats.Q_SCALE, formats.K_SCALE))
SAMPLED, SLOW_DECAY = tl.constexpr(16), tl.constexpr(-0.025)  # tokens; a mean g that takes ten chunks to the cutoff
LISTED, SPLITS = tl.constexpr(1024), tl.constexpr(2 * _MOST_RANGES)  # slots listed at once; the capacity for splits


@triton.jit
def _boundary(cu, n, tokens):
    return tl.minimum(tl.maximum(tl.load(cu + n), 0), tokens)


@triton.jit
def _list_chunks(table, slots, cu, sequences, tokens, length):
    """Fills the table with the slots that hold a chunk, found as by `find_chunk`, and returns its length."""
    total = 0
    for base in range(0, slots, LISTED):
        slot = base + tl.arange(0, LISTED)
        if length < 0:
            n, high, span = tl.zeros_like(slot), tl.zeros_like(slot) + sequences, sequences
            while span > 1:
                middle = (n + high) // 2
                reached = _boundary(cu, middle, tokens) // C + middle <= slot
                n, high, span = tl.where(reached, middle, n), tl.where(reached, high, middle), (span + 1) // 2
            start = _boundary(cu, n, tokens)
            count, before = tl.maximum(_boundary(cu, n + 1, tokens) - start, 0), slot - (start // C + n)
        else:
            each = tl.maximum(tl.cdiv(length, C), 1)
            n, before = slot // each, slot % each
            start, count = n * length, tl.zeros_like(slot) + length
        after = tl.maximum(tl.cdiv(count, C), 1) - before
        live = (slot < slots) & (before >= 0) & (after > 0)
        row = table + (total + tl.cumsum(live.to(tl.int32), 0) - 1).to(tl.int64) * TABLE_WIDTH
        extent = tl.minimum(count - before * C, C) + tl.where(before == 0, OPENS, 0) + tl.where(after == 1, CLOSES, 0)
        tl.store(row + FIRST, start + before * C, mask=live)
        tl.store(row + EXTENT, extent, mask=live)
        tl.store(row + SEQUENCE, n, mask=live)
        tl.store(row + SLOT, slot, mask=live)
        tl.store(row + BEFORE, before, mask=live)
        tl.store(row + AFTER, after, mask=live)
        total += tl.sum(live.to(tl.int32))
    return total


@triton.jit
def _even_splits(table, total, ranges, index):
    """(chunk, slot, chunks before, chunks after) of evenly spaced splits, and the nearest ends of sequences."""
    chunk = (total.to(tl.int64) * tl.minimum(index, ranges) // ranges).to(tl.int32)
    row, inner = table + chunk.to(tl.int64) * TABLE_WIDTH, (chunk > 0) & (chunk < total)
    before = tl.load(row + BEFORE, mask=inner, other=0)
    after = tl.load(row + AFTER, mask=inner & (before > 0), other=0)
    nearest = tl.minimum(tl.maximum(tl.where(before <= after, chunk - before, chunk + after), 0), total)
    return chunk, tl.load(row + SLOT, mask=inner, other=0), before, after, nearest


@triton.jit
def _place_splits(table, splits, total, ranges, segments):
    """A split inside a sequence needs a summary, so ranges may be up to 30% longer if that avoids all of them."""
    index = tl.arange(0, SPLITS)
    # The kernels cannot pass a state through an empty segment. If padding leaves fewer chunks than segments, the spare
    # ones therefore go after the last sequence.
    used = tl.minimum(ranges * segments, tl.maximum(total, 1))
    chunk, slot, before, after, nearest = _even_splits(table, total, used, index)
    _, _, _, _, following = _even_splits(table, total, used, index + segments)
    longest = tl.max(tl.where(index % segments == 0, following - nearest, 0))
    whole = longest.to(tl.int64) * 10 <= tl.cdiv(total.to(tl.int64) * segments, used) * 13 + 20
    row, exists = splits + index * SPLIT_WIDTH, index <= ranges * segments
    tl.store(row + SPLIT_CHUNK, tl.where(whole, nearest, chunk), mask=exists)
    tl.store(row + SPLIT_SLOT, slot, mask=exists)
    tl.store(row + SPLIT_BEFORE, tl.where(whole, 0, before), mask=exists)
    tl.store(row + SPLIT_AFTER, tl.where(whole, 0, after), mask=exists)


@triton.jit
def _row_scales(rows, STRIDE: tl.constexpr, count):
    t = tl.arange(0, C)
    tile = load_tile(rows, STRIDE, t, t < count, tl.arange(0, K), K).to(tl.float32)
    return tl.rsqrt(tl.sum(tile * tile, 1) + L2_EPS)[None, :]


@triton.jit
def _raw_gates(a, b, A_log, dt_bias, beta_scale, heads, HV: tl.constexpr):
    rate = tl.load(A_log + heads, mask=heads < HV, other=0.0)
    return gates(a, b, rate, tl.load(dt_bias + heads, mask=heads < HV, other=0.0), beta_scale)


@triton.jit
def _order_heads(
    order, decay, A_log, dt_bias, tokens, HV: tl.constexpr, PADDED_HEADS: tl.constexpr, DECAY_STRIDE: tl.constexpr
):
    """Lists first the heads that hardly decay on a sample of the tokens, so that their long summaries start first."""
    heads, t = tl.arange(0, PADDED_HEADS)[:, None], (tokens // 2).to(tl.int64) + tl.arange(0, SAMPLED)[None, :]
    g = tl.load(decay + t * DECAY_STRIDE + heads, mask=(heads < HV) & (t < tokens), other=0.0).to(tl.float32)
    if A_log is not None:
        g, _ = _raw_gates(g, g, A_log, dt_bias, 1.0, heads, HV)
    lasts = ((tl.sum(g, 1, keep_dims=True) > SAMPLED * SLOW_DECAY) & (heads < HV)).to(tl.int32)
    before = tl.cumsum(lasts, 0) - lasts
    tl.store(order + tl.where(lasts != 0, before, tl.sum(lasts) + heads - before), heads, mask=heads < HV)


@triton.jit(do_not_specialize=["decay", "write", "A_log", "dt_bias", "weight", "slots", "ranges", "segments", *SIZES])
def _schedule(
    q, k, decay, write, A_log, dt_bias, beta_scale, scale, weight, wide_weight, records, table, splits, order, slots,
    ranges, segments, out, cu, sequences, tokens, length,
    HK: tl.constexpr, HV: tl.constexpr, HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, L2NORM: tl.constexpr,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, DECAY_STRIDE: tl.constexpr, WRITE_STRIDE: tl.constexpr,
):  # fmt: skip
    if tl.program_id(0) == 0:
        total = _list_chunks(table, slots, cu, sequences, tokens, length)
        tl.debug_barrier()
        _place_splits(table, splits, total, ranges, segments)
        return
    if tl.program_id(0) == 1:
        _order_heads(order, decay, A_log, dt_bias, tokens, HV, PADDED_HEADS, DECAY_STRIDE)
        if weight is not None:
            tl.store(wide_weight + tl.arange(0, K), tl.load(weight + tl.arange(0, K)).to(tl.float32))
        return
    BLOCKS: tl.constexpr = (HV + HEADS - 1) // HEADS
    program = tl.program_id(0) - 2
    slot, head = program // BLOCKS, program % BLOCKS * HEADS
    _, first, _, count = find_chunk(slot, cu, sequences, tokens, length, C)
    heads, t = head + tl.arange(0, HEADS)[:, None], tl.arange(0, C)[None, :]
    live = (heads < HV) & (t < count)
    g = tl.load(decay + (first + t) * DECAY_STRIDE + heads, mask=live, other=0.0).to(tl.float32)
    beta = tl.load(write + (first + t) * WRITE_STRIDE + heads, mask=live, other=0.0).to(tl.float32)
    if A_log is not None:
        g, beta = _raw_gates(g, beta, A_log, dt_bias, beta_scale, heads, HV)
        g, beta = tl.where(live, g, 0.0), tl.where(live, beta, 0.0)
    q_scale, k_scale = tl.full((HEADS, C), 1.0, tl.float32) * scale, tl.full((HEADS, C), 1.0, tl.float32)
    if L2NORM:
        q_scale *= _row_scales(q + first * Q_STRIDE + head // (HV // HK) * K, Q_STRIDE, count)
        k_scale *= _row_scales(k + first * K_STRIDE + head // (HV // HK) * K, K_STRIDE, count)
    start, end = token_range(cu, sequences, tokens, length)
    for i in range(program, tokens - (end - start), tl.num_programs(0) - 2):
        zero_row(out, tl.where(i < start, i, i + (end - start)).to(tl.int64), HV * K)
    row = records + (slot.to(tl.int64) * HV + heads) * (RECORD_ROWS * C) + t
    tl.store(row + G * C, tl.cumsum(tl.where(g < STRONGEST_DECAY, STRONGEST_DECAY, g) * LOG2_E, 1), mask=heads < HV)
    tl.store(row + STRENGTH * C, beta * k_scale, mask=heads < HV)
    tl.store(row + Q_SCALE * C, q_scale, mask=heads < HV)
    tl.store(row + K_SCALE * C, k_scale, mask=heads < HV)


class Schedule(NamedTuple):
    """See `formats.py`."""

    records: Tensor
    table: Tensor
    splits: Tensor
    order: Tensor


@functools.cache
def _ranges_to_fill(heads: int, processors: int) -> tuple[int, int]:
    """One block to a processor, or two or three in turn where that leaves far fewer processors idle.

    The first count is for one sequence, in which every split needs a summary, so it is the lowest that is good enough.
    The second is for several, whose ends make free splits.
    """
    counts = [min(max(waves * processors // heads, 1), _MOST_RANGES) for waves in (1, 2, 3)]
    times = {count: cdiv(count * heads, processors) / count for count in counts}
    best = min(times, key=times.__getitem__)
    lowest = next(count for count in counts if 0.85 * times[count] <= times[best])
    return lowest, lowest if lowest == counts[0] else best


class Division(NamedTuple):
    """How each head's chunks are divided."""

    ranges: int
    segments: int  # in each range
    splits: int  # those that may fall inside a sequence


def divide(ops: Operands) -> Division:
    """The more sequences there are, the less likely is a summary, and each segment costs a block even without one."""
    (for_one, most), sequences = _ranges_to_fill(ops.layout["HV"], ops.settings.processors), ops.sequences.sequences
    if for_one != most and sequences == 1:
        most = for_one
    if ops.sequences.length >= 0 and sequences % most == 0:
        return Division(most, 1, 0)
    ranges = torch.sym_min(most, torch.sym_max(ops.slots // _SHORTEST_RANGE, 1))
    # A range may have all its segments if each sequence has two ranges or more, and two segments if each range has at
    # most two sequences. This is arithmetic, since a comparison would make torch.compile compile each case.
    by_sequences = torch.sym_max(
        torch.sym_min(most + 1 - 2 * sequences, 1) * _MOST_IN_RANGE, torch.sym_min(2 * most + 1 - sequences, 2)
    )
    allowed = torch.sym_min(by_sequences, _MOST_SEGMENTS // most)
    segments = torch.sym_max(torch.sym_min(ops.slots // (most * _SHORTEST_SEGMENT), allowed), 1)
    return Division(ranges, segments, ranges * segments - 1)


def schedule(ops: Operands, weight: Tensor | None = None, out: Tensor | None = None) -> tuple[Schedule, Tensor | None]:
    """The schedule, and the gated norm's `weight` in fp32. It also zeroes the padding rows of `out` [B, T, Hv, V]."""
    slots, (ranges, segments, _), heads = ops.slots, divide(ops), 1 if ops.l2norm else _HEADS
    planned = Schedule(
        ops.v.new_empty((slots, ops.layout["HV"], formats.RECORD_ROWS, formats.CHUNK), dtype=torch.float32),
        ops.v.new_empty((slots, formats.TABLE_WIDTH), dtype=torch.int32),
        ops.v.new_empty((_MOST_RANGES + 1, formats.SPLIT_WIDTH), dtype=torch.int32),
        ops.v.new_empty(ops.layout["HV"], dtype=torch.int32),
    )
    wide_weight = None if weight is None else weight.new_empty(weight.shape, dtype=torch.float32)
    layout = {name: ops.layout[name] for name in ("HK", "HV", "Q_STRIDE", "K_STRIDE")}
    launch(
        _schedule, 2 + slots * cdiv(ops.layout["HV"], heads),
        ops.q, ops.k, *ops.gates.arguments, ops.scale, None if weight is None else weight.contiguous(), wide_weight,
        *planned, slots, ranges, segments, out, *ops.sequences,
        HEADS=heads, PADDED_HEADS=padded(ops.layout["HV"]), L2NORM=ops.l2norm, **layout, **ops.gates.strides,
    )  # fmt: skip
    return planned, wide_weight
