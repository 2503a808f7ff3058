"""The mixer's gated norm, y = w o rsqrt(mean(o^2) + eps) gate(z), from a tile of o, and from z in L2.

Each warp that holds the state takes some rows, as does each that writes the systems. 16 lanes share a row. A thread's
rows go side by side, as a warp that waits for one shuffle after another takes longer than the rest of the step.
"""

from dataclasses import dataclass

import tilelang.language as T

from qwen_gdn.kernels.tilelang.formats import CHUNK, HEAD_SIZE
from qwen_gdn.kernels.tilelang.programs import tiles
from qwen_gdn.kernels.tilelang.programs.ptx import Buffer, Value, at, do, f32, wide
from qwen_gdn.kernels.tilelang.programs.ranges import Header, Parameters, Range, index_of
from qwen_gdn.kernels.tilelang.programs.tiles import BLOCK, Lane

WARPS = 12
_CARRYING_ROWS = 6  # of each of the first eight warps
_LOG2_E = 1.4426950216293335  # as fp32 holds it


@dataclass(frozen=True, eq=False)
class Share:
    """A warp's `2 * pairs` rows from `first` on, and the registers for a thread's part of z in them."""

    first: Value
    pairs: int
    gates: Buffer


def share_of(warp: Value, carries: bool) -> Share:
    """That of a warp that carries the state, or of one in the last warpgroup."""
    rows = _CARRYING_ROWS if carries else (CHUNK - 8 * _CARRYING_ROWS) // 4
    return Share(warp * rows if carries else 8 * _CARRYING_ROWS + (warp & 3) * rows, rows // 2, tiles.words(2 * rows))


def _place(lane: Lane, share: Share) -> tuple[Value, Value]:
    """A thread's first row and first column."""
    return share.first + (lane.index >> 4), (lane.index & 15) * 8


@T.macro
def load_gates(p: Parameters, work: Range, header: Header, lane: Lane, share: Share) -> None:
    """Starts to read z. It takes long to come, so the callers have other work before `write_y`."""
    row, column = _place(lane, share)
    source = wide(header.first + row) * wide(p.z_stride) + wide(work.head * HEAD_SIZE + column)
    for r in T.unroll(share.pairs):
        place = source + wide(2 * r * p.z_stride)
        do.stream_words(at(share.gates, 4 * r), at(p.z_rows, place), row + 2 * r < header.count)


@T.macro
def write_y(p: Parameters, work: Range, header: Header, lane: Lane, share: Share, o: Value) -> None:
    """From the tile `o`, and from what `load_gates` has read."""
    outputs, squares, weights = tiles.words(4 * share.pairs), tiles.sums(share.pairs), tiles.sums(8)
    row, column = _place(lane, share)
    for half in T.unroll(2):
        do.load_words(at(weights, 4 * half), at(p.weight, column + 4 * half))
    tiles.fill(squares, 0.0)
    for r in T.unroll(share.pairs):
        place = (column >> 6) * BLOCK + (row + 2 * r) * 128 + ((lane.index ^ (row + 2 * r)) & 7) * 16
        do.read_words(at(outputs, 4 * r), o + place)
    for i in T.unroll(8 * share.pairs):
        value = tiles.unpacked(outputs, i)
        squares[i // 8] += value * value
    for bits in (1, 2, 4, 8):
        for r in T.unroll(share.pairs):
            squares[r] += f32.swap(squares[r], bits)
    start, results = index_of(p, work, header.first + row) * HEAD_SIZE + wide(column), tiles.sums(8 * share.pairs)
    for r in T.unroll(share.pairs):
        scale = f32.rsqrt(squares[r] * (1.0 / HEAD_SIZE) + p.eps)
        for i in T.unroll(8):
            gate = tiles.unpacked(share.gates, 8 * r + i)
            sigmoid = f32.reciprocal(1.0 + f32.exp2(gate * -_LOG2_E))
            normed = tiles.unpacked(outputs, 8 * r + i) * scale * weights[i]
            results[8 * r + i] = normed * (sigmoid * T.Select(p.silu != 0, gate, 1.0))
    packed = tiles.rounded(results)
    tiles.materialize(packed)  # or each row gets a branch of its own, and the rows no longer overlap
    for r in T.unroll(share.pairs):
        target = start + wide(p.heads * (2 * HEAD_SIZE * r))
        do.store_words(at(p.y, target), at(packed, 4 * r), row + 2 * r < header.count)
