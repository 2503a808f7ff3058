"""The rounds of `generate` over one pool, with the buffers that they need beside it. They outlive a call."""

import functools

import torch
from torch import Tensor

from qwen_gdn.cache.pool import Pool
from qwen_gdn.generation.cuda_graph import CapturedGraph, GraphMemory
from qwen_gdn.generation.plan import SamplingParams
from qwen_gdn.generation.speculative.context import HeadStorage, RoundContext, counters_of, new_progress
from qwen_gdn.generation.speculative.head_cache import HeadCache
from qwen_gdn.generation.speculative.policy import ROUND_TOKENS
from qwen_gdn.generation.speculative.rounds import Rounds
from qwen_gdn.generation.speculative.settings import Drafting
from qwen_gdn.generation.speculative.support import RoundModel
from qwen_gdn.kernels.descriptors import IN_PROMPT, TOO_EARLY, SamplingTables


class PoolRounds:
    def __init__(
        self,
        model: RoundModel,
        drafting: Drafting,
        vocabulary: int,
        pool: Pool,
        memory: GraphMemory,
        autocast: torch.dtype | None,
    ) -> None:
        stores, device = pool.stores, pool.stores.kv.device
        self._key = drafting, vocabulary, model.ends.state
        self._head = None if model.head is None else HeadStorage.beside(stores, model.backbone.norm.weight)
        self._head_mask = None if model.head is None else pool.metadata.active.new_ones((pool.rows, pool.capacity))
        self.progress = new_progress(stores, drafting, pool.capacity + 1, self._head)
        self._tables = SamplingTables.zeros(pool.rows, vocabulary, device)
        tokens = min(pool.rows * (drafting.most + 1), ROUND_TOKENS)
        new_graph = functools.partial(CapturedGraph, device, memory, model.graph_autocast(autocast))
        context = RoundContext(model, drafting, stores, self._head, self.progress, self._tables, tokens, new_graph)
        self.rounds = Rounds(context, pool.metadata, self._head_mask)
        self.nbytes = sum(tensor.nbytes for tensor in (*self._state(), *context.records))

    def suits(self, model: RoundModel, drafting: Drafting, vocabulary: int) -> bool:
        return self._key == (drafting, vocabulary, model.ends.state)

    def start(self, sequences: Tensor, length: int, positions: Tensor, padding: Tensor | None) -> None:
        """The first rows have `length` tokens in the cache, and the last of `sequences` is next, at `positions`.

        They have no end yet, and the drafter takes the likeliest tokens.
        """
        rows, (counters, texts, _), tables = len(sequences), self.progress, self._tables
        counters.copy_(torch.tensor(counters_of(length, 2**62, ()), device="cpu"))
        counters[:rows, 2:5].copy_(positions.expand(3, rows).T - length)
        tables.reals.zero_()
        tables.integers.zero_()
        embedded = self.rounds.context.model.backbone.embed_tokens.weight.shape[0]
        tables.tokens[:rows].copy_(sequences[:, -1].clamp(0, embedded - 1))
        if texts is not None:
            known = sequences[:, -(length + 1) :].to(texts.device)
            texts.fill_(-1)[:rows, length + 1 - known.shape[1] : length + 1] = known.where(known < embedded, -1)
            if padding is not None:
                texts[:rows, : padding.shape[1]].masked_fill_(padding.to(texts.device) == 0, -1)

    def start_head(self, cache: HeadCache, length: int, padding: Tensor | None) -> None:
        """Takes the head's entries of the prompt. Those of tokens that an earlier call has read are hidden."""
        assert self._head is not None and self._head_mask is not None
        hidden, visible = cache.hidden, cache.visible(length, padding)
        rows, count = visible.shape
        self._head.hidden[:rows] = hidden[:, 0]
        kv = self._head.stores.kv.zero_()  # a hidden entry is weighted by 0, which would not cancel a NaN
        kv[:, :rows, :, length - count : length] = cache.kv.where(visible[:, None, :, None], 0)
        self._head_mask.fill_(True)[:, : length - count] = False
        self._head_mask[:rows, length - count : length] = visible

    def start_sampler(self, params: SamplingParams, sequences: Tensor, min_length: int) -> None:
        """For rounds that choose their tokens on the device. `min_length` counts as the cache does."""
        rows, tables, vocabulary = len(sequences), self._tables, self._tables.history.shape[1]
        uses_history = params.penalty != 1 or min_length > 0
        reals = [params.temperature * params.sample, params.top_p, params.min_p, params.penalty, 0, 0]
        tables.reals.copy_(torch.tensor(reals, device="cpu"))
        top_k = params.top_k if params.top_k < vocabulary else 0
        tables.integers.copy_(torch.tensor([top_k, 0, min_length, uses_history], device="cpu"))
        if params.sample:
            tables.integers[:rows, 1].copy_(torch.randint(2**62, (rows,), device=tables.integers.device))
        if uses_history:
            ids = sequences.to(tables.history.device).clamp(-1, vocabulary) % (vocabulary + 1)
            flags = tables.history.new_zeros((rows, vocabulary + 1)).scatter_(1, ids, IN_PROMPT)
            flags[:, [token for token in params.eos_ids if 0 <= token < vocabulary]] |= TOO_EARLY
            tables.history[:rows] = flags[:, :-1]

    def take_over(self, smaller: "PoolRounds") -> None:
        """Continues the sequences of a pool with as many rows."""
        if self._head_mask is not None:
            self._head_mask.fill_(True)
        for own, other in zip(self._state(), smaller._state(), strict=True):
            own[tuple(map(slice, other.shape))].copy_(other)

    def _state(self) -> list[Tensor]:
        tensors = *self.progress, *self._tables, self._head_mask, None if self._head is None else self._head.stores.kv
        return [tensor for tensor in tensors if tensor is not None]
