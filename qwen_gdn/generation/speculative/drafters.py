"""The drafters of a round on the device. Each fills the columns of `RoundInputs.ids` after the first."""

import math
from typing import TYPE_CHECKING, cast

from torch import Tensor

from qwen_gdn.generation.speculative.context import HeadStorage, RoundContext
from qwen_gdn.generation.speculative.head_steps import HeadStep
from qwen_gdn.generation.step_weights import HeadWeights
from qwen_gdn.kernels.descriptors import RowMetadata

if TYPE_CHECKING:
    from qwen_gdn.kernels.decode import RoundInputs


class Drafter:
    """It drafts nothing itself, which leaves the drafts to the host. Neither method waits for the device."""

    def __init__(self, context: RoundContext, rows: RowMetadata, inputs: "RoundInputs") -> None:
        from qwen_gdn.kernels import decode  # it imports Triton

        self._kernels, self._context, self._rows, self._inputs = decode, context, rows, inputs

    def draft(self, count: int) -> None:
        """Drafts at least `count` tokens."""

    def follow(self, embeddings: Tensor, outputs: Tensor, width: int) -> None:
        """Takes the inputs and the last hidden states of the model's step."""


class LookupDrafter(Drafter):
    """It drafts even for a step without drafts, which then tells whether the first would have been right."""

    def draft(self, count: int) -> None:
        context, inputs = self._context, self._inputs
        texts = cast(Tensor, context.progress.texts)
        self._kernels.look_up(
            texts, self._rows.slots, inputs.counts, inputs.lengths, inputs.ids, context.drafting.ngram
        )


class HeadDrafter(Drafter):
    """The MTP head. `rows` has the mask of the head's own KV cache."""

    def __init__(self, context: RoundContext, rows: RowMetadata, inputs: "RoundInputs") -> None:
        super().__init__(context, rows, inputs)
        self._stores, self._hidden = cast(HeadStorage, context.head)
        self._output = self._hidden.new_zeros((len(inputs.ids), self._hidden.shape[1]))
        self._drafts, self._extensions = dict[int, HeadStep](), dict[int, HeadStep]()  # by depth, and by width

    def draft(self, count: int) -> None:
        context, inputs, slots = self._context, self._inputs, self._rows.slots
        model, chosen = context.model, None if context.vocabulary.is_whole else context.vocabulary.ids
        if count and chosen is not None:
            logits = self._output.new_full((len(slots), context.tables.history.shape[1]), -math.inf)
        for depth in range(count):
            if depth not in self._drafts:
                self._drafts[depth] = self._new_step(depth, 1)
            if (table := model.plain_embedding) is None:
                embeddings = self._kernels.Embeddings(model.backbone.embed_tokens(inputs.ids[:, depth]))
            else:
                embeddings = self._kernels.Embeddings(table, inputs.ids, depth)
            self._drafts[depth].draft(embeddings, *((self._output, None) if depth else (self._hidden, slots)))
            if chosen is None:
                logits = model.lm_head(self._output[:, None])[:, 0]
            else:
                self._kernels.project_chosen(self._output, cast(Tensor, model.plain_lm_head), chosen, logits)
            self._kernels.sample_draft(logits, slots, inputs.lengths, context.tables, inputs.ids, depth)

    def follow(self, embeddings: Tensor, outputs: Tensor, width: int) -> None:
        if width not in self._extensions:
            self._extensions[width] = self._new_step(0, width)
        self._extensions[width].extend(embeddings, self._hidden, outputs, self._inputs.tokens(width))

    def _new_step(self, depth: int, width: int) -> HeadStep:
        model, rows = self._context.model, self._inputs.at_depth(depth, self._rows)
        return HeadStep(model.backbone, cast(HeadWeights, model.head_weights), self._stores, rows, self._output, width)


DRAFTERS = {"mtp": HeadDrafter, "lookup": LookupDrafter, "assistant": Drafter}
