"""One token of gated attention over a paged KV cache, in two launches that read only the filled part of it.

First a program owns a KV split: a range of one key head's tokens. It normalizes and rotates that head's queries, and
the program whose split holds the new token appends its key and value. Then the splits are merged and gated.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.decode.lora import load_down, partial_lora, store_partial_low
from qwen_gdn.kernels.decode.pdl import Release, await_inputs, enter, pdl_options
from qwen_gdn.kernels.descriptors import PAGE_TOKENS, RowMetadata, Weight
from qwen_gdn.kernels.launch import gpu_info
from qwen_gdn.kernels.triton.maths import LOG2_E, dot, sigmoid, within
from qwen_gdn.kernels.triton.runtime import cdiv, launch, padded

_FEW_SPLITS, _MOST_SPLITS = 16, 128
_MERGED = 4096  # elements that one program merges
PAGE = tl.constexpr(PAGE_TOKENS)
LOWEST = tl.constexpr(-1e30)  # the score of padding; finite, so that a split of nothing else gives no NaN


@triton.jit
def split_tokens(past, splits, BT: tl.constexpr):
    """How many tokens a split has."""
    return tl.cdiv(past + 1, splits * BT) * BT


@triton.jit
def find_run(pages, first, end):
    """Where the run of consecutive pages that holds token `first` ends, and what to add to a token to find it there."""
    steps, page = tl.arange(0, 32), first // PAGE
    start = tl.load(pages + page)
    following = tl.load(pages + page + steps, mask=(page + steps) * PAGE < end, other=-1)
    count = tl.min(tl.where(following == start + steps, 32, steps))
    return tl.minimum((page + count) * PAGE, end), (start - page).to(tl.int64) * PAGE


@triton.jit
def rotary_tables(
    positions, rows, row, ahead, ds, frequencies, rope_factor, HALF: tl.constexpr, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):  # fmt: skip
    """Each column's partner, cos and signed sin, at a row's position, or `ahead` tokens on if that is not None."""
    rotated, frequency = ds < 2 * HALF, ds % HALF
    partners = tl.where(rotated, (ds + HALF) % (2 * HALF), ds)
    # Frequencies take turns among time, height and width, as far as the last two reach.
    axis = frequency % 3
    axis = tl.where(frequency < 3 * tl.where(axis == 1, HEIGHT, WIDTH), axis, 0)
    position = tl.load(positions + axis * rows + row)
    if ahead is not None:
        position += ahead
    angle = position.to(tl.float32) * tl.load(frequencies + frequency).to(tl.float32)
    cos = tl.where(rotated, tl.cos(angle) * rope_factor, 1.0)
    return partners, cos, tl.where(rotated, tl.sin(angle) * tl.where(ds < HALF, -rope_factor, rope_factor), 0.0)


@triton.jit
def rotary_factors(weight, inside, ds, partners, cos, sin):
    """What `rotate` multiplies a column and its partner by, given the norm's weight."""
    own = cos * (1.0 + tl.load(weight + ds, mask=inside, other=0.0).to(tl.float32))
    return own, sin * (1.0 + tl.load(weight + partners, mask=inside, other=0.0).to(tl.float32))


@triton.jit
def rotate(heads, mask, ds, partners, own, other, eps, D: tl.constexpr):
    """The normalized and rotated heads at the pointers `heads` [_, 1]."""
    x, partner = tl.load(heads + ds, mask=mask, other=0.0), tl.load(heads + partners, mask=mask, other=0.0)
    return (x * own + partner * other) * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) * (1.0 / D) + eps)


@triton.jit
def attend_split(
    queries, lasts, keys, values, pages, token_mask, scale, begin, end, stop, offset, ds, inside,
    D: tl.constexpr, FIRST: tl.constexpr, BT: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The unnormalized outputs, largest scores and sums of `queries` over the tokens from `begin` to `end`.

    `stop` and `offset` are what `find_run` gives for `begin`. A query sees no token before FIRST, and none after its
    entry in `lasts`, which may be None.
    """
    BG: tl.constexpr = queries.shape[0]
    BD: tl.constexpr = queries.shape[1]
    largest, total = tl.full((BG, 1), LOWEST, tl.float32), tl.zeros((BG, 1), tl.float32)
    output = tl.zeros((BG, BD), tl.float32)
    while begin < end:  # a page lookup for each tile, inside the pipelined loop, cost 5% of a step on an H200
        for first in tl.range(begin, stop, BT, num_stages=STAGES):
            ts = first + tl.arange(0, BT)
            places = (offset + ts)[:, None] * D + ds
            mask = (ts < stop)[:, None] & inside
            seen = (ts < stop)[None, :]
            if token_mask is not None:
                seen = (tl.load(token_mask + ts, mask=ts < stop, other=0) != 0)[None, :]
            if FIRST > 0:
                seen &= (ts >= FIRST)[None, :]
            if lasts is not None:
                seen &= ts[None, :] <= lasts
            scores = dot(queries, tl.trans(tl.load(keys + places, mask=mask, other=0.0)))
            scores = tl.where(seen, scores * (scale * LOG2_E), LOWEST)
            larger = tl.maximum(largest, tl.max(scores, 1, keep_dims=True))
            weights, kept = tl.where(seen, tl.exp2(scores - larger), 0.0), tl.exp2(largest - larger)
            largest, total = larger, total * kept + tl.sum(weights, 1, keep_dims=True)
            output = dot(weights.to(queries.dtype), tl.load(values + places, mask=mask, other=0.0), output * kept)
        begin = stop
        if begin < end:
            stop, offset = find_run(pages, begin, end)
    return output, largest, total


@triton.jit(do_not_specialize=["rows", "capacity", "row_pages", "splits", "positions"])
def _attend(
    projected, q_weight, k_weight, eps, scale, frequencies, rope_factor, keys, values,
    active, lengths, positions, pages, token_mask, partial, rows, capacity, row_pages, splits,
    HQ: tl.constexpr, HK: tl.constexpr, D: tl.constexpr, HALF: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    FIRST: tl.constexpr, BG: tl.constexpr, BD: tl.constexpr, BT: tl.constexpr, STAGES: tl.constexpr,
    RELEASE: tl.constexpr,
):  # fmt: skip
    enter(RELEASE)
    GROUP: tl.constexpr = HQ // HK
    DTYPE: tl.constexpr = keys.dtype.element_ty
    pair, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    row, head = pair // HK, pair % HK
    past = tl.load(lengths + row).to(tl.int32)
    span = split_tokens(past, splits, BT)
    begin = split * span
    end = tl.minimum(begin + span, past + 1)
    if (tl.load(active + row) == 0) | (begin >= end):
        await_inputs(RELEASE)
        return

    ds = tl.arange(0, BD)
    inside, ds = within(ds, D)[None, :], ds[None, :]
    partners, cos, sin = rotary_tables(positions, rows, row, None, ds, frequencies, rope_factor, HALF, HEIGHT, WIDTH)
    q_own, q_other = rotary_factors(q_weight, inside, ds, partners, cos, sin)
    k_own, k_other = rotary_factors(k_weight, inside, ds, partners, cos, sin)
    pages += row * row_pages
    if token_mask is not None:
        token_mask += row.to(tl.int64) * row_pages * PAGE
    stop, offset = find_run(pages, begin, end)
    newest = (tl.load(pages + past // PAGE).to(tl.int64) - past // PAGE) * PAGE + past
    await_inputs(RELEASE)

    projected += row * (2 * (HQ + HK) * D)  # each query beside its gate, then the keys, then the values
    keys += head.to(tl.int64) * capacity * D
    values += head.to(tl.int64) * capacity * D
    gs = tl.arange(0, BG)[:, None]
    members = (gs < GROUP) & inside
    queries = rotate(projected + (head * GROUP + gs) * (2 * D), members, ds, partners, q_own, q_other, eps, D).to(DTYPE)
    if end > past:
        new = projected + (2 * HQ + head) * D
        key = rotate(new, inside, ds, partners, k_own, k_other, eps, D)
        tl.store(keys + newest * D + ds, key.to(DTYPE), mask=inside)
        tl.store(values + newest * D + ds, tl.load(new + HK * D + ds, mask=inside).to(DTYPE), mask=inside)
    tl.debug_barrier()

    output, largest, total = attend_split(
        queries, None, keys, values, pages, token_mask, scale, begin, end, stop, offset, ds, inside,
        D, FIRST, BT, STAGES,
    )  # fmt: skip
    partial += ((pair * GROUP + gs) * splits + split) * (BD + 16)
    tl.store(partial + ds, output, mask=gs < GROUP)
    tl.store(partial + BD, largest, mask=gs < GROUP)
    tl.store(partial + BD + 1, total, mask=gs < GROUP)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    projected, partial, lengths, active, out, down, lora_scale, low, splits,
    HQ: tl.constexpr, HK: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, BT: tl.constexpr,
    BS: tl.constexpr, COLUMNS: tl.constexpr, R: tl.constexpr, BR: tl.constexpr, RELEASE: tl.constexpr,
):  # fmt: skip
    enter(RELEASE)
    query = tl.program_id(0) // (BD // COLUMNS)
    ds = (tl.program_id(0) % (BD // COLUMNS) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    past, is_active = tl.load(lengths + query // HQ).to(tl.int32), tl.load(active + query // HQ) != 0
    ss = tl.arange(0, BS)[:, None]
    used = ss < tl.cdiv(past + 1, split_tokens(past, splits, BT))
    partial += (query * splits + ss) * (BD + 16)
    if down is not None:
        down_tile = load_down(down, query * D + ds, ds < D, HQ * D, R, BR)
    await_inputs(RELEASE)
    if is_active:
        largest, totals = (
            tl.load(partial + BD, mask=used, other=LOWEST),
            tl.load(partial + BD + 1, mask=used, other=0.0),
        )
        outputs = tl.load(partial + ds, mask=used, other=0.0)
        gate = tl.load(projected + query // HQ * (2 * (HQ + HK) * D) + (query % HQ * 2 + 1) * D + ds, mask=ds < D)
        factors = tl.exp2(largest - tl.max(largest))
        output = tl.sum(outputs * factors, 0, keep_dims=True) * sigmoid(gate) / tl.sum(totals * factors)
        tl.store(out + query * D + ds, output.to(out.dtype.element_ty), mask=ds < D)
        if down is not None:
            store_partial_low(low, down_tile, tl.where(ds < D, output, 0.0), lora_scale, R)


class Rotary(NamedTuple):
    """The inverse frequencies, the factor of cos and sin, and how many frequencies height and width take."""

    frequencies: Tensor
    factor: float
    height: int
    width: int


def _splits_to_fill(keys: Tensor, rows: int) -> int:
    return cdiv(2 * gpu_info(keys.device).processors, rows * keys.shape[1])


def attention_scratch(keys: Tensor, metadata: RowMetadata, heads: int, width: int = 1) -> Tensor:
    """Room for the splits' outputs, largest scores and sums, for `width` tokens a row."""
    rows = len(metadata.active)
    splits = min(_splits_to_fill(keys, rows), cdiv(metadata.capacity, 32), _MOST_SPLITS)
    return keys.new_empty((rows * width, heads, splits, padded(keys.shape[3]) + 16), dtype=torch.float32)


def attention_sizes(keys: Tensor, heads: int) -> dict[str, int]:
    """The constants on which the splits and their merge must agree."""
    size = keys.shape[3]
    return {"HQ": heads, "HK": keys.shape[1], "D": size, "BD": padded(size), "BT": 32 if keys.itemsize == 2 else 16}


def attend(
    projected: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, scale: float, rotary: Rotary,
    keys: Tensor, values: Tensor, metadata: RowMetadata, scratch: Tensor, following: Weight, low: Tensor, out: Tensor,
    first_key: int = 0,
) -> int:  # fmt: skip
    """Appends to `keys` and `values` [blocks, key heads, capacity, D] and fills `out` [rows, heads D].

    `following` is the output projection. Returns the number of parts for `project_onto`, as `PartialLora` explains.
    The tokens before `first_key` are not attended to.
    """
    (_, key_heads, capacity, _), (rows, heads, splits, _) = keys.shape, scratch.shape
    active, _, lengths, positions, pages, token_mask = metadata
    launch(
        _attend, rows * key_heads * splits,
        projected, q_weight, k_weight, eps, scale, rotary.frequencies, rotary.factor, keys, values,
        active, lengths, positions, pages, token_mask, scratch, rows, capacity, pages.shape[1], splits,
        HALF=len(rotary.frequencies), HEIGHT=rotary.height, WIDTH=rotary.width, FIRST=first_key,
        BG=max(padded(heads // key_heads), 16), STAGES=3 if keys.itemsize == 2 else 2, num_warps=4,
        **attention_sizes(keys, heads), **pdl_options(out, "start" if rows == 1 else "inputs"),
    )  # fmt: skip
    return merge(projected, keys, scratch, rows, lengths, active, following, low, out, "start" if rows == 1 else "end")


def merge(
    projected: Tensor, keys: Tensor, scratch: Tensor, rows: int, lengths: Tensor, active: Tensor, following: Weight,
    low: Tensor, out: Tensor, release: Release,
) -> int:  # fmt: skip
    """Merges and gates the splits of `rows` rows. `lengths` and `active` have an entry for each of their tokens."""
    (tokens, heads, splits, _), size = scratch.shape, padded(keys.shape[3])
    most = _FEW_SPLITS if _splits_to_fill(keys, rows) <= _FEW_SPLITS else _MOST_SPLITS
    columns = min(_MERGED // most, size)
    programs = tokens * heads * (size // columns)
    lora = partial_lora(following, low, tokens, programs)
    launch(
        _merge, programs, projected, scratch, lengths, active, out, *lora.arguments, splits,
        BS=most, COLUMNS=columns, num_warps=4, **attention_sizes(keys, heads), **lora.constants,
        **pdl_options(out, release),
    )  # fmt: skip
    return lora.parts
