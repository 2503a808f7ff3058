"""The chunked running sum and the group sum. A thread owns 16 bytes of a row, or if unaligned one element."""

from types import SimpleNamespace
from typing import Any

import tilelang.language as T

from qwen_gdn.kernels.tilelang.formats import SUM_THREADS
from qwen_gdn.kernels.tilelang.programs import tiles
from qwen_gdn.kernels.tilelang.programs.ptx import Buffer, Value, at, do, elements, floats, ints, u32, wide
from qwen_gdn.kernels.tilelang.programs.ranges import Parameters

_IN_FLIGHT = 16  # rows that a running sum loads at once


@T.macro
def _load(packed: Buffer, start: Value, source: Buffer, index: Value, width: int) -> None:
    if width > 1:
        do.load_words(at(packed, start), at(source, index))
    else:
        packed[start] = (
            T.reinterpret(source[index], "uint32") if source.dtype == "float32" else T.cast(source[index], "uint32")
        )


@T.macro
def _add(totals: Buffer, packed: Buffer, start: Value, fp32: bool) -> None:
    for i in T.unroll(totals.shape[0]):
        totals[i] += T.reinterpret(packed[start + i], "float32") if fp32 else tiles.unpacked(packed, 2 * start + i)


@T.macro
def _store(target: Buffer, index: Value, totals: Buffer, width: int) -> None:
    if width == 1:
        target[index] = totals[0] if target.dtype == "float32" else T.cast(u32.pack(totals[0], 0.0), "uint16")
    else:
        do.store_words(at(target, index), at(totals if target.dtype == "float32" else tiles.rounded(totals)))


def _boundary(p: Parameters, n: Value) -> Value:
    return T.min(T.max(p.cu[n], 0), p.tokens)


@T.macro
def _find_chunk(p: Parameters, slot: Value) -> tuple[Value, Value]:
    """(first token, count) of a slot, as `triton/sequences.py` numbers them."""
    n, high = T.alloc_var("int32", init=0), T.alloc_var("int32")
    start, end, before = T.alloc_var("int32"), T.alloc_var("int32"), T.alloc_var("int32")
    if p.length < 0:
        high = p.sequences
        while high - n > 1:
            middle = (n + high) >> 1
            if T.truncdiv(_boundary(p, middle), p.chunk) + middle <= slot:
                n = middle
            else:
                high = middle
        start = _boundary(p, n)
        end = _boundary(p, n + 1)
        before = slot - n - T.truncdiv(start, p.chunk)
    else:
        each = T.truncdiv(T.max(p.length, 1) - 1, p.chunk) + 1
        start = T.truncdiv(slot, each) * p.length
        end = start + p.length
        before = T.truncmod(slot, each)
    first = start + before * p.chunk
    count = T.Select(before < 0, 0, T.min(end - first, p.chunk))
    return first, count


@T.macro
def _running_sum(p: Parameters, thread: Value, width: int) -> None:
    lanes = wide(p.heads // width)
    slot, head = T.truncdiv(thread, lanes), T.truncmod(thread, lanes) * width
    if slot < wide(p.slots):
        first, count = _find_chunk(p, T.cast(slot, "int32"))
        way, origin = T.Select(p.reverse != 0, -1, 1), T.Select(p.reverse != 0, first + count - 1, first)
        totals, packed = tiles.sums(width), tiles.words(4 * _IN_FLIGHT)
        tiles.fill(totals, 0.0)
        for batch in tiles.loop(T.ceildiv(count, _IN_FLIGHT)):
            for i in T.unroll(_IN_FLIGHT):
                token = origin + way * T.min(batch * _IN_FLIGHT + i, count - 1)
                _load(packed, 4 * i, p.source, wide(token) * wide(p.stride) + head, width)
            for i in T.unroll(_IN_FLIGHT):
                if batch * _IN_FLIGHT + i < count:
                    _add(totals, packed, 4 * i, p.source.dtype == "float32")
                    _store(
                        p.target, wide(origin + way * (batch * _IN_FLIGHT + i)) * wide(p.heads) + head, totals, width
                    )


@T.macro
def _group_sum(p: Parameters, block: Value, width: int) -> None:
    """A block lies within one token's row."""
    lanes = p.size // width
    blocks_per_token = T.ceildiv(p.groups * lanes, SUM_THREADS)
    token = wide(T.truncdiv(block, blocks_per_token))
    place = T.truncmod(block, blocks_per_token) * SUM_THREADS + T.get_thread_binding()
    if place < p.groups * lanes:
        first = T.truncdiv(place, lanes) * (p.members - 1) * p.size + place * width
        totals, packed = tiles.sums(width), tiles.words(8)
        tiles.fill(totals, 0.0)
        for pair in tiles.loop(T.ceildiv(p.members, 2)):
            for i in T.unroll(2):
                member = T.min(2 * pair + i, p.members - 1)
                _load(packed, 4 * i, p.source, token * wide(p.stride) + wide(first + member * p.size), width)
            for i in T.unroll(2):
                if 2 * pair + i < p.members:
                    _add(totals, packed, 4 * i, p.source.dtype == "float32")
        _store(p.target, token * wide(p.target_stride) + wide(place * width), totals, width)


def cumsum(fp32: bool) -> Any:
    """The kernel of `chunk_cumsum`."""
    values: Any = floats if fp32 else elements

    @T.prim_func
    def kernel(
        blocks: T.int32, source: values, target: values, stride: T.int32, aligned: T.int32, heads: T.int32,
        chunk: T.int32, reverse: T.int32, slots: T.int32,
        cu: ints, sequences: T.int32, tokens: T.int32, length: T.int32,
    ) -> None:  # fmt: skip
        with T.Kernel(blocks, threads=SUM_THREADS) as block:
            thread = wide(block) * SUM_THREADS + wide(T.get_thread_binding())
            if aligned != 0:
                _running_sum(SimpleNamespace(**locals()), thread, 4 if fp32 else 8)
            else:
                _running_sum(SimpleNamespace(**locals()), thread, 1)

    return kernel


def group_sum(fp32: bool) -> Any:
    """The kernel of `group_reduce`."""
    values: Any = floats if fp32 else elements

    @T.prim_func
    def kernel(
        blocks: T.int32, source: values, target: values, stride: T.int32, target_stride: T.int32, aligned: T.int32,
        groups: T.int32, members: T.int32, size: T.int32,
    ) -> None:  # fmt: skip
        with T.Kernel(blocks, threads=SUM_THREADS) as block:
            if aligned != 0:
                _group_sum(SimpleNamespace(**locals()), block, 4 if fp32 else 8)
            else:
                _group_sum(SimpleNamespace(**locals()), block, 1)

    return kernel
