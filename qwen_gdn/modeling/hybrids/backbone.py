"""What runs before the stock text model: it finds the sequences of a batch, and keeps them apart or refuses."""

import contextlib
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, PreTrainedConfig, StaticCache
from transformers.modeling_outputs import BaseModelOutputWithPast

from qwen_gdn.batch.inputs import (
    check_call,
    check_packed_call,
    check_size,
    default_positions,
    marking_positions,
    read_mask,
)
from qwen_gdn.batch.metadata import BatchMetadata, SequenceInfo, find_sequences, sequences_in_mask
from qwen_gdn.cache.state import check_rows
from qwen_gdn.compat.transformers import CACHE_KEYWORD, attention_implementation
from qwen_gdn.distributed.deepspeed import refuse_ulysses
from qwen_gdn.kernels.dispatch import check_torch
from qwen_gdn.modeling.backbone import TextModel
from qwen_gdn.modeling.foreign import checking_mixers
from qwen_gdn.modeling.hybrids.cache import open_shared_cache
from qwen_gdn.modeling.registry import follow_stock

Mask = Tensor | dict[str, Tensor | None] | None  # `generate` passes a mask for each type of layer

_MASKED_LAYERS = {"full_attention", "sliding_attention"}  # a mask alone says what their tokens see
_MASKED_IMPLEMENTATIONS = ("sdpa", "eager")


class HybridBackbone(TextModel):
    """Tells the Gated DeltaNet layers where the sequences lie, and masks the stock attention layers to match."""

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Mask = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        *,
        cache: Cache | None = None,
        seq_idx: Tensor | None = None,
        cu_seq_lens_q: Tensor | None = None,
        **kwargs: object,
    ) -> BaseModelOutputWithPast:
        config, cache = self.config, past_key_values if cache is None else cache
        follow_stock()
        check_call(config, input_ids, inputs_embeds, kwargs)
        refuse_ulysses(config)
        for name in ("max_length_q", "max_length_k", "cu_seq_lens_k"):  # they follow from cu_seq_lens_q
            kwargs.pop(name, None)
        batch = cast(Tensor, inputs_embeds if input_ids is None else input_ids[..., None])  # for its shape and device
        rows, width, _ = batch.shape
        check_size(rows, width)
        check_torch(batch.device)
        if cache is not None:
            open_shared_cache(cache, config)
            stored = cache.layers[config.layer_types.index("linear_attention")]
            check_rows(stored.read(), rows)  # stock code may read the cache before any layer of ours

        mask, past = attention_mask, 0
        if isinstance(mask, Tensor):
            past = 0 if cache is None else int(cache.get_seq_length())
            if mask.ndim == 2:  # that of a static cache may span the whole allocation
                mask = (mask[:, : past + width] if isinstance(cache, StaticCache) else mask).cpu()
            if width > 1 and past == 0 and (numbers := sequences_in_mask(mask, rows, width)) is not None:
                seq_idx = numbers if seq_idx is None else seq_idx
                attention_mask = cast(Tensor, attention_mask).bool() if mask.ndim == 2 else attention_mask
        real, _, padded = read_mask(mask, rows, width, past)
        marks, sequences = (real, marking_positions(position_ids, width), seq_idx, cu_seq_lens_q), None
        if any(mark is not None for mark in marks):
            sequences = find_sequences(batch, *marks)

        packed = sequences is not None and sequences.packed
        if sequences is not None and packed:
            if reason := packing_refusal(config):
                raise ValueError(
                    f"The rows are packed (position_ids restart, or seq_idx, cu_seq_lens_q or the mask marks a "
                    f"boundary), but the sequences would see each other: {reason}."
                )
            check_packed_call(cache, False)
            attention_mask, use_cache = self._packed_masks(sequences, attention_mask, rows, width), False
        elif padded or real is not None:
            _check_padding(config, mask, real, width)
        if position_ids is None and (packed or padded):
            position_ids = default_positions(
                batch, past, sequences, mask if padded and isinstance(mask, Tensor) else None
            )
        # Without packing, the stock arguments tell a layer all that it needs, whoever wrote it.
        with checking_mixers(self.layers, ["linear_attn"]) if packed else contextlib.nullcontext():
            return super().forward(
                input_ids=input_ids,
                attention_mask=attention_mask,
                position_ids=position_ids,
                inputs_embeds=inputs_embeds,
                use_cache=use_cache,
                metadata=BatchMetadata(None, sequences),
                **{CACHE_KEYWORD: cache},
                **kwargs,
            )

    def _packed_masks(self, sequences: SequenceInfo, given: Mask, rows: int, width: int) -> dict[str, Tensor | None]:
        """A [B, 1, T, T] mask for each kind of attention layer. One that the caller made is only narrowed."""
        masks: dict[str, Tensor | None] = dict.fromkeys(("linear_attention", *_MASKED_LAYERS))
        place = sequences.positions(rows, width)[:, None, :, None]
        for kind in _MASKED_LAYERS.intersection(self.config.layer_types):
            mask = given.get(kind) if isinstance(given, dict) else given
            if mask is None or mask.ndim != 4:
                mask = place >= place.mT
                if attention_implementation(self.config) == "eager":  # it adds its mask to the scores
                    mask = torch.zeros_like(mask, dtype=self.dtype).masked_fill_(~mask, torch.finfo(self.dtype).min)
            if kind == "sliding_attention":
                near = place - self.config.sliding_window < place.mT
                mask = mask.where(near, torch.finfo(mask.dtype).min) if mask.is_floating_point() else mask & near
            masks[kind] = sequences.confine(mask, rows, width)
        return masks


def packing_refusal(config: PreTrainedConfig) -> str | None:
    """Why this model cannot keep packed sequences apart and what to do instead, or None."""
    if kinds := set(config.layer_types) - _MASKED_LAYERS - {"linear_attention"}:
        return f"the {min(kinds)} layers of {config.model_type} choose their keys from a whole row. Pad instead"
    if getattr(config, "ple_layer_ids", None):
        return "the per-layer embedding (ple_layer_ids) reads across a whole row. Pad instead"
    if attention_implementation(config) not in _MASKED_IMPLEMENTATIONS:
        return (
            f"{attention_implementation(config)} does not take the mask that separates them. "
            f"Call model.set_attn_implementation('sdpa'), or pad instead"
        )
    return None


def _check_padding(config: PreTrainedConfig, mask: Mask, real: Tensor | None, width: int) -> None:
    """Refuse padding that a stock layer with a window would take for tokens."""
    embeds = bool(getattr(config, "ple_layer_ids", None))
    if not embeds and "sliding_attention" not in config.layer_types:
        return
    layer = f"the {'per-layer embedding' if embeds else 'sliding window'} of {config.model_type}"
    if embeds and real is not None and (width == 1 or getattr(mask, "ndim", None) == 4):
        raise ValueError(
            f"The input has padding that {layer} would take for tokens. "
            f"Mark it with a 2-D attention_mask, in a call of more than one token a row."
        )
    if isinstance(mask, dict):  # from generate(), which will add tokens and not show this padding again
        row = F.pad(cast(Tensor, mask["linear_attention"]).cpu().bool(), (0, 1), value=True)
    else:
        row = cast(Tensor, mask if mask is not None and mask.ndim == 2 else real).cpu().bool()
    runs = row[:, 0] + (row[:, 1:] & ~row[:, :-1]).sum(1)
    if runs.max() > 1:
        raise ValueError(
            f"attention_mask has padding between the tokens of a row, which {layer} would count. "
            f"Pad on the left, or on the right if no token follows."
        )
