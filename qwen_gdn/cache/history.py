"""The token ids that a cache holds, so that `generate` can refuse a prompt that does not extend them.

Transformers only counts a cache's tokens, and skips that many of the next prompt whatever they are.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from qwen_gdn.cache.state import StateLayer
from qwen_gdn.compat.modes import call_observer
from qwen_gdn.compat.transformers import CACHE_KEYWORD

_PADDING = -1


def _keeper(cache: Cache | None) -> StateLayer | None:
    """The first state layer keeps the ids, since it sees each reordering, crop and reset."""
    return next((layer for layer in getattr(cache, "layers", ()) if isinstance(layer, StateLayer)), None)


def _marked(ids: Tensor, start: int, mask: Tensor | None) -> Tensor:
    """A copy of `ids`, the tokens from `start` on, with one id for all padding. `mask` starts at token 0."""
    marked = ids.to(torch.int64, copy=True)
    if mask is not None and mask.ndim == 2:
        padding = mask[:, start : start + ids.shape[1]].to(ids.device) == 0
        marked[:, : padding.shape[1]].masked_fill_(padding, _PADDING)
    return marked


def note_tokens(cache: Cache | None, ids: Tensor, start: int, mask: Tensor | None) -> None:
    """Notes that `cache` holds `ids` [B, T] from token `start` on. Nothing is noted after a gap in the known ids."""
    if (keeper := _keeper(cache)) is None:
        return
    known = keeper.token_ids
    if start == 0:
        keeper.token_ids = _marked(ids, 0, mask)
    elif known is not None and known.shape[1] >= start and len(known) == len(ids):
        keeper.token_ids = torch.cat([known[:, :start].to(ids.device), _marked(ids, start, mask)], 1)


def note_forward(args: Sequence[object], kwargs: Mapping[str, object], output: object) -> None:
    """`note_tokens` for a finished forward of a stock model, which takes `input_ids` and `attention_mask` first."""
    given = dict(zip(("input_ids", "attention_mask"), args, strict=False)) | dict(kwargs)
    ids, mask, cache = given.get("input_ids"), given.get("attention_mask"), getattr(output, CACHE_KEYWORD, None)
    if not isinstance(ids, Tensor) or not isinstance(cache, DynamicCache) or call_observer(device=ids.device):
        return
    if mask is None or (isinstance(mask, Tensor) and mask.ndim == 2):
        note_tokens(cache, ids, int(cache.get_seq_length()) - ids.shape[1], mask)


def check_extends(cache: Cache, prompt: Tensor, mask: Tensor | None) -> None:
    """Refuses a whole `prompt` [B, T] that does not start with the tokens of `cache` and add at least one."""
    length, keeper = int(cache.get_seq_length()), _keeper(cache)
    remedy = "A recurrent state cannot be rewound, so pass no cache, or a copy that was made before the two parted."
    if prompt.shape[1] <= length:
        raise ValueError(
            f"The cache holds {length} tokens, but the prompt has only {prompt.shape[1]}. Pass the cached tokens and "
            f"at least one more, or only the new ones with an attention_mask that covers all. {remedy}"
        )
    known = None if keeper is None else keeper.token_ids
    if known is None or len(known) != len(prompt):
        return
    differs = (
        known[:, :length].to(prompt.device) != _marked(prompt[:, : min(known.shape[1], length)], 0, mask)
    ).nonzero()
    if len(differs):
        row, place = differs[0].tolist()
        cause = "Qwen's chat template causes this when it drops the <think> block of an earlier turn."
        if mask is not None and mask.ndim == 2 and not mask[row, place]:
            cause = (
                "The attention_mask has padding there, but the cache took a token: a row that finishes before the "
                "others of its batch goes on reading pad tokens."
            )
        raise ValueError(
            f"The prompt does not extend the tokens in the cache: row {row} differs at token {place}. {cause} {remedy}"
        )


def check_embeddings_extend(cache: Cache, embeddings: Tensor, mask_length: int | None) -> None:
    """Refuses `embeddings` [B, T, H] that cannot be a whole prompt. Transformers always skips the cached tokens."""
    length, width = int(cache.get_seq_length()), embeddings.shape[1]
    if width <= length or width < (mask_length or 0):
        raise ValueError(
            f"The cache holds {length} tokens, and generate() would skip that many of the {width} in inputs_embeds. "
            f"Pass the embeddings of the whole prompt: the cached tokens and at least one more."
        )
