"""One chunk's step of the state, or of its gradient. Two warpgroups each hold 64 rows of S^T [V, K] in registers.

    forward     W = V - c * (K S)    R = A W    O = c * (Q S) + P W    S' = c_last S + K^T (beta e * R)
    backward    dV = P^T dO + A^T (beta e * (K dS'))                   dS = c_last dS' + Q^T (c * dO) - K^T (c * dV)

with c = exp(G) and e = exp(G_last - G). Every matmul is taken transposed, so its left operand is the previous
result, still in registers, and the two warpgroups never wait for each other.
"""

from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T

from qwen_gdn.kernels.tilelang.formats import HEAD_SIZE
from qwen_gdn.kernels.tilelang.programs import chunk, tiles
from qwen_gdn.kernels.tilelang.programs.ptx import Buffer, Value, at, do, f32, wide
from qwen_gdn.kernels.tilelang.programs.tiles import BLOCK, TILE, Lane


@dataclass(frozen=True, eq=False)
class Inputs:
    """Where a chunk's operands lie in shared memory."""

    q: Value
    k: Value
    values: Value  # this warpgroup's block of V, or of dO
    inverse: Value
    scores: Value
    vectors: Value


def _corner(lane: Lane, half: Value, index: Value) -> Value:
    return wide(index) * HEAD_SIZE**2 + wide(lane.column * HEAD_SIZE + half * 64 + lane.row)


def _offset(i: int) -> int:
    return (i // 4 * 8 + i % 2) * HEAD_SIZE + i % 4 // 2 * 8


@T.macro
def load(lane: Lane, half: Value, state: Buffer, states: Buffer, index: Value) -> None:
    """Reads one of some fp32 [K, V] states."""
    corner = _corner(lane, half, index)
    for i in list(range(64)):
        state[i] = states[corner + _offset(i)]


@T.macro
def store(lane: Lane, half: Value, state: Buffer, states: Buffer, index: Value) -> None:
    """The counterpart of `load`."""
    corner = _corner(lane, half, index)
    for i in list(range(64)):
        states[corner + _offset(i)] = state[i]


def in_thread_order(lane: Lane, half: Value, index: Value, h: Value, fragment: Value) -> Value:
    """Where a state at a split has this thread's four entries of a fragment, in the first or the second of its rows."""
    return wide(index) * HEAD_SIZE**2 + wide((((half * 4 + lane.warp) * 2 + h) * 8 + fragment) * 128 + lane.index * 4)


@T.macro
def load_split(lane: Lane, half: Value, state: Buffer, split_states: Buffer, index: Value) -> None:
    """Reads one of the states at the splits, which lie in the order that a warp moves fastest."""
    for i in T.unroll(16):
        four = tiles.sums(4)
        do.load_words(at(four), at(split_states, in_thread_order(lane, half, index, i % 2, i // 2)))
        for n in T.unroll(4):
            state[i // 2 * 8 + n // 2 * 4 + i % 2 * 2 + n % 2] = four[n]


@T.macro
def store_split(lane: Lane, half: Value, state: Buffer, split_states: Buffer, index: Value) -> None:
    """The counterpart of `load_split`."""
    for i in T.unroll(16):
        four = tiles.sums(4)
        for n in T.unroll(4):
            four[n] = state[i // 2 * 8 + n // 2 * 4 + i % 2 * 2 + n % 2]
        do.store_words(at(split_states, in_thread_order(lane, half, index, i % 2, i // 2)), at(four))


def write_rounded(lane: Lane, half: Value, target: Value, rounded: Buffer) -> None:
    """Writes S^T to shared memory as two tiles, one for each half of K."""
    for part in range(2):
        tiles.write_block(lane, target + part * TILE + half * BLOCK, rounded, start=16 * part)


@T.macro
def _decay(state: Buffer, vectors: Value) -> None:
    through = f32.read(vectors + chunk.THROUGH)
    for i in T.unroll(64):
        state[i] *= through


def _add_outer(state: Buffer, left: Buffer, tile: Value) -> None:
    for part in range(2):
        tiles.multiply(state, left, tile + part * BLOCK, add=True, start=32 * part)


@T.macro
def step_forward(
    lane: Lane, state: Buffer, given: Inputs, result: str | None = None,
    keep: Callable[[Buffer], None] | None = None, keep_result: Callable[[Buffer], None] | None = None,
) -> None:  # fmt: skip
    """Takes the state through a chunk.

    `keep` is called with the entering state as words, and `keep_result` with the transposed "outputs" or "residuals".
    """
    rounded, product, read = tiles.rounded(state), tiles.sums(), tiles.sums()
    if keep is not None:
        keep(rounded)
    tiles.begin(rounded)
    tiles.multiply(product, rounded, given.k, depth=128, right_transposed=True)
    do.commit_wgmma()
    _decay(state, given.vectors)
    tiles.finish(product)
    values = tiles.read_block(lane, given.values, True)
    fresh = tiles.by_column(lane, given.vectors + chunk.ERASE, lambda i, c: tiles.unpacked(values, i) + product[i] * c)
    if result == "outputs":
        tiles.materialize(fresh)  # or ptxas works out W under the next matmul, and runs out of registers
        tiles.begin(rounded)
        tiles.multiply(read, rounded, given.q, depth=128, right_transposed=True)
        do.commit_wgmma()
        tiles.finish(read)
    tiles.begin(fresh)
    tiles.multiply(product, fresh, given.inverse, right_transposed=True)
    do.commit_wgmma()
    if result == "outputs":
        tiles.scale_columns(lane, read, given.vectors + chunk.READ)
        tiles.begin(read)
        tiles.multiply(read, fresh, given.scores, add=True, right_transposed=True)
        do.commit_wgmma()
    tiles.finish(*((product, read) if result == "outputs" else (product,)))
    written = tiles.by_column(lane, given.vectors + chunk.WRITE, lambda i, strength: product[i] * strength)
    tiles.begin(written, state)
    _add_outer(state, written, given.k)
    do.commit_wgmma()
    if keep_result is not None:
        keep_result(tiles.rounded(read if result == "outputs" else product))
    tiles.finish(state)


@T.macro
def step_backward(
    lane: Lane, dstate: Buffer, given: Inputs,
    keep: Callable[[Buffer], None] | None = None, keep_dvalues: Callable[[Buffer], None] | None = None,
) -> None:  # fmt: skip
    """Takes the state's gradient back through a chunk.

    `keep` is called with dS'^T as words, before dO, A or P is read, and `keep_dvalues` is called with dV^T.
    """
    rounded, product, dvalues = tiles.rounded(dstate), tiles.sums(), tiles.sums()
    tiles.begin(rounded)
    tiles.multiply(product, rounded, given.k, depth=128, right_transposed=True)
    do.commit_wgmma()
    if keep is not None:
        keep(rounded)
    _decay(dstate, given.vectors)
    tiles.finish(product)
    dresidual = tiles.by_column(lane, given.vectors + chunk.WRITE, lambda i, strength: product[i] * strength)
    tiles.begin(dresidual)
    tiles.multiply(dvalues, given.values, given.scores, left_transposed=True)
    tiles.multiply(dvalues, dresidual, given.inverse, add=True)
    do.commit_wgmma()
    dout = tiles.read_block(lane, given.values, True)
    read = tiles.by_column(lane, given.vectors + chunk.READ, lambda i, c: tiles.unpacked(dout, i) * c)
    tiles.begin(read, dstate)
    _add_outer(dstate, read, given.q)
    do.commit_wgmma()
    tiles.finish(dvalues, pending=1)
    erased = tiles.by_column(lane, given.vectors + chunk.ERASE, lambda i, c: dvalues[i] * c)
    tiles.begin(erased)
    _add_outer(dstate, erased, given.k)
    do.commit_wgmma()
    if keep_dvalues is not None:
        keep_dvalues(tiles.rounded(dvalues))
    tiles.finish(dstate)
