"""The serial part of the chunked gated delta rule; a program owns one (sequence, value head, V tile).

    forward     W = V - c * (K S)    R = A W    O = c * (Q S) + P W    S' = c_last S + K^T (beta e * R)
    backward    dV = P^T dO + A^T (beta e * (K dS'))                   dS = c_last dS' + Q^T (c * dO) - K^T (c * dV)

with c = exp(G), e = exp(G_last - G), and R each token's residual v - S^T k. Every matmul is taken transposed, the
state being held as S^T [BV, K]. A left operand is then the previous result, still in registers, and shared memory
holds only prefetched inputs.

The scan prefetches with plain loads. On an H100, TMA was no faster on long sequences and slower on short ones.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.triton.maths import dot, load_tile, store_tile, within
from qwen_gdn.kernels.triton.operands import Operands, given_state
from qwen_gdn.kernels.triton.prepare import ERASE, FACTORS, READ, THROUGH, WRITE, Chunks
from qwen_gdn.kernels.triton.runtime import cdiv, launch
from qwen_gdn.kernels.triton.sequences import SIZES, find_sequence

_MOST_SEGMENTS = 4  # a fifth would take a thirty-first of the outputs


@triton.jit
def _place(program, HV: tl.constexpr, V: tl.constexpr, BV: tl.constexpr):
    """(sequence, value head, value columns) of a program. Neighbours share q and k, and so find them in L2."""
    TILES: tl.constexpr = (V + BV - 1) // BV
    return program // (TILES * HV), program // TILES % HV, program % TILES * BV + tl.arange(0, BV)


@triton.jit
def _read_state(states, present, index, ks, vs, K: tl.constexpr, V: tl.constexpr):
    """S^T from a public [K, V] state, or zeros."""
    return tl.trans(load_tile(states + index.to(tl.int64) * (K * V), V, ks, within(ks, K) & (present != 0), vs, V))


@triton.jit
def _write_state(states, wanted, index, ks, vs, K: tl.constexpr, V: tl.constexpr, state):
    if wanted != 0:
        store_tile(states + index.to(tl.int64) * (K * V), V, ks, within(ks, K), vs, V, tl.trans(state))


@triton.jit
def _chunks_forward(
    state, begin, end, sequence, head, vs, q, k, v, factors, scores, inverse, out, states, tokens,
    HK: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Carries the state from chunk `begin` to chunk `end`.

    Given `out`, it writes O there; given `states` as well, R instead, and each chunk's entering S^T to `states`.
    """
    DTYPE: tl.constexpr = k.dtype.element_ty
    start, count, slot = sequence
    start, count, slot = start + begin * C, count - begin * C, slot + begin
    t, ks = tl.arange(0, C), tl.arange(0, state.shape[1])
    key_column = head // (HV // HK) * K
    identity = (t[:, None] == t[None, :]).to(tl.float32).to(DTYPE)
    for i in tl.range(end - begin, num_stages=STAGES):
        first, live = start + i * C, t < count - i * C
        square = (head.to(tl.int64) * tokens + first) * C
        row = factors + ((slot + i) * HV + head) * (FACTORS * C)
        keys = load_tile(k + first * K_STRIDE + key_column, K_STRIDE, t, live, ks, K)
        values = load_tile(v + first * V_STRIDE + head * V, V_STRIDE, t, live, vs, V)

        rounded = state.to(DTYPE)
        erased = dot(rounded, tl.trans(keys)) * tl.load(row + ERASE * C + t)[None, :]
        # Triton would add the transposed values through several trips to shared memory; a matmul is quicker.
        fresh = dot(tl.trans(values), identity, erased).to(DTYPE)
        if out is not None and states is None:
            queries = load_tile(q + first * Q_STRIDE + key_column, Q_STRIDE, t, live, ks, K)
            read = dot(rounded, tl.trans(queries)) * tl.load(row + READ * C + t)[None, :]
            read = dot(fresh, tl.trans(load_tile(scores + square, C, t, live, t, C)), read)
            store_tile(out + (first * HV + head) * V, HV * V, t, live, vs, V, tl.trans(read.to(DTYPE)))
        residual = dot(fresh, tl.trans(load_tile(inverse + square, C, t, live, t, C)))
        written = (residual * tl.load(row + WRITE * C + t)[None, :]).to(DTYPE)
        if states is not None:
            store_tile(states + ((slot + i) * HV + head) * (V * K), K, vs, within(vs, V), ks, K, rounded)
            store_tile(out + (first * HV + head) * V, HV * V, t, live, vs, V, tl.trans(residual.to(DTYPE)))
        state = dot(written, keys, state * tl.load(row + THROUGH * C))
    return state


@triton.jit
def _chunks_backward(
    dstate, n, head, vs, q, k, do, factors, scores, inverse, dv, dstates, cu, tokens, length,
    HK: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, DV_STRIDE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Writes dV to `dv`, and the gradient of each chunk's leaving S^T to `dstates`."""
    DTYPE: tl.constexpr = k.dtype.element_ty
    start, count, slot = find_sequence(n, cu, tokens, length, C)
    t, ks = tl.arange(0, C), tl.arange(0, dstate.shape[1])
    key_column = head // (HV // HK) * K
    chunks = tl.cdiv(count, C)
    for step in tl.range(chunks, num_stages=STAGES):
        i = chunks - 1 - step
        first, live = start + i * C, t < count - i * C
        square = (head.to(tl.int64) * tokens + first) * C
        row = factors + ((slot + i) * HV + head) * (FACTORS * C)
        keys = load_tile(k + first * K_STRIDE + key_column, K_STRIDE, t, live, ks, K)
        queries = load_tile(q + first * Q_STRIDE + key_column, Q_STRIDE, t, live, ks, K)
        dout = tl.trans(load_tile(do + (first * HV + head) * V, HV * V, t, live, vs, V))

        rounded = dstate.to(DTYPE)
        dresidual = dot(rounded, tl.trans(keys)) * tl.load(row + WRITE * C + t)[None, :]
        store_tile(dstates + ((slot + i) * HV + head) * (V * K), K, vs, within(vs, V), ks, K, rounded)
        dvalues = dot(dout, load_tile(scores + square, C, t, live, t, C))
        dvalues = dot(dresidual.to(DTYPE), load_tile(inverse + square, C, t, live, t, C), dvalues)
        erased = (dvalues * tl.load(row + ERASE * C + t)[None, :]).to(DTYPE)
        store_tile(dv + first * DV_STRIDE + head * V, DV_STRIDE, t, live, vs, V, tl.trans(dvalues.to(DTYPE)))
        read = (dout.to(tl.float32) * tl.load(row + READ * C + t)[None, :]).to(DTYPE)
        dstate = dot(erased, keys, dot(read, queries, dstate * tl.load(row + THROUGH * C)))
    return dstate


@triton.jit
def _segment_start(segment, segments, chunks):
    """Each segment is half as long as the one before, since reaching it takes about half the work of a chunk."""
    whole = 1 << segments
    return chunks * (whole - (whole >> segment)) // (whole - 1)


@triton.jit(do_not_specialize=["has_initial", "wants_final", "segments", *SIZES])
def _scan(
    q, k, v, factors, scores, inverse, o, initial, has_initial, final, wants_final, segments,
    cu, sequences, tokens, length,
    HK: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr,
    BK: tl.constexpr, BV: tl.constexpr, Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """Each program writes one segment of a sequence's outputs, after running the state alone up to its start."""
    n, head, vs = _place(tl.program_id(0) // segments, HV, V, BV)
    segment, ks = tl.program_id(0) % segments, tl.arange(0, BK)
    sequence = find_sequence(n, cu, tokens, length, C)
    chunks = tl.cdiv(sequence[1], C)
    begin, end = _segment_start(segment, segments, chunks), _segment_start(segment + 1, segments, chunks)
    state = _read_state(initial, has_initial, n * HV + head, ks, vs, K, V)
    state = _chunks_forward(
        state, 0, begin, sequence, head, vs, q, k, v, factors, scores, inverse, None, None, tokens,
        HK, HV, K, V, C, Q_STRIDE, K_STRIDE, V_STRIDE, STAGES,
    )  # fmt: skip
    state = _chunks_forward(
        state, begin, end, sequence, head, vs, q, k, v, factors, scores, inverse, o, None, tokens,
        HK, HV, K, V, C, Q_STRIDE, K_STRIDE, V_STRIDE, STAGES,
    )  # fmt: skip
    _write_state(final, tl.where(segment == segments - 1, wants_final, 0), n * HV + head, ks, vs, K, V, state)


@triton.jit(do_not_specialize=["has_initial", "has_dfinal", *SIZES])
def _scan_backward(
    q, k, v, do, factors, scores, inverse, residuals, dv, states, dstates,
    initial, has_initial, dfinal, has_dfinal, dinitial, cu, sequences, tokens, length,
    HK: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr,
    BK: tl.constexpr, BV: tl.constexpr, Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr,
    DV_STRIDE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The two scans are independent, so one launch runs them side by side: the slower one first."""
    half = tl.num_programs(0) // 2
    n, head, vs = _place(tl.program_id(0) % half, HV, V, BV)
    ks = tl.arange(0, BK)
    if tl.program_id(0) < half:
        dstate = _read_state(dfinal, has_dfinal, n * HV + head, ks, vs, K, V)
        dstate = _chunks_backward(
            dstate, n, head, vs, q, k, do, factors, scores, inverse, dv, dstates, cu, tokens, length,
            HK, HV, K, V, C, Q_STRIDE, K_STRIDE, DV_STRIDE, STAGES,
        )  # fmt: skip
        _write_state(dinitial, has_initial, n * HV + head, ks, vs, K, V, dstate)
    else:
        state = _read_state(initial, has_initial, n * HV + head, ks, vs, K, V)
        sequence = find_sequence(n, cu, tokens, length, C)
        _chunks_forward(
            state, 0, tl.cdiv(sequence[1], C), sequence, head, vs, q, k, v, factors, scores, inverse,
            residuals, states, tokens, HK, HV, K, V, C, Q_STRIDE, K_STRIDE, V_STRIDE, STAGES,
        )  # fmt: skip


def _programs(ops: Operands, tile: int) -> int:
    return ops.sequences.sequences * ops.layout["HV"] * cdiv(ops.layout["V"], tile)


def _segments(ops: Operands, programs: int) -> int:
    """The segments per sequence: more than one if a few long sequences would leave multiprocessors idle."""
    if not isinstance(programs * ops.sequences.tokens, int) or programs == 0:  # symbolic sizes launch nothing either
        return 1
    chunks = ops.sequences.tokens // (ops.sequences.sequences * ops.settings.chunk)
    return max(min(ops.settings.processors // programs, chunks // 4, _MOST_SEGMENTS), 1)


def scan(ops: Operands, chunks: Chunks, initial: Tensor | None, final: bool) -> tuple[Tensor, Tensor]:
    """(o, the final state or an absent tensor)."""
    o, state = ops.new_values(), ops.new_state(final)
    programs = _programs(ops, ops.settings.scan["BV"])
    segments = _segments(ops, programs)
    launch(
        _scan, programs * segments,
        ops.q, ops.k, ops.v, *chunks, o, *given_state(initial, chunks.factors), state, int(final), segments,
        *ops.sequences, C=ops.settings.chunk, **ops.layout, **ops.settings.scan,
    )  # fmt: skip
    return o, state


class ScanResults(NamedTuple):
    """R [B, T, Hv, V]; each chunk's entering S^T and leaving dS^T [slots, Hv, V, K]; the initial state's gradient."""

    residuals: Tensor
    states: Tensor
    dstates: Tensor
    dinitial: Tensor


def scan_backward(
    ops: Operands, chunks: Chunks, do: Tensor, initial: Tensor | None, dfinal: Tensor | None, dv: Tensor
) -> ScanResults:
    """Replays the state and scans its gradient backward. Fills `dv`, laid out like `ops.v`, with dV."""
    shape = (ops.slots, ops.layout["HV"], ops.layout["V"], ops.layout["K"])
    scanned = ScanResults(
        ops.new_values(), do.new_empty(shape), do.new_empty(shape), ops.new_state(initial is not None)
    )
    launch(
        _scan_backward, 2 * _programs(ops, ops.settings.scan["BV"]),
        ops.q, ops.k, ops.v, do, *chunks, scanned.residuals, dv, scanned.states, scanned.dstates,
        *given_state(initial, chunks.factors), *given_state(dfinal, chunks.factors), scanned.dinitial, *ops.sequences,
        C=ops.settings.chunk, DV_STRIDE=dv.stride(1), **ops.layout, **ops.settings.scan,
    )  # fmt: skip
    return scanned
