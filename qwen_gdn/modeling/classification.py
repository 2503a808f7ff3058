"""The forward of the sequence classifiers: one row of logits for each sequence, padded or packed."""

import torch
from torch import Tensor
from transformers import Cache
from transformers.modeling_outputs import SequenceClassifierOutputWithPast
from transformers.utils import can_return_tuple

from qwen_gdn.batch.inputs import marking_positions, read_mask
from qwen_gdn.batch.metadata import SequenceInfo, find_sequences, sequences_in_mask
from qwen_gdn.compat.mixin import Mixin
from qwen_gdn.compat.transformers import CACHE_KEYWORD


class SequencePooling(Mixin):
    """Scores each sequence at its last token. Upstream reads only `pad_token_id`, and gives one score for each row."""

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        *,
        cache: Cache | None = None,
        # Trainer drops the columns of a data set that are not named here.
        pixel_values: Tensor | None = None,
        pixel_values_videos: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        video_grid_thw: Tensor | None = None,
        mm_token_type_ids: Tensor | None = None,
        **kwargs: object,
    ) -> SequenceClassifierOutputWithPast:
        cache = past_key_values if cache is None else cache
        past = 0 if cache is None else int(cache.get_seq_length())
        if hasattr(self.config, "vision_config"):
            kwargs |= {"pixel_values": pixel_values, "image_grid_thw": image_grid_thw}
            kwargs |= {"pixel_values_videos": pixel_values_videos, "video_grid_thw": video_grid_thw}
            kwargs |= {"mm_token_type_ids": mm_token_type_ids}
        elif pixel_values is not None or pixel_values_videos is not None:
            raise ValueError("This model has no vision tower, so it takes no images. Load a multimodal checkpoint.")
        outputs = self.model(
            input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            **{CACHE_KEYWORD: cache},
            **kwargs,
        )
        logits = self.score(outputs.last_hidden_state)

        sequences = _find_sequences(logits, attention_mask, position_ids, past, kwargs)
        pad_token_id = self.config.get_text_config().pad_token_id
        if pad_token_id is None and attention_mask is None and sequences is None and len(logits) > 1:
            raise ValueError(
                "The batch has several rows and nothing marks their padding. "
                "Pass an attention_mask, or set model.config.get_text_config().pad_token_id."
            )
        pooled = logits.flatten(0, 1)[_last_tokens(logits, sequences, input_ids, pad_token_id)]

        loss = None
        if labels is not None:
            if sequences is not None and sequences.packed and len(pooled) not in (len(labels), labels.numel()):
                raise ValueError(
                    f"The batch packs {len(pooled)} sequences, but the labels have shape {tuple(labels.shape)}. "
                    f"Pass one label for each sequence."
                )
            loss = self.loss_function(logits=logits, labels=labels, pooled_logits=pooled, config=self.config)
        return SequenceClassifierOutputWithPast(
            loss=loss,
            logits=pooled,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
            **{CACHE_KEYWORD: outputs.get(CACHE_KEYWORD)},
        )


def _find_sequences(
    batch: Tensor, mask: Tensor | None, positions: Tensor | None, past: int, kwargs: dict
) -> SequenceInfo | None:
    """The sequences that the text model found in the same arguments."""
    rows, width, _ = batch.shape
    if isinstance(mask, Tensor) and mask.ndim == 2:
        mask = mask[:, : past + width].cpu()  # that of a static cache may span the whole allocation
    seq_idx, cu_seqlens = kwargs.get("seq_idx"), kwargs.get("cu_seq_lens_q")
    if seq_idx is None and isinstance(mask, Tensor) and width > 1 and past == 0:
        seq_idx = sequences_in_mask(mask, rows, width)
    real = read_mask(mask, rows, width, past)[0]
    return find_sequences(batch, real, marking_positions(positions, width), seq_idx, cu_seqlens)


def _last_tokens(
    batch: Tensor, sequences: SequenceInfo | None, input_ids: Tensor | None, pad_token_id: int | None
) -> Tensor:
    """The index in the flattened batch of each sequence's last token.

    As upstream, this passes over `pad_token_id` even where the mask keeps it: a model whose pad token is also its
    end token was trained to score the token before.
    """
    rows, width, _ = batch.shape
    index = torch.arange(rows * width, device=batch.device)
    offsets = torch.arange(rows + 1, device=batch.device) * width
    if sequences is not None:
        if not all(sequences.lengths):
            raise ValueError(f"Row {sequences.lengths.index(0)} is all padding, so it has no score. Leave it out.")
        index, offsets = sequences.gather(index.view(rows, width)), sequences.cu_seqlens.long()
    first, last = offsets[:-1], offsets[1:] - 1
    if input_ids is None or pad_token_id is None:
        return index[last]
    is_text = input_ids.to(batch.device).flatten()[index] != pad_token_id
    latest_text = (torch.arange(len(index), device=batch.device) * is_text).cummax(0).values
    return index[latest_text[last].maximum(first)]
