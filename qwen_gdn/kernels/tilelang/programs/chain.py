"""Completes the states at the splits. A block is one warpgroup, and owns a quarter of the columns of a head's states.

`split_states` starts with each split's B. A split is linked if the state at the previous split still reaches it, and
then S = M S_before + B. Backward, if the next split is linked, dS = M_next^T dS_next + B. `links` holds M^T as its
rounded value and the rounding error. The state is also taken in two such parts, so the matmul keeps at least 16 bits.
They are the two rows that a thread has in the left operand.
"""

import itertools
from types import SimpleNamespace
from typing import Any

import tilelang.language as T

from qwen_gdn.kernels.tilelang.programs import state, tiles
from qwen_gdn.kernels.tilelang.programs.ptx import Buffer, Value, at, do, f32, floats, i32, ints, raw_bytes, u32, wide
from qwen_gdn.kernels.tilelang.programs.ranges import Parameters
from qwen_gdn.kernels.tilelang.programs.tiles import BLOCK, TILE, Lane

_STAGES, _LINK = 3, 4 * TILE


class _Layout:
    def __init__(self) -> None:
        self.base, self.size, self.arrivals = 0, _STAGES * (_LINK + 8), [1] * _STAGES

    def place(self, base: Value) -> None:
        self.base = base

    def barrier(self, step: Value) -> Value:
        return self.base + _STAGES * _LINK + 8 * (step % _STAGES)

    def link(self, step: Value) -> Value:
        return self.base + step % _STAGES * _LINK


def _index(p: Parameters, head: Value, step: Value, is_link: bool = False) -> Value:
    """That of the state from which a step starts, or of the link that it crosses."""
    split = T.Select(p.reverse != 0, p.start + p.steps - step, p.start + step + int(is_link))
    return wide(split) * wide(p.heads) + wide(head)


@T.macro
def _load(p: Parameters, layout: _Layout, head: Value, flags: Value, step: Value) -> None:
    is_linked = f32.from_lane(flags, step & 31) != 0
    if step < p.steps and T.get_thread_binding() == 0:
        do.expect(layout.barrier(step), T.Select(is_linked, _LINK, 0))
        if is_linked:
            start = _index(p, head, step, True) * _LINK
            do.load_bytes(at(p.links, start), _LINK, layout.link(step), layout.barrier(step))
    do.sync_warp()


@T.macro
def _move(p: Parameters, block: Value, lane: Lane, step: Value, held: Buffer, stores: bool = False) -> None:
    """Loads or stores this thread's row of the state from which a step starts."""
    index = _index(p, block >> 2, step)
    for fragment in T.unroll(8):
        place = state.in_thread_order(lane, block >> 1 & 1, index, block & 1, fragment)
        if stores:
            do.store_words(at(p.split_states, place), at(held, 4 * fragment))
        else:
            do.load_words(at(held, 4 * fragment), at(p.split_states, place))


@T.macro
def _in_two_rows(held: Buffer, start: int) -> Buffer:
    """64 columns of a row as words, with what their rounding left over in the thread's other row."""
    packed = tiles.words()
    for j in T.unroll(8):
        packed[2 * j] = u32.pack(held[start + 2 * j], held[start + 2 * j + 1])
        packed[2 * j + 1] = u32.pack(*(held[start + 2 * j + e] - f32.unpack(packed[2 * j], e) for e in (0, 1)))
    return packed


def _multiply(through: Buffer, halves: list[Buffer], link: Value, reverse: bool) -> None:
    """Starts the product with M. `halves` has the state's two halves of K."""
    tiles.begin(*halves)
    for term, (part, depth) in enumerate(itertools.product((1, 0), (0, 1))):
        for half in (0, 1):
            block = link + 2 * part * TILE + (depth * TILE + half * BLOCK if reverse else half * TILE + depth * BLOCK)
            tiles.multiply(through, halves[depth], block, add=term > 0, right_transposed=reverse, start=32 * half)
    do.commit_wgmma()


@T.macro
def _follow_links(p: Parameters, layout: _Layout, block: Value, lane: Lane, flags: Value, reverse: bool) -> None:
    """Each state is stored, and the next B loaded, while the matmuls run."""
    held, added, through = tiles.sums(), tiles.sums(), tiles.sums(64)
    _move(p, block, lane, 0, held)
    for step in T.unroll(_STAGES):
        _load(p, layout, block >> 2, flags, step)
    for step in tiles.loop(p.steps):
        _move(p, block, lane, step + 1, added)
        halves = [_in_two_rows(held, start) for start in (0, 16)]
        do.wait(layout.barrier(step), step // _STAGES)
        _multiply(through, halves, layout.link(step), reverse)
        if step > 0 and f32.from_lane(flags, step - 1) != 0:
            _move(p, block, lane, step, held, True)
        tiles.finish(through)
        do.sync(0, 128)
        _load(p, layout, block >> 2, flags, step + _STAGES)
        if f32.from_lane(flags, step) != 0:
            for i in T.unroll(32):
                held[i] = added[i] + (through[i // 2 * 4 + i % 2] + through[i // 2 * 4 + i % 2 + 2])
        else:
            for i in T.unroll(32):
                held[i] = added[i]
    _move(p, block, lane, p.steps, held, True)


@T.macro
def _run(p: Parameters, layout: _Layout, block: Value) -> None:
    lane = tiles.lane_in(tiles.start_block(layout, 128))
    flags = T.alloc_var("float32", init=0.0)  # lane i has whether step i crosses a link
    if lane.index < p.steps:
        flags = T.cast(p.linked[_index(p, block >> 2, lane.index, True)], "float32")
    first_link = i32.first_lane(flags != 0)
    if first_link >= 0:
        if p.reverse != 0:
            _follow_links(p, layout, block, lane, flags, True)
        else:
            _follow_links(p, layout, block, lane, flags, False)


def chain() -> Any:
    """The kernel. It takes up to 32 `steps` among the splits from `start` on: upward, or downward in `reverse`."""

    @T.prim_func
    def kernel(
        blocks: T.int32, heads: T.int32, start: T.int32, steps: T.int32, reverse: T.int32,
        split_states: floats, links: raw_bytes, linked: ints,
    ) -> None:  # fmt: skip
        with T.Kernel(blocks, threads=128) as block:
            _run(SimpleNamespace(**locals()), _Layout(), block)

    return kernel
