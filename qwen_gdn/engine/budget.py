"""Divides the free memory between state slots and KV pages."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import psutil
import torch
from transformers import ContinuousBatchingConfig, PreTrainedConfig

from qwen_gdn.cache.pool import Stores
from qwen_gdn.engine.pages import pages_for
from qwen_gdn.generation.prefill import MAX_TOKENS
from qwen_gdn.generation.speculative.policy import ROUND_TOKENS
from qwen_gdn.generation.speculative.settings import Drafting
from qwen_gdn.generation.speculative.step import new_records
from qwen_gdn.generation.stages import Stage
from qwen_gdn.kernels.descriptors import PAGE_TOKENS

_BULK_ROWS, _SERVING_ROWS, _UNFUSED_ROWS = 512, 256, 64  # the default limits on the running requests
_CACHE_SLOTS = 64  # beyond those of the running requests; the prefix cache also takes any that these leave idle
_EXPECTED_PAGES = 8  # of an answer with a generous limit, and of a request that is not known in advance
_AMPLE_PAGES = 32  # for each slot, where the requests are not known in advance
_TOKEN_ACTIVATIONS = 48  # the bytes of temporary tensors for a token of a step, over the hidden size and dtype


class Lengths(NamedTuple):
    """Of one request."""

    prompt: int
    greatest: int  # with the prompt


class Capacity(NamedTuple):
    rows: int  # the most requests that run at once
    slots: int
    pages: int
    max_length: int  # of one request, with its answer
    chunk_tokens: int  # the most that one prefill takes


def plan_capacity(
    config: PreTrainedConfig,
    stages: Sequence[Stage],
    dtype: torch.dtype,
    fused: bool,
    options: ContinuousBatchingConfig,
    lengths: Sequence[Lengths] | None,
    drafting: Drafting | None = None,
) -> Capacity:
    """`lengths` are those of all requests, if they are known. They then get no more than they need."""
    _check(options)
    default_rows = _UNFUSED_ROWS if not fused else _SERVING_ROWS if lengths is None else _BULK_ROWS
    rows, chunk_tokens = options.max_requests_per_batch or default_rows, options.max_batch_tokens or MAX_TOKENS
    if lengths is None:
        longest, expected, spare = pages_for(config.max_position_embeddings), float(_EXPECTED_PAGES), _CACHE_SLOTS
    else:
        needs = sorted((pages_for(greatest) for _, greatest in lengths), reverse=True)
        rows, longest, spare = min(rows, len(needs)), needs[0], _CACHE_SLOTS // 4
        # Most answers end long before a generous limit. If they do not, preemption makes room.
        expected = fmean(min(pages_for(greatest), pages_for(prompt) + _EXPECTED_PAGES) for prompt, greatest in lengths)
    slots = rows + min(spare, 4 * rows) * options.allow_block_sharing
    wanted = slots * min(longest, _AMPLE_PAGES) + longest if lengths is None else sum(needs[:rows])
    least = 1 if lengths is None else longest
    if options.num_blocks is not None:
        page_size = getattr(options, "page_size", None) or options.block_size or PAGE_TOKENS
        wanted = least = pages_for(options.num_blocks * page_size)
    expected = min(expected, longest, wanted / slots)

    budgets = _budgets(config, stages, dtype, fused, chunk_tokens, options.max_memory_percent)
    if drafting is not None:
        fixed, slot, page = _drafting_bytes(config, dtype, drafting, rows, longest * PAGE_TOKENS)
        budgets = [(room - fixed, slot_bytes + slot, page_bytes + page) for room, slot_bytes, page_bytes in budgets]
    for room, slot_bytes, page_bytes in budgets:
        # Slot 0 and page 0 are for padding.
        shared_out = (room - slot_bytes - page_bytes) // (slot_bytes + expected * page_bytes)
        fitting = min(slots, max(int(shared_out), 1), (room - (least + 1) * page_bytes) // slot_bytes - 1)
        if fitting < 1:
            raise MemoryError(
                f"Continuous batching has {max(room, 0) / 2**20:,.0f} MiB for its cache, but one request of "
                f"{least * PAGE_TOKENS:,} tokens needs {(2 * slot_bytes + (least + 1) * page_bytes) / 2**20:,.0f}. "
                f"Free some memory, shorten the longest request, or in ContinuousBatchingConfig raise "
                f"max_memory_percent or lower max_batch_tokens or num_blocks."
            )
        rows, slots = max(min(rows * fitting // slots, fitting), 1), fitting
    pages = min([wanted] + [(room - (slots + 1) * slot) // page - 1 for room, slot, page in budgets if page])
    max_length = min(min(pages, longest) * PAGE_TOKENS, config.max_position_embeddings)
    return Capacity(rows, slots, pages, max_length, chunk_tokens)


def _check(options: ContinuousBatchingConfig) -> None:
    for name in ("num_blocks", "max_batch_tokens", "max_requests_per_batch"):
        value = getattr(options, name)
        if value is not None and (not isinstance(value, int) or value < 1):
            raise ValueError(f"{name} is {value!r}, but must be a positive integer or None.")
    if options.max_memory_percent is not None and not 0 < options.max_memory_percent <= 1:
        raise ValueError(f"max_memory_percent is {options.max_memory_percent!r}, but must be above 0 and at most 1.")


def _budgets(
    config: PreTrainedConfig,
    stages: Sequence[Stage],
    dtype: torch.dtype,
    fused: bool,
    chunk_tokens: int,
    share: float | None,
) -> list[tuple[int, int, int]]:
    """For each device, the bytes that slots and pages may take there, and the size of a slot and of a page."""
    budgets, like = [], torch.empty(0, dtype=dtype, device="meta")
    token_bytes = _TOKEN_ACTIVATIONS * config.hidden_size * dtype.itemsize
    # A row has a history, logits and scores over the vocabulary, and several copies of them without the fused sampler.
    row_bytes = config.vocab_size * (12 if fused else 40) + 4 * token_bytes
    for device in dict.fromkeys(stage.device for stage in stages):
        parts = [Stores.empty(config, x.layers, 1, 1, PAGE_TOKENS, like) for x in stages if x.device == device]
        slot_bytes = sum(part.conv.nbytes + part.states.nbytes for part in parts) + row_bytes
        room = int(free_memory(device) * (share or (0.9 if device.type == "cuda" else 0.6)))
        budgets.append((room - chunk_tokens * token_bytes, slot_bytes, sum(part.kv.nbytes for part in parts)))
    return budgets


def _drafting_bytes(
    config: PreTrainedConfig, dtype: torch.dtype, drafting: Drafting, rows: int, max_length: int
) -> tuple[int, int, int]:
    """What speculative decoding takes once, and what it adds to a slot and to a page."""
    like = torch.empty(0, dtype=dtype, device="meta")
    stores = Stores.empty(config, range(config.num_hidden_layers), 1, 1, PAGE_TOKENS, like)
    # The graphs keep their logits and scores, and each number of rows and of drafts has buffers of its own.
    scores, buffers = config.vocab_size * 12, 4 * _TOKEN_ACTIVATIONS * config.hidden_size * dtype.itemsize
    token = sum(tensor.nbytes for tensor in new_records(stores, 1)) + scores + buffers
    fixed = min(rows * (drafting.most + 1), ROUND_TOKENS) * token
    if drafting.kind == "lookup":
        return fixed, scores + 4 * max_length, 0
    return fixed, scores + 4 * config.hidden_size, stores.kv[:2].nbytes


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]
