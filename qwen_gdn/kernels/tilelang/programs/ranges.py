"""Which chunks a block walks, and the states at their ends."""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from qwen_gdn.kernels.tilelang import formats
from qwen_gdn.kernels.tilelang.formats import CHUNK, CLOSES, CUT_WIDTH, OPENS
from qwen_gdn.kernels.tilelang.programs import chunk, state, tiles
from qwen_gdn.kernels.tilelang.programs.ptx import Buffer, Value, at, do, f32, i32, wide
from qwen_gdn.kernels.tilelang.programs.tiles import Lane

Parameters = Any  # a kernel's, by name


@dataclass(frozen=True, eq=False)
class Range:
    """`steps` chunks of one head, from the row `first` of the table on: upward, or downward in reverse."""

    head: Value
    first: Value
    steps: Value
    reverse: bool
    cut: Value  # the one at which it starts, or for a summary the one at which it ends
    resumes: Value = False  # whether it starts from the state carried to its cut
    linear: Value = False  # whether it finds M: it starts from the identity, and its values are zeros


@dataclass(frozen=True, eq=False)
class Header:
    """A row of the table."""

    first: Value
    count: Value
    sequence: Value
    slot: Value
    starts: Value  # whether the walk enters a sequence here
    ends: Value


def _header(row: Buffer, reverse: bool) -> Header:
    extent = row[formats.EXTENT]
    flags = ((extent & flag) != 0 for flag in ((CLOSES, OPENS) if reverse else (OPENS, CLOSES)))
    return Header(row[formats.FIRST], extent & (OPENS - 1), row[formats.SEQUENCE], row[formats.SLOT], *flags)


def index_of(p: Parameters, walked: Range, outer: Value) -> Value:
    """The index of this head's entry in a tensor [outer, Hv, ...]."""
    return wide(outer) * wide(p.heads) + wide(walked.head)


@T.macro
def announce(p: Parameters, walked: Range, step: Value, vectors: Value, free: Value, phase: Value) -> Header:
    """Looks up a step's chunk, waits until its stage is free, and leaves the header there."""
    row = T.alloc_local((4,), "int32")
    do.load_words(at(row), at(p.table, wide(walked.first + (-step if walked.reverse else step)) * formats.TABLE_WIDTH))
    do.wait(free, phase)
    do.write_words(vectors + chunk.HEADER, at(row))
    return _header(row, walked.reverse)


def load_record(p: Parameters, walked: Range, header: Header, vectors: Value, barrier: Value) -> None:
    """Starts the copy of a chunk's record."""
    do.load_bytes(at(p.records, index_of(p, walked, header.slot) * (chunk.RECORD // 4)), chunk.RECORD, vectors, barrier)


@T.macro
def read_header(walked: Range, vectors: Value) -> Header:
    """What `announce` left."""
    row = T.alloc_local((4,), "int32")
    do.read_words(at(row), vectors + chunk.HEADER)
    return _header(row, walked.reverse)


def _cut(p: Parameters, index: Value, column: int) -> Value:
    return p.cuts[index * CUT_WIDTH + column]


@T.macro
def whole_range(p: Parameters, block: Value, reverse: bool) -> Range:
    """A block's share of its head."""
    number = T.truncdiv(block, p.heads)
    begin, end = i32.uniform(_cut(p, number, formats.CUT_CHUNK)), i32.uniform(_cut(p, number + 1, formats.CUT_CHUNK))
    cut = number + int(reverse)
    resumes = _cut(p, cut, formats.CUT_BEFORE) > 0
    head = i32.uniform(T.truncmod(block, p.heads))  # or the compiler divides anew at each use
    return Range(head, end - 1 if reverse else begin, end - begin, reverse, cut, resumes)


@T.macro
def _chunks_to_fade(p: Parameters, head: Value, slot: Value, way: int, available: Value) -> Value:
    """How many chunks from `slot` on it takes for the decay to pass `p.faded`; 0 if all that are available do not."""
    index = T.get_thread_binding() & 31
    found, seen, total = T.alloc_var("int32", init=0), T.alloc_var("int32", init=0), T.alloc_var("float32", init=0.0)
    while found == 0 and seen < available:
        own = T.alloc_var("float32", init=0.0)
        if seen + index < available:
            record = wide(slot + way * (seen + index)) * wide(p.heads) + wide(head)
            own = p.records[(record * formats.RECORD_ROWS + formats.G) * CHUNK + CHUNK - 1]
        for reach in (1, 2, 4, 8, 16):
            earlier = f32.from_lane(own, (index - reach) & 31)
            own += T.Select(index >= reach, earlier, 0.0)
        place = i32.first_lane(total + own < p.faded)
        found = T.Select(place >= 0, seen + place + 1, 0)
        total += f32.from_lane(own, 31)
        seen += 32
    return found


@T.macro
def summary_range(p: Parameters, block: Value, reverse: bool) -> Range:
    """The chunks that decide what crosses a cut: those of its sequence in one range, as far as they have not faded.

    A cut is linked if what entered that range crosses it too. Two blocks serve each cut forward; the second finds M.
    """
    linear = False if reverse else block % 2 == 1
    pair = block if reverse else block // 2
    cut, head = T.truncdiv(pair, p.heads) + 1, i32.uniform(T.truncmod(pair, p.heads))
    here, slot = _cut(p, cut, formats.CUT_CHUNK), _cut(p, cut, formats.CUT_SLOT)
    steps = T.alloc_var("int32")
    if reverse:
        length = _cut(p, cut + 1, formats.CUT_CHUNK) - here
        available = T.min(_cut(p, cut, formats.CUT_AFTER), length)
        found = _chunks_to_fade(p, head, slot, 1, available)
        steps = T.Select(found > 0, found, available)
        if cut + 1 < p.ranges:  # noqa: SIM102 (the flag of the last cut does not exist)
            if p.linked[pair + p.heads] != 0:
                steps = available
    else:
        length, before = here - _cut(p, cut - 1, formats.CUT_CHUNK), _cut(p, cut, formats.CUT_BEFORE)
        available = T.min(before, length)
        found = _chunks_to_fade(p, head, slot - 1, -1, available)
        linked = found == 0 and before > length and cut > 1
        steps = T.Select(linear and not linked, 0, T.Select(found > 0, found, available))
        if linear and T.get_thread_binding() == 0:
            p.linked[pair] = T.Select(linked, 1, 0)
    count = i32.uniform(steps)
    return Range(head, here + count - 1 if reverse else here - count, count, reverse, cut, False, linear)


@T.macro
def first_state(p: Parameters, walked: Range, lane: Lane, half: Value) -> Buffer:
    """The state with which a range begins, unless a sequence begins there."""
    held = tiles.sums(64)
    for i in T.unroll(64):
        held[i] = T.Select(walked.linear and chunk.distance(lane, i) + half * 64 == 0, 1.0, 0.0)
    if walked.resumes:
        state.load(lane, half, held, p.carried, index_of(p, walked, walked.cut - 1))
    return held


@T.macro
def enter(p: Parameters, walked: Range, header: Header, lane: Lane, half: Value, held: Buffer) -> None:
    """Takes up a sequence's given state, if the chunk starts one."""
    if header.starts:
        if p.has_given != 0:
            state.load(lane, half, held, p.given, index_of(p, walked, header.sequence))
        else:
            tiles.fill(held, 0.0)


@T.macro
def leave(p: Parameters, walked: Range, header: Header, lane: Lane, half: Value, held: Buffer) -> None:
    """Hands back a sequence's state, if the chunk ends one."""
    if header.ends and p.wants_last != 0:
        state.store(lane, half, held, p.last, index_of(p, walked, header.sequence))
