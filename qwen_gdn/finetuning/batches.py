"""Which samples make up each step, and how a step is laid out in packed rows.

A step's samples depend only on the seed and the tokens in a step. Packing and the number of processes decide how they
are divided, and so change the speed but not the gradient.
"""

import heapq
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from qwen_gdn.finetuning.images import ImageProcessor
from qwen_gdn.finetuning.samples import Sample, Samples

IGNORED = -100
_HELD_OUT_FRACTION, _MOST_HELD_OUT = 0.05, 500


def hold_out(samples: Samples, fraction: float | None, seed: int) -> tuple[Samples, Samples]:
    """The samples to train on, and those held out. At least one is left to train on."""
    count = min(round(len(samples) * (_HELD_OUT_FRACTION if fraction is None else fraction)), len(samples) - 1)
    if fraction is None:
        count = min(count, _MOST_HELD_OUT)
    elif fraction > 0 and len(samples) > 1:
        count = max(count, 1)
    held = np.zeros(len(samples), bool)
    held[np.random.RandomState(seed).permutation(len(samples))[:count]] = True
    return samples[~held], samples[held]


def plan_steps(samples: Samples, tokens: int, seed: int, epochs: int | None, steps: int | None) -> list[Samples]:
    """The samples of each step: `steps` of them if that is given, else whole epochs."""
    numbers = itertools.count() if steps else range(epochs or 1)
    # RandomState's sequence is frozen, so a run resumes in the same order under a later NumPy.
    orders = (np.random.RandomState([seed, epoch]).permutation(len(samples)) for epoch in numbers)
    return list(itertools.islice((step for order in orders for step in fill(samples[order], tokens)), steps))


def fill(samples: Samples, tokens: int) -> Iterator[Samples]:
    """Runs of samples, in order, of at most `tokens` tokens or else of one sample."""
    offsets, start = np.concatenate([[0], samples.lengths.cumsum()]), 0
    while start < len(samples):
        most = min(int(offsets[start]) + tokens, int(offsets[-1]))
        end = max(int(offsets.searchsorted(most, side="right")) - 1, start + 1)
        yield samples[start:end]
        start = end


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


def collate(row: Sequence[Sample], device: torch.device, images: ImageProcessor | None = None) -> dict[str, Tensor]:
    """The model's arguments for one row. The boundaries stay on the host, where the model reads them."""
    ids = torch.from_numpy(np.concatenate([sample.ids for sample in row])).long()[None]
    trained = torch.from_numpy(np.concatenate([sample.trained for sample in row]))
    ends = itertools.accumulate(len(sample.ids) for sample in row)
    inputs = {"input_ids": ids, "labels": ids.masked_fill(~trained, IGNORED)}
    if images is not None and (shown := [image for sample in row for image in sample.images]):
        # The model numbers the positions on through the row. Rotary embeddings depend only on their differences.
        inputs |= images.model_inputs(shown, ids)
    inputs = {name: tensor.to(device, non_blocking=True) for name, tensor in inputs.items()}
    return inputs | {"cu_seq_lens_q": torch.tensor([0, *ends], dtype=torch.int32)}


def count_tokens(samples: Sequence[Sample]) -> int:
    return sum(len(sample.ids) for sample in samples)
