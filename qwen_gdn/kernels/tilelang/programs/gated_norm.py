"""The mixer's gated norm, y = w o rsqrt(mean(o^2) + eps) gate(z), from tiles of o and z. 16 lanes share a row."""

import tilelang.language as T

from qwen_gdn.kernels.tilelang.formats import HEAD_SIZE
from qwen_gdn.kernels.tilelang.programs import tiles
from qwen_gdn.kernels.tilelang.programs.ptx import Buffer, Value, at, do, f32, wide
from qwen_gdn.kernels.tilelang.programs.ranges import Header, Parameters, Range, index_of
from qwen_gdn.kernels.tilelang.programs.tiles import BLOCK, Lane

WARPS = 3
_LOG2_E = 1.4426950216293335  # as fp32 holds it


@T.macro
def weights_of(p: Parameters, lane: Lane) -> Buffer:
    """This thread's eight weights."""
    weights = tiles.sums(8)
    tiles.fill(weights, 0.0)
    if p.gated != 0:
        for i in T.unroll(8):
            weights[i] = p.weight[(lane.index & 15) * 8 + i]
    return weights


@T.macro
def write_y(p: Parameters, walked: Range, header: Header, lane: Lane, weights: Buffer, o: Value, z: Value) -> None:
    """Warps 1 to 3 of a warpgroup call this."""
    outputs, raw, values = tiles.words(4), tiles.words(4), tiles.sums(8)
    for turn in tiles.loop((header.count + 2 * (WARPS - lane.warp) + 1) // (2 * WARPS)):
        row = (turn * WARPS + lane.warp - 1) * 2 + (lane.index >> 4)
        place = ((lane.index >> 3) & 1) * BLOCK + row * 128 + ((lane.index ^ row) & 7) * 16
        do.read_words(at(outputs), o + place)
        do.read_words(at(raw), z + place)
        squares = T.alloc_var("float32", init=0.0)
        for i in T.unroll(8):
            value, gate = tiles.unpacked(outputs, i), tiles.unpacked(raw, i)
            squares += value * value
            sigmoid = f32.reciprocal(1.0 + f32.exp2(gate * -_LOG2_E))
            values[i] = value * weights[i] * (sigmoid * T.Select(p.silu != 0, gate, 1.0))
        for bits in (1, 2, 4, 8):
            squares += f32.swap(squares, bits)
        scale = f32.rsqrt(squares * (1.0 / HEAD_SIZE) + p.eps)
        for i in T.unroll(8):
            values[i] *= scale
        result = tiles.rounded(values)
        if row < header.count:
            target = index_of(p, walked, header.first + row) * HEAD_SIZE + wide((lane.index & 15) * 8)
            do.store_words(at(p.y, target), at(result))
