"""The mixer's gated norm, y = w o rsqrt(mean(o^2) + eps) gate(z), from a tile of o, and from z in L2.

Each of eight warps takes eight rows, and 16 lanes share a row. A thread's four rows go side by side, as a warp that
waits for one shuffle after another takes longer than the rest of the step.
"""

import tilelang.language as T

from qwen_gdn.kernels.tilelang.formats import HEAD_SIZE
from qwen_gdn.kernels.tilelang.programs import tiles
from qwen_gdn.kernels.tilelang.programs.ptx import Value, at, do, f32, wide
from qwen_gdn.kernels.tilelang.programs.ranges import Header, Parameters, Range, index_of
from qwen_gdn.kernels.tilelang.programs.tiles import BLOCK, Lane

_LOG2_E = 1.4426950216293335  # as fp32 holds it


@T.macro
def write_y(
    p: Parameters, work: Range, header: Header, lane: Lane, warp: Value, o: Value, written: tuple[Value, Value]
) -> None:
    """`warp` is from 0 to 7. The tile `o` is complete once the barrier has passed the phase in `written`."""
    outputs, gates, squares, weights = tiles.words(), tiles.words(), tiles.sums(4), tiles.sums(8)
    row, column = warp * 8 + (lane.index >> 4), (lane.index & 15) * 8
    source = wide(header.first + row) * wide(p.z_stride) + wide(work.head * HEAD_SIZE + column)
    for r in T.unroll(4):
        do.stream_words(at(gates, 4 * r), at(p.z_rows, source + wide(2 * r * p.z_stride)), row + 2 * r < header.count)
    for half in T.unroll(2):
        do.load_words(at(weights, 4 * half), at(p.weight, column + 4 * half))
    do.wait(*written)
    tiles.fill(squares, 0.0)
    for r in T.unroll(4):
        place = (column >> 6) * BLOCK + (row + 2 * r) * 128 + ((lane.index ^ (row + 2 * r)) & 7) * 16
        do.read_words(at(outputs, 4 * r), o + place)
    for i in T.unroll(32):
        value = tiles.unpacked(outputs, i)
        squares[i // 8] += value * value
    for bits in (1, 2, 4, 8):
        for r in T.unroll(4):
            squares[r] += f32.swap(squares[r], bits)
    start, results = index_of(p, work, header.first + row) * HEAD_SIZE + wide(column), tiles.sums()
    for r in T.unroll(4):
        scale = f32.rsqrt(squares[r] * (1.0 / HEAD_SIZE) + p.eps)
        for i in T.unroll(8):
            gate = tiles.unpacked(gates, 8 * r + i)
            sigmoid = f32.reciprocal(1.0 + f32.exp2(gate * -_LOG2_E))
            normed = tiles.unpacked(outputs, 8 * r + i) * scale * weights[i]
            results[8 * r + i] = normed * (sigmoid * T.Select(p.silu != 0, gate, 1.0))
    packed = tiles.rounded(results)
    tiles.materialize(packed)  # or each row gets a branch of its own, and the rows no longer overlap
    for r in T.unroll(4):
        target = start + wide(p.heads * (2 * HEAD_SIZE * r))
        do.store_words(at(p.y, target), at(packed, 4 * r), row + 2 * r < header.count)
