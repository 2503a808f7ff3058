"""The kernels that scan the state forward over a range of one head's chunks, with the warpgroups of `pipeline.py`.

scan      writes o, or the mixer's y
replay    writes what `backward` reads: each chunk's entering state, its system, and R

The mixer's gated norm is shared among the warpgroups that have time for it between their steps: all but the third.
"""

from functools import partial
from typing import Any

import tilelang.language as T

from qwen_gdn.kernels.tilelang.programs import gated_norm, pipeline, ranges, state, tiles
from qwen_gdn.kernels.tilelang.programs.gated_norm import Share
from qwen_gdn.kernels.tilelang.programs.pipeline import Layout
from qwen_gdn.kernels.tilelang.programs.ptx import Buffer, Value, do
from qwen_gdn.kernels.tilelang.programs.ranges import Header, Parameters, Range
from qwen_gdn.kernels.tilelang.programs.tiles import BLOCK, TILE, Lane


@T.macro
def _keep_state(p: Parameters, work: Range, header: Header, lane: Lane, half: Value, s: Any, rounded: Buffer) -> None:
    tiles.await_own_rows(lane)
    state.write_rounded(lane, half, s.spare, rounded)
    start = ranges.index_of(p, work, header.slot) * (2 * TILE)
    tiles.store_own_rows(lane, p.states, start, s.spare, (half, half + 2))


@T.macro
def _replay(p: Parameters, layout: Layout, work: Range, warp: Value) -> None:
    half = warp >> 2
    held = ranges.first_state(p, work, tiles.lane_in(warp), half)
    for step in tiles.loop(work.steps):
        s, lane = layout.stage(step), tiles.lane_in(warp)
        given = pipeline.await_step(p, work, lane, half, s, held)
        keep = partial(_keep_state, p, work, ranges.read_header(work, s.header), lane, half, s)
        keep_residuals = partial(tiles.write_block, lane, given.values, transposed=True)
        state.step_forward(lane, held, given, "residuals", keep, keep_residuals)
        tiles.signal(lane, s.done)
    tiles.await_own_rows(tiles.lane_in(warp))


@T.macro
def _write_and_store_systems(p: Parameters, layout: Layout, work: Range, warp: Value) -> None:
    """The role of the last warpgroup in `replay`."""
    for step in tiles.loop(work.steps):
        pipeline.write_system(p, layout, work, step, warp)
    tiles.await_own_rows(tiles.lane_in(warp))


@T.macro
def _load_gates(p: Parameters, layout: Layout, work: Range, step: Value, warp: Value, share: Share) -> None:
    if p.gated != 0:
        header = ranges.read_header(work, layout.stage(step).header)
        gated_norm.load_gates(p, work, header, tiles.lane_in(warp), share)


@T.macro
def _normalize(p: Parameters, layout: Layout, work: Range, step: Value, warp: Value, share: Share) -> None:
    """This warp's rows of a step's y."""
    if p.gated != 0:
        s, lane = layout.stage(step), tiles.lane_in(warp)
        do.wait(s.done, s.phase)
        gated_norm.write_y(p, work, ranges.read_header(work, s.header), lane, share, s.outputs)
        tiles.signal(lane, s.outputs_free, False)


@T.macro
def _keep_outputs(
    p: Parameters, layout: Layout, work: Range, step: Value, warp: Value, share: Share, outputs: Buffer
) -> None:
    s, half = layout.stage(step), warp >> 2
    _load_gates(p, layout, work, T.max(step - 1, 0), warp, share)
    do.wait(s.outputs_free, step // 2 + 1)
    tiles.write_block(tiles.lane_in(warp), s.outputs + half * BLOCK, outputs, True)


@T.macro
def _carry(p: Parameters, layout: Layout, work: Range, warp: Value) -> None:
    """The norm comes a step late, so that neither warpgroup waits for the other's half of o."""
    half = warp >> 2
    held = ranges.first_state(p, work, tiles.lane_in(warp), half)
    for step in tiles.loop(work.steps):
        s, lane, share = layout.stage(step), tiles.lane_in(warp), gated_norm.share_of(warp, True)
        given = pipeline.await_step(p, work, lane, half, s, held)
        state.step_forward(
            lane, held, given, "outputs", None, partial(_keep_outputs, p, layout, work, step, warp, share)
        )
        header = ranges.read_header(work, s.header)
        tiles.signal(lane, s.done)
        ranges.leave(p, work, header, lane, half, held)
        if step > 0:
            _normalize(p, layout, work, step - 1, warp, share)
    last = gated_norm.share_of(warp, True)
    _load_gates(p, layout, work, work.steps - 1, warp, last)
    _normalize(p, layout, work, work.steps - 1, warp, last)


@T.macro
def _write_systems_and_y(p: Parameters, layout: Layout, work: Range, warp: Value) -> None:
    """The norm of a chunk takes the time in which the next one in its stage is loaded."""
    for step in tiles.loop(work.steps + layout.stages):
        if step >= layout.stages:
            share = gated_norm.share_of(warp, False)
            _load_gates(p, layout, work, step - layout.stages, warp, share)
            _normalize(p, layout, work, step - layout.stages, warp, share)
        if step < work.steps:
            pipeline.write_system(p, layout, work, step, warp)


@T.macro
def _run(p: Parameters, layout: Layout, block: Value) -> None:
    warp = pipeline.start_block(p, layout)
    work = ranges.whole_range(p, block, False)
    if layout.job == "scan":
        pipeline.run(p, layout, work, warp, _carry, _write_systems_and_y, (176, 88, 72))
    else:
        if T.get_thread_binding() == 0:
            p.progress[block] = 0
        pipeline.run(p, layout, work, warp, _replay, _write_and_store_systems, (176, 88, 72))


def scan(job: str) -> Any:
    """The kernel for a job."""
    return pipeline.program(job, _run)
