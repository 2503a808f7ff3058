"""From logits to the next token on the device: repetition penalty, sampling and stopping, with per-row settings."""

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import StopStringCriteria

from qwen_gdn.batch.transfer import HostCopy
from qwen_gdn.generation.cuda_graph import CapturedGraph
from qwen_gdn.generation.plan import SamplingParams

INVALID = -(2**62)  # stands for the token of a row whose probabilities are NaN
_TIES = 32  # top-k also keeps tokens that tie with the k-th, at least this many of them
_NO_TOKEN = 2**31 - 1  # beyond any vocabulary, so it matches no EOS token and no stop string


class SamplerKind(NamedTuple):
    """The operations that a sampler's graph holds. The values that they use are device tensors."""

    sample: bool = False
    penalty: bool = False
    candidates: int = 0  # how many of the largest scores top-k and top-p look at; 0 if neither is used
    top_k: bool = False
    top_p: bool = False
    min_p: bool = False
    eos_count: int = 0
    banned_count: int = 0
    pads: bool = False
    stop_strings: tuple[StopStringCriteria, ...] = ()

    @classmethod
    def of(
        cls,
        params: SamplingParams,
        vocabulary: int,
        bans_eos: bool,
        stop_strings: tuple[StopStringCriteria, ...],
        stops_on_host: bool,
    ) -> "SamplerKind":
        top_k, top_p = params.sample and 0 < params.top_k < vocabulary, params.sample and params.top_p < 1
        candidates = min(-(-params.top_k // _TIES) * _TIES + _TIES, vocabulary) if top_k else vocabulary * top_p
        banned_count = len(_banned(params, vocabulary)) if bans_eos else 0
        eos_count = 0 if bans_eos else len(params.eos_ids)
        pads = params.pad_id is not None and bool(eos_count or stop_strings or stops_on_host)
        return cls(
            params.sample, params.penalty != 1, candidates, top_k, top_p, params.sample and params.min_p > 0,
            eos_count, banned_count, pads, stop_strings,
        )  # fmt: skip

    @property
    def stops(self) -> bool:
        return bool(self.eos_count or self.stop_strings)


def _banned(params: SamplingParams, vocabulary: int) -> list[int]:
    return [token for token in params.eos_ids if 0 <= token < vocabulary]


def draw(probabilities: Tensor, noise: Tensor | None = None, ids: Tensor | None = None) -> Tensor:
    """A token [rows, 1] from each row, or INVALID. It uses the generator as `torch.multinomial` does."""
    noise = torch.empty_like(probabilities).exponential_() if noise is None else noise
    best, choice = (probabilities / noise).max(1, keepdim=True)
    return (choice if ids is None else ids.gather(1, choice)).masked_fill_(best.isnan(), INVALID)


class Sampler:
    """Chooses a token for each of `rows` rows. Its buffers outlive a call, so that `graph` can hold `choose`.

    If it is `fused`, greedy search takes a Triton kernel.
    """

    def __init__(
        self, kind: SamplerKind, rows: int, vocabulary: int, graph: CapturedGraph, fused: bool = False
    ) -> None:
        self._fused = fused
        self.kind, self.graph, self._vocabulary, device = kind, graph, vocabulary, graph.device
        # What the host reads after each token: the tokens, and whether any row is still running.
        self.report = torch.ones(rows + 1, dtype=torch.int64, device=device)
        self.report_copy = HostCopy(self.report)
        self.tokens = self.report[:rows, None]
        self.running = torch.ones((rows, 1), dtype=torch.bool, device=device)
        self.scores: Tensor | None = None  # fp32 [rows, vocabulary], where the host computes the graph's input
        self._params: Sequence[SamplingParams] = ()
        self._reals = torch.zeros((rows, 4), dtype=torch.float32, device=device)
        self._integers = self.report.new_zeros((rows, 2 + kind.eos_count + kind.banned_count))
        self._penalty, self._temperature, self._top_p, self._min_p = self._reals.split(1, 1)
        self._kth, self._pad, self._eos, self._banned = self._integers.split(
            [1, 1, kind.eos_count, kind.banned_count], 1
        )
        # The last column takes the ids that the head does not have.
        self._seen = self.running.new_zeros((rows, vocabulary + 1)) if kind.penalty else None
        window = max((criterion.maximum_token_len for criterion in kind.stop_strings), default=0)
        self._recent = self.report.new_zeros((rows, window))
        self._stop_strings = [_on_device(criterion, device) for criterion in kind.stop_strings]

    def start(self, params: Sequence[SamplingParams], sequences: Tensor, running: Tensor) -> None:
        """Takes each row's settings, its tokens so far, and whether it is still running."""
        if params != self._params:
            reals = [[x.penalty, x.temperature, max(x.top_p, 1e-30), x.min_p] for x in params]
            self._reals.copy_(torch.tensor(reals, device="cpu"))
            self._integers.copy_(torch.tensor([self._row_integers(x) for x in params], device="cpu"))
            self._params = params
        self.running[:, 0].copy_(running)
        self.report[-1:].fill_(1)
        if self._seen is not None:
            self._seen.zero_().scatter_(1, self._columns(sequences.to(self.report)), True)
        if window := self._recent.shape[1]:
            self._recent.fill_(_NO_TOKEN)[:, -min(window, sequences.shape[1]) :].copy_(sequences[:, -window:])

    def _row_integers(self, params: SamplingParams) -> list[int]:
        kind = self.kind
        kth = min(params.top_k or kind.candidates, kind.candidates) - 1
        eos_ids = [*params.eos_ids, *[_NO_TOKEN] * kind.eos_count][: kind.eos_count]
        return [kth, params.pad_id or 0, *eos_ids, *_banned(params, self._vocabulary)[: kind.banned_count]]

    def _columns(self, tokens: Tensor) -> Tensor:
        return tokens.clamp(-1, self._vocabulary) % (self._vocabulary + 1)

    def choose(self, scores: Tensor) -> None:
        """Fills `tokens` and updates `running`. It may overwrite `scores` [rows, vocabulary], and never waits."""
        kind = self.kind
        if self._seen is not None:
            scores = scores.float()
            penalized = (scores * self._penalty).where(scores < 0, scores / self._penalty)
            scores = penalized.where(self._seen[:, :-1], scores)
        if kind.banned_count:
            scores.scatter_(1, self._banned, -math.inf)
        tokens = self._sample(scores) if kind.sample else self._argmax(scores)
        if kind.pads:
            torch.where(self.running, tokens, self._pad, out=self.tokens)
        else:
            self.tokens.copy_(tokens)
        if kind.eos_count:
            differs = self.tokens != self._eos
            self.running &= differs if kind.eos_count == 1 else differs.all(1, keepdim=True)
        if self._stop_strings:
            self._recent.copy_(torch.cat([self._recent[:, 1:], self.tokens.clamp_min(0)], 1))
            for criterion in self._stop_strings:
                self.running.masked_fill_(criterion(self._recent, None)[:, None], False)
        if self._seen is not None:
            self._seen.scatter_(1, self._columns(self.tokens), True)

    def _argmax(self, scores: Tensor) -> Tensor:
        if not self._fused or scores.dtype == torch.float64:
            return scores.argmax(1, keepdim=True)
        from qwen_gdn.kernels import decode  # it imports Triton

        return decode.argmax(scores)

    def _sample(self, scores: Tensor) -> Tensor:
        kind, noise, ids = self.kind, torch.empty_like(scores, dtype=torch.float32).exponential_(), None
        if kind.candidates:
            scores, ids = scores.topk(kind.candidates)
            noise = noise.gather(1, ids)
        scores = scores / self._temperature  # in fp32
        if kind.top_k:
            scores.masked_fill_(scores < scores.gather(1, self._kth), -math.inf)
        probabilities = scores.softmax(1)
        if kind.top_p:
            probabilities *= probabilities.cumsum(1) - probabilities < self._top_p
        if kind.min_p:
            probabilities *= probabilities >= self._min_p * probabilities.amax(1, keepdim=True)
        return draw(probabilities, noise, ids)


def _on_device(criterion: StopStringCriteria, device: torch.device) -> StopStringCriteria:
    """A copy with its tables on `device`. The original moves them to each caller's device, which would free them."""
    twin = copy.copy(criterion)
    twin.embedding_vec, twin.target_lens = criterion.embedding_vec.to(device), criterion.target_lens.to(device)
    return twin
