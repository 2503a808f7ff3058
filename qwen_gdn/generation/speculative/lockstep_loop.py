"""`generate` in rounds whose tokens the host takes one by one, through any processors and criteria.

Those see each token once and in order, as in plain decoding. All rows gain the same number of tokens, so a round ends
at the first draft that is wrong in any row.
"""

import functools
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor
from transformers.generation import BaseStreamer, CandidateGenerator, LogitsProcessorList

from qwen_gdn.generation.cuda_graph import using_rng
from qwen_gdn.generation.host_loop import Generated, HostLoop
from qwen_gdn.generation.plan import GenerationPlan
from qwen_gdn.generation.sampler import draw
from qwen_gdn.generation.speculative.acceptance import Acceptance, is_poor
from qwen_gdn.generation.speculative.policy import DraftPolicy


class Verifier(Protocol):
    """Runs the three parts of each round. The newest token of the sequences is never in the cache."""

    device: torch.device
    embedded: int  # the number of tokens that have an embedding
    rows: int  # those that a round computes
    policy: DraftPolicy

    def running(self, sequences: Tensor, vocabulary: int, count: int) -> AbstractContextManager[None]:
        """Around the rounds, which add up to `count` tokens."""

    def draft(self, sequences: Tensor, count: int) -> Tensor:
        """Up to `count` drafts a row."""

    def verify(self, drafts: Tensor) -> Tensor:
        """The logits [B, 1 + drafts, vocabulary] after the newest token and after each draft."""

    def commit(self, tokens: Tensor) -> None:
        """Takes the round's new tokens, and rolls the rejected drafts back."""


class LockstepLoop(HostLoop):
    """An `assistant` serves one row, and drafts as many tokens as its own schedule says, up to `most`.

    It cannot pause, as it expects to be asked in every round. So one that is almost never right is dropped for good.
    """

    def __init__(
        self,
        verifier: Verifier,
        plan: GenerationPlan,
        streamer: BaseStreamer | None,
        most: int,
        assistant: CandidateGenerator | None = None,
    ) -> None:
        super().__init__(plan, streamer, verifier.device)
        self._verifier, self._most, self._assistant, self.acceptance = verifier, most, assistant, Acceptance()

    def run(self, prompts: Tensor, logits: Tensor, processors: LogitsProcessorList) -> Generated:
        self._sequences, max_length = prompts, self._plan.max_length
        running, vocabulary = self._next_token(logits, processors)
        if running.any() and self._sequences.shape[1] < max_length:
            with self._verifier.running(self._sequences, vocabulary, max_length - self._sequences.shape[1]):
                while running.any() and self._sequences.shape[1] < max_length:
                    running = self._round(processors, running)
        return self._result()

    def _round(self, processors: LogitsProcessorList, running: Tensor) -> Tensor:
        verifier, length, rows = self._verifier, self._sequences.shape[1], int(running.sum())
        drafts, chances = self._draft(running)
        count, logits, is_right = drafts.shape[1], verifier.verify(drafts.clamp(0, verifier.embedded - 1)), True
        try:
            for depth in range(count + 1):
                sample = draw
                if chances is not None and depth < count:
                    sample = functools.partial(_accept_or_draw, drafts[:, depth, None], chances[:, depth])
                running, _ = self._next_token(logits[:, depth], processors, running, sample)
                is_right = depth == count or torch.equal(self._sequences[:, -1], drafts[:, depth])
                if not is_right or not running.any():
                    break
        finally:  # an interrupted call leaves a whole cache too
            new = self._sequences[:, length:] if self._sequences.shape[1] > length else self._sequences[:, -1:]
            verifier.commit(new.clamp(0, verifier.embedded - 1))
        accepted = new.shape[1] - 1
        if count:
            self.acceptance = self.acceptance.plus(Acceptance(rows, rows * count, rows * accepted))
        if self._assistant is None:
            verifier.policy.observe(1, accepted, not is_right)
        elif not is_poor(self.acceptance):
            self._assistant.update_candidate_strategy(self._sequences, logits, accepted)  # type: ignore[arg-type]
        return running

    def _draft(self, running: Tensor) -> tuple[Tensor, Tensor | None]:
        """The drafts, and if an assistant has sampled them, the probabilities that it drew from."""
        verifier, sequences, params = self._verifier, self._sequences, self._plan.params
        room = self._plan.max_length - sequences.shape[1] - 1
        if self._assistant is None:
            drafts = verifier.draft(sequences, min(verifier.policy.choose(verifier.rows), room)).to(sequences)
            if params.pad_id is not None and not running.all():
                drafts = drafts.where(running.to(drafts.device)[:, None], params.pad_id)
            return drafts, None
        if is_poor(self.acceptance):
            return verifier.draft(sequences, 0).to(sequences), None
        with using_rng():
            candidates, scores = self._assistant.get_candidates(sequences)  # type: ignore[arg-type]
        drafts = candidates[:, sequences.shape[1] :].to(sequences)
        drafts = drafts[:, : verifier.draft(sequences, min(drafts.shape[1], self._most, room)).shape[1]]
        return drafts, scores.float().softmax(-1) if params.sample and scores is not None else None


def _accept_or_draw(draft: Tensor, drawn_from: Tensor, probabilities: Tensor) -> Tensor:
    """Speculative sampling: keeps a draft from q with probability min(1, p / q), or else draws from max(p - q, 0)."""
    draft, drawn_from = draft.to(probabilities.device), drawn_from.to(probabilities.device)
    p, q = probabilities.gather(1, draft), drawn_from.gather(1, draft)
    excess = (probabilities - drawn_from).clamp_min(0)
    excess = excess.where(excess.sum(1, keepdim=True) > 0, probabilities)  # rounding may leave nothing
    return draft.where(torch.rand_like(p) * q < p, draw(excess))
