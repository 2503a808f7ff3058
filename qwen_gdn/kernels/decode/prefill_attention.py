"""Causal attention of packed chunks of prompts over a paged KV cache that already holds their own keys and values.

A program owns a tile of one chunk's queries in one head. Only the page table and the boundaries say how long a
sequence is, so one CUDA graph serves a first chunk and one that follows any number of tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.decode.attention import PAGE
from qwen_gdn.kernels.decode.tiles import prefill_attention_tiles
from qwen_gdn.kernels.triton.maths import LOG2_E, dot, load_tile, store_tile
from qwen_gdn.kernels.triton.runtime import launch, padded
from qwen_gdn.kernels.triton.sequences import SIZES, find_chunk, sequences_of


@triton.jit(do_not_specialize=[*SIZES, "capacity", "row_pages"])
def _attend_chunks(
    queries, keys, values, out, past, pages, scale, capacity, row_pages, cu, sequences, tokens, length,
    HQ: tl.constexpr, HK: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # a chunk's last tiles take longest, so they start first
    head = program % HQ
    sequence, first, before, count = find_chunk(program // HQ, cu, sequences, tokens, length, BM)
    if count <= 0:
        return
    ms, ns, ds = tl.arange(0, BM), tl.arange(0, BN), tl.arange(0, BD)
    start = tl.load(past + sequence) + before
    end = start + tl.minimum(count, BM)
    tile = load_tile(queries + (first * HQ + head) * D, HQ * D, ms, ms < count, ds, D)
    key_head = (head // (HQ // HK)).to(tl.int64) * capacity
    pages += sequence * row_pages

    largest, total = tl.full((BM, 1), float("-inf"), tl.float32), tl.zeros((BM, 1), tl.float32)
    output = tl.zeros((BM, BD), tl.float32)
    for token in tl.range(0, end, BN, num_stages=STAGES):
        page = token // PAGE
        place = (key_head + (tl.load(pages + page) - page).to(tl.int64) * PAGE + token) * D
        filled = token + ns < end
        scores = dot(tile, tl.trans(load_tile(keys + place, D, ns, filled, ds, D))) * (scale * LOG2_E)
        scores = tl.where((token + ns)[None, :] <= (start + ms)[:, None], scores, float("-inf"))
        larger = tl.maximum(largest, tl.max(scores, 1, keep_dims=True))
        weights, kept = tl.exp2(scores - larger), tl.exp2(largest - larger)
        largest, total = larger, total * kept + tl.sum(weights, 1, keep_dims=True)
        output = dot(weights.to(tile.dtype), load_tile(values + place, D, ns, filled, ds, D), output * kept)
    store_tile(out + (first * HQ + head) * D, HQ * D, ms, ms < count, ds, D, output / total)


def attend_chunks(
    queries: Tensor, keys: Tensor, values: Tensor, cu_seqlens: Tensor, past: Tensor, pages: Tensor, scale: float
) -> Tensor:
    """The attention of `queries` [1, T, heads, D] over `keys` and `values` [1, key heads, capacity, D].

    Chunk n follows `past[n]` tokens, and has the page table `pages[n]`. Tokens after the last chunk get zeros.
    """
    queries, (_, key_heads, capacity, size) = queries.contiguous(), keys.shape
    out, heads, sequences = torch.zeros_like(queries), queries.shape[2], sequences_of(queries, cu_seqlens)
    tiles = prefill_attention_tiles(queries.device, queries.dtype, queries.shape[1] * heads)
    launch(
        _attend_chunks, sequences.slots(tiles["BM"]) * heads,
        queries, keys, values, out, past, pages, scale, capacity, pages.shape[1], *sequences,
        HQ=heads, HK=key_heads, D=size, BD=padded(size), **tiles,
    )  # fmt: skip
    return out
