"""Runs chunks of several prompts as one packed row, each from the state in its slot and the keys in its pages."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_gdn.batch.metadata import BatchMetadata, SequenceInfo
from qwen_gdn.engine.context import StepContext, StepOutput
from qwen_gdn.engine.inputs import StepInputs
from qwen_gdn.engine.pages import pages_for
from qwen_gdn.engine.scheduler import MOST_CHUNKS, Chunk
from qwen_gdn.engine.storage import PagedCache, places_of
from qwen_gdn.generation.cuda_graph import CapturedGraph
from qwen_gdn.generation.speculative.head_cache import head_entries
from qwen_gdn.kernels.descriptors import PAGE_TOKENS
from qwen_gdn.layers.attention import attend_after

# A graph serves up to so many tokens and chunks. An unused chunk costs a copy of the states, so there are three counts.
_GRAPH_TOKENS, _GRAPH_CHUNKS = (128, 256, 512, 768, 1024, 1536, 2048), (4, 16, MOST_CHUNKS)


class _PackedBatch:
    """The inputs of a prefill of up to `tokens` tokens in `rows` chunks. The padding writes to slot and page 0."""

    def __init__(self, context: StepContext, tokens: int, rows: int, fused: bool) -> None:
        self._context, self._tokens, self._fused = context, tokens, fused
        self._chunks: list[tuple[int, int]] = []
        fields = dict.fromkeys(["ids", "positions", "places"], (torch.int64, (tokens,)))
        fields |= dict.fromkeys(["last_tokens", "last_positions"], (torch.int64, (rows,)))
        fields |= dict.fromkeys(["slots", "past"], (torch.int32, (rows,)))
        page_table = torch.int32, (rows, pages_for(context.capacity.max_length))
        self.inputs = StepInputs(
            context.device, {**fields, "cu_seqlens": (torch.int32, (rows + 1,)), "pages": page_table}
        )
        self._cache = PagedCache(
            context.backbone, context.storage, *(self.inputs[x] for x in ("slots", "past", "pages"))
        )

    def fill(self, chunks: Sequence[Chunk]) -> None:
        self._chunks, offset = [(chunk.start, chunk.stop) for chunk in chunks], 0
        with self.inputs.filling() as host:
            for row, (request, start, stop, _) in enumerate(chunks):
                part, positions = slice(offset, offset + stop - start), np.arange(start, stop)
                offset, pages = part.stop, host["pages"][row]
                pages[: len(request.pages)] = request.pages
                host["ids"][part], host["positions"][part] = request.tokens[start:stop], positions
                host["places"][part] = pages[positions // PAGE_TOKENS] * np.int64(PAGE_TOKENS) + positions % PAGE_TOKENS
                host["slots"][row], host["past"][row], host["cu_seqlens"][row + 1 :] = request.slot, start, offset
                host["last_tokens"][row], host["last_positions"][row] = offset - 1, stop - 1

    def forward(self, hidden: Tensor) -> Tensor:
        """From the embeddings [1, tokens, H] to the last hidden state of each chunk, [rows, H]."""
        inputs = self.inputs
        sequences = SequenceInfo(inputs["cu_seqlens"], (), self._tokens, None, True)
        metadata = BatchMetadata(self._cache, sequences, paged=self._attend)
        outputs = self._context.backbone.run_layers(hidden, inputs["positions"][None], None, metadata)[0]
        last = outputs.index_select(0, inputs["last_tokens"].to(outputs.device))
        self._fill_head(hidden, outputs, last)
        return last

    def _fill_head(self, embeddings: Tensor, outputs: Tensor, last: Tensor) -> None:
        """Stores the MTP head's keys and values, if it drafts. A chunk's first token follows its slot's state."""
        inputs, head, storage = self.inputs, self._context.head, self._context.storage.head
        if head is None or storage is None:
            return
        slots, before = inputs["slots"].long(), F.pad(outputs.to(storage.hidden.dtype), (0, 0, 1, 0))
        before.index_copy_(0, inputs["cu_seqlens"][:-1].long(), storage.hidden[slots])
        entries = head_entries(self._context.backbone, head, embeddings, before[None, :-1], inputs["positions"][None])
        for stored, new in zip(storage.stores.kv, entries, strict=True):
            stored[0].index_copy_(1, inputs["places"], new[0].transpose(0, 1).to(stored))
        storage.hidden.index_copy_(0, slots, last.to(storage.hidden.dtype))

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, index: int, scale: float) -> Tensor:
        inputs, device = self.inputs, queries.device
        keys, values = self._cache.write(keys[0], values[0], index, inputs["places"])
        if self._fused and keys.device == device and keys.dtype == queries.dtype:
            from qwen_gdn.kernels.decode import attend_chunks  # it imports Triton

            cu_seqlens, past, pages = (inputs[name].to(device) for name in ("cu_seqlens", "past", "pages"))
            return attend_chunks(queries, keys, values, cu_seqlens, past, pages, scale)
        outputs, parts = [], queries.transpose(1, 2).split([stop - start for start, stop in self._chunks], dim=2)
        for pages, (_, stop), part in zip(inputs["pages"], self._chunks, parts, strict=True):
            places = places_of(pages, torch.arange(stop, device=pages.device))
            keys, values = (tensor.to(part.dtype) for tensor in self._cache.read(index, places[None], device))
            outputs.append(attend_after(part, keys, values, scale, 0.0).transpose(1, 2))
        return torch.cat(outputs, 1)


class Prefiller:
    """With `fused`, attention runs our kernel. With `graphed` too, a size that comes again gets a graph."""

    def __init__(self, context: StepContext, fused: bool, graphed: bool) -> None:
        self._context, self._fused, self._graphed = context, fused, graphed
        self._seen: set[tuple[int, int]] = set()
        self.graphs: dict[tuple[int, int], tuple[_PackedBatch, CapturedGraph]] = {}
        like, size = context.backbone.norm.weight, context.backbone.config.hidden_size
        if graphed:
            self._hidden, self._last = like.new_zeros((1, _GRAPH_TOKENS[-1], size)), like.new_zeros((MOST_CHUNKS, size))

    def run(self, chunks: Sequence[Chunk]) -> StepOutput:
        """Queues the chunks, of which those that sample come first."""
        tokens, count = sum(chunk.stop - chunk.start for chunk in chunks), sum(chunk.samples for chunk in chunks)
        key = self._graph_key(tokens, len(chunks))
        if key is not None and key in self._seen:
            batch, hidden = self._replay(key, chunks)
        else:
            self._seen |= {key} if key else set()
            batch = _PackedBatch(self._context, tokens, len(chunks), self._fused)
            batch.fill(chunks)
            hidden = batch.forward(self._context.embed(batch.inputs["ids"]))
        return StepOutput(hidden[:count], batch.inputs["slots"][:count], batch.inputs["last_positions"][:count])

    def warm_up(self) -> None:
        """Captures every graph that a prefill could take."""
        capacity = self._context.capacity
        sizes = (min(size, capacity.chunk_tokens, capacity.rows * capacity.max_length) for size in _GRAPH_TOKENS)
        counts = [min(count, capacity.rows) for count in (1, *_GRAPH_CHUNKS)]
        for key in {self._graph_key(*shape) for shape in itertools.product(sizes, counts)}:
            if key is not None and key not in self.graphs:
                self._seen.add(key)
                self._replay(key, [])

    def _graph_key(self, tokens: int, chunks: int) -> tuple[int, int] | None:
        if not self._graphed or tokens > _GRAPH_TOKENS[-1]:
            return None
        if chunks <= 1 and tokens <= _GRAPH_TOKENS[0]:  # beside so few tokens, even three such copies would count
            return _GRAPH_TOKENS[0], 1
        return next(x for x in _GRAPH_TOKENS if x >= tokens), next(x for x in _GRAPH_CHUNKS if x >= chunks)

    def _replay(self, key: tuple[int, int], chunks: Sequence[Chunk]) -> tuple[_PackedBatch, Tensor]:
        context, (tokens, rows) = self._context, key
        if key not in self.graphs:
            self.graphs[key] = _PackedBatch(context, tokens, rows, True), context.new_graph(context.device)
        (batch, graph), hidden, last = self.graphs[key], self._hidden[:, :tokens], self._last[:rows]
        batch.fill(chunks)
        hidden.copy_(context.embed(batch.inputs["ids"]))

        def work() -> None:
            last.copy_(batch.forward(hidden))

        graph.run(work)
        return batch, last
