"""Chooses each request's tokens by its own settings, with noise that depends only on its seed and the position.

So a request draws the same tokens whatever else is in the batch, and after a preemption. `generate` has another
sampler, because it must take its noise from torch's generator as Transformers does.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_gdn.batch.transfer import upload
from qwen_gdn.engine.request import Request
from qwen_gdn.kernels.descriptors import (
    GENERATED,
    IN_PROMPT,
    SEGMENT_TOKENS,
    SPLITMIX,
    SUPPRESSED,
    TOO_EARLY,
    SamplingTables,
)


class SlotSampler:
    """Its tables are indexed by state slot. With `fused`, it runs the kernels of `kernels/decode/sampling.py`."""

    def __init__(self, slots: int, vocabulary: int, device: torch.device, fused: bool) -> None:
        self._vocabulary, self._fused, self.device = vocabulary, fused, device
        self.tables = SamplingTables.zeros(slots, vocabulary, device)

    def start(self, request: Request) -> None:
        """Puts a request's settings, and the tokens that it has so far, in its slot."""
        settings, slot = request.sampling, request.slot
        penalties = settings.repetition_penalty, settings.presence_penalty, settings.frequency_penalty
        uses_history = penalties != (1, 0, 0) or settings.suppress_tokens or request.min_length > len(request.tokens)
        top_k = settings.top_k if settings.top_k < self._vocabulary else 0
        reals = np.array([settings.temperature, settings.top_p, settings.min_p, *penalties], np.float32)
        upload(self.tables.reals[slot], reals)
        upload(
            self.tables.integers[slot], np.array([top_k, request.seed, request.min_length, bool(uses_history)], "i8")
        )
        if uses_history:
            generated = request.tokens[len(request.prompt) :]
            history = GENERATED * np.bincount(np.array(generated, np.int64), minlength=self._vocabulary)
            flags = {IN_PROMPT: request.prompt, TOO_EARLY: request.eos_ids, SUPPRESSED: settings.suppress_tokens}
            for flag, tokens in flags.items():
                history[[token for token in tokens if 0 <= token < self._vocabulary]] |= flag
            upload(self.tables.history[slot], history.astype(np.int32))

    def choose(self, logits: Tensor, slots: Tensor, positions: Tensor, requests: Sequence[Request]) -> Tensor:
        """fp32 [rows, 2]: each row's token, or -1 if its scores are NaN, and its log-probability."""
        if logits.shape[1] != self._vocabulary:
            raise ValueError(
                f"The head gives {logits.shape[1]} logits, but the config's vocab_size is {self._vocabulary}. Set "
                f"that to the head's size."
            )
        logits, slots, positions = (tensor.to(self.device) for tensor in (logits, slots, positions))
        if self._fused:
            from qwen_gdn.kernels.decode import sample  # it imports Triton

            return sample(logits, slots, positions, self.tables)
        settings = [request.sampling for request in requests if request.sampling.temperature]
        candidates = max((x.top_k or (x.top_p < 1) * self._vocabulary for x in settings), default=0)
        return sample_in_torch(logits, slots.long(), positions, self.tables, min(candidates, self._vocabulary))


def sample_in_torch(
    logits: Tensor, slots: Tensor, positions: Tensor, tables: SamplingTables, candidates: int
) -> Tensor:
    """As the kernels do. Top-k and top-p look at the `candidates` largest scores."""
    temperature, top_p, min_p, repetition, presence, frequency = tables.reals[slots].split(1, 1)
    top_k, seeds, min_lengths, uses_history = tables.integers[slots].split(1, 1)
    positions, samples, vocabulary = positions[:, None], temperature > 0, logits.shape[1]
    history, scores = tables.history[slots] * uses_history.int(), logits.float()
    counts = history // GENERATED
    penalized = torch.where(scores < 0, scores * repetition, scores / repetition.where(uses_history > 0, 1))
    scores = penalized.where((history & IN_PROMPT | counts) != 0, scores) - (presence + frequency * counts) * (
        counts > 0
    )
    bans = torch.where(positions + 1 < min_lengths, SUPPRESSED + TOO_EARLY, SUPPRESSED).int()
    scores = scores.masked_fill_(history & bans != 0, -math.inf) * temperature.where(samples, 1).reciprocal()

    top = scores.amax(1, keepdim=True)
    scores = scores - top
    lowest = min_p.log()
    if candidates:
        best = scores.topk(candidates).values
        kth = best.gather(1, top_k.clamp(1, candidates) - 1).where(top_k > 0, -math.inf)
        mass = (scores.exp() * (scores >= kth)).sum(1, keepdim=True)
        last = (best.exp().cumsum(1) < top_p * mass).sum(1, keepdim=True).clamp_max(candidates - 1)
        lowest = torch.maximum(lowest, torch.maximum(kth, best.gather(1, last).where(top_p < 1, -math.inf)))
    scores = scores.masked_fill_(samples & (scores < lowest), -math.inf)

    segments = F.pad(scores, (0, -vocabulary % SEGMENT_TOKENS), value=-math.inf).unflatten(1, (-1, SEGMENT_TOKENS))
    weights, numbers = segments.exp().sum(2), torch.arange(segments.shape[1], device=scores.device)
    segment = (weights.log() + _gumbel(seeds, positions, numbers + vocabulary)).argmax(1, keepdim=True)
    ids = segment * SEGMENT_TOKENS + torch.arange(SEGMENT_TOKENS, device=scores.device)
    noisy = segments.flatten(1).gather(1, ids) + _gumbel(seeds, positions, ids)
    valid = top.isfinite()
    tokens = ids.gather(1, noisy.argmax(1, keepdim=True)).where(samples, scores.argmax(1, keepdim=True)).where(valid, 0)
    tables.tokens[slots] = tokens[:, 0]
    tables.history[slots, tokens[:, 0]] += GENERATED
    logprobs = scores.gather(1, tokens) - weights.sum(1, keepdim=True).log()
    return torch.cat([tokens.where(valid, -1).float(), logprobs], 1)


def _gumbel(seeds: Tensor, positions: Tensor, indices: Tensor) -> Tensor:
    increment, first, second = SPLITMIX
    state = seeds + ((positions << 32) + indices) * increment
    state = (state ^ (state >> 30) & 2**34 - 1) * first
    state = (state ^ (state >> 27) & 2**37 - 1) * second
    return -(-((((state >> 41) & 2**23 - 1).float() + 0.5) / 2**23).log()).log()
