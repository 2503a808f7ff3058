"""Runs a function of dense batches on a packed batch, by grouping the sequences of similar length."""

import itertools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# (*tensors [B, T, ...], state [B, ...] or None, final) -> (result [B, T, ...], state if final else None)
Dense = Callable[..., tuple[Tensor, Tensor | None]]


def unpad(
    tensors: Sequence[Tensor], cu_seqlens: Tensor | None
) -> tuple[Sequence[Tensor], Tensor | None, tuple[int, int]]:
    """Removes the tokens outside all sequences from [1, T, ...] tensors, so that not even a NaN there has an effect.

    Returns the tensors, their boundaries from 0 on, and how many tokens were removed before and after. Boundaries on
    a GPU reach the host here for the first time, so they are checked here.
    """
    if cu_seqlens is None:
        return tensors, None, (0, 0)
    bounds, tokens = cu_seqlens.tolist(), tensors[0].shape[1]
    start, end = bounds[0], bounds[-1]
    if start < 0 or end > tokens or bounds != sorted(bounds):
        raise ValueError(f"cu_seqlens is {cu_seqlens}, but must never fall and lie within 0 and T, here {tokens}.")
    if end - start == tokens:
        return tensors, cu_seqlens, (0, 0)
    return [tensor[:, start:end] for tensor in tensors], cu_seqlens - start, (start, tokens - end)


def pad(result: Tensor, padding: tuple[int, int]) -> Tensor:
    """Puts zeros in the place of the tokens that `unpad` removed."""
    return result if padding == (0, 0) else F.pad(result, (0, 0) * (result.ndim - 2) + padding)


def by_length(
    dense: Dense,
    padded: Callable[[int], int],
    tensors: Sequence[Tensor],
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    final: bool,
) -> tuple[Tensor, Tensor | None]:
    """Calls `dense` once for each value of `padded(length)`, on those sequences, extended to it with zeros.

    The sequences must cover all the tokens, as they do after `unpad`.
    """
    if cu_seqlens is None:
        return dense(*tensors, state, final)
    tokens, device = tensors[0].shape[1], tensors[0].device
    lengths = cu_seqlens.diff().tolist()
    if not lengths:
        result, state = dense(*(tensor[:0] for tensor in tensors), state, final)
        return result.new_zeros(1, *result.shape[1:]), state
    starts = [0, *itertools.accumulate(lengths)]
    batches: dict[int, list[int]] = {}
    for n, length in enumerate(lengths):
        batches.setdefault(padded(length), []).append(n)

    # One gather lays out all the batches, so the backward is linear in the tokens. Row `tokens` is the zero row.
    sources: list[int] = []
    places = [0] * tokens
    for width, members in batches.items():
        for n in members:
            places[starts[n] : starts[n + 1]] = range(len(sources), len(sources) + lengths[n])
            sources += [*range(starts[n], starts[n + 1]), *[tokens] * (width - lengths[n])]
    source, place = (torch.tensor(index, dtype=torch.int64, device=device) for index in (sources, places))
    order = torch.tensor([n for members in batches.values() for n in members], device=device)
    counts = [len(members) for members in batches.values()]
    sizes = [width * len(members) for width, members in batches.items()]
    parts = [_with_zero_row(tensor[0]).index_select(0, source).split(sizes) for tensor in tensors]
    states = [None] * len(counts) if state is None else state.index_select(0, order).split(counts)

    results, finals = [], []
    for width, count, first, *batch in zip(batches, counts, states, *parts, strict=True):
        result, last = dense(*(part.unflatten(0, (count, width)) for part in batch), first, final)
        results.append(result.flatten(0, 1))
        if last is not None:
            finals.append(last)
    result = torch.cat(results).index_select(0, place)[None]
    return result, torch.cat(finals).index_select(0, order.argsort()) if final else None


def _with_zero_row(rows: Tensor) -> Tensor:
    return F.pad(rows, (0, 0) * (rows.ndim - 1) + (0, 1))
