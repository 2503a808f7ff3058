"""Rounds of speculative decoding for one number of rows, as CUDA graphs.

A round drafts, runs the newest token and the drafts through the model, chooses the model's own token after each, keeps
those for as long as the drafts agree with them, and commits them to the states. So every token is the model's own
choice, whatever the drafts are. A round of width 1 has no drafts, and takes the plain decode step.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from qwen_gdn.generation.cuda_graph import CapturedGraph, persistent_buffers
from qwen_gdn.generation.decode import FusedStep
from qwen_gdn.generation.decode_persistent import fused_step
from qwen_gdn.generation.speculative.acceptance import Acceptance
from qwen_gdn.generation.speculative.context import RoundContext
from qwen_gdn.generation.speculative.drafters import DRAFTERS
from qwen_gdn.generation.speculative.step import VerifyStep
from qwen_gdn.kernels.descriptors import RowMetadata


class Outcome(NamedTuple):
    """What a round gave one row."""

    tokens: list[int]  # the last is -1 if the scores were no distribution
    logprobs: list[float]
    drafted: int
    first_was_right: bool  # of the drafts, which for prompt lookup is known even without any

    @property
    def acceptance(self) -> Acceptance:
        return Acceptance(1, self.drafted, len(self.tokens) - 1) if self.drafted else Acceptance()


def outcomes_of(report: Tensor) -> Iterator[Outcome]:
    """Reads the host's copy of a round's report."""
    width = (report.shape[1] - 3) // 2
    for gained, count, was_right, *rest in report.tolist():
        tokens, logprobs = list(map(int, rest[: int(gained)])), rest[width : width + int(gained)]
        yield Outcome(tokens, logprobs, max(int(count) - 1, 0), bool(was_right))


class _Buffers(NamedTuple):
    """Those of one width."""

    step: FusedStep
    residual: Tensor  # [tokens, H]
    outputs: Tensor  # likewise, the last hidden states
    chosen: Tensor  # fp32 [tokens, 2], the model's token after each, and its log-probability
    report: Tensor


class Rounds:
    """Of `rows`, it reads `active`, `slots`, `pages` and `token_mask`. Call its methods inside `serialized`."""

    def __init__(self, context: RoundContext, rows: RowMetadata, head_mask: Tensor | None = None) -> None:
        from qwen_gdn.kernels import decode  # it imports Triton

        self._kernels, self.context, self._rows = decode, context, rows
        self.inputs = decode.RoundInputs.zeros(len(rows.slots), rows.slots.device)
        self._drafter = DRAFTERS[context.drafting.kind](context, rows._replace(token_mask=head_mask), self.inputs)
        self._kept, self._buffers = torch.zeros_like(rows.slots), dict[int, _Buffers]()
        self.graphs: dict[tuple[str, int, bool], CapturedGraph] = {}

    def run(self, width: int) -> Tensor:
        """Queues a whole round, and returns its report, which the next one of this width overwrites."""
        self._replay("round", width, self._draft, self._verify, self._choose, self._commit)
        return self._buffers[width].report

    def draft(self, width: int) -> Tensor:
        """Queues the first of three parts, between which the host acts. Returns the drafts, which it may overwrite."""
        self._replay("draft", width, self._draft)
        return self.inputs.ids[:, 1:width]

    def verify(self, width: int) -> Tensor:
        """Queues the model's step, and returns its last hidden states [rows, width, H]."""
        self._replay("verify", width, self._verify)
        return self._buffers[width].outputs.unflatten(0, (-1, width))

    def commit(self, width: int, tokens: Tensor) -> None:
        """Gives the first rows their `tokens` [_, n], of which all but the last must be the drafts."""
        chosen = self._buffers[width].chosen.view(-1, width, 2)
        chosen[: len(tokens), : tokens.shape[1], 0].copy_(tokens)
        self.inputs.counts.clamp_max_(tokens.shape[1])
        self._replay("commit", width, self._commit)

    def _replay(self, name: str, width: int, *parts: Callable[[int], None]) -> None:
        vocabulary, drafts = self.context.vocabulary, width > 1 and name in ("round", "draft")
        if drafts:
            vocabulary.update_device()
        key = name, width, drafts and vocabulary.is_whole
        if key not in self.graphs:
            if width not in self._buffers:
                with persistent_buffers():
                    self._buffers[width] = self._new_buffers(width)
            self.graphs[key] = self.context.new_graph()

        def work() -> None:
            for part in parts:
                part(width)

        self.graphs[key].run(work)

    def _new_buffers(self, width: int) -> _Buffers:
        context, count = self.context, len(self._kept)
        if width > 1 and count * width > (most := context.records.inputs.shape[1]):  # the kernels check no bounds
            raise ValueError(f"A round of {count} x {width} tokens has more than the {most} that it can record.")
        model, like, rows = context.model, context.model.backbone.norm.weight, self.inputs.at_depth(0, self._rows)
        outputs = like.new_zeros((count * width, len(like)))
        residual, shared = outputs.to(torch.float32, copy=True), (model.backbone, *model.weights, context.stores, rows)
        if width == 1:
            step = fused_step(*shared, residual, outputs)
        else:
            step = VerifyStep(*shared, self.inputs.tokens(width), context.records, residual, outputs)
        chosen, report = residual.new_zeros((count * width, 2)), residual.new_zeros((count, 3 + 2 * width))
        return _Buffers(step, residual, outputs, chosen, report)

    def _draft(self, width: int) -> None:
        self._kernels.begin_round(self.context.progress, self.context.tables, self._rows, width, self.inputs)
        self._drafter.draft(width - 1)

    def _verify(self, width: int) -> None:
        step, residual, outputs, _, _ = self._buffers[width]
        embeddings = self.context.model.backbone.embed_tokens(self.inputs.ids[:, :width]).flatten(0, 1)
        residual.copy_(embeddings)
        step.run()
        self._drafter.follow(embeddings, outputs, width)

    def _choose(self, width: int) -> None:
        context, inputs, buffers = self.context, self.inputs, self._buffers[width]
        logits = context.model.lm_head(buffers.outputs[:, None])[:, 0]
        self._kernels.sample_after_drafts(
            logits, self._rows.slots, inputs.lengths, context.tables, inputs.ids, buffers.chosen
        )

    def _commit(self, width: int) -> None:
        context, slots, (_, _, outputs, chosen, report) = self.context, self._rows.slots, self._buffers[width]
        self._kernels.accept(context.progress, context.tables, slots, self.inputs, chosen, outputs, self._kept, report)
        if width > 1:  # the plain step has advanced the states itself
            self._kernels.commit(context.stores.conv, context.stores.states, context.records, slots, self._kept, width)
