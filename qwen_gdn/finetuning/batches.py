"""Which samples make up each step, and how a step is laid out in packed rows.

A step's samples depend only on the seed and the tokens in a step. Packing and the number of processes decide how they
are shared out, and so change the speed but not the gradient.
"""

import heapq
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from qwen_gdn.finetuning.samples import Sample

IGNORED = -100
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 500


def hold_out(samples: list[Sample], share: float | None, seed: int) -> tuple[list[Sample], list[Sample]]:
    """The samples to train on, and those held out. At least one is left to train on."""
    count = min(round(len(samples) * (_HELD_OUT_SHARE if share is None else share)), len(samples) - 1)
    if share is None:
        count = min(count, _MOST_HELD_OUT)
    elif share > 0 and len(samples) > 1:
        count = max(count, 1)
    held = set(np.random.RandomState(seed).permutation(len(samples))[:count].tolist())
    return [sample for number, sample in enumerate(samples) if number not in held], [samples[n] for n in sorted(held)]


def plan_steps(
    samples: list[Sample], tokens: int, seed: int, epochs: int | None, steps: int | None
) -> list[list[Sample]]:
    """The samples of each step: `steps` of them if that is given, else whole epochs."""
    numbers = itertools.count() if steps else range(epochs or 1)
    # RandomState's sequence is frozen, so a run resumes in the same order under a later NumPy.
    orders = (np.random.RandomState([seed, epoch]).permutation(len(samples)) for epoch in numbers)
    return list(
        itertools.islice((step for order in orders for step in fill([samples[n] for n in order], tokens)), steps)
    )


def fill(samples: Sequence[Sample], tokens: int) -> Iterator[list[Sample]]:
    """Runs of samples, in order, of at most `tokens` tokens or else of one sample."""
    group: list[Sample] = []
    used = 0
    for sample in samples:
        if group and used + len(sample.ids) > tokens:
            yield group
            group, used = [], 0
        group.append(sample)
        used += len(sample.ids)
    if group:
        yield group


def pack(samples: Sequence[Sample], limit: int, processes: int, packing: bool = True) -> list[list[Sample]]:
    """Rows of at most `limit` tokens and of even length, as many for each process. Some may be empty."""
    longest_first = sorted(samples, key=lambda sample: -len(sample.ids))
    fewest = -(-count_tokens(samples) // limit) if packing else len(samples)
    for count in itertools.count(-(-fewest // processes) * processes, processes):
        rows: list[list[Sample]] = [[] for _ in range(count)]
        shortest = [(0, number) for number in range(count)]
        for sample in longest_first:
            used, number = shortest[0]
            rows[number].append(sample)
            heapq.heapreplace(shortest, (used + len(sample.ids), number))
        if max(shortest)[0] <= max(limit, len(longest_first[0].ids)):
            break
    return rows


def collate(row: Sequence[Sample], device: torch.device) -> dict[str, Tensor]:
    """The model's arguments for one row. The boundaries stay on the host, where the model reads them."""
    ids = torch.from_numpy(np.concatenate([sample.ids for sample in row])).long()[None]
    trained = torch.from_numpy(np.concatenate([sample.trained for sample in row]))
    ends = itertools.accumulate(len(sample.ids) for sample in row)
    return {
        "input_ids": ids.to(device, non_blocking=True),
        "labels": ids.masked_fill(~trained, IGNORED).to(device, non_blocking=True),
        "cu_seq_lens_q": torch.tensor([0, *ends], dtype=torch.int32),
    }


def count_tokens(samples: Sequence[Sample]) -> int:
    return sum(len(sample.ids) for sample in samples)


def count_trained(samples: Sequence[Sample]) -> int:
    return sum(int(sample.trained.sum()) for sample in samples)
