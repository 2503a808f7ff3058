"""Every gradient of the gated delta rule in one scan, last chunk first, from what `replay` wrote.

    X = D * (dO R^T)      Y = -strict_lower(D * (dV R^T))       E = X * Q K^T + Y * K K^T
    Fq = c * (dO S^T)     Fv = c * (dV S^T)                     Fr = e * (R dS'^T)          B = diag(beta)

    dQ = Fq + X B K       dK = B Fr - Fv + (X B)^T Q + (Y B + B Y^T) K

Warpgroups 0 and 1 hold dS, find dV, and then each take half the columns of dQ and dK. Warpgroup 2 finds A and P, then
X and Y. Each of the three writes one part of the gates' partial sums, which are those of `triton/chunk_grads.py`.
Warpgroup 3 has a thread that loads, one that stores, and two warps that find <S, dS'>.
"""

from functools import partial
from types import SimpleNamespace
from typing import Any

import tilelang.language as T

from qwen_gdn.kernels.tilelang import formats
from qwen_gdn.kernels.tilelang.programs import chunk, ranges, state, tiles
from qwen_gdn.kernels.tilelang.programs.ptx import Buffer, Value, at, do, f32, floats, ints, raw_bytes, tensor_map, wide
from qwen_gdn.kernels.tilelang.programs.ranges import Header, Parameters, Range
from qwen_gdn.kernels.tilelang.programs.tiles import BLOCK, TILE, VECTOR, Lane

# Only q, k and the vectors have two stages. dQ and dK take the place of q and k.
_BUFFERS = {
    "dout": TILE, "residuals": TILE, "dvalues": TILE, "state": 2 * TILE, "dstate": 2 * TILE,
    "system": BLOCK, "inverse": BLOCK, "scores": BLOCK, "x": BLOCK, "y": BLOCK,
    "column_sums": 4 * VECTOR, "traces": 128,
}  # fmt: skip
# The arrivals at each barrier, in the order of a step. A warp arrives once.
_STAGE_BARRIERS = {"full": 1, "done": 12, "free": 1}
_BARRIERS = {
    "system_full": 1,
    "dstate_full": 8,
    "ready": 4,  # A, P and the factors
    "tiles_full": 1,  # dO and R
    "written": 8,  # dV, and dS' for the matmuls
    "state_full": 1,
    "squares": 4,  # X and Y
    "consumed": 15,  # dO, R, dV, S and dS' have been read, and q and k by all but their own warpgroup
}


class _Layout(tiles.SharedMemory):
    def __init__(self) -> None:
        arena = tiles.Arena()
        self._tiles = arena.take(4 * TILE)
        self._buffers = {name: arena.take(size) for name, size in _BUFFERS.items()}
        self._vectors = arena.take(2 * chunk.VECTORS)
        super().__init__(arena, [*_BARRIERS.values(), *(count for count in _STAGE_BARRIERS.values() for _ in range(2))])

    def stage(self, step: Value) -> Any:
        """The addresses that a step uses. The barriers of its stage are in `phase`, and the others in `step`."""
        place = step % 2
        q = self.base + self._tiles + place * (2 * TILE)
        vectors = self.base + self._vectors + place * chunk.VECTORS
        return SimpleNamespace(
            q=q, k=q + TILE, vectors=vectors, header=vectors + chunk.HEADER, step=step, phase=step // 2,
            earlier_done=self.barrier(len(_BARRIERS) + 3 - place),
            **{name: self.base + offset for name, offset in self._buffers.items()},
            **{name: self.barrier(index) for index, name in enumerate(_BARRIERS)},
            **{name: self.barrier(len(_BARRIERS) + 2 * index + place) for index, name in enumerate(_STAGE_BARRIERS)},
        )  # fmt: skip


@T.macro
def _load(p: Parameters, layout: _Layout, work: Range) -> None:
    for step in tiles.loop(work.steps):
        s = layout.stage(step)
        ranges.announce(p, work, step, s.header, s.free, s.phase + 1)
        header = ranges.read_header(work, s.header)
        index, tile = ranges.index_of(p, work, header.slot), (header.first, header.count, work.head)
        do.expect(s.full, 2 * TILE + chunk.RECORD)
        ranges.load_record(p, work, header, s.vectors, s.full)
        do.load_tile(p.q, header.first, header.count, work.key_head, s.q, s.full)
        do.load_tile(p.k, header.first, header.count, work.key_head, s.k, s.full)
        do.wait(s.ready, step + 1)
        do.expect(s.system_full, BLOCK)
        do.load_bytes(at(p.systems, index * BLOCK), BLOCK, s.system, s.system_full)
        # These have a single buffer each, which is free only briefly, so they are prefetched into L2.
        do.prefetch_tile(p.dout, *tile)
        do.prefetch_tile(p.dvalues, *tile)
        do.prefetch_bytes(at(p.states, index * (2 * TILE)), 2 * TILE)
        do.wait(s.consumed, step + 1)
        do.expect(s.tiles_full, 2 * TILE)
        do.load_tile(p.dout, *tile, s.dout, s.tiles_full)
        do.load_tile(p.dvalues, *tile, s.residuals, s.tiles_full)
        do.expect(s.state_full, 2 * TILE)
        do.load_bytes(at(p.states, index * (2 * TILE)), 2 * TILE, s.state, s.state_full)


def _finish_stores(then: Value) -> None:
    do.commit_stores()
    do.await_stores()
    do.arrive(then)


@T.macro
def _store(p: Parameters, layout: _Layout, work: Range, block: Value) -> None:
    """Of two paired heads, the second adds its dQ and dK to the first's, while those are still in L2."""
    follows, pair = (block & p.paired) != 0, block >> 1
    for step in tiles.loop(work.steps):
        s = layout.stage(step)
        do.wait(s.full, s.phase)
        header = ranges.read_header(work, s.header)
        do.wait(s.written, step)
        do.store_tile(p.dvalues, header.first, header.count, work.head, s.dvalues)
        _finish_stores(s.consumed)
        tile = (header.first, header.count, work.head >> p.paired)
        do.wait(s.done, s.phase)
        if follows:
            do.acquire(at(p.progress, pair), step + 1)
            do.add_tile(p.dq, *tile, s.q)
            do.add_tile(p.dk, *tile, s.k)
        else:
            do.store_tile(p.dq, *tile, s.q)
            do.store_tile(p.dk, *tile, s.k)
        _finish_stores(s.free)
        if p.paired != 0 and not follows:
            do.release(at(p.progress, pair), step + 1)


@T.macro
def _write_sums(p: Parameters, work: Range, header: Header, part: Value, token: Value, rows: dict[int, Value]) -> None:
    start = (ranges.index_of(p, work, header.slot) * formats.PARTS + wide(part)) * (formats.SUMS * formats.CHUNK)
    for row, value in rows.items():
        p.sums[start + wide(token) + row * formats.CHUNK] = value


@T.macro
def _row_dots(lane: Lane, block: Value, matrices: tuple[Buffer, ...]) -> Buffer:
    """For each matrix, the dots of this thread's two rows with those of a block."""
    dots, packed = tiles.sums(2 * len(matrices)), tiles.words(4)
    tiles.fill(dots, 0.0)
    for fragment in T.unroll(4):
        do.read_matrices(at(packed), tiles.fragment_address(lane, block, lane.warp, fragment), False)
        for i in T.unroll(8):
            entry = tiles.unpacked(packed, i)
            for m, matrix in enumerate(matrices):
                dots[2 * m + i % 4 // 2] += matrix[8 * fragment + i] * entry
    tiles.sum_rows(dots)
    return dots


def _own(lane: Lane, pairs: Buffer, m: int = 0) -> Value:
    """Of two rows' values, that of the row which this thread writes: the first thread of four takes the first."""
    return T.Select(lane.column == 0, pairs[2 * m], pairs[2 * m + 1])


@T.macro
def _through_states(p: Parameters, work: Range, lane: Lane, half: Value, s: Any) -> None:
    """This warpgroup's 64 columns of dQ and dK."""
    dk, other = tiles.sums(), tiles.sums()
    q, k, entering = s.q + half * BLOCK, s.k + half * BLOCK, s.state + half * TILE
    do.wait(s.written, s.step)
    do.wait(s.state_full, s.step)
    tiles.begin()
    tiles.multiply(dk, s.residuals, s.dstate + half * TILE, depth=128)
    tiles.multiply(other, s.dvalues, entering, depth=128)
    do.commit_wgmma()
    write, erase = tiles.rows_of(lane, s.vectors + chunk.WRITE), tiles.rows_of(lane, s.vectors + chunk.ERASE)
    tiles.finish(dk, other)
    with_keys = _row_dots(lane, k, (dk, other))
    written, erased = _own(lane, with_keys), _own(lane, with_keys, 1) * _own(lane, erase)
    for i in T.unroll(32):
        dk[i] *= write[i % 4 // 2]
    tiles.pin(dk)  # in one step, the result would take 32 registers of its own
    for i in T.unroll(32):
        dk[i] += other[i] * erase[i % 4 // 2]

    dq = tiles.sums()
    tiles.begin(dk)
    tiles.multiply(dq, s.dout, entering, depth=128)
    do.commit_wgmma()
    read = tiles.rows_of(lane, s.vectors + chunk.READ)
    tiles.finish(dq)
    tiles.signal(lane, s.consumed, False)
    do.wait(s.squares, s.step)
    tiles.begin(dk)
    tiles.multiply(dk, s.x, q, add=True, left_transposed=True)
    tiles.multiply(dk, s.y, k, add=True)
    do.commit_wgmma()
    for i in T.unroll(32):
        dq[i] *= read[i % 4 // 2]
    with_queries = _row_dots(lane, q, (dq,))
    tiles.begin(dq)
    tiles.multiply(dq, s.x, k, add=True)
    do.commit_wgmma()
    token = lane.row + (lane.column & 2) * 4
    of_queries = _own(lane, with_queries) + erased
    header = ranges.read_header(work, s.header)
    tiles.finish(dq, dk)
    do.sync(1 + half, 128)  # every warp's matmuls have read q and k
    do.wait(s.consumed, s.step)
    if lane.column < 4:
        trace = f32.read(s.traces + half * 4) * f32.read(s.vectors + chunk.THROUGH)
        terms = {
            formats.SUM_FROM_HERE: of_queries + T.Select(token == 63, trace, 0.0),
            formats.SUM_BEFORE: written * f32.read(s.vectors + chunk.WRITE + token * 4),
            formats.SUM_DBETA: written * f32.read(s.vectors + chunk.WEAK_TAIL + token * 4),
        }
        _write_sums(p, work, header, 1 + half, token, terms)
    tiles.write_block(lane, q, tiles.rounded(dq))
    tiles.write_block(lane, k, tiles.rounded(dk))


def _keep_dstate(lane: Lane, half: Value, s: Any, rounded: Buffer) -> None:
    state.write_rounded(lane, half, s.dstate, rounded)
    tiles.signal(lane, s.dstate_full, False)
    do.wait(s.ready, s.step)
    do.wait(s.tiles_full, s.step)


def _keep_dvalues(lane: Lane, half: Value, s: Any, dvalues: Buffer) -> None:
    tiles.write_block(lane, s.dvalues + half * BLOCK, dvalues, True)
    tiles.signal(lane, s.written)


@T.macro
def _carry(p: Parameters, layout: _Layout, work: Range, warp: Value) -> None:
    half = warp >> 2
    held = ranges.first_state(p, work, tiles.lane_in(warp), half)
    for step in tiles.loop(work.steps):
        s, lane = layout.stage(step), tiles.lane_in(warp)
        do.wait(s.full, s.phase)
        ranges.enter(p, work, ranges.read_header(work, s.header), lane, half, held)
        given = state.Inputs(s.q, s.k, s.dout + half * BLOCK, s.inverse, s.scores, s.vectors)
        state.step_backward(
            lane, held, given, partial(_keep_dstate, lane, half, s), partial(_keep_dvalues, lane, half, s)
        )
        _through_states(p, work, lane, half, s)
        header = ranges.read_header(work, s.header)
        tiles.signal(lane, s.done)
        ranges.leave(p, work, header, lane, half, held)


@T.macro
def _trace(layout: _Layout, work: Range, warp: Value) -> None:
    """This warp's half of <S, dS'>. Small matmuls would each wait for the large ones, and take twice as long."""
    for step in tiles.loop(work.steps):
        s, lane = layout.stage(step), tiles.lane_in(warp)
        left, right, partial_sums = tiles.words(4), tiles.words(4), tiles.sums(2)
        tiles.fill(partial_sums, 0.0)
        do.wait(s.dstate_full, step)
        do.wait(s.state_full, step)
        for i in T.unroll(32, unroll_factor=2):
            offset = (warp & 1) * TILE + lane.index * 16 + i * 512
            do.read_words(at(left), s.state + offset)
            do.read_words(at(right), s.dstate + offset)
            for n in T.unroll(8):
                partial_sums[n % 2] += tiles.unpacked(left, n) * tiles.unpacked(right, n)
        trace = T.alloc_var("float32", init=partial_sums[0] + partial_sums[1])
        for bits in (1, 2, 4, 8, 16):
            trace += f32.swap(trace, bits)
        if lane.index == 0:
            do.write(s.traces + (warp & 1) * 4, trace)
        tiles.signal(lane, s.consumed, False)


@T.macro
def _write_column_sums(lane: Lane, target: Value, partial: Buffer) -> None:
    """Sums 16 columns over the eight threads that share them. Each exchange halves what a thread holds."""
    for count in (8, 4, 2):
        upper = (lane.index & (2 * count)) != 0
        for i in T.unroll(count):
            given = f32.swap(T.Select(upper, partial[i], partial[i + count]), 2 * count)
            partial[i] = T.Select(upper, partial[i + count], partial[i]) + given
    for e in T.unroll(2):
        do.write(target + lane.warp * VECTOR + lane.index * 8 + e * 4, partial[e])


@T.macro
def _sum_paths(p: Parameters, work: Range, lane: Lane, s: Any, paths: Buffer, diagonals: Buffer) -> None:
    """Writes the chunk's own part of the sums.

    `paths` is E without its diagonal and its columns' scales. `diagonals` has that of E, and then that of dV R^T.
    """
    of_rows, of_columns = tiles.sums(2), tiles.sums(16)
    tiles.fill(of_rows, 0.0)
    for j in T.unroll(8):
        strengths = tiles.columns_of(lane, s.vectors + chunk.STRENGTH, j)
        for n in T.unroll(4):
            of_rows[n // 2] += paths[4 * j + n] * strengths[n % 2]
        for e in T.unroll(2):
            of_columns[2 * j + e] = paths[4 * j + e] + paths[4 * j + 2 + e]
    tiles.sum_rows(of_rows)
    tiles.sum_rows(diagonals)
    _write_column_sums(lane, s.column_sums, of_columns)
    do.sync(3, 128)
    if lane.column < 4:
        token = lane.row + lane.column * 4
        later = sum(f32.read(s.column_sums + warp * VECTOR + token * 4) for warp in (0, 1, 2, 3))
        strength = f32.read(s.vectors + chunk.STRENGTH + token * 4)
        k_scale = f32.read(s.vectors + chunk.K_SCALE + token * 4)
        of_strong = _own(lane, diagonals, 1) * f32.reciprocal(strength)
        terms = {
            formats.SUM_FROM_HERE: _own(lane, of_rows) - later * strength,
            formats.SUM_DBETA: k_scale
            * T.Select(chunk.is_strong(strength, k_scale), of_strong, _own(lane, diagonals) + later),
        }
        _write_sums(p, work, ranges.read_header(work, s.header), 0, token, terms)


def _times_strength(lane: Lane, s: Any, square: Buffer) -> Buffer:
    return tiles.by_column(lane, s.vectors + chunk.STRENGTH, lambda i, beta: square[i] * beta)


@T.macro
def _within_chunk(p: Parameters, work: Range, lane: Lane, s: Any, paths: Buffer) -> None:
    """The paths between the chunk's own tokens. `paths` comes as D * q k^T. X is found while dV is under way."""
    x, y, kk, diagonals = tiles.sums(), tiles.sums(), tiles.sums(), tiles.sums(4)
    do.wait(s.tiles_full, s.step)
    tiles.begin()
    tiles.multiply(x, s.dout, s.residuals, depth=128, right_transposed=True)
    do.commit_wgmma()
    decays = chunk.decays(lane, s.vectors, False)
    q_scales, k_scales = tiles.rows_of(lane, s.vectors + chunk.Q_SCALE), tiles.rows_of(lane, s.vectors + chunk.K_SCALE)
    for h in T.unroll(2):
        k_scales[h] = -k_scales[h]
    tiles.pin(k_scales)
    tiles.fill(diagonals, 0.0)
    tiles.finish(x)
    for i in T.unroll(32):
        h, is_own = i % 4 // 2, chunk.on_diagonal(lane, i)
        x[i] *= q_scales[h]
        paths[i] *= x[i]
        x[i] *= decays[i]
        diagonals[h] = T.Select(is_own, paths[i], diagonals[h])
        paths[i] = T.Select(is_own, 0.0, paths[i])
        decays[i] = T.Select(is_own, 0.0, decays[i] * k_scales[h])
    tiles.materialize(paths, decays, diagonals)
    do.wait(s.earlier_done, (s.step + 1) // 2 + 1)  # X and Y have been read
    tiles.write_block(lane, s.x, _times_strength(lane, s, x))

    do.wait(s.written, s.step)
    tiles.begin()
    tiles.multiply(y, s.dvalues, s.residuals, depth=128, right_transposed=True)
    do.commit_wgmma()
    tiles.finish(y)
    for i in T.unroll(32):
        diagonals[2 + i % 4 // 2] = T.Select(chunk.on_diagonal(lane, i), y[i], diagonals[2 + i % 4 // 2])
        y[i] *= decays[i]
    tiles.materialize(y, diagonals)
    tiles.begin()
    tiles.multiply(kk, s.k, s.k, depth=128, right_transposed=True)
    do.commit_wgmma()
    tiles.write_symmetric(lane, s.y, _times_strength(lane, s, y))
    tiles.signal(lane, s.squares)
    tiles.finish(kk)
    tiles.signal(lane, s.consumed, False)
    for i in T.unroll(32):
        paths[i] += y[i] * kk[i]
    _sum_paths(p, work, tiles.lane_in(lane.warp), s, paths, diagonals)


@T.macro
def _prepare(p: Parameters, layout: _Layout, work: Range, warp: Value) -> None:
    qk, weighed = tiles.sums(), tiles.sums()
    for step in tiles.loop(work.steps):
        s, lane = layout.stage(step), tiles.lane_in(warp)
        do.wait(s.full, s.phase)
        tiles.begin()
        tiles.multiply(qk, s.q, s.k, depth=128, right_transposed=True)
        do.commit_wgmma()
        chunk.derive_factors(lane, s.vectors, True)
        decays = chunk.decays(lane, s.vectors, False)
        tiles.finish(qk)
        do.wait(s.system_full, step)
        for i in T.unroll(32):
            qk[i] *= decays[i]
            weighed[i] = qk[i]
        tiles.materialize(qk)
        tiles.scale_columns(lane, weighed, s.vectors + chunk.STRENGTH)
        chunk.solve(tiles.lane_in(warp), s.vectors, s.system, s.inverse, weighed, s.scores)
        tiles.signal(lane, s.ready)
        _within_chunk(p, work, tiles.lane_in(warp), s, qk)
        tiles.signal(lane, s.done, False)


@T.macro
def _transfer(p: Parameters, layout: _Layout, work: Range, block: Value, warp: Value) -> None:
    if warp >= 14:
        _trace(layout, work, warp)
    elif tiles.is_loader(warp):
        _load(p, layout, work)
    elif tiles.is_storer(warp):
        _store(p, layout, work, block)


@T.macro
def _run(p: Parameters, layout: _Layout, block: Value) -> None:
    warp = tiles.start_block(layout, maps=(p.q, p.k, p.dout, p.dvalues))
    work = ranges.whole_range(p, block, True)
    carry, prepare, transfer = [partial(role, p, layout, work) for role in (_carry, _prepare, _transfer)]
    tiles.take_role(warp, (168, 144, 32), carry, prepare, partial(transfer, block))


def backward() -> Any:
    """The kernel. `dvalues` comes holding R. `dq` and `dk` have a head for each value head, or for each pair.

    `paired` blocks must be launched as clusters of two, so that both run at once; `replay` zeroes their `progress`.
    """

    @T.prim_func
    def kernel(
        blocks: T.int32, heads: T.int32, group: T.int32, segments: T.int32, table: ints, splits: ints, records: floats,
        split_states: floats, q: tensor_map, k: tensor_map, dout: tensor_map, states: raw_bytes, systems: raw_bytes,
        dq: tensor_map, dk: tensor_map, dvalues: tensor_map, sums: floats, paired: T.int32, progress: ints,
        given: floats, has_given: T.int32, last: floats, wants_last: T.int32,
    ) -> None:  # fmt: skip
        with T.Kernel(blocks, threads=512) as block:
            _run(SimpleNamespace(**locals()), _Layout(), block)

    return kernel
