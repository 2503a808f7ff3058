"""What the rounds of every batch size share: the model, and all that the device keeps for each state slot."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qwen_gdn.cache.pool import Stores
from qwen_gdn.generation.cuda_graph import CapturedGraph
from qwen_gdn.generation.decode_persistent import persistent_rows
from qwen_gdn.generation.speculative.cost import RoundCost
from qwen_gdn.generation.speculative.policy import DraftPolicy
from qwen_gdn.generation.speculative.settings import Drafting
from qwen_gdn.generation.speculative.step import new_records
from qwen_gdn.generation.speculative.support import RoundModel
from qwen_gdn.generation.speculative.vocabulary import DraftVocabulary
from qwen_gdn.kernels.descriptors import EOS_IDS, Progress, SamplingTables


class HeadStorage(NamedTuple):
    stores: Stores  # of one attention layer, with the model's pages
    hidden: Tensor  # as in `Progress`

    @classmethod
    def beside(cls, stores: Stores, like: Tensor) -> "HeadStorage":
        """Its KV cache is not initialized. `like` is one hidden state."""
        kv = stores.kv.new_empty((2, *stores.kv.shape[1:]))
        return cls(Stores(stores.conv[:0], stores.states[:0], kv), like.new_zeros((stores.states.shape[1], len(like))))


def new_progress(stores: Stores, drafting: Drafting, max_length: int, head: HeadStorage | None) -> Progress:
    slots, device = stores.states.shape[1], stores.states.device
    counters = torch.zeros((slots, 5 + EOS_IDS), dtype=torch.int64, device=device)
    texts = torch.zeros((slots, max_length), dtype=torch.int32, device=device) if drafting.kind == "lookup" else None
    return Progress(counters, texts, None if head is None else head.hidden)


def counters_of(length: int, limit: int, eos_ids: Sequence[int]) -> list[int]:
    """A row of `Progress.counters`, for positions that count the tokens. It takes the first EOS_IDS of `eos_ids`."""
    return [length, limit, 0, 0, 0, *[*eos_ids, *[-1] * EOS_IDS][:EOS_IDS]]


class RoundContext:
    """`tokens` are the most in a round with drafts."""

    def __init__(
        self,
        model: RoundModel,
        drafting: Drafting,
        stores: Stores,
        head: HeadStorage | None,
        progress: Progress,
        tables: SamplingTables,
        tokens: int,
        new_graph: Callable[[], CapturedGraph],
    ) -> None:
        self.model, self.drafting, self.stores, self.head = model, drafting, stores, head
        self.progress, self.tables, self.new_graph = progress, tables, new_graph
        self.records, size = new_records(stores, tokens), tables.history.shape[1]
        self.vocabulary = DraftVocabulary(size, stores.kv.device, head is not None and model.plain_lm_head is not None)
        drafter = None if model.head_weights is None else (model.head_weights, self.vocabulary)
        rows = persistent_rows(model.backbone, model.weights.layers, stores.kv.dtype)
        self._cost = RoundCost(model.weights.layers, model.lm_head, stores, size, drafter, rows)

    def new_policy(self, most: int, probes: bool) -> DraftPolicy:
        return DraftPolicy(most, self._cost, probes)
