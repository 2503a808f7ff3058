"""`generate` in rounds that choose, accept and stop on the device, so that each row goes at its own pace.

The next round is queued before the host reads the last. A streamer gets a column once every running row has reached it.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers.generation import BaseStreamer, LogitsProcessorList

from qwen_gdn.batch.transfer import fetch
from qwen_gdn.generation.host_loop import Generated, HostLoop, invalid_row
from qwen_gdn.generation.plan import GenerationPlan
from qwen_gdn.generation.speculative.acceptance import Acceptance
from qwen_gdn.generation.speculative.context import counters_of
from qwen_gdn.generation.speculative.policy import draft_counts
from qwen_gdn.generation.speculative.rounds import outcomes_of
from qwen_gdn.generation.speculative.session import Session
from qwen_gdn.generation.speculative.tally import tally
from qwen_gdn.kernels.descriptors import EOS_IDS


def chooses_on_device(plan: GenerationPlan) -> bool:
    """Whether no processor, criterion or output of the call needs the host at each token."""
    on_host = plan.host_processors or plan.host_criteria or plan.stop_strings or plan.keeps_scores or plan.keeps_logits
    return not on_host and len(plan.params.eos_ids) <= EOS_IDS


class DeviceLoop(HostLoop):
    """With `returns_cache`, the rows that end early read pad tokens up to the longest, as in plain decoding."""

    def __init__(
        self, session: Session, plan: GenerationPlan, streamer: BaseStreamer | None, returns_cache: bool
    ) -> None:
        super().__init__(plan, streamer, session.device)
        self._session, self._returns_cache, self.acceptance = session, returns_cache, Acceptance()

    def run(self, prompts: Tensor, logits: Tensor, processors: LogitsProcessorList) -> Generated:
        session, self._sequences = self._session, prompts
        running, vocabulary = self._next_token(logits, processors)
        self._count = min(self._plan.max_length - self._sequences.shape[1], 2**60)
        self._running = set(running.nonzero()[:, 0].tolist())
        if not self._running or self._count <= 0:
            return self._result()
        self._new, self._streamed = [list[int]() for _ in prompts], 0
        with session.running(self._sequences, vocabulary, self._count):
            self._start()
            self._decode()
            longest = max(map(len, self._new))
            if self._returns_cache:
                self._read_padding(longest)
        padded = [[*tokens, *[self._plan.params.pad_id] * (longest - len(tokens))] for tokens in self._new]
        self._sequences = torch.cat([self._sequences, torch.tensor(padded, device=self._sequences.device)], 1)
        return self._result()

    def _start(self) -> None:
        session, plan, length = self._session, self._plan, self._session.first_length
        early = plan.min_length - self._sequences.shape[1]
        limits = [length + self._count * (row in self._running) for row in range(len(self._new))]
        ends = torch.tensor([counters_of(length, limit, plan.params.eos_ids) for limit in limits], device="cpu")
        with session.queueing():
            session.pool_rounds.start_sampler(plan.params, self._sequences, length + 1 + early if early > 0 else 0)
            counters = session.pool_rounds.progress.counters[: len(ends)]
            counters[:, 1].copy_(ends[:, 1])
            counters[:, 5:].copy_(ends[:, 5:])
        self._policy = session.rounds.context.new_policy(session.drafting.most, session.drafting.kind == "mtp")

    def _decode(self) -> None:
        session, width = self._session, 0
        pending: Callable[[], Tensor] | None = None
        while self._running:
            lengths = [len(self._new[row]) for row in self._running]
            room = session.capacity - session.first_length - max(lengths)
            if pending is None and not room:
                session.grow()
            elif pending is not None and (min(lengths) + width >= self._count or not room):
                self._read(pending())  # first, as a further round might have nothing to do
                pending = None
            else:
                width = self._policy.choose(session.rows) + 1
                with session.queueing() as rounds:
                    report = rounds.run(width)[: len(self._new)]
                    pending, last = fetch(report) or report.clone().cpu, pending
                if last is not None:
                    self._read(last())

    def _read(self, report: Tensor) -> None:
        outcomes, params = list(outcomes_of(report)), self._plan.params
        self.acceptance = self.acceptance.plus(tally(self._session.rounds.context, self._policy, outcomes))
        for row, (new, (tokens, *_)) in enumerate(zip(self._new, outcomes, strict=True)):
            if tokens:
                if tokens[-1] < 0:
                    raise invalid_row(row)
                new += tokens
                if len(new) == self._count or tokens[-1] in params.eos_ids:
                    self._running.discard(row)
        if self._streamer is not None:
            ready = min((len(self._new[row]) for row in self._running), default=max(map(len, self._new)))
            for index in range(self._streamed, ready):
                column = [new[index] if index < len(new) else params.pad_id for new in self._new]
                self._streamer.put(torch.tensor(column, device="cpu"))
            self._streamed = ready

    def _read_padding(self, longest: int) -> None:
        """In rounds whose drafts are all pad tokens, and all accepted."""
        session, missing = self._session, longest - min(map(len, self._new))
        if not missing:
            return
        width = draft_counts(session.drafting.most, session.rows)[-1] + 1
        pad = min(max(self._plan.params.pad_id or 0, 0), session.model.backbone.embed_tokens.weight.shape[0] - 1)
        pads = torch.full((len(self._new), width), pad, device=session.device)
        with session.queueing() as rounds:
            counters = session.pool_rounds.progress.counters
            counters[:, 1], counters[:, 5:] = session.first_length + longest, -1
            for _ in range(0, missing, width):
                rounds.draft(width).fill_(pad)
                rounds.verify(width)
                rounds.commit(width, pads)
