"""Moves 64 x 64 matrices between a warpgroup's registers and shared memory, and multiplies them.

In shared memory such a matrix is a block: 64 rows of 128 bytes, swizzled. A tile, 64 x 128, is two blocks.
In registers it is 32 sums for each thread, or the same values as 16 words: sum 4 j + 2 h + e is the entry in row
`row + 8 h` and column `column + 8 j + e`. Words are also wgmma's left operand. A fragment is 16 of a warp's columns.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from qwen_gdn.kernels.tilelang.programs.ptx import Buffer, Value, at, do, f32, i32, u32, wide

BLOCK = 8192
TILE = 2 * BLOCK
WARP_ROWS = BLOCK // 4  # a warp's 16 rows of a block
VECTOR = 256  # a float for each token

Role = Callable[..., None]


@dataclass(frozen=True, eq=False)
class Lane:
    """A thread's place in its warpgroup."""

    index: Value  # in its warp
    warp: Value
    row: Value
    column: Value
    straight: Value  # the byte offset that it gives ldmatrix for the first fragment of the first warp
    transposed: Value  # the same for its own warp, where shared memory holds the transpose


class Arena:
    """Lays out shared memory."""

    def __init__(self) -> None:
        self.size = 0

    def take(self, size: int) -> int:
        """The offset of `size` more bytes. Blocks come first, as they must start at a multiple of 1,024."""
        self.size += size
        return self.size - size


class SharedMemory:
    """A kernel's buffers in an arena, and after them a barrier for each count of `arrivals`."""

    def __init__(self, arena: Arena, arrivals: list[Value]) -> None:
        self.base, self.arrivals = 0, arrivals
        self._barriers = arena.take(8 * len(arrivals))
        self.size = arena.size

    def place(self, base: Value) -> None:
        self.base = base

    def barrier(self, index: Value) -> Value:
        return self.base + self._barriers + 8 * index


@T.macro
def start_block(layout: Any, threads: int = 512, maps: tuple[Value, ...] = ()) -> Value:
    """Allocates a layout's `size`, places it, and gives each barrier its `arrivals`. Returns the warp's number.

    The tensor `maps` are fetched while the block looks up its first chunk.
    """
    shared = T.alloc_shared((layout.size,), "uint8")
    base = i32.shared_address(at(shared))
    layout.place(base)
    if T.get_thread_binding() == 0:
        for index, count in enumerate(layout.arrivals):
            do.init_barrier(layout.barrier(index), count)
        do.publish()
    if T.get_thread_binding() == 32:
        for tensor in maps:
            do.prefetch_map(tensor)
    do.sync(0, threads)
    warp = i32.uniform(T.get_thread_binding() >> 5)
    return warp


@T.macro
def take_role(warp: Value, registers: tuple[int, int, int], carry: Role, third: Role, fourth: Role) -> None:
    """The first two warpgroups carry the state."""
    if warp < 8:
        do.set_registers(template=registers[:1])
        carry(warp)
    elif warp < 12:
        do.set_registers(template=registers[1:2])
        third(warp)
    else:
        do.set_registers(template=registers[2:])
        fourth(warp)


def is_elected(warp: Value, which: int) -> Value:
    """Whether the calling thread issues the TMA instructions of that warp of its warpgroup. The whole warp must ask."""
    return T.And(warp & 3 == which, i32.elect() != 0)


def is_loader(warp: Value) -> Value:
    """Whether it is that of the first warp."""
    return is_elected(warp, 0)


def is_storer(warp: Value) -> Value:
    """Whether it is that of the second warp, which issues the stores."""
    return is_elected(warp, 1)


@T.macro
def lane_in(warp: Value) -> Lane:
    """The calling thread, given its warp's number in the block.

    What follows from it is computed after this call. Made inside a loop, that saves registers at a little more work.
    """
    index = i32.lane() & 31
    own = warp & 3
    straight = (index & 15) * 128 + ((index >> 4) ^ (index & 7)) * 16
    transposed = ((index >> 4) * 8 + (index & 7)) * 128 + ((own * 2 + ((index >> 3) & 1)) ^ (index & 7)) * 16
    return Lane(index, own, own * 16 + (index >> 2), (index & 3) * 2, straight, transposed)


def loop(count: Value) -> Any:
    """A loop that the compiler does not unroll, which would cost registers."""
    return T.unroll(count, unroll_factor=1)


def sums(count: int = 32) -> Buffer:
    """fp32 registers."""
    return T.alloc_local((count,), "float32")


def words(count: int = 16) -> Buffer:
    """Registers of two 16-bit elements each."""
    return T.alloc_local((count,), "uint32")


@T.macro
def fill(registers: Buffer, value: float) -> None:
    """Sets every register."""
    for i in T.unroll(registers.shape[0]):
        registers[i] = value


def fragment_address(lane: Lane, block: Value, rows: Value, fragment: Value) -> Value:
    """What ldmatrix takes for the 16 x 16 square at (16 rows, 16 fragment)."""
    return block + rows * WARP_ROWS + (lane.straight ^ (fragment * 32))


def _address(lane: Lane, block: Value, fragment: Value, transposed: bool) -> Value:
    return (
        block + lane.transposed + fragment * WARP_ROWS
        if transposed
        else fragment_address(lane, block, lane.warp, fragment)
    )


@T.macro
def read_block(lane: Lane, block: Value, transposed: bool = False) -> Buffer:
    """A block, or its transpose, as words."""
    result = words()
    for fragment in T.unroll(4):
        do.read_matrices(at(result, 4 * fragment), _address(lane, block, fragment, transposed), transposed)
    return result


@T.macro
def write_block(lane: Lane, block: Value, packed: Buffer, transposed: bool = False, start: int = 0) -> None:
    """Writes 16 words from `start` on."""
    for fragment in T.unroll(4):
        do.write_matrices(_address(lane, block, fragment, transposed), at(packed, start + 4 * fragment), transposed)


@T.macro
def write_symmetric(lane: Lane, block: Value, lower: Buffer) -> None:
    """Writes a strictly lower matrix plus its transpose."""
    below = (lane.index >> 2) - lane.column
    own = T.Select(below > 1, T.uint32(0xFFFFFFFF), T.Select(below > 0, T.uint32(0xFFFF), T.uint32(0)))
    for fragment in T.unroll(4):
        if fragment < lane.warp:
            do.write_matrices(_address(lane, block, fragment, True), at(lower, 4 * fragment), True)
        elif fragment == lane.warp:
            lower[4 * fragment + 2] = u32.transpose(lower[4 * fragment + 1])
            for m in (0, 3):
                mirrored = u32.transpose(lower[4 * fragment + m])
                lower[4 * fragment + m] = lower[4 * fragment + m] & own | mirrored & ~own
        if fragment <= lane.warp:
            do.write_matrices(_address(lane, block, fragment, False), at(lower, 4 * fragment), False)


@T.macro
def rounded(values: Buffer) -> Buffer:
    """Sums as words."""
    result = words(values.shape[0] // 2)
    for i in T.unroll(values.shape[0] // 2):
        result[i] = u32.pack(values[2 * i], values[2 * i + 1])
    return result


@T.macro
def in_two_parts(values: Buffer) -> tuple[Buffer, Buffer]:
    """Sums as words, and as words what that rounding left over."""
    high, low = rounded(values), words(values.shape[0] // 2)
    for i in T.unroll(values.shape[0] // 2):
        low[i] = u32.pack(*(values[2 * i + e] - f32.unpack(high[i], e) for e in (0, 1)))
    return high, low


def unpacked(packed: Buffer, i: Value) -> Value:
    """Value i of some words."""
    return f32.unpack(packed[i // 2], i % 2)


@T.macro
def columns_of(lane: Lane, vector: Value, j: Value) -> Buffer:
    """A vector's entries for this thread's two columns in group j."""
    pair = sums(2)
    do.read_pair(at(pair), vector + (lane.column + 8 * j) * 4)
    return pair


@T.macro
def rows_of(lane: Lane, vector: Value) -> Buffer:
    """A vector's entries for this thread's two rows."""
    pair = sums(2)
    for h in T.unroll(2):
        pair[h] = f32.read(vector + (lane.row + 8 * h) * 4)
    return pair


@T.macro
def by_column(lane: Lane, vector: Value, entry: Callable[[Value, Value], Value]) -> Buffer:
    """Words of `entry(i, factor)`, where the factor is the vector's for the column of sum i."""
    result = words()
    for j in T.unroll(8):
        factors = columns_of(lane, vector, j)
        for h in T.unroll(2):
            result[2 * j + h] = u32.pack(entry(4 * j + 2 * h, factors[0]), entry(4 * j + 2 * h + 1, factors[1]))
    return result


@T.macro
def scale_columns(lane: Lane, values: Buffer, vector: Value) -> None:
    """Multiplies each column by the vector's entry."""
    for j in T.unroll(8):
        factors = columns_of(lane, vector, j)
        for i in T.unroll(4):
            values[4 * j + i] *= factors[i % 2]


@T.macro
def sum_rows(partial: Buffer) -> None:
    """Adds up each register over the four threads that share a row."""
    for i in T.unroll(partial.shape[0]):
        for bits in (1, 2):
            partial[i] += f32.swap(partial[i], bits)


def pin(*buffers: Buffer) -> None:
    """Keeps the compiler from moving work on these registers past this point."""
    for registers in buffers:
        do.pin(at(registers), template=(int(registers.shape[0]),))


def materialize(*buffers: Buffer) -> None:
    """Has these registers computed by this point, as before a wait. It costs a branch."""
    for registers in buffers:
        do.materialize(at(registers), template=(int(registers.shape[0]),))


def begin(*written: Buffer) -> None:
    """Opens a batch of matmuls, given the registers that were computed for it."""
    pin(*written)
    do.begin_wgmma()


def finish(*results: Buffer, pending: int = 0) -> None:
    """Waits for all batches but the last `pending`, given the registers that they fill."""
    do.await_wgmma(template=(pending,))
    pin(*results)


def multiply(
    result: Buffer, left: Buffer | Value, right: Value, *,
    depth: int = 64, add: bool = False, left_transposed: bool = False, right_transposed: bool = False, start: int = 0,
) -> None:  # fmt: skip
    """Starts `result = left right`, into the 32 sums from `start` on. `left` is words, or an address.

    An operand that is 128 deep is two consecutive blocks. A transposed operand is the transpose of its blocks.
    """
    for step in range(depth // 16):
        along, down = (step // 4 * BLOCK + step % 4 * size for size in (32, WARP_ROWS))
        flags, b = (add or step > 0, not right_transposed), (right, along if right_transposed else down)
        if hasattr(left, "shape"):
            do.wgmma(at(result, start), at(left, 4 * step), *b, template=flags)
        else:
            do.wgmma(
                at(result, start), left, down if left_transposed else along, *b, template=(*flags, left_transposed)
            )


@T.macro
def store_own_rows(lane: Lane, target: Buffer, start: Value, source: Value, blocks: tuple[Value, ...]) -> None:
    """Starts to copy this warp's rows of some blocks to global memory, swizzled as they are."""
    do.publish()
    do.sync_warp()
    if lane.index == 0:
        for block in blocks:
            offset = block * BLOCK + lane.warp * WARP_ROWS
            do.store_bytes(at(target, start + wide(offset)), WARP_ROWS, source + offset)
        do.commit_stores()


@T.macro
def await_own_rows(lane: Lane) -> None:
    """Waits until `store_own_rows` has read them."""
    if lane.index == 0:
        do.await_stores()
    do.sync_warp()


@T.macro
def signal(lane: Lane, barrier: Value, wrote: bool = True) -> None:
    """Arrives once for the warp. What it wrote is then ready for any reader."""
    if wrote:
        do.publish()
    do.sync_warp()
    if lane.index == 0:
        do.arrive(barrier)
