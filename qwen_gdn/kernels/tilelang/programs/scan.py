"""The kernels that scan the state over a range of one head's chunks. A block has four warpgroups:

0 and 1    hold the state
2          solves for A and P of the next chunk; one of its threads loads the chunks ahead, and one stores o
3          writes the system of the chunk after that

2 and 3 each have a long chain of dependent instructions, which one warpgroup could not finish in time. They have no
time left for the mixer's gated norm, so 0 and 1 compute it between their steps.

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
    do,
    elements,
    floats,
    ints,
    raw_bytes,
    tensor_map,
)
from qwen_gdn.kernels.tilelang.programs.ranges import Header, Parameters, Range
from qwen_gdn.kernels.tilelang.programs.tiles import BLOCK, TILE, Lane

_CARRYING = 1  # a named barrier
_AHEAD = 2  # A and P have two buffers each
_SPARE_READERS = 9  # each warp of the norm, and the storer


class _Layout:
    """A kernel's job and its shared memory. A stage passes its barriers in the order full, ready, done.

    The two spare tiles hold o of two steps in `scan`, and the entering state in `replay`.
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
        self.arrivals = [*(count for count in (1, 4, 8) for _ in range(self.stages)), 4, *[_SPARE_READERS] * 2]
        self._barriers = arena.take(8 * len(self.arrivals))
        self.size = arena.size

    def place(self, base: Value) -> None:
        self.base = base

    def barrier(self, index: Value) -> Value:
        return self.base + self._barriers + 8 * index

    def stage(self, step: Value) -> Any:
        """The addresses that a step uses, and the phase of its barriers."""
        place = step % self.stages
        k, inverse = self.base + self._tiles + place * self.stage_bytes, self.base + self._squares + step % 2 * TILE
        full, ready, done = (self.barrier(kind * self.stages + place) for kind in range(3))
        return SimpleNamespace(
            k=k, values=k + TILE, q=k + 2 * TILE, inverse=inverse, scores=inverse + BLOCK,
            system=self.base + self._system, spare=self.base + self._spare,
            outputs=self.base + self._spare + step % 2 * TILE,
            vectors=self.base + self._vectors + place * chunk.VECTORS,
            full=full, ready=ready, done=done, phase=step // self.stages,
            system_full=self.barrier(3 * self.stages), outputs_free=self.barrier(3 * self.stages + 1 + step % 2),
        )  # fmt: skip


@T.macro
def _load(p: Parameters, layout: _Layout, work: Range, step: Value) -> None:
    s, key_head = layout.stage(step), T.truncdiv(work.head, p.group)
    header = ranges.announce(p, work, step, s.vectors, s.done, s.phase + 1)
    do.expect(s.full, layout.stage_bytes + chunk.RECORD)
    ranges.load_record(p, work, header, s.vectors, s.full)
    do.load_tile(p.k, header.first, header.count, key_head, s.k, s.full)
    if layout.reads_q:
        do.load_tile(p.q, header.first, header.count, key_head, s.q, s.full)
    do.load_tile(p.values, header.first, T.Select(work.linear, 0, header.count), work.head, s.values, s.full)
    if layout.job == "scan" and p.gated != 0:
        do.prefetch_tile(p.z, header.first, header.count, work.head)


@T.macro
def _retire(p: Parameters, layout: _Layout, work: Range, step: Value, warp: Value) -> None:
    """Waits for a step, starts to store its result, and loads the next chunk into its stage."""
    s = layout.stage(step)
    do.wait(s.done, s.phase)
    if layout.job == "replay":
        if tiles.is_loader(warp):
            header = ranges.read_header(work, s.vectors)
            do.store_tile(p.result, header.first, header.count, work.head, s.values)
            do.commit_stores()
            do.await_stores()
    elif layout.job == "scan" and p.wants_result != 0 and tiles.is_storer(warp):
        outputs = ranges.look_up(p, work, step)
        do.store_tile(p.result, outputs.first, outputs.count, work.head, s.outputs)
        do.commit_stores()
    if step + layout.stages < work.steps and tiles.is_loader(warp):
        _load(p, layout, work, step + layout.stages)
    do.sync_warp()


@T.macro
def _free_outputs(layout: _Layout, step: Value, warp: Value) -> None:
    if layout.job == "scan":
        if tiles.is_storer(warp):
            do.await_stores()
            do.arrive(layout.stage(step).outputs_free)
        do.sync_warp()


@T.macro
def _write_systems(p: Parameters, layout: _Layout, work: Range, warp: Value) -> None:
    kk = tiles.sums()
    for step in tiles.loop(work.steps):
        s, lane = layout.stage(step), tiles.lane_in(warp)
        do.wait(s.full, s.phase)
        tiles.begin()
        tiles.multiply(kk, s.k, s.k, depth=128, right_transposed=True)
        do.commit_wgmma()
        tiles.finish(kk)
        system = chunk.coupling(lane, s.vectors, kk)
        square = chunk.invert_square(lane, system)
        if step > 0:  # the system has one buffer
            earlier = layout.stage(step - 1)
            do.wait(earlier.ready, earlier.phase)
        if layout.job == "replay":
            tiles.await_own_rows(lane)
        chunk.write_system(lane, s.system, system, square)
        if layout.job == "replay":
            index = ranges.index_of(p, work, ranges.read_header(work, s.vectors).slot)
            tiles.store_own_rows(lane, p.systems, index * BLOCK, s.system, (0,))
        tiles.signal(lane, s.system_full, False)
    if layout.job == "replay":
        tiles.await_own_rows(tiles.lane_in(warp))


@T.macro
def _solve_systems(p: Parameters, layout: _Layout, work: Range, warp: Value) -> None:
    if tiles.is_loader(warp):
        for step in tiles.loop(T.min(work.steps, layout.stages)):
            _load(p, layout, work, step)
    do.sync_warp()
    qk: Buffer = tiles.sums() if layout.reads_q else None
    for step in tiles.loop(work.steps + _AHEAD):
        if step >= _AHEAD:
            _retire(p, layout, work, step - _AHEAD, warp)
        if step < work.steps:
            s, lane = layout.stage(step), tiles.lane_in(warp)
            do.wait(s.full, s.phase)
            if layout.reads_q:
                tiles.begin()
                tiles.multiply(qk, s.q, s.k, depth=128, right_transposed=True)
                do.commit_wgmma()
            chunk.derive_factors(lane, s.vectors)
            if layout.reads_q:
                weights = chunk.decays(lane, s.vectors, True)
                tiles.finish(qk)
                for i in T.unroll(32):
                    qk[i] *= weights[i]
            do.wait(s.system_full, step)
            chunk.solve(tiles.lane_in(warp), s.vectors, s.system, s.inverse, qk, s.scores)
            tiles.signal(lane, s.ready)
        if step >= _AHEAD:
            _free_outputs(layout, step - _AHEAD, warp)


@T.macro
def _keep_state(p: Parameters, work: Range, header: Header, lane: Lane, half: Value, s: Any, rounded: Buffer) -> None:
    tiles.await_own_rows(lane)
    state.write_rounded(lane, half, s.spare, rounded)
    start = ranges.index_of(p, work, header.slot) * (2 * TILE)
    tiles.store_own_rows(lane, p.states, start, s.spare, (half, half + 2))


@T.macro
def _store_link(p: Parameters, layout: _Layout, index: Value, lane: Lane, half: Value, held: Buffer) -> None:
    """Writes M^T in two parts, by way of the first stages."""
    tile = layout.stage(0).k
    do.sync(_CARRYING, 256)
    for part, packed in enumerate(tiles.in_two_parts(held, 0, 64)):
        state.write_rounded(lane, half, tile + part * (2 * TILE), packed)
    tiles.store_own_rows(lane, p.links, index * (4 * TILE), tile, tuple(half + 2 * part for part in range(4)))
    tiles.await_own_rows(lane)


def _keep_outputs(lane: Lane, half: Value, s: Any, step: Value, outputs: Buffer) -> None:
    do.wait(s.outputs_free, step // 2 + 1)
    tiles.write_block(lane, s.outputs + half * BLOCK, outputs, True)


@T.macro
def _normalize(p: Parameters, layout: _Layout, work: Range, step: Value, warp: Value) -> None:
    """This warp's rows of a step's y."""
    s, lane = layout.stage(step), tiles.lane_in(warp)
    if p.gated != 0:
        gated_norm.write_y(p, work, ranges.look_up(p, work, step), lane, warp, s.outputs, (s.done, s.phase))
    tiles.signal(lane, s.outputs_free, False)


@T.macro
def _carry(p: Parameters, layout: _Layout, work: Range, warp: Value) -> None:
    half = warp >> 2
    held = ranges.first_state(p, work, tiles.lane_in(warp), half)
    for step in tiles.loop(work.steps):
        s, lane = layout.stage(step), tiles.lane_in(warp)
        do.wait(s.full, s.phase)
        ranges.enter(p, work, ranges.read_header(work, s.vectors), lane, half, held)
        do.wait(s.ready, s.phase)
        given = state.Inputs(s.q, s.k, s.values + half * BLOCK, s.inverse, s.scores, s.vectors)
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
            # The first warpgroup runs ahead by one norm, so that the norm of each overlaps the matmuls of the other.
            if step + half > 0:
                _normalize(p, layout, work, step - 1 + half, warp)
    if layout.job == "scan" and half == 0:
        _normalize(p, layout, work, work.steps - 1, warp)
    lane = tiles.lane_in(warp)
    if layout.job == "replay":
        tiles.await_own_rows(lane)
    elif layout.result is None:
        if work.linear:
            _store_link(p, layout, ranges.index_of(p, work, work.split - 1), lane, half, held)
        else:
            state.store_split(lane, half, held, p.split_states, ranges.index_of(p, work, work.split - 1))


@T.macro
def _run(p: Parameters, layout: _Layout, block: Value) -> None:
    warp = tiles.start_block(layout)
    work = (ranges.summary_range if layout.result is None else ranges.whole_range)(p, block, layout.reverse)
    if layout.job == "replay" and T.get_thread_binding() == 0:
        p.progress[block] = 0
    if work.steps > 0:
        roles = [partial(role, p, layout, work) for role in (_carry, _solve_systems, _write_systems)]
        tiles.take_role(warp, (176, 88, 72), *roles)


def scan(job: str) -> Any:
    """The kernel for a job. Those of these parameters that it does not use are dropped."""

    @T.prim_func
    def kernel(
        blocks: T.int32, heads: T.int32, group: T.int32, ranges: T.int32, segments: T.int32, cutoff: T.float32,
        table: ints, splits: ints, records: floats, split_states: floats, links: raw_bytes, linked: ints,
        q: tensor_map, k: tensor_map, values: tensor_map, result: tensor_map, wants_result: T.int32,
        given: floats, has_given: T.int32, last: floats, wants_last: T.int32, states: raw_bytes, systems: raw_bytes,
        progress: ints, gated: T.int32, z: tensor_map, z_rows: elements, z_stride: T.int32, weight: floats,
        eps: T.float32, silu: T.int32, y: elements,
    ) -> None:  # fmt: skip
        with T.Kernel(blocks, threads=512) as block:
            _run(SimpleNamespace(**locals()), _Layout(job), block)

    return kernel
