"""One token of gated attention, in two launches that read only the filled part of the cache.

First a program owns a stretch of one key head's cache. It normalizes and rotates that head's queries, and the program
whose stretch holds the new token appends its key and value. Then the stretches are merged and gated.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.decode.pdl import await_inputs, enter, overlap_options
from qwen_gdn.kernels.launch import card
from qwen_gdn.kernels.triton.maths import LOG2_E, dot, sigmoid, within
from qwen_gdn.kernels.triton.runtime import cdiv, launch, padded

_FEW_STRETCHES, _MOST_STRETCHES = 16, 128
_MERGED = 4096  # elements that one program merges
LOWEST = tl.constexpr(-1e30)  # the score of padding; finite, so that a stretch of nothing else gives no NaN


@triton.jit
def _stretch(past, stretches, BT: tl.constexpr):
    """How many tokens a stretch has."""
    return tl.cdiv(past + 1, stretches * BT) * BT


@triton.jit
def _turn(heads, mask, ds, partners, own, other, eps, D: tl.constexpr):
    """The normalized and rotated heads at the pointers `heads` [_, 1]."""
    x, partner = tl.load(heads + ds, mask=mask, other=0.0), tl.load(heads + partners, mask=mask, other=0.0)
    return (x * own + partner * other) * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) * (1.0 / D) + eps)


@triton.jit(do_not_specialize=["rows", "capacity", "stretches", "counters"])
def _attend(
    projected, q_weight, k_weight, eps, scale, frequencies, stretch_factor, keys, values, real, counters, live,
    partial, rows, capacity, stretches,
    HQ: tl.constexpr, HK: tl.constexpr, D: tl.constexpr, HALF: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    BG: tl.constexpr, BD: tl.constexpr, BT: tl.constexpr, STAGES: tl.constexpr, RELEASE: tl.constexpr,
):  # fmt: skip
    enter(RELEASE)
    GROUP: tl.constexpr = HQ // HK
    DTYPE: tl.constexpr = keys.dtype.element_ty
    pair, stretch = tl.program_id(0) // stretches, tl.program_id(0) % stretches
    row, head = pair // HK, pair % HK
    past = tl.load(counters).to(tl.int32)
    span = _stretch(past, stretches, BT)
    begin = stretch * span
    end = tl.minimum(begin + span, past + 1)
    if (tl.load(live + row) == 0) | (begin >= end):
        await_inputs(RELEASE)
        return

    ds = tl.arange(0, BD)
    inside, ds = within(ds, D)[None, :], ds[None, :]
    turning, frequency = ds < 2 * HALF, ds % HALF
    partners = tl.where(turning, (ds + HALF) % (2 * HALF), ds)
    # Frequencies take turns among time, height and width, as far as the last two reach.
    axis = frequency % 3
    axis = tl.where(frequency < 3 * tl.where(axis == 1, HEIGHT, WIDTH), axis, 0)
    angle = tl.load(counters + 1 + axis * rows + row).to(tl.float32) * tl.load(frequencies + frequency).to(tl.float32)
    cos = tl.where(turning, tl.cos(angle) * stretch_factor, 1.0)
    sin = tl.where(turning, tl.sin(angle) * tl.where(ds < HALF, -stretch_factor, stretch_factor), 0.0)
    q_own = cos * (1.0 + tl.load(q_weight + ds, mask=inside, other=0.0).to(tl.float32))
    q_other = sin * (1.0 + tl.load(q_weight + partners, mask=inside, other=0.0).to(tl.float32))
    k_own = cos * (1.0 + tl.load(k_weight + ds, mask=inside, other=0.0).to(tl.float32))
    k_other = sin * (1.0 + tl.load(k_weight + partners, mask=inside, other=0.0).to(tl.float32))
    await_inputs(RELEASE)

    projected += row * (2 * (HQ + HK) * D)  # each query beside its gate, then the keys, then the values
    keys += pair.to(tl.int64) * capacity * D
    values += pair.to(tl.int64) * capacity * D
    gs = tl.arange(0, BG)[:, None]
    members = (gs < GROUP) & inside
    queries = _turn(projected + (head * GROUP + gs) * (2 * D), members, ds, partners, q_own, q_other, eps, D).to(DTYPE)
    if end > past:
        new = projected + (2 * HQ + head) * D
        key = _turn(new, inside, ds, partners, k_own, k_other, eps, D)
        tl.store(keys + past.to(tl.int64) * D + ds, key.to(DTYPE), mask=inside)
        tl.store(values + past.to(tl.int64) * D + ds, tl.load(new + HK * D + ds, mask=inside).to(DTYPE), mask=inside)
    tl.debug_barrier()

    largest, total = tl.full((BG, 1), LOWEST, tl.float32), tl.zeros((BG, 1), tl.float32)
    output = tl.zeros((BG, BD), tl.float32)
    for first in tl.range(begin, end, BT, num_stages=STAGES):
        ts = first + tl.arange(0, BT)
        places, mask = ts.to(tl.int64)[:, None] * D + ds, (ts < end)[:, None] & inside
        seen = (tl.load(real + row.to(tl.int64) * capacity + ts, mask=ts < end, other=0) != 0)[None, :]
        scores = dot(queries, tl.trans(tl.load(keys + places, mask=mask, other=0.0)))
        scores = tl.where(seen, scores * (scale * LOG2_E), LOWEST)
        larger = tl.maximum(largest, tl.max(scores, 1, keep_dims=True))
        weights, kept = tl.where(seen, tl.exp2(scores - larger), 0.0), tl.exp2(largest - larger)
        largest, total = larger, total * kept + tl.sum(weights, 1, keep_dims=True)
        output = dot(weights.to(DTYPE), tl.load(values + places, mask=mask, other=0.0), output * kept)
    partial += ((pair * GROUP + gs) * stretches + stretch) * (BD + 16)
    tl.store(partial + ds, output, mask=gs < GROUP)
    tl.store(partial + BD, largest, mask=gs < GROUP)
    tl.store(partial + BD + 1, total, mask=gs < GROUP)


@triton.jit(do_not_specialize=["stretches", "counters"])
def _merge(
    projected, partial, counters, live, out, stretches,
    HQ: tl.constexpr, HK: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, BT: tl.constexpr,
    BS: tl.constexpr, COLUMNS: tl.constexpr, RELEASE: tl.constexpr,
):  # fmt: skip
    enter(RELEASE)
    query = tl.program_id(0) // (BD // COLUMNS)
    ds = (tl.program_id(0) % (BD // COLUMNS) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    past, alive = tl.load(counters).to(tl.int32), tl.load(live + query // HQ) != 0
    ss = tl.arange(0, BS)[:, None]
    used = ss < tl.cdiv(past + 1, _stretch(past, stretches, BT))
    partial += (query * stretches + ss) * (BD + 16)
    await_inputs(RELEASE)
    if alive:
        largest, totals = (
            tl.load(partial + BD, mask=used, other=LOWEST),
            tl.load(partial + BD + 1, mask=used, other=0.0),
        )
        outputs = tl.load(partial + ds, mask=used, other=0.0)
        gate = tl.load(projected + query // HQ * (2 * (HQ + HK) * D) + (query % HQ * 2 + 1) * D + ds, mask=ds < D)
        shares = tl.exp2(largest - tl.max(largest))
        output = tl.sum(outputs * shares, 0, keep_dims=True) * sigmoid(gate) / tl.sum(totals * shares)
        tl.store(out + query * D + ds, output.to(out.dtype.element_ty), mask=ds < D)


class Rotary(NamedTuple):
    """The inverse frequencies, the factor of cos and sin, and how many frequencies height and width take."""

    frequencies: Tensor
    factor: float
    height: int
    width: int


def _stretches_to_fill(keys: Tensor) -> int:
    return cdiv(2 * card(keys.device).processors, keys.shape[0] * keys.shape[1])


def attention_scratch(keys: Tensor, heads: int) -> Tensor:
    """The stretches' outputs, largest scores and sums, for `keys` [rows, key heads, capacity, D]."""
    rows, _, capacity, size = keys.shape
    stretches = min(_stretches_to_fill(keys), cdiv(capacity, 32), _MOST_STRETCHES)
    return keys.new_empty((rows, heads, stretches, padded(size) + 16), dtype=torch.float32)


def attend(
    projected: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, scale: float, rotary: Rotary,
    keys: Tensor, values: Tensor, real: Tensor, counters: Tensor, live: Tensor, scratch: Tensor, out: Tensor,
) -> None:  # fmt: skip
    """Appends to `keys` and `values` [rows, key heads, capacity, D] and fills `out` [rows, heads D].

    `real` [rows, capacity] is false for padding. `counters` holds the cache's length, then positions [3, rows].
    """
    (rows, key_heads, capacity, size), (heads, stretches) = keys.shape, scratch.shape[1:3]
    tile = 32 if keys.itemsize == 2 else 16
    shared = {"HQ": heads, "HK": key_heads, "D": size, "BD": padded(size), "BT": tile}
    launch(
        _attend, rows * key_heads * stretches,
        projected, q_weight, k_weight, eps, scale, rotary.frequencies, rotary.factor, keys, values, real, counters,
        live, scratch, rows, capacity, stretches,
        HALF=len(rotary.frequencies), HEIGHT=rotary.height, WIDTH=rotary.width, BG=max(padded(heads // key_heads), 16),
        STAGES=3 if keys.itemsize == 2 else 2, num_warps=4, **shared,
        **overlap_options(out, "start" if rows == 1 else "inputs"),
    )  # fmt: skip
    most = _FEW_STRETCHES if _stretches_to_fill(keys) <= _FEW_STRETCHES else _MOST_STRETCHES
    columns = min(_MERGED // most, padded(size))
    launch(
        _merge, rows * heads * (padded(size) // columns), projected, scratch, counters, live, out, stretches,
        BS=most, COLUMNS=columns, num_warps=4, **shared, **overlap_options(out, "start" if rows == 1 else "end"),
    )  # fmt: skip
