"""Gated attention of several consecutive tokens a row over a paged KV cache, in three launches.

`append` normalizes and rotates each head of each token, and stores the keys and values. A program of the next launch
owns a KV split for a tile of one key head's queries, from all of a row's tokens, and only reads the cache. The merge is
that of `attention.py`. A rejected token needs no rollback, since it lies past the row's length.
"""

import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.decode.attention import (
    PAGE,
    Rotary,
    attend_split,
    attention_sizes,
    find_run,
    merge,
    rotary_factors,
    rotary_tables,
    rotate,
    split_tokens,
)
from qwen_gdn.kernels.decode.pdl import await_inputs, enter, pdl_options
from qwen_gdn.kernels.descriptors import RowMetadata, TokenMetadata, Weight
from qwen_gdn.kernels.triton.maths import within
from qwen_gdn.kernels.triton.runtime import cdiv, launch, padded

_QUERIES = 16  # in a tile


@triton.jit(do_not_specialize=["rows", "width", "capacity", "row_pages", "positions"])
def _append(
    projected, q_weight, k_weight, eps, frequencies, rope_factor, queries, keys, values,
    counts, lengths, positions, pages, rows, width, capacity, row_pages,
    HQ: tl.constexpr, HK: tl.constexpr, D: tl.constexpr, HALF: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    BD: tl.constexpr, RELEASE: tl.constexpr,
):  # fmt: skip
    enter(RELEASE)
    DTYPE: tl.constexpr = keys.dtype.element_ty
    token, head = tl.program_id(0) // (HQ + HK), tl.program_id(0) % (HQ + HK)
    row, ahead = token // width, token % width
    if ahead >= tl.load(counts + row):
        await_inputs(RELEASE)
        return
    ds = tl.arange(0, BD)
    inside, ds = within(ds, D)[None, :], ds[None, :]
    partners, cos, sin = rotary_tables(positions, rows, row, ahead, ds, frequencies, rope_factor, HALF, HEIGHT, WIDTH)
    projected += token * (2 * (HQ + HK) * D)
    if head >= HQ:
        own, other = rotary_factors(k_weight, inside, ds, partners, cos, sin)
        index = tl.load(lengths + row) + ahead
        page = tl.load(pages + row * row_pages + index // PAGE).to(tl.int64)
        places = ((head - HQ).to(tl.int64) * capacity + page * PAGE + index % PAGE) * D + ds
        await_inputs(RELEASE)
        new = projected + (HQ + head) * D
        tl.store(keys + places, rotate(new, inside, ds, partners, own, other, eps, D).to(DTYPE), mask=inside)
        tl.store(values + places, tl.load(new + HK * D + ds, mask=inside).to(DTYPE), mask=inside)
    elif queries is not None:
        own, other = rotary_factors(q_weight, inside, ds, partners, cos, sin)
        await_inputs(RELEASE)
        query = rotate(projected + head * (2 * D), inside, ds, partners, own, other, eps, D)
        tl.store(queries + (token * HQ + head) * D + ds, query.to(DTYPE), mask=inside)


@triton.jit(do_not_specialize=["width", "capacity", "row_pages", "splits"])
def _attend_tokens(
    queries, keys, values, scale, counts, lengths, pages, token_mask, partial, width, capacity, row_pages, splits,
    HQ: tl.constexpr, HK: tl.constexpr, D: tl.constexpr, BG: tl.constexpr, BD: tl.constexpr, BT: tl.constexpr,
    STAGES: tl.constexpr, RELEASE: tl.constexpr,
):  # fmt: skip
    enter(RELEASE)
    GROUP: tl.constexpr = HQ // HK
    tiles = tl.cdiv(width * GROUP, BG)  # those of one split are adjacent, so that the later ones find its keys in L2
    tile, split = tl.program_id(0) % tiles, tl.program_id(0) // tiles % splits
    pair = tl.program_id(0) // (tiles * splits)
    row, head = pair // HK, pair % HK
    past, count = tl.load(lengths + row).to(tl.int32), tl.load(counts + row)
    span = split_tokens(past + count - 1, splits, BT)
    begin = split * span
    end = tl.minimum(begin + span, past + count)
    if (tile * BG >= count * GROUP) | (begin >= end):
        await_inputs(RELEASE)
        return

    ds, gs = tl.arange(0, BD), (tile * BG + tl.arange(0, BG))[:, None]
    inside, ds, exists = within(ds, D)[None, :], ds[None, :], gs < count * GROUP
    numbers = (row * width + gs // GROUP) * HQ + head * GROUP + gs % GROUP
    pages += row * row_pages
    if token_mask is not None:
        token_mask += row.to(tl.int64) * row_pages * PAGE
    stop, offset = find_run(pages, begin, end)
    await_inputs(RELEASE)
    start = head.to(tl.int64) * capacity * D
    output, largest, total = attend_split(
        tl.load(queries + numbers * D + ds, mask=exists & inside, other=0.0), past + gs // GROUP,
        keys + start, values + start, pages, token_mask, scale, begin, end, stop, offset, ds, inside, D, 0, BT, STAGES,
    )  # fmt: skip
    partial += (numbers * splits + split) * (BD + 16)
    tl.store(partial + ds, output, mask=exists)
    tl.store(partial + BD, largest, mask=exists)
    tl.store(partial + BD + 1, total, mask=exists)


def append(
    projected: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, rotary: Rotary, queries: Tensor | None,
    keys: Tensor, values: Tensor, metadata: RowMetadata, tokens: TokenMetadata,
) -> None:  # fmt: skip
    """Stores the keys and values of the real tokens, and fills `queries` [tokens, heads D].

    Without `queries`, `projected` holds only keys and values.
    """
    (_, key_heads, capacity, size), pages = keys.shape, metadata.pages
    heads = 0 if queries is None else queries.shape[1] // size
    launch(
        _append, len(projected) * (heads + key_heads),
        projected, q_weight, k_weight, eps, rotary.frequencies, rotary.factor, queries, keys, values, tokens.counts,
        metadata.lengths, metadata.positions, pages, len(pages), tokens.width, capacity, pages.shape[1],
        HQ=heads, HK=key_heads, D=size, HALF=len(rotary.frequencies), HEIGHT=rotary.height, WIDTH=rotary.width,
        BD=padded(size), num_warps=4, **pdl_options(projected, "start" if len(pages) == 1 else "inputs"),
    )  # fmt: skip


def attend_tokens(
    projected: Tensor, queries: Tensor, scale: float, keys: Tensor, values: Tensor, metadata: RowMetadata,
    tokens: TokenMetadata, scratch: Tensor, following: Weight, low: Tensor, out: Tensor,
) -> None:  # fmt: skip
    """After `append`, fills `out` [tokens, heads D]. `following` is the output projection."""
    (_, key_heads, capacity, _), (_, heads, splits, _), pages = keys.shape, scratch.shape, metadata.pages
    rows, tiles = len(pages), cdiv(tokens.width * heads // key_heads, _QUERIES)
    launch(
        _attend_tokens, rows * key_heads * splits * tiles,
        queries, keys, values, scale, tokens.counts, metadata.lengths, pages, metadata.token_mask, scratch,
        tokens.width, capacity, pages.shape[1], splits,
        BG=_QUERIES, STAGES=3 if keys.itemsize == 2 else 2, num_warps=4, **attention_sizes(keys, heads),
        **pdl_options(out, "start" if rows == 1 else "inputs"),
    )  # fmt: skip
    merge(projected, keys, scratch, rows, tokens.lengths, tokens.active, following, low, out, "inputs")
