"""Where the sequences of a batch lie: found once per forward, then read by every layer.

A padded or packed batch [B, T] is treated as one row of its real tokens, divided by `cu_seqlens`. Finding the
boundaries reads the mask, `position_ids` or `seq_idx` on the host; a batch without them costs no synchronization.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_gdn.batch.shard import TokenShard
from qwen_gdn.cache.protocol import LayerCache, PagedAttention


class SequenceInfo(NamedTuple):
    """The sequences of a padded or packed batch. Unless it is packed there is one per row, even if that is empty."""

    cu_seqlens: Tensor
    lengths: tuple[int, ...]  # empty while the host has not read them
    longest: int
    real: Tensor | None  # the places of the real tokens in the flattened batch; None if there is no padding
    packed: bool

    def gather(self, batch: Tensor) -> Tensor:
        """[B, T, ...] to [real tokens, ...]."""
        flat = batch.flatten(0, 1)
        return flat if self.real is None else flat.index_select(0, self.real)

    def scatter(self, tokens: Tensor, rows: int, width: int) -> Tensor:
        """[real tokens, ...] to [B, T, ...], with zeros for the padding."""
        if self.real is not None:
            tokens = tokens.new_zeros(rows * width, *tokens.shape[1:]).index_copy_(
                0, self.real.to(tokens.device), tokens
            )
        return tokens.unflatten(0, (rows, width))

    def restore(self, row: Tensor, batch: Tensor) -> Tensor:
        """`row` [1, real tokens, ...] in the shape of `batch` [B, T, ...].

        The last pad on the left usually has a label. From zeros, its loss is bounded and has no gradient.
        """
        return self.scatter(row.squeeze(0), *batch.shape[:2])

    def confine(self, mask: Tensor, rows: int, width: int) -> Tensor:
        """A 4-D attention mask, narrowed so that no real token sees outside its own sequence."""
        numbers = torch.repeat_interleave(self.cu_seqlens.diff(), output_size=sum(self.lengths)) + 1
        own = self.scatter(numbers, rows, width).to(mask.device)[:, None, :, None]
        inside = (own == own.mT) | (own == 0)
        return torch.where(inside, mask, torch.finfo(mask.dtype).min) if mask.is_floating_point() else inside & mask

    def positions(self, rows: int, width: int) -> Tensor:
        """Each token's place in its own sequence, [B, T]."""
        total = sum(self.lengths)
        starts = self.cu_seqlens[:-1].repeat_interleave(self.cu_seqlens.diff(), output_size=total)
        return self.scatter(torch.arange(total, device=starts.device) - starts, rows, width)


class BatchMetadata(NamedTuple):
    """What the backbone tells its layers. A tuple, so that Accelerate moves its tensors along with a layer's input."""

    cache: LayerCache | None
    sequences: SequenceInfo | None
    varlen: bool = False  # attention takes `sequences` in place of a mask
    continues: bool = False  # with no mask, the new tokens follow all that the cache's `update` returns
    compacted: tuple[int, int] | None = None  # (B, T), if the layers get only the real tokens, as one row
    last_only: bool = False  # the last layer fills the cache with every token, but returns only each row's last
    paged: PagedAttention | None = None  # takes the place of the cache's `update` and of attention itself
    shard: TokenShard | None = None  # under context parallelism, the part of the compacted row that the layers get

    def last_tokens(self, batch: Tensor) -> Tensor:
        """[B, T, ...] to [B, 1, ...], for `last_only`. With `sequences`, the one row ends where their first does."""
        if self.sequences is None:
            return batch[:, -1:].contiguous()
        return batch.index_select(1, self.sequences.cu_seqlens[1:2] - 1)


def real_tokens(mask: Tensor, rows: int, width: int, past: int) -> Tensor:
    """Which of the `past + width` tokens so far are not padding, on the host, from a 2-D `attention_mask`."""
    if mask.shape != (rows, past + width):
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}, but the input has {rows} rows of {width} tokens and the "
            f"cache holds {past} more. Pass a mask of shape ({rows}, {past + width}) that covers both."
        )
    return mask.cpu().bool()


def allowed(mask: Tensor) -> Tensor:
    """The entries of a 4-D mask, boolean or additive, that let a token attend."""
    return mask > torch.finfo(torch.float16).min / 8 if mask.is_floating_point() else mask.bool()


@torch.compiler.disable
def sequences_in_mask(mask: Tensor, rows: int, width: int) -> Tensor | None:
    """`seq_idx`, if the mask of an input without cached tokens describes a packed batch.

    A 2-D mask may number its sequences. In a 4-D one, a sequence starts at a token that sees itself and none before.
    """
    if mask.ndim == 2:
        return mask if mask.max() > 1 else None
    sees = allowed(mask[:, 0, :, :width]).expand(rows, width, width)
    numbers = (sees.diagonal(0, 1, 2) & ~sees.tril(-1).any(2)).cumsum(1)
    return numbers if numbers.max() > 1 else None


@torch.compiler.disable
def find_sequences(
    hidden: Tensor,
    real: Tensor | None,
    positions: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> SequenceInfo | None:
    """The sequences in `hidden` [B, T, ...], or None if each row is one whole sequence.

    Within a row, a sequence starts at an entry of `cu_seqlens`, else where `seq_idx` changes, else where `positions`
    fail to rise; positions [3, B, T] are those of time, height and width.

    Only tokens that are `real` [B, T] count, so the marks on padding mean nothing.
    """
    rows, width = hidden.shape[:2]
    if real is not None:
        real = real.cpu().bool()
        real = None if real.all() else real
    if real is None and cu_seqlens is None and seq_idx is None and positions is not None and positions.ndim == 2:
        positions = _per_token("position_ids", positions, rows, width).view(rows, width)
        if (positions.diff() > 0).all():  # as in any unpadded prompt, for which the device is waiting
            return None
    index = torch.arange(rows * width, device="cpu") if real is None else real.flatten().nonzero().squeeze(1)
    next_row = (index // width).diff() != 0
    if cu_seqlens is not None:
        starts = _sequence_numbers(cu_seqlens, index, rows * width).diff() != 0
    elif seq_idx is not None:
        starts = _per_token("seq_idx", seq_idx, rows, width)[index].diff() != 0
    elif positions is not None and positions.ndim == 3:
        axes = torch.stack([_per_token("position_ids", axis, rows, width)[index] for axis in positions])
        # Within an image time stands still, and height or width moves.
        starts = (axes[0].diff() < 0) | (axes.diff() == 0).all(0) | (axes[:, 1:] == 0).all(0)
    elif positions is not None:
        starts = _per_token("position_ids", positions, rows, width)[index].diff() <= 0
    else:
        starts = next_row

    packed = bool((starts & ~next_row).any())
    if packed:
        ends = F.pad((starts | next_row).nonzero().squeeze(1) + 1, (0, 1), value=len(index))
    elif real is not None:
        ends = real.sum(1).cumsum(0)
    else:
        return None
    offsets = F.pad(ends, (1, 0))
    lengths = tuple(offsets.diff().tolist())
    kept = None if real is None else index.to(hidden.device)
    return SequenceInfo(offsets.to(hidden.device, torch.int32), lengths, max(lengths), kept, packed)


def _per_token(name: str, marks: Tensor, rows: int, width: int) -> Tensor:
    if marks.shape not in ((rows, width), (1, width)):
        raise ValueError(f"{name} has shape {tuple(marks.shape)}, but needs one entry per token: ({rows}, {width}).")
    return marks.cpu().expand(rows, width).flatten()


def _sequence_numbers(cu_seqlens: Tensor, index: Tensor, total: int) -> Tensor:
    """The sequence of each real token. The offsets may count the padding or leave it out."""
    offsets = torch.as_tensor(cu_seqlens).cpu().long().squeeze(0)
    well_formed = offsets.ndim == 1 and len(offsets) > 1 and offsets[0] == 0 and bool((offsets.diff() >= 0).all())
    if not well_formed or int(offsets[-1]) not in (total, len(index)):
        raise ValueError(
            f"cu_seq_lens_q must be one list of offsets that starts at 0, never falls and ends at the number of "
            f"tokens in the batch, {total}, but it is {offsets}."
        )
    places = index if offsets[-1] == total else torch.arange(len(index), device="cpu")
    return torch.bucketize(places, offsets, right=True)
