"""The kernels that scan the state over a range of one head's chunks. A block has four warpgroups:

0 and 1    hold the state                       2    prepares A and P for the next chunk
3          loads the chunks ahead, stores the results, and computes the mixer's gated norm

scan                writes o, or the mixer's y
replay              writes what `backward` reads: each chunk's entering state, its system, and R
summary             finds B and M, where the state that crosses a split is M S + B for the S at the split before
summary_backward    finds the same B for the state's gradient; its M is the transpose
"""

from functools import partial
from types import SimpleNamespace
from typing import Any

import tilelang.language as T

from qwen_gdn.kernels.tilelang.programs import chunk, gated_norm, ranges, state, tiles
from qwen_gdn.kernels.tilelang.programs.ptx import (
    Buffer,
    Value,
    at,
    do,
    elements,
    floats,
    ints,
    raw_bytes,
    tensor_map,
    wide,
    word_array,
)
from qwen_gdn.kernels.tilelang.programs.ranges import Header, Parameters, Range
from qwen_gdn.kernels.tilelang.programs.tiles import BLOCK, TILE, WARP_ROWS, Lane

_PREPARING = 1  # a named barrier


class _Layout:
    """A kernel's job and its shared memory. A stage passes its barriers in the order full, ready, done, free.

    Only `replay` has the last of them, as it stores R from the stage. The two spare tiles hold the entering
    state there, and in `scan` they hold o and z.
    """

    def __init__(self, job: str) -> None:
        self.job, self.reverse, self.base = job, job == "summary_backward", 0
        self.result = {"scan": "outputs", "replay": "residuals"}.get(job)
        self.reads_q = job == "scan" or self.reverse
        self.stages, self.stage_bytes = (3, 3 * TILE) if self.reads_q else (4, 2 * TILE)
        arena = tiles.Arena()
        self._tiles = arena.take(self.stages * self.stage_bytes)
        self._squares = arena.take(4 * BLOCK)
        self._system = arena.take(BLOCK)
        self._spare = arena.take(2 * TILE if self.result else 0)
        self._vectors = arena.take(self.stages * chunk.VECTORS)
        self._barriers = arena.take(8 * (4 * self.stages + 2))
        self.size = arena.size
        self.arrivals = [count for count in (1, 4, 8, 1) for _ in range(self.stages)] + [4, 1]

    def place(self, base: Value) -> None:
        self.base = base

    def barrier(self, index: Value) -> Value:
        return self.base + self._barriers + 8 * index

    def stage(self, step: Value) -> Any:
        """The addresses that a step uses, and the phase of its barriers."""
        place = step % self.stages
        k, inverse = self.base + self._tiles + place * self.stage_bytes, self.base + self._squares + step % 2 * TILE
        full, ready, done, free = (self.barrier(kind * self.stages + place) for kind in range(4))
        return SimpleNamespace(
            k=k, values=k + TILE, q=k + 2 * TILE, inverse=inverse, scores=inverse + BLOCK,
            system=self.base + self._system, spare=self.base + self._spare, spare_free=self.barrier(4 * self.stages),
            gates_full=self.barrier(4 * self.stages + 1), vectors=self.base + self._vectors + place * chunk.VECTORS,
            full=full, ready=ready, done=done, free=free if self.job == "replay" else done, phase=step // self.stages,
        )  # fmt: skip


@T.macro
def _load(p: Parameters, layout: _Layout, work: Range, step: Value) -> None:
    s, key_head = layout.stage(step), T.truncdiv(work.head, p.group)
    header = ranges.announce(p, work, step, s.vectors, s.free, s.phase + 1)
    do.expect(s.full, layout.stage_bytes + chunk.RECORD)
    ranges.load_record(p, work, header, s.vectors, s.full)
    do.load_tile(p.k, header.first, header.count, key_head, s.k, s.full)
    if layout.reads_q:
        do.load_tile(p.q, header.first, header.count, key_head, s.q, s.full)
    do.load_tile(p.values, header.first, T.Select(work.linear, 0, header.count), work.head, s.values, s.full)
    if layout.job == "scan" and p.gated != 0:
        do.prefetch_tile(p.z, header.first, header.count, work.head)


@T.macro
def _await_own_stores(lane: Lane) -> None:
    if lane.index == 0:
        do.await_stores()
    do.sync_warp()


@T.macro
def _store_own_rows(lane: Lane, target: Buffer, start: Value, source: Value, blocks: tuple[Value, ...]) -> None:
    """Copies this warp's rows of some blocks to global memory, swizzled as they are."""
    do.publish()
    do.sync_warp()
    if lane.index == 0:
        for block in blocks:
            offset = block * BLOCK + lane.warp * WARP_ROWS
            do.store_bytes(at(target, start + wide(offset)), WARP_ROWS, source + offset)
        do.commit_stores()


@T.macro
def _prepare(p: Parameters, layout: _Layout, work: Range, warp: Value) -> None:
    kk = tiles.sums()
    qk = tiles.sums() if layout.reads_q else None
    for step in tiles.loop(work.steps):
        s, lane = layout.stage(step), tiles.lane_in(warp)
        do.wait(s.full, s.phase)
        tiles.begin()
        tiles.multiply(kk, s.k, s.k, depth=128, right_transposed=True)
        do.commit_wgmma()
        chunk.derive_factors(lane, s.vectors)
        weights = chunk.decays(lane, s.vectors, True)
        tiles.finish(kk)
        if layout.reads_q:
            tiles.begin()
            tiles.multiply(qk, s.q, s.k, depth=128, right_transposed=True)
            do.commit_wgmma()
        if layout.job == "replay":
            _await_own_stores(lane)
        do.sync(_PREPARING, 128)  # every warp has read the last system
        chunk.write_system(lane, s.vectors, s.system, kk, weights)
        if layout.reads_q:
            tiles.finish(qk)
            for i in T.unroll(32):
                qk[i] *= weights[i]
        if layout.job == "replay":
            index = ranges.index_of(p, work, ranges.read_header(work, s.vectors).slot)
            _store_own_rows(lane, p.systems, index * BLOCK, s.system, (0,))
        do.sync(_PREPARING, 128)
        if step >= 2:  # A and P are double-buffered
            earlier = layout.stage(step - 2)
            do.wait(earlier.done, earlier.phase)
        chunk.solve(lane, s.vectors, s.system, s.inverse, qk, s.scores)
        tiles.signal(lane, s.ready)
    if layout.job == "replay":
        _await_own_stores(tiles.lane_in(warp))


@T.macro
def _keep_state(p: Parameters, work: Range, header: Header, lane: Lane, half: Value, s: Any, rounded: Buffer) -> None:
    _await_own_stores(lane)
    state.write_rounded(lane, half, s.spare, rounded)
    _store_own_rows(lane, p.states, ranges.index_of(p, work, header.slot) * (2 * TILE), s.spare, (half, half + 2))


def _keep_outputs(lane: Lane, half: Value, s: Any, step: Value, outputs: Buffer) -> None:
    do.wait(s.spare_free, step + 1)
    tiles.write_block(lane, s.spare + half * BLOCK, outputs, True)


@T.macro
def _carry(p: Parameters, layout: _Layout, work: Range, warp: Value) -> None:
    half = warp >> 2
    held = ranges.first_state(p, work, tiles.lane_in(warp), half)
    for step in tiles.loop(work.steps):
        s, lane = layout.stage(step), tiles.lane_in(warp)
        do.wait(s.full, s.phase)
        ranges.enter(p, work, ranges.read_header(work, s.vectors), lane, half, held)
        do.wait(s.ready, s.phase)
        given = state.Inputs(s.q, s.k, s.values + half * BLOCK, s.inverse, s.scores, s.vectors, (s.full, s.phase))
        if layout.reverse:
            state.step_backward(lane, held, given)
        elif layout.job == "replay":
            keep = partial(_keep_state, p, work, ranges.read_header(work, s.vectors), lane, half, s)
            keep_residuals = partial(tiles.write_block, lane, given.values, transposed=True)
            state.step_forward(lane, held, given, layout.result, keep, keep_residuals)
        elif layout.job == "scan":
            state.step_forward(lane, held, given, layout.result, None, partial(_keep_outputs, lane, half, s, step))
        else:
            state.step_forward(lane, held, given)
        header = ranges.read_header(work, s.vectors)
        tiles.signal(lane, s.done, layout.result is not None)
        if layout.job == "scan":
            ranges.leave(p, work, header, lane, half, held)
    lane = tiles.lane_in(warp)
    if layout.job == "replay":
        _await_own_stores(lane)
    elif layout.result is None:
        if work.linear:
            state.store_in_two_parts(lane, half, held, p.links, ranges.index_of(p, work, work.split - 1))
        else:
            state.store(lane, half, held, p.split_states, ranges.index_of(p, work, work.split - 1))


@T.macro
def _transfer(p: Parameters, layout: _Layout, work: Range, warp: Value) -> None:
    if tiles.is_loader():
        for step in tiles.loop(work.steps):
            _load(p, layout, work, step)
    elif layout.job == "replay" and tiles.is_storer():
        for step in tiles.loop(work.steps):
            s = layout.stage(step)
            do.wait(s.done, s.phase)
            header = ranges.read_header(work, s.vectors)
            do.store_tile(p.result, header.first, header.count, work.head, s.values)
            do.commit_stores()
            do.await_stores()
            do.arrive(s.free)


@T.macro
def _transfer_and_normalize(p: Parameters, layout: _Layout, work: Range, warp: Value) -> None:
    """The norm needs all four warps, so the loader and the storer work between its steps."""
    if tiles.is_loader():
        for step in tiles.loop(T.min(work.steps, layout.stages)):
            _load(p, layout, work, step)
    for step in tiles.loop(work.steps):
        s, lane, header = layout.stage(step), tiles.lane_in(warp), ranges.look_up(p, work, step)
        if tiles.is_storer() and p.gated != 0:
            do.wait(s.spare_free, step + 1)
            do.expect(s.gates_full, TILE)
            do.load_tile(p.z, header.first, header.count, work.head, s.spare + TILE, s.gates_full)
        if tiles.is_loader() and step + layout.stages < work.steps:
            _load(p, layout, work, step + layout.stages)
        do.wait(s.done, s.phase)
        if tiles.is_storer() and p.wants_result != 0:
            do.store_tile(p.result, header.first, header.count, work.head, s.spare)
            do.commit_stores()
        if p.gated != 0:
            do.wait(s.gates_full, step)
            do.sync_warp()
            gated_norm.write_y(p, work, header, lane, s.spare, s.spare + TILE)
        if tiles.is_storer():
            do.await_stores()
        tiles.signal(lane, s.spare_free, False)


@T.macro
def _run(p: Parameters, layout: _Layout, block: Value) -> None:
    warp = tiles.start_block(layout)
    work = (ranges.summary_range if layout.result is None else ranges.whole_range)(p, block, layout.reverse)
    if layout.job == "replay" and T.get_thread_binding() == 0:
        p.progress[block] = 0
    if work.steps > 0:
        roles = _carry, _prepare, _transfer_and_normalize if layout.job == "scan" else _transfer
        registers = (176, 112, 48) if layout.job == "scan" else (176, 136, 24)
        tiles.take_role(warp, registers, *(partial(role, p, layout, work) for role in roles))


def scan(job: str) -> Any:
    """The kernel for a job. Those of these parameters that it does not use are dropped."""

    @T.prim_func
    def kernel(
        blocks: T.int32, heads: T.int32, group: T.int32, ranges: T.int32, segments: T.int32, cutoff: T.float32,
        table: ints, splits: ints, records: floats, split_states: floats, links: word_array, linked: ints,
        q: tensor_map, k: tensor_map, values: tensor_map, result: tensor_map, wants_result: T.int32,
        given: floats, has_given: T.int32, last: floats, wants_last: T.int32, states: raw_bytes, systems: raw_bytes,
        progress: ints, gated: T.int32, z: tensor_map, weight: floats, eps: T.float32, silu: T.int32, y: elements,
    ) -> None:  # fmt: skip
        with T.Kernel(blocks, threads=512) as block:
            _run(SimpleNamespace(**locals()), _Layout(job), block)

    return kernel
