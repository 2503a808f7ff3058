"""Which chunks a block processes, and the states at their ends."""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from qwen_gdn.kernels.tilelang import formats
from qwen_gdn.kernels.tilelang.formats import CHUNK, CLOSES, OPENS, SPLIT_WIDTH
from qwen_gdn.kernels.tilelang.programs import chunk, state, tiles
from qwen_gdn.kernels.tilelang.programs.ptx import Buffer, Value, at, do, f32, i32, wide
from qwen_gdn.kernels.tilelang.programs.tiles import Lane

Parameters = Any  # a kernel's, by name


@dataclass(frozen=True, eq=False)
class Range:
    """`steps` chunks of one head, from the row `first` of the table on: upward, or downward in reverse."""

    head: Value
    key_head: Value
    first: Value
    steps: Value
    reverse: bool
    split: Value  # the one at which it starts, or for a summary the one at which it ends
    resumes: Value = False  # whether it starts from the state at its split
    linear: Value = False  # whether it finds M: it starts from the identity, and its values are zeros


@dataclass(frozen=True, eq=False)
class Header:
    """A row of the table."""

    first: Value
    count: Value
    sequence: Value
    slot: Value
    starts: Value  # whether the scan enters a sequence here
    ends: Value


def index_of(p: Parameters, work: Range, outer: Value) -> Value:
    """The index of this head's entry in a tensor [outer, Hv, ...]."""
    return wide(outer) * wide(p.heads) + wide(work.head)


def row_of(work: Range, step: Value) -> Value:
    """Where a step's row of the table starts."""
    return wide(work.first + (-step if work.reverse else step)) * formats.TABLE_WIDTH


@T.macro
def announce(p: Parameters, work: Range, step: Value, place: Value, free: Value, phase: Value) -> None:
    """Looks up a step's chunk, waits until its stage is free, and leaves the header there."""
    row = T.alloc_local((4,), "int32")
    do.load_words(at(row), at(p.table, row_of(work, step)))
    do.wait(free, phase)
    do.write_words(place, at(row))


def load_record(p: Parameters, work: Range, header: Header, vectors: Value, barrier: Value) -> None:
    """Starts the copy of a chunk's record."""
    do.load_bytes(at(p.records, index_of(p, work, header.slot) * (chunk.RECORD // 4)), chunk.RECORD, vectors, barrier)


@T.macro
def read_header(work: Range, place: Value) -> Header:
    """From the start of a chunk's row of the table, which has been copied to shared memory."""
    row = T.alloc_local((4,), "int32")
    do.read_words(at(row), place)
    extent = row[formats.EXTENT]
    flags = ((extent & flag) != 0 for flag in ((CLOSES, OPENS) if work.reverse else (OPENS, CLOSES)))
    return Header(row[formats.FIRST], extent & (OPENS - 1), row[formats.SEQUENCE], row[formats.SLOT], *flags)


def _split(p: Parameters, index: Value, column: int) -> Value:
    return p.splits[index * SPLIT_WIDTH + column]


@T.macro
def _heads_of(p: Parameters, value_head: Value) -> tuple[Value, Value]:
    """A value head and its key head. Unless they are marked as uniform, the compiler divides anew at each use."""
    head = i32.uniform(value_head)
    key_head = i32.uniform(T.truncdiv(head, p.group))
    return head, key_head


@T.macro
def whole_range(p: Parameters, block: Value, reverse: bool) -> Range:
    """The range of its head that a block processes."""
    number = T.truncdiv(block, p.heads)
    begin, end = (
        i32.uniform(_split(p, number * p.segments, formats.SPLIT_CHUNK)),
        i32.uniform(_split(p, (number + 1) * p.segments, formats.SPLIT_CHUNK)),
    )
    split = (number + int(reverse)) * p.segments
    resumes = _split(p, split, formats.SPLIT_BEFORE) > 0
    head, key_head = _heads_of(p, T.truncmod(block, p.heads))
    return Range(head, key_head, end - 1 if reverse else begin, end - begin, reverse, split, resumes)


@T.macro
def _chunks_to_decay(p: Parameters, head: Value, slot: Value, way: int, available: Value) -> Value:
    """How many chunks from `slot` on it takes for the decay to pass `p.cutoff`; 0 if all that are available do not."""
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
        place = i32.first_lane(total + own < p.cutoff)
        found = T.Select(place >= 0, seen + place + 1, 0)
        total += f32.from_lane(own, 31)
        seen += 32
    return found


@T.macro
def _reach_back(p: Parameters, head: Value, split: Value) -> tuple[Value, Value]:
    """How many chunks of the segment before a split determine the state there, and whether the split is linked."""
    length = _split(p, split, formats.SPLIT_CHUNK) - _split(p, split - 1, formats.SPLIT_CHUNK)
    before = _split(p, split, formats.SPLIT_BEFORE)
    available = T.min(before, length)
    found = _chunks_to_decay(p, head, _split(p, split, formats.SPLIT_SLOT) - 1, -1, available)
    return T.Select(found > 0, found, available), found == 0 and before > length and split > 1


@T.macro
def _summarized(p: Parameters, number: Value) -> tuple[Value, Value, Value, Value]:
    """The split, value head and key head of a summary, and its index. The heads take turns in their `order`."""
    split = T.truncmod(number, p.summaries) + 1
    head, key_head = _heads_of(p, p.order[T.truncdiv(number, p.summaries)])
    return split, head, key_head, (split - 1) * p.heads + head


@T.macro
def range_before(p: Parameters, block: Value) -> Range:
    """The chunks that determine the state at a split: those of its sequence in one segment, up to the decay cutoff.

    A split is linked if the state that entered the segment reaches it. A second block finds each split's M. The state
    at a split inside a range is needed only to pass it on over a link.
    """
    linear = block % 2 == 1
    split, head, key_head, pair = _summarized(p, block // 2)
    steps = T.alloc_var("int32", init=0)
    is_needed = T.alloc_var("int32", init=T.Select(linear or T.truncmod(split, p.segments) == 0, 1, 0))
    if is_needed == 0 and split < (p.ranges - 1) * p.segments:
        is_needed = T.Select(_reach_back(p, head, split + 1)[1], 1, 0)
    if is_needed != 0:
        reach, is_linked = _reach_back(p, head, split)
        steps = T.Select(linear and not is_linked, 0, reach)
        if linear and T.get_thread_binding() == 0:
            p.linked[pair] = T.Select(is_linked, 1, 0)
    count = i32.uniform(steps)
    first = i32.uniform(_split(p, split, formats.SPLIT_CHUNK)) - count
    return Range(head, key_head, first, count, False, split, False, linear)


@T.macro
def range_after(p: Parameters, block: Value) -> Range:
    """The counterpart of `range_before` for the state's gradient."""
    split, head, key_head, pair = _summarized(p, block)
    is_last = split + 1 == p.ranges * p.segments
    is_linked, follower = p.linked[pair], p.linked[T.Select(is_last, pair, pair + p.heads)]
    here, slot = _split(p, split, formats.SPLIT_CHUNK), _split(p, split, formats.SPLIT_SLOT)
    available = T.min(_split(p, split, formats.SPLIT_AFTER), _split(p, split + 1, formats.SPLIT_CHUNK) - here)
    steps = T.alloc_var("int32", init=0)
    if T.truncmod(split, p.segments) == 0 or (split > p.segments and is_linked != 0):
        found = _chunks_to_decay(p, head, slot, 1, T.Select(follower != 0 and not is_last, 0, available))
        steps = T.Select(found > 0, found, available)
    count = i32.uniform(steps)
    return Range(head, key_head, here + count - 1, count, True, split)


@T.macro
def first_state(p: Parameters, work: Range, lane: Lane, half: Value) -> Buffer:
    """The state with which a range begins, unless a sequence begins there."""
    held = tiles.sums(64)
    for i in T.unroll(64):
        held[i] = T.Select(work.linear and chunk.distance(lane, i) + half * 64 == 0, 1.0, 0.0)
    if work.resumes:
        state.load_split(lane, half, held, p.split_states, index_of(p, work, work.split - 1))
    return held


@T.macro
def enter(p: Parameters, work: Range, header: Header, lane: Lane, half: Value, held: Buffer) -> None:
    """Loads a sequence's given state, if the chunk starts one."""
    if header.starts:
        if p.has_given != 0:
            state.load(lane, half, held, p.given, index_of(p, work, header.sequence))
        else:
            tiles.fill(held, 0.0)


@T.macro
def leave(p: Parameters, work: Range, header: Header, lane: Lane, half: Value, held: Buffer) -> None:
    """Stores a sequence's state, if the chunk ends one."""
    if header.ends and p.wants_last != 0:
        state.store(lane, half, held, p.last, index_of(p, work, header.sequence))
