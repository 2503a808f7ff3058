"""What the scans and the summaries share: the ring of chunks in shared memory, and the warpgroups that prepare them.

A block has four warpgroups:

0 and 1    hold the state
2          solves for A and P of the next chunk; it also loads the chunks ahead, and stores o
3          writes the system of the chunk after that, or in `summary_backward` loads it; `scan` gives it more work

2 and 3 each have a long chain of dependent instructions, which one warpgroup could not finish in time. In
`summary` their parts would be unequal, so each does both for every other chunk.
"""

from collections.abc import Callable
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
    i32,
    ints,
    raw_bytes,
    tensor_map,
)
from qwen_gdn.kernels.tilelang.programs.ranges import Parameters, Range
from qwen_gdn.kernels.tilelang.programs.tiles import BLOCK, TILE, Lane

AHEAD = 2  # A and P have two buffers each
_HEADER_BYTES = 16
_SOLVING = 4  # a named barrier


class Layout(tiles.SharedMemory):
    """A kernel's job and its shared memory. A stage passes its barriers in the order full, ready, done.

    The two spare tiles hold o of two steps in `scan`, and the entering state in `replay`.
    """

    def __init__(self, job: str, gated: Value) -> None:
        self.job = job
        self.reads_q, self.stores = job in ("scan", "summary_backward"), job in ("scan", "replay")
        self.stages, self.stage_bytes = (3, 3 * TILE) if self.reads_q else (4, 2 * TILE)
        arena = tiles.Arena()
        self._tiles = arena.take(self.stages * self.stage_bytes)
        self._squares = arena.take(4 * BLOCK)
        self._system = arena.take(BLOCK)
        self._spare = arena.take(2 * TILE if self.stores else 0)
        self._vectors = arena.take(self.stages * chunk.VECTORS)
        readers = T.Select(gated != 0, 1 + gated_norm.WARPS, 1) if job == "scan" else 1  # of o, with its storer
        super().__init__(arena, [*(count for count in (1, 4, 8) for _ in range(self.stages)), 4, readers, readers])

    def stage(self, step: Value) -> Any:
        """The addresses that a step uses, and the phase of its barriers."""
        place = step % self.stages
        k, inverse = self.base + self._tiles + place * self.stage_bytes, self.base + self._squares + step % 2 * TILE
        full, ready, done = (self.barrier(kind * self.stages + place) for kind in range(3))
        vectors, phase = self.base + self._vectors + place * chunk.VECTORS, step // self.stages
        return SimpleNamespace(
            k=k, values=k + TILE, q=k + 2 * TILE, inverse=inverse, scores=inverse + BLOCK,
            system=self.base + self._system, spare=self.base + self._spare,
            outputs=self.base + self._spare + step % 2 * TILE,
            vectors=vectors, header=vectors + chunk.HEADER + phase % 4 * _HEADER_BYTES,
            full=full, ready=ready, done=done, phase=phase,
            system_full=self.barrier(3 * self.stages), outputs_free=self.barrier(3 * self.stages + 1 + step % 2),
        )  # fmt: skip


@T.macro
def _load_record(p: Parameters, layout: Layout, work: Range, step: Value) -> None:
    """Also loads the header of the next chunk in this stage.

    A stage has four places for headers, since the norm and the store read one after its stage has been reloaded.
    """
    s, later = layout.stage(step), step + layout.stages
    do.expect(s.full, layout.stage_bytes + chunk.RECORD + _HEADER_BYTES)
    ranges.load_record(p, work, ranges.read_header(work, s.header), s.vectors, s.full)
    row = ranges.row_of(work, T.min(later, work.steps - 1))
    do.load_bytes(at(p.table, row), _HEADER_BYTES, layout.stage(later).header, s.full)


@T.macro
def _load_tile(layout: Layout, work: Range, step: Value, tensor: Value, head: Value, place: str) -> None:
    s = layout.stage(step)
    header = ranges.read_header(work, s.header)
    count = T.Select(work.linear, 0, header.count) if place == "values" else header.count
    do.load_tile(tensor, header.first, count, head, getattr(s, place), s.full)


@T.macro
def _load(p: Parameters, layout: Layout, work: Range, step: Value, warp: Value, with_values: bool = True) -> None:
    """Starts to load a chunk. Each warp starts one part, as all of them would take one thread a fifth of a step."""
    if step < work.steps:
        if tiles.is_elected(warp, 0):
            _load_record(p, layout, work, step)
        if with_values and tiles.is_elected(warp, 1):
            _load_tile(layout, work, step, p.values, work.head, "values")
        if tiles.is_elected(warp, 2):
            _load_tile(layout, work, step, p.k, work.key_head, "k")
        if layout.reads_q and tiles.is_elected(warp, 3):
            _load_tile(layout, work, step, p.q, work.key_head, "q")
            if layout.job == "scan" and p.gated != 0:
                header = ranges.read_header(work, layout.stage(step).header)
                do.prefetch_tile(p.z, header.first, header.count, work.head)
    do.sync_warp()


@T.macro
def fill_stages(p: Parameters, layout: Layout, work: Range, warp: Value) -> None:
    """Starts to load the first chunks."""
    first = layout.stage(warp & 3)
    if (warp & 3) < T.min(work.steps, layout.stages) and i32.elect() != 0:
        ranges.announce(p, work, warp & 3, first.header, first.done, -1)  # a new stage is free
    do.sync(_SOLVING, 128)
    for step in tiles.loop(layout.stages):
        _load(p, layout, work, step, warp)


@T.macro
def retire(p: Parameters, layout: Layout, work: Range, step: Value, warp: Value) -> None:
    """Waits for a step, starts to store its result, and loads the next chunk into its stage."""
    s = layout.stage(step)
    do.wait(s.done, s.phase)
    _load(p, layout, work, step + layout.stages, warp, layout.job != "replay")
    if layout.stores:
        if (layout.job == "replay" or p.wants_result != 0) and tiles.is_storer(warp):
            header, result = ranges.read_header(work, s.header), s.values if layout.job == "replay" else s.outputs
            do.store_tile(p.result, header.first, header.count, work.head, result)
            do.commit_stores()
        do.sync_warp()


@T.macro
def _free_result(p: Parameters, layout: Layout, work: Range, step: Value, warp: Value) -> None:
    """Waits for that store. R has the place of the values, so only now may the next ones come."""
    if layout.stores:
        if tiles.is_storer(warp):
            do.await_stores()
            if layout.job == "scan":
                do.arrive(layout.stage(step).outputs_free)
            elif step + layout.stages < work.steps:
                _load_tile(layout, work, step + layout.stages, p.values, work.head, "values")
        do.sync_warp()


@T.macro
def find_system(lane: Lane, s: Any, with_factors: bool) -> tuple[Buffer, Buffer]:
    """Waits for the chunk with the addresses `s`, and returns what `chunk.write_system` takes."""
    kk = tiles.sums()
    do.wait(s.full, s.phase)
    tiles.begin()
    tiles.multiply(kk, s.k, s.k, depth=128, right_transposed=True)
    do.commit_wgmma()
    if with_factors:
        chunk.derive_factors(lane, s.vectors)
    tiles.finish(kk)
    system = chunk.coupling(lane, s.vectors, kk)
    return system, chunk.invert_square(lane, system)


@T.macro
def write_system(p: Parameters, layout: Layout, work: Range, step: Value, warp: Value) -> None:
    """The last warpgroup's part of a step."""
    s, lane = layout.stage(step), tiles.lane_in(warp)
    system, square = find_system(lane, s, layout.reads_q)  # the solving warpgroup then has more to do than this one
    if step > 0:  # the system has one buffer
        earlier = layout.stage(step - 1)
        do.wait(earlier.ready, earlier.phase)
    if layout.job == "replay":
        tiles.await_own_rows(lane)
    chunk.write_system(lane, s.system, system, square)
    if layout.job == "replay":
        index = ranges.index_of(p, work, ranges.read_header(work, s.header).slot)
        tiles.store_own_rows(lane, p.systems, index * BLOCK, s.system, (0,))
    tiles.signal(lane, s.system_full, False)


@T.macro
def _solve_systems(p: Parameters, layout: Layout, work: Range, warp: Value) -> None:
    fill_stages(p, layout, work, warp)
    qk: Buffer = tiles.sums() if layout.reads_q else None
    for step in tiles.loop(work.steps):
        if step >= AHEAD:
            retire(p, layout, work, step - AHEAD, warp)
        s, lane = layout.stage(step), tiles.lane_in(warp)
        do.wait(s.full, s.phase)
        if layout.reads_q:
            tiles.begin()
            tiles.multiply(qk, s.q, s.k, depth=128, right_transposed=True)
            do.commit_wgmma()
            weights = chunk.decays(lane, s.vectors, True)
            tiles.finish(qk)
            for i in T.unroll(32):
                qk[i] *= weights[i]
        else:
            chunk.derive_factors(lane, s.vectors)
        do.wait(s.system_full, step)
        chunk.solve(tiles.lane_in(warp), s.vectors, s.system, s.inverse, qk, s.scores)
        tiles.signal(lane, s.ready)
        if step >= AHEAD:
            _free_result(p, layout, work, step - AHEAD, warp)
    if layout.stores:
        for back in tiles.loop(T.min(work.steps, AHEAD)):
            late = T.max(work.steps - AHEAD, 0) + back
            retire(p, layout, work, late, warp)
            _free_result(p, layout, work, late, warp)


@T.macro
def await_step(p: Parameters, work: Range, lane: Lane, half: Value, s: Any, held: Buffer) -> state.Inputs:
    """Waits until the step with the addresses `s` can start from the state `held`."""
    do.wait(s.full, s.phase)
    ranges.enter(p, work, ranges.read_header(work, s.header), lane, half, held)
    do.wait(s.ready, s.phase)
    return state.Inputs(s.q, s.k, s.values + half * BLOCK, s.inverse, s.scores, s.vectors)


Role = Callable[[Parameters, Layout, Range, Value], None]


@T.macro
def run(
    p: Parameters, layout: Layout, work: Range, warp: Value, carry: Role, fourth: Role, registers: tuple[int, int, int]
) -> None:
    """Takes a block through its chunks, given the role of its first two warpgroups and that of its last."""
    if work.steps > 0:
        tiles.take_role(warp, registers, *(partial(role, p, layout, work) for role in (carry, _solve_systems, fourth)))


@T.macro
def start_block(p: Parameters, layout: Layout) -> Value:
    """Returns the warp's number."""
    return tiles.start_block(layout, maps=(p.k, p.values, *([p.q] if layout.reads_q else [])))


def program(job: str, body: Callable[[Parameters, Layout, Value], None]) -> Any:
    """The kernel that runs `body` in each block. Those of these parameters that it does not use are dropped."""

    @T.prim_func
    def kernel(
        blocks: T.int32, heads: T.int32, group: T.int32, ranges: T.int32, segments: T.int32, cutoff: T.float32,
        summaries: T.int32, order: ints,
        table: ints, splits: ints, records: floats, split_states: floats, links: raw_bytes, linked: ints,
        q: tensor_map, k: tensor_map, values: tensor_map, result: tensor_map, wants_result: T.int32,
        given: floats, has_given: T.int32, last: floats, wants_last: T.int32, states: raw_bytes, systems: raw_bytes,
        progress: ints, gated: T.int32, z: tensor_map, z_rows: elements, z_stride: T.int32, weight: floats,
        eps: T.float32, silu: T.int32, y: elements,
    ) -> None:  # fmt: skip
        with T.Kernel(blocks, threads=512) as block:
            body(SimpleNamespace(**locals()), Layout(job, gated), block)

    return kernel
