"""The mixer's gated norm, y = w o rsqrt(mean(o^2) + eps) gate(z), from tiles of o and z.

Each of eight warps takes eight rows, two at a time, so 16 lanes share a row.
"""

import tilelang.language as T

from qwen_gdn.kernels.tilelang.formats import HEAD_SIZE
from qwen_gdn.kernels.tilelang.programs import tiles
from qwen_gdn.kernels.tilelang.programs.ptx import Value, at, do, f32, wide
from qwen_gdn.kernels.tilelang.programs.ranges import Header, Parameters, Range, index_of
from qwen_gdn.kernels.tilelang.programs.tiles import BLOCK, Lane

_LOG2_E = 1.4426950216293335  # as fp32 holds it


@T.macro
def _write_rows(p: Parameters, work: Range, header: Header, lane: Lane, warp: Value, o: Value, z: Value, silu: bool) -> None:
    first_row, column, weights = warp * 8 + (lane.index >> 4), (lane.index & 15) * 8, tiles.sums(8)
    for i in T.unroll(8):
        weights[i] = p.weight[column + i]
    target = T.alloc_var("int64", init=index_of(p, work, header.first + first_row) * HEAD_SIZE + wide(column))
    for step in tiles.loop(4):
        row, outputs, gates, values = first_row + 2 * step, tiles.words(4), tiles.words(4), tiles.sums(8)
        place = (column >> 6) * BLOCK + row * 128 + ((lane.index ^ row) & 7) * 16
        do.read_words(at(outputs), o + place)
        do.read_words(at(gates), z + place)
        squares = T.alloc_var("float32", init=0.0)
        for i in T.unroll(8):
            output, gate = tiles.unpacked(outputs, i), tiles.unpacked(gates, i)
            sigmoid = f32.reciprocal(1.0 + f32.exp2(gate * -_LOG2_E))
            squares += output * output
            values[i] = output * weights[i] * (sigmoid * gate if silu else sigmoid)
        for bits in (1, 2, 4, 8):
            squares += f32.swap(squares, bits)
        scale = f32.rsqrt(squares * (1.0 / HEAD_SIZE) + p.eps)
        for i in T.unroll(8):
            values[i] *= scale
        do.store_words(at(p.y, target), at(tiles.rounded(values)), row < header.count)
        target += wide(p.heads * (2 * HEAD_SIZE))


@T.macro
def write_y(p: Parameters, work: Range, header: Header, lane: Lane, warp: Value, o: Value, z: Value) -> None:
    """`warp` is from 0 to 7. Each kind of gate has a loop of its own, which saves an instruction for every element."""
    if p.silu != 0:
        _write_rows(p, work, header, lane, warp, o, z, True)
    else:
        _write_rows(p, work, header, lane, warp, o, z, False)
