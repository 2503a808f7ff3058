"""What a text model's forward makes of its inputs, its mask and its positions."""

from collections.abc import Mapping

import torch
from torch import Tensor
from transformers import Cache, PreTrainedConfig

from qwen_gdn.batch.metadata import SequenceInfo, allowed, real_tokens

Mask = Tensor | dict[str, Tensor | None] | None  # 2-D, 4-D, or one for each kind of layer


def check_call(
    config: PreTrainedConfig, input_ids: Tensor | None, inputs_embeds: Tensor | None, kwargs: Mapping[str, object]
) -> None:
    if (input_ids is None) == (inputs_embeds is None):
        raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
    if kwargs.get("is_causal", getattr(config, "is_causal", None)) is False:
        raise ValueError("is_causal=False is not supported: Gated DeltaNet layers only look back. Leave it unset.")


def check_size(rows: int, width: int) -> None:
    if not rows or not width:
        raise ValueError(f"The input has {rows} rows of {width} tokens. Pass at least one token.")


def read_mask(mask: Mask, rows: int, width: int, past: int | Tensor) -> tuple[Tensor | None, Tensor | None, bool]:
    """Which new tokens are real, the attention layers' mask if the caller made it, and whether a 2-D mask has pads."""
    if mask is None:
        return None, None, False
    if isinstance(mask, dict):
        return mask.get("linear_attention"), mask.get("full_attention"), False
    if mask.ndim == 4:  # padding is what may not attend to itself
        return allowed(mask[:, 0].expand(rows, width, -1).diagonal(int(past), 1, 2)), mask, False
    real = real_tokens(mask, rows, width, int(past))
    if real.all():
        return None, None, False
    new = real[:, -width:]
    return (None if new.all() else new), None, True


def marking_positions(positions: Tensor | None, width: int) -> Tensor | None:
    """The positions that may mark boundaries. Of four axes, the first counts tokens."""
    if positions is None or width == 1:
        return None
    if positions.ndim != 3:
        return positions
    return (positions[0] if positions.shape[0] == 4 else positions)[..., -width:]


def default_positions(
    hidden: Tensor, past: int | Tensor, sequences: SequenceInfo | None, padding: Tensor | None
) -> Tensor:
    """Positions that restart with each packed sequence and do not count padding."""
    rows, width, _ = hidden.shape
    if sequences is not None and sequences.packed:
        return sequences.positions(rows, width)
    if padding is not None:
        counts = padding.to(hidden.device, torch.bool).cumsum(1)
        return (counts[:, -width:] - 1).clamp_min(0)
    return (torch.arange(width, device=hidden.device) + past)[None]


def check_packed_call(cache: Cache | None, output_attentions: bool) -> None:
    marks = "The rows are packed (position_ids restart, or seq_idx, cu_seq_lens_q or the mask marks a boundary)"
    if cache is not None:
        raise ValueError(f"{marks}, but a cache holds one sequence a row. Pass no cache, or pad instead of packing.")
    if output_attentions:
        raise ValueError(f"{marks}, so no T x T attention weights exist. Pad instead of packing to get them.")
