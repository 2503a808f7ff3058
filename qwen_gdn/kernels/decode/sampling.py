"""Greedy search and sampling with each row's own settings and seed, in two launches and with no sort.

The first applies the penalties and the temperature, and notes the largest score and the sum of exponentials of each
segment of the vocabulary. In the second a program owns a row. It finds the lowest score that top-k, top-p and min-p
keep by bisection, and reads only the segments that reach the score in question. Then it draws a segment and a token in
that segment, each with the Gumbel-max trick. The noise depends on the seed and the position alone.

In a round of speculative decoding several rows of logits belong to one sequence. Each follows some of its drafts, which
its penalties count, and nothing is noted until they are accepted.

`engine/sampler.py` has the same computation in PyTorch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels import descriptors
from qwen_gdn.kernels.decode.tiles import sampler_options
from qwen_gdn.kernels.descriptors import SEGMENT_TOKENS, SamplingTables
from qwen_gdn.kernels.triton.runtime import cdiv, launch, padded

SEGMENT = tl.constexpr(SEGMENT_TOKENS)
TILE = tl.constexpr(32)  # segments that a program holds at a time
IN_PROMPT, TOO_EARLY = tl.constexpr(descriptors.IN_PROMPT), tl.constexpr(descriptors.TOO_EARLY)
SUPPRESSED, GENERATED = tl.constexpr(descriptors.SUPPRESSED), tl.constexpr(descriptors.GENERATED)
INCREMENT, FIRST_MULTIPLIER, SECOND_MULTIPLIER = map(tl.constexpr, descriptors.SPLITMIX)
MOST_TOKENS = tl.constexpr(descriptors.MOST_TOKENS)
INF = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(-1e30)  # a threshold that keeps every token that can be drawn; finite, so that it can be halved


@triton.jit(do_not_specialize=["width", "depth"])
def _score(
    logits, slots, positions, reals, integers, history, scores, summaries, drafts, width, depth,
    VOCABULARY: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) // TILES).to(tl.int64)
    segments = tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)
    ids = segments[:, None] * SEGMENT + tl.arange(0, SEGMENT)[None, :]
    sequence = row
    if drafts is not None:
        sequence, depth = row // width, depth + row % width
    slot = tl.load(slots + sequence).to(tl.int64)
    reals, integers = reals + slot * 6, integers + slot * 4
    tile = tl.load(logits + row * VOCABULARY + ids, mask=ids < VOCABULARY, other=-INF).to(tl.float32)
    if tl.load(integers + 3) != 0:
        entries = tl.load(history + slot * VOCABULARY + ids, mask=ids < VOCABULARY, other=0)
        counts, repetition = entries // GENERATED, tl.load(reals + 3)
        if drafts is not None:
            for index in range(depth):
                counts += (ids == tl.load(drafts + sequence * MOST_TOKENS + 1 + index)).to(tl.int32)
        penalized = tl.where(tile < 0, tile * repetition, tile / repetition)
        tile = tl.where(((entries & IN_PROMPT) | counts) != 0, penalized, tile)
        tile -= tl.where(counts > 0, tl.load(reals + 4) + tl.load(reals + 5) * counts, 0.0)
        position = tl.load(positions + sequence)
        if drafts is not None:
            position += depth
        bans = tl.where(position + 1 < tl.load(integers + 2), SUPPRESSED + TOO_EARLY, SUPPRESSED)
        tile = tl.where((entries & bans) != 0, -INF, tile)
    temperature = tl.load(reals)
    if temperature > 0:
        tile *= 1.0 / temperature
    tl.store(scores + row * (TILES * TILE * SEGMENT) + ids, tile)
    maxima = tl.max(tile, 1)
    sums = tl.sum(tl.exp(tile - tl.where(maxima == -INF, 0.0, maxima)[:, None]), 1)
    summaries += row * (2 * TILES * TILE) + segments
    tl.store(summaries, maxima)
    tl.store(summaries + TILES * TILE, sums)


@triton.jit
def _weigh(scores, order, masses, maxima, top, pivot, BY_MASS: tl.constexpr):
    """The count or the mass of the scores from `pivot` up, the least of those, and the greatest of the others.

    It leaves in `masses` the mass of those scores in each segment that has one. `order` is scratch memory.
    """
    reaches = maxima >= pivot
    places = tl.cumsum(reaches.to(tl.int32), 0)
    tl.debug_barrier()
    tl.store(order + places - 1, tl.arange(0, maxima.shape[0]), mask=reaches)
    tl.debug_barrier()
    count = tl.max(places)
    weight = tl.zeros((TILE,), tl.float32)
    least, greatest = tl.full((TILE,), INF, tl.float32), tl.full((TILE,), -INF, tl.float32)
    for first in range(0, count, TILE):
        exists = first + tl.arange(0, TILE) < count
        segments = tl.load(order + first + tl.arange(0, TILE), mask=exists, other=0)
        ids = segments[:, None] * SEGMENT + tl.arange(0, SEGMENT)[None, :]
        tile = tl.load(scores + ids, mask=exists[:, None], other=-INF)
        kept = tile >= pivot
        if BY_MASS:
            part = tl.sum(tl.where(kept, tl.exp(tile - top), 0.0), 1)
            tl.store(masses + segments, part, mask=exists)
        else:
            part = tl.sum(kept.to(tl.float32), 1)
        weight += part
        least = tl.minimum(least, tl.min(tl.where(kept, tile, INF), 1))
        greatest = tl.maximum(greatest, tl.max(tl.where(kept, -INF, tile), 1))
    return tl.sum(weight), tl.min(least), tl.maximum(tl.max(greatest), tl.max(tl.where(reaches, -INF, maxima)))


@triton.jit
def _threshold(scores, order, masses, maxima, top, low, target, BY_MASS: tl.constexpr):
    """The highest score from which up the count or the mass reaches `target`, or `low` if that is higher."""
    high = top
    while low < high:
        pivot = low + (high - low) * 0.5
        pivot = tl.where(pivot > low, pivot, high)
        reaches = maxima >= pivot
        if tl.sum(tl.where(reaches, tl.exp(maxima - top) if BY_MASS else 1.0, 0.0)) >= target:
            low = tl.min(tl.where(reaches, maxima, INF))  # the segments' largest scores alone suffice
        else:
            weight, least, greatest = _weigh(scores, order, masses, maxima, top, pivot, BY_MASS)
            low, high = tl.where(weight >= target, least, low), tl.where(weight >= target, high, greatest)
    return low


@triton.jit
def _gumbel(seed, position, indices):
    """Noise from the outputs of SplitMix64 with the numbers position 2^32 + indices."""
    state = seed + ((position << 32) + indices.to(tl.int64)) * INCREMENT
    state = (state ^ ((state >> 30) & (2**34 - 1))) * FIRST_MULTIPLIER
    state = (state ^ ((state >> 27) & (2**37 - 1))) * SECOND_MULTIPLIER
    return -tl.log(-tl.log((((state >> 41) & (2**23 - 1)).to(tl.float32) + 0.5) * (1.0 / 2**23)))


@triton.jit(do_not_specialize=["width", "depth"])
def _draw(
    scores, summaries, order, slots, positions, reals, integers, history, tokens, report, drafts, width, depth,
    VOCABULARY: tl.constexpr, SEGMENTS: tl.constexpr, BS: tl.constexpr,
):  # fmt: skip
    row, segments = tl.program_id(0).to(tl.int64), tl.arange(0, BS)
    sequence = row if drafts is None else row // width
    slot, position = tl.load(slots + sequence).to(tl.int64), tl.load(positions + sequence)
    if drafts is not None:
        position += depth + row % width
    reals, integers = reals + slot * 6, integers + slot * 4
    scores, order, summaries = scores + row * (SEGMENTS * SEGMENT), order + row * BS, summaries + row * (2 * SEGMENTS)
    masses = summaries + SEGMENTS
    maxima = tl.load(summaries + segments, mask=segments < SEGMENTS, other=-INF)
    top = tl.max(maxima)
    weights = tl.load(masses + segments, mask=segments < SEGMENTS, other=0.0) * tl.exp(maxima - top)
    total = tl.sum(weights)
    valid = (total > 0) & (top > LOWEST)  # false for NaN too
    samples, seed = valid & (tl.load(reals) > 0), tl.load(integers + 1)

    low, segment = tl.full((), LOWEST, tl.float32), tl.argmax(tl.where(valid, maxima, 0.0), 0)
    if samples:
        top_k, top_p, min_p = tl.load(integers).to(tl.float32), tl.load(reals + 1), tl.load(reals + 2)
        if top_k > 0:
            low = _threshold(scores, order, masses, maxima, top, low, top_k, False)
        if top_p < 1:
            if top_k > 0:
                total, _, _ = _weigh(scores, order, masses, maxima, top, low, True)
            # All tokens below this score together weigh less than what top-p removes.
            low = tl.maximum(low, top + tl.minimum(tl.log((1.0 - top_p) * total / VOCABULARY), 0.0))
            low = _threshold(scores, order, masses, maxima, top, low, top_p * total, True)
        if min_p > 0:
            low = tl.maximum(low, top + tl.minimum(tl.log(min_p), 0.0))
        if low > LOWEST:
            total, _, _ = _weigh(scores, order, masses, maxima, top, low, True)
            tl.debug_barrier()
            weights = tl.load(masses + segments, mask=maxima >= low, other=0.0)
        noisy = tl.log(tl.maximum(weights, 1e-37)) + _gumbel(seed, position, segments + VOCABULARY)
        segment = tl.argmax(tl.where(weights > 0, noisy, -INF), 0)

    ids = segment * SEGMENT + tl.arange(0, SEGMENT)
    candidates = tl.where(valid, tl.load(scores + ids), 0.0)
    if samples:
        candidates = tl.where(candidates >= low, candidates - top + _gumbel(seed, position, ids), -INF)
    token = segment * SEGMENT + tl.argmax(candidates, 0)  # 0 where the row is not valid
    if drafts is None:
        tl.store(tokens + slot, token)
    if report is None:
        tl.store(drafts + sequence * MOST_TOKENS + depth + 1, token)
    else:
        tl.store(report + 2 * row, tl.where(valid, token, -1).to(tl.float32))
        tl.store(report + 2 * row + 1, tl.load(scores + token) - top - tl.log(total))
    if drafts is None:  # noqa: SIM102
        if tl.load(integers + 3) != 0:
            tl.atomic_add(history + slot * VOCABULARY + token, GENERATED, sem="relaxed")


def sample(logits: Tensor, slots: Tensor, positions: Tensor, tables: SamplingTables) -> Tensor:
    """Chooses a token from each row of `logits` [rows, vocabulary], and notes it in `tables`.

    `positions` are those of the tokens that gave the logits. Returns fp32 [rows, 2]: each token, or -1 where the scores
    are no distribution, and its log-probability.
    """
    report = logits.new_empty((len(logits), 2), dtype=torch.float32)
    _sample(logits, slots, positions, tables, report, (None, None, None))
    return report


def sample_after_drafts(
    logits: Tensor, slots: Tensor, positions: Tensor, tables: SamplingTables, ids: Tensor, report: Tensor
) -> None:
    """As `sample` into `report`, for the logits of the first few of each row's `ids` [rows, MOST_TOKENS].

    `positions` are those of the first of them. `tables` stay as they are.
    """
    _sample(logits, slots, positions, tables, report, (ids, len(logits) // len(ids), 0))


def sample_draft(
    logits: Tensor, slots: Tensor, positions: Tensor, tables: SamplingTables, ids: Tensor, depth: int
) -> None:
    """Fills column `depth` + 1 of `ids` from a drafter's logits, with the noise that the model's own token will get."""
    _sample(logits, slots, positions, tables, None, (ids, 1, depth))


def _sample(
    logits: Tensor, slots: Tensor, positions: Tensor, tables: SamplingTables, report: Tensor | None,
    drafts: tuple[Tensor, int, int] | tuple[None, None, None],
) -> None:  # fmt: skip
    rows, vocabulary = logits.shape
    tiles = cdiv(vocabulary, TILE.value * SEGMENT_TOKENS)
    segments = tiles * TILE.value
    scores, summaries = (
        logits.new_empty((rows, width), dtype=torch.float32) for width in (segments * SEGMENT_TOKENS, 2 * segments)
    )
    order = logits.new_empty((rows, padded(segments)), dtype=torch.int32)
    launch(
        _score, rows * tiles, logits.contiguous(), slots, positions, *tables[:3], scores, summaries, *drafts,
        VOCABULARY=vocabulary, TILES=tiles, **sampler_options(logits.device),
    )  # fmt: skip
    launch(
        _draw, rows, scores, summaries, order, slots, positions, *tables, report, *drafts,
        VOCABULARY=vocabulary, SEGMENTS=segments, BS=padded(segments),
        **sampler_options(logits.device, is_light=drafts[0] is None),
    )  # fmt: skip
