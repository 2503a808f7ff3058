"""The `Verifier` over the graphs of the fused step."""

import contextlib
from collections.abc import Iterator

from torch import Tensor

from qwen_gdn.generation.cuda_graph import autocast_to
from qwen_gdn.generation.speculative.session import Session


class FusedVerifier:
    def __init__(self, session: Session) -> None:
        self._session, self.device = session, session.device
        self.embedded = session.model.backbone.embed_tokens.weight.shape[0]

    @contextlib.contextmanager
    def running(self, sequences: Tensor, vocabulary: int, count: int) -> Iterator[None]:
        session = self._session
        with session.running(sequences, vocabulary, count):
            self.rows, self._length = session.rows, session.first_length
            self.policy = session.rounds.context.new_policy(session.drafting.most, probes=True)
            yield

    def draft(self, sequences: Tensor, count: int) -> Tensor:
        session = self._session
        if self._length == session.capacity:
            session.grow()
        self._width = min(count + 1, session.capacity - self._length)
        with session.queueing() as rounds:
            self._drafts = rounds.draft(self._width)[: len(sequences)]
            return self._drafts.clone()

    def verify(self, drafts: Tensor) -> Tensor:
        session = self._session
        with session.queueing() as rounds, autocast_to(self.device, session.model.graph_autocast(session.autocast)):
            self._drafts.copy_(drafts)
            return session.model.lm_head(rounds.verify(self._width)[: len(drafts)])

    def commit(self, tokens: Tensor) -> None:
        with self._session.queueing() as rounds:
            rounds.commit(self._width, tokens)
        self._length += tokens.shape[1]
        if rounds.context.vocabulary.ids is not None:
            rounds.context.vocabulary.note_generated(tokens.flatten().tolist())
