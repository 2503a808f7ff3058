"""The per-chunk work that does not depend on the state. It runs ahead of the warps that carry the state.

    D_ij = exp(G_i - G_j) for i >= j       N = -strict_lower(D * K K^T) diag(beta)
    A = inverse(I - N)                     P = (D * Q K^T) diag(beta) A

Q and K stand for the rows of q and k times their row scales. The `system` is N in fp16, with each 16 x 16 square of
the diagonal replaced by the inverse of I minus it. A warp solves its 16 rows of A and P from that, in registers.
P is solved for, and not multiplied out of a rounded A, which would lose several bits on nearly repeated keys.
"""

import tilelang.language as T

from qwen_gdn.kernels.tilelang import formats
from qwen_gdn.kernels.tilelang.programs import tiles
from qwen_gdn.kernels.tilelang.programs.ptx import Buffer, Value, at, do, f32, u32
from qwen_gdn.kernels.tilelang.programs.tiles import VECTOR, Lane

# Byte offsets in a stage's vectors: the chunk's record, the factors made from it, and its row of the table.
G, STRENGTH, Q_SCALE, K_SCALE = (
    VECTOR * row for row in (formats.G, formats.STRENGTH, formats.Q_SCALE, formats.K_SCALE)
)
RECORD = VECTOR * formats.RECORD_ROWS
READ = RECORD  # exp(G) times q's row scale
ERASE = READ + VECTOR  # -exp(G) times k's row scale
WRITE = ERASE + VECTOR  # exp(G_last - G) times beta and k's row scale
WEAK_TAIL = WRITE + VECTOR  # the same without beta, and 0 for a strong write
THROUGH = WEAK_TAIL + VECTOR  # exp(G_last), one float
HEADER = THROUGH + 16  # with room for four
VECTORS = THROUGH + 128

_ZERO = T.uint32(0)
_ONE = 0x3C00  # in fp16


def is_strong(strength: Value, k_scale: Value) -> Value:
    """Whether beta is above `formats.STRONG_WRITE`."""
    return strength > k_scale * formats.STRONG_WRITE


@T.macro
def derive_factors(lane: Lane, vectors: Value, backward: bool = False) -> None:
    """Fills in the factors from the record. It takes the last two warps of a warpgroup."""
    if lane.warp >= 2:
        own = vectors + ((lane.warp - 2) * 32 + lane.index) * 4
        g, last = f32.read(own + G), f32.read(vectors + G + VECTOR - 4)
        strength, k_scale, q_scale = f32.read(own + STRENGTH), f32.read(own + K_SCALE), f32.read(own + Q_SCALE)
        since, until = f32.exp2(g), f32.exp2(last - g)
        do.write(own + READ, since * q_scale)
        do.write(own + ERASE, -since * k_scale)
        do.write(own + WRITE, until * strength)
        if backward:
            do.write(own + WEAK_TAIL, T.Select(is_strong(strength, k_scale), 0.0, until * k_scale))
        if lane.warp == 3 and lane.index == 31:
            do.write(vectors + THROUGH, since)


def _column_offset(i: Value) -> Value:
    return i // 4 * 8 + i % 2 - i % 4 // 2 * 8


def distance(lane: Lane, i: Value) -> Value:
    """The row of sum i minus its column."""
    return lane.row - lane.column - _column_offset(i)


def on_diagonal(lane: Lane, i: Value) -> Value:
    """Whether the row of sum i is its column. Half of the sums are ruled out at compile time."""
    return T.And(i % 8 // 4 == i % 4 // 2, lane.row - lane.column == _column_offset(i))


@T.macro
def _decay(lane: Lane, i: Value, g_rows: Buffer, g_columns: Buffer) -> Value:
    """The exponential overflows above the diagonal, so the mask selects."""
    power = f32.exp2(g_rows[i % 4 // 2] - g_columns[i % 2])
    return T.Select(lane.row - lane.column >= _column_offset(i), power, 0.0)


@T.macro
def decays(lane: Lane, vectors: Value, times_strength: bool) -> Buffer:
    """D, or D diag(beta)."""
    result, g_rows = tiles.sums(), tiles.rows_of(lane, vectors + G)
    for j in T.unroll(8):
        g_columns = tiles.columns_of(lane, vectors + G, j)
        for n in T.unroll(4):
            result[4 * j + n] = _decay(lane, 4 * j + n, g_rows, g_columns)
    if times_strength:
        tiles.scale_columns(lane, result, vectors + STRENGTH)
    tiles.materialize(result)  # the callers have a matmul under way meanwhile
    return result


@T.macro
def _small_matmul(left: tuple[Value, ...], right: tuple[Value, ...]) -> Buffer:
    """The upper and the lower 8 x 8 half of a 16 x 16 x 8 matmul, in fp16."""
    total, halves = tiles.sums(4), tiles.words(2)
    tiles.fill(total, 0.0)
    do.mma_half(at(total), *left, *right)
    for h in T.unroll(2):
        halves[h] = u32.pack_half(total[2 * h], total[2 * h + 1])
    return halves


@T.macro
def coupling(lane: Lane, vectors: Value, kk: Buffer) -> Buffer:
    """N in fp16, from k k^T. Its diagonal is not masked."""
    packed, g_rows, k_scales = tiles.words(), tiles.rows_of(lane, vectors + G), tiles.rows_of(lane, vectors + K_SCALE)
    for h in T.unroll(2):
        k_scales[h] = -k_scales[h]
    tiles.pin(k_scales)
    for j in T.unroll(8):
        g_columns, strengths = tiles.columns_of(lane, vectors + G, j), tiles.columns_of(lane, vectors + STRENGTH, j)
        for n in T.unroll(4):
            kk[4 * j + n] *= _decay(lane, 4 * j + n, g_rows, g_columns) * strengths[n % 2] * k_scales[n // 2]
        for h in T.unroll(2):
            packed[2 * j + h] = u32.pack_half(kk[4 * j + 2 * h], kk[4 * j + 2 * h + 1])
    tiles.materialize(packed)
    return packed


@T.macro
def invert_square(lane: Lane, packed: Buffer) -> Buffer:
    """The inverse of I minus this warp's square on the diagonal of the `coupling`.

    It merges diagonal blocks of 2, 4 and 8 rows: a pair's lower-left block is M_2 N_21 M_1. Each factor is then a true
    inverse, and so bounded; powers of N would overflow for parallel keys. No such block holds an entry of N's diagonal.
    """
    square, transposed = tiles.words(4), tiles.words(4)
    for m in (0, 1, 3):
        square[m] = packed[m]
        for fragment in (1, 2, 3):
            square[m] = T.Select(lane.warp == fragment, packed[4 * fragment + m], square[m])
        transposed[m] = u32.transpose(square[m])
    square[2] = _ZERO
    row = lane.index >> 2
    for m in (0, 3):
        of_pair = T.Select(row & 1 == 0, T.uint32(_ONE), square[m] & T.uint32(0xFFFF) | T.uint32(_ONE << 16))
        square[m] = T.Select(row >> 1 == lane.column >> 1, of_pair, _ZERO)
    for level in (1, 2):
        is_corner = (row >> level) ^ 1 == lane.column >> level
        upper, lower = u32.transpose(square[0]), u32.transpose(square[3])
        left = _small_matmul((square[0], _ZERO, _ZERO, square[3]), (transposed[0], transposed[3]))
        for h in T.unroll(2):
            left[h] = T.Select(is_corner, left[h], _ZERO)
        corners = _small_matmul((left[0], _ZERO, _ZERO, left[1]), (upper, lower))
        for h in T.unroll(2):
            square[3 * h] = T.Select(is_corner, corners[h], square[3 * h])
    first = u32.transpose(square[0])
    half_way = _small_matmul((_ZERO, _ZERO, _ZERO, square[3]), (_ZERO, transposed[1]))
    corner = _small_matmul((_ZERO, half_way[1], _ZERO, _ZERO), (first, _ZERO))
    square[1] = corner[1]
    return square


@T.macro
def write_system(lane: Lane, system: Value, packed: Buffer, square: Buffer) -> None:
    """Writes this warp's rows of the system, from the `coupling` and `invert_square`."""
    tiles.write_block(lane, system, packed)
    do.sync_warp()
    do.write_matrices(tiles.fragment_address(lane, system, lane.warp, lane.warp), at(square), False)


@T.macro
def _add_matmul(total: Buffer, start: int, left: Buffer, fragment: int, right: Buffer) -> None:
    for n in (0, 1):
        do.mma_half(
            at(total, start + 4 * n), *(left[4 * fragment + i] for i in (0, 1, 2, 3)), right[2 * n], right[2 * n + 1]
        )


@T.macro
def _solve(lane: Lane, system: Value, problems: list[tuple[Buffer, Buffer | None, Value]]) -> None:
    """For each (B, row scales, block), writes the X with X (I - N) = B, its rows scaled. Last fragment first."""
    square = tiles.words(4)
    solved = [tiles.words() for _ in problems]
    for j in (3, 2, 1, 0):
        for k in (3, 2, 1)[: 3 - j]:
            do.read_matrices(at(square), tiles.fragment_address(lane, system, k, j), True)
            for (given, _, _), known in zip(problems, solved, strict=True):
                _add_matmul(given, 8 * j, known, k, square)
        do.read_matrices(at(square), tiles.fragment_address(lane, system, j, j), True)
        for (given, scales, block), known in zip(problems, solved, strict=True):
            packed, total = tiles.words(4), tiles.sums(8)
            for i in T.unroll(4):
                packed[i] = u32.pack_half(given[8 * j + 2 * i], given[8 * j + 2 * i + 1])
            tiles.fill(total, 0.0)
            _add_matmul(total, 0, packed, 0, square)
            for i in T.unroll(4):
                known[4 * j + i] = u32.pack_half(total[2 * i], total[2 * i + 1])
                scale = 1.0 if scales is None else scales[i % 2]
                packed[i] = u32.pack(total[2 * i] * scale, total[2 * i + 1] * scale)
            do.write_matrices(tiles.fragment_address(lane, block, lane.warp, j), at(packed), False)


@T.macro
def _scores_problem(lane: Lane, vectors: Value, given: Buffer, block: Value) -> tuple[Buffer, Buffer, Value]:
    """P's right-hand side. Each row is divided by its largest entry, to suit fp16."""
    scales, largest, shrink = tiles.rows_of(lane, vectors + Q_SCALE), tiles.sums(2), tiles.sums(2)
    tiles.fill(largest, 2.0**-100)
    for i in T.unroll(32):
        largest[i % 4 // 2] = T.max(largest[i % 4 // 2], T.abs(given[i]))
    for h in T.unroll(2):
        for bits in (1, 2):
            other = f32.swap(largest[h], bits)
            largest[h] = T.max(largest[h], other)
        shrink[h] = f32.reciprocal(largest[h])
        scales[h] *= largest[h]
    for i in T.unroll(32):
        given[i] *= shrink[i % 4 // 2]
    return given, scales, block


@T.macro
def solve(lane: Lane, vectors: Value, system: Value, inverse: Value, weighed: Buffer | None, scores: Value) -> None:
    """Writes A to the block `inverse`, and P to the block `scores` if given (D * q k^T) diag(beta) to overwrite."""
    identity = tiles.sums()
    for i in T.unroll(32):
        identity[i] = T.Select(on_diagonal(lane, i), 1.0, 0.0)
    if weighed is None:
        _solve(lane, system, [(identity, None, inverse)])
    else:
        _solve(lane, system, [(identity, None, inverse), _scores_problem(lane, vectors, weighed, scores)])
