"""The kernels that find what crosses a split, with the warpgroups of `pipeline.py`.

summary             finds B and M, where the state that crosses a split is M S + B for the S at the split before
summary_backward    finds the same B for the state's gradient; its M is the transpose

B and M each take a block that scans forward. One block could find both by going from the last chunk to the first, but
its rounding errors would leave the span of the keys, where no later token erases them.
"""

from typing import Any

import tilelang.language as T

from qwen_gdn.kernels.tilelang import formats
from qwen_gdn.kernels.tilelang.programs import chunk, pipeline, ranges, state, tiles
from qwen_gdn.kernels.tilelang.programs.pipeline import Layout
from qwen_gdn.kernels.tilelang.programs.ptx import Buffer, Value, at, do
from qwen_gdn.kernels.tilelang.programs.ranges import Parameters, Range
from qwen_gdn.kernels.tilelang.programs.tiles import BLOCK, TILE, Lane

_CARRYING, _PREPARING = 1, 2  # named barriers; the second is one of two


@T.macro
def _store_link(p: Parameters, layout: Layout, index: Value, lane: Lane, half: Value, held: Buffer) -> None:
    """Writes M^T in two parts, by way of the first stages."""
    tile = layout.stage(0).k
    do.sync(_CARRYING, 256)
    for part, packed in enumerate(tiles.in_two_parts(held)):
        state.write_rounded(lane, half, tile + part * (2 * TILE), packed)
    tiles.store_own_rows(lane, p.links, index * (4 * TILE), tile, tuple(half + 2 * part for part in range(4)))
    tiles.await_own_rows(lane)


@T.macro
def _carry(p: Parameters, layout: Layout, work: Range, warp: Value) -> None:
    half = warp >> 2
    held = ranges.first_state(p, work, tiles.lane_in(warp), half)
    for step in tiles.loop(work.steps):
        s, lane = layout.stage(step), tiles.lane_in(warp)
        given = pipeline.await_step(p, work, lane, half, s, held)
        if work.reverse:
            state.step_backward(lane, held, given)
        else:
            state.step_forward(lane, held, given)
        tiles.signal(lane, s.done, False)
    index = ranges.index_of(p, work, work.split - 1)
    if work.linear:
        _store_link(p, layout, index, tiles.lane_in(warp), half, held)
    else:
        state.store_split(tiles.lane_in(warp), half, held, p.split_states, index)


@T.macro
def _prepare_in_turns(p: Parameters, layout: Layout, work: Range, warp: Value) -> None:
    """The role of both other warpgroups in the forward pass. No P is needed, so its buffer holds the system."""
    turn = (warp >> 2) & 1
    if turn == 0:
        pipeline.fill_stages(p, layout, work, warp)
    for pair in tiles.loop((work.steps + 1 - turn) >> 1):
        step = 2 * pair + turn
        s, lane = layout.stage(step), tiles.lane_in(warp)
        system, square = pipeline.find_system(lane, s, True)
        if step >= pipeline.AHEAD:
            pipeline.retire(p, layout, work, step - pipeline.AHEAD, warp)
        chunk.write_system(lane, s.scores, system, square)
        do.sync(_PREPARING + turn, 128)
        chunk.solve(tiles.lane_in(warp), s.vectors, s.scores, s.inverse, None, s.scores)
        tiles.signal(lane, s.ready)


@T.macro
def _load_systems(p: Parameters, layout: Layout, work: Range, warp: Value) -> None:
    """The role of the last warpgroup in the backward pass, for which `replay` has stored the systems."""
    for step in tiles.loop(work.steps):
        s, lane = layout.stage(step), tiles.lane_in(warp)
        earlier = layout.stage(step + layout.stages - 1)  # the step before, one phase on
        index = ranges.index_of(p, work, p.table[ranges.row_of(work, step) + formats.SLOT])
        if tiles.is_storer(warp):
            do.prefetch_bytes(at(p.systems, index * BLOCK), BLOCK)
        if lane.warp > 0:  # the first system then does not queue behind the chunks
            do.wait(s.full, s.phase)
        chunk.derive_factors(lane, s.vectors)
        do.wait(earlier.ready, earlier.phase + 1)
        if lane.warp > 0:
            tiles.signal(lane, s.system_full, False)
        elif tiles.is_loader(warp):
            do.expect(s.system_full, BLOCK)
            do.load_bytes(at(p.systems, index * BLOCK), BLOCK, s.system, s.system_full)
        do.sync_warp()


@T.macro
def _run(p: Parameters, layout: Layout, block: Value) -> None:
    warp = pipeline.start_block(p, layout)
    if layout.job == "summary":
        work = ranges.range_before(p, block)
        if work.steps > 0:
            if warp < 8:
                do.set_registers(template=(168,))
                _carry(p, layout, work, warp)
            else:
                do.set_registers(template=(88,))
                _prepare_in_turns(p, layout, work, warp)
    else:
        pipeline.run(p, layout, ranges.range_after(p, block), warp, _carry, _load_systems, (176, 112, 48))


def summary(job: str) -> Any:
    """The kernel for a job."""
    return pipeline.program(job, _run)
