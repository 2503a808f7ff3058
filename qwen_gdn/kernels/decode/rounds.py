"""The first and the last bookkeeping of a round of speculative decoding; a program owns a row.

`begin_round` derives the round's metadata from each slot's progress. `accept` keeps the model's own tokens for as long
as the drafts agree with them, and advances that progress. Neither uses PDL, so each waits for all earlier work.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels import descriptors
from qwen_gdn.kernels.decode.sampling import GENERATED, MOST_TOKENS
from qwen_gdn.kernels.descriptors import Progress, RowMetadata, SamplingTables, TokenMetadata
from qwen_gdn.kernels.triton.runtime import cdiv, launch, padded

EOS_IDS = tl.constexpr(descriptors.EOS_IDS)
COUNTERS = tl.constexpr(5 + descriptors.EOS_IDS)
_ALIGNMENT = 16  # Triton compiles another variant for a pointer that is less aligned


class RoundInputs(NamedTuple):
    """What `begin_round` fills. A depth is a token's place in its row of the round."""

    ids: Tensor  # int64 [rows, MOST_TOKENS]: the newest token, and then the drafts
    lengths: Tensor  # int64 [depths, rows rounded up], the tokens before this one
    positions: Tensor  # int64 [depths, 3, rows]
    active: Tensor  # bool, in the shape of `lengths`
    counts: Tensor  # this and the next two are those of `TokenMetadata`, for the widest round
    token_active: Tensor
    token_lengths: Tensor

    @classmethod
    def zeros(cls, rows: int, device: torch.device) -> "RoundInputs":
        def new(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        depths, pitch = descriptors.MOST_TOKENS, cdiv(rows, _ALIGNMENT) * _ALIGNMENT
        return cls(
            new(torch.int64, rows, depths), new(torch.int64, depths, pitch), new(torch.int64, depths, 3, rows),
            new(torch.bool, depths, pitch), new(torch.int32, rows), new(torch.bool, rows * depths),
            new(torch.int64, rows * depths),
        )  # fmt: skip

    def at_depth(self, depth: int, rows: RowMetadata) -> RowMetadata:
        """`rows`, for a step of each row's token at `depth`."""
        count = len(self.ids)
        active, lengths = self.active[depth, :count], self.lengths[depth, :count]
        return rows._replace(active=active, lengths=lengths, positions=self.positions[depth])

    def tokens(self, width: int) -> TokenMetadata:
        count = len(self.ids) * width
        return TokenMetadata(width, self.counts, self.token_active[:count], self.token_lengths[:count])


@triton.jit(do_not_specialize=["rows", "pitch", "width", "capacity", "text_capacity"])
def _begin_round(
    counters, texts, newest, slots, used, ids, lengths, positions, active, counts, token_active, token_lengths,
    rows, pitch, width, capacity, text_capacity,
):  # fmt: skip
    row, depths = tl.program_id(0), tl.arange(0, MOST_TOKENS)
    slot, is_used = tl.load(slots + row), tl.load(used + row) != 0
    counters += slot * COUNTERS
    length = tl.where(is_used, tl.load(counters), 0)
    room = tl.where(is_used, tl.minimum(tl.load(counters + 1), capacity) - length, 0)
    count = tl.maximum(tl.minimum(room, width), 0).to(tl.int32)
    token = tl.load(newest + slot)
    tl.store(ids + row * MOST_TOKENS, token)
    if texts is not None:  # after a prefill, only the device knows it
        tl.store(texts + slot.to(tl.int64) * text_capacity + length, token.to(tl.int32), mask=count > 0)
    tl.store(counts + row, count)
    tl.store(lengths + depths * pitch + row, tl.where(depths < count, length + depths, 0))
    tl.store(active + depths * pitch + row, depths < count)
    for axis in tl.static_range(3):
        tl.store(positions + (depths * 3 + axis) * rows + row, length + tl.load(counters + 2 + axis) + depths)
    tl.store(token_active + row * width + depths, depths < count, mask=depths < width)
    tl.store(token_lengths + row * width + depths, length + tl.maximum(count - 1, 0), mask=depths < width)


@triton.jit(do_not_specialize=["width", "text_capacity"])
def _accept(
    counters, texts, hidden, integers, history, newest, slots, ids, counts, chosen, outputs, kept, report,
    width, text_capacity, VOCABULARY: tl.constexpr, H: tl.constexpr, BH: tl.constexpr,
):  # fmt: skip
    row, depths = tl.program_id(0), tl.arange(0, MOST_TOKENS)
    slot, count = tl.load(slots + row).to(tl.int64), tl.load(counts + row)
    counters += slot * COUNTERS
    chosen += (row * width + depths) * 2
    length, tokens = tl.load(counters), tl.load(chosen, mask=depths < count, other=-1.0).to(tl.int64)
    drafts = tl.load(ids + row * MOST_TOKENS + 1 + depths, mask=depths + 1 < MOST_TOKENS, other=-1)
    is_eos = tokens[:, None] == tl.load(counters + 5 + tl.arange(0, EOS_IDS))[None, :]
    ends = (tokens < 0) | (tl.max(is_eos.to(tl.int32), 1) != 0)
    gained = tl.minimum(tl.min(tl.where(ends | (tokens != drafts), depths + 1, MOST_TOKENS)), count)
    is_last = depths + 1 == gained

    report += row * (3 + 2 * width)
    tl.store(report, gained.to(tl.float32))
    tl.store(report + 1, count.to(tl.float32))
    tl.store(report + 2 + depths, (tokens == drafts).to(tl.float32), mask=depths == 0)
    tl.store(report + 3 + depths, tokens.to(tl.float32), mask=depths < width)
    tl.store(report + 3 + width + depths, tl.load(chosen + 1, mask=depths < count, other=0.0), mask=depths < width)
    tl.store(kept + row, gained)
    tl.debug_barrier()  # every thread has read the length
    if gained > 0:
        tokens, takes = tl.maximum(tokens, 0), depths < gained
        tl.store(counters, length + gained)
        tl.store(counters + 1 + 0 * depths, length + gained, mask=is_last & ends)
        tl.store(newest + slot + 0 * depths, tokens, mask=is_last)
        if tl.load(integers + slot * 4 + 3) != 0:
            tl.atomic_add(history + slot * VOCABULARY + tokens, GENERATED, mask=takes, sem="relaxed")
        if texts is not None:
            places = length + 1 + depths
            tl.store(texts + slot * text_capacity + places, tokens.to(tl.int32), mask=takes & (places < text_capacity))
        if hidden is not None:
            hs = tl.arange(0, BH)
            state = tl.load(outputs + (row * width + gained - 1) * H + hs, mask=hs < H)
            tl.store(hidden + slot * H + hs, state, mask=hs < H)


def _text_capacity(progress: Progress) -> int:
    return 0 if progress.texts is None else progress.texts.shape[1]


def begin_round(progress: Progress, tables: SamplingTables, rows: RowMetadata, width: int, out: RoundInputs) -> None:
    """Gives each active row up to `width` tokens, as far as its end and its page table allow."""
    launch(
        _begin_round, len(out.ids), progress.counters, progress.texts, tables.tokens, rows.slots, rows.active, *out,
        len(out.ids), out.lengths.shape[1], width, rows.capacity, _text_capacity(progress), num_warps=1,
    )  # fmt: skip


def accept(
    progress: Progress, tables: SamplingTables, slots: Tensor, inputs: RoundInputs, chosen: Tensor, outputs: Tensor,
    kept: Tensor, report: Tensor,
) -> None:  # fmt: skip
    """Takes each token's `chosen` successor with its log-probability, and its last hidden state in `outputs`.

    A row ends at an EOS token or an invalid one. `kept` gets the number of tokens that each row gains. A row of the
    fp32 `report` gets that number, the number of its real tokens, whether its first draft was right, and then the
    chosen tokens and their log-probabilities.
    """
    size = outputs.shape[1]
    launch(
        _accept, len(slots), *progress, *tables[1:], slots, inputs.ids, inputs.counts, chosen, outputs, kept, report,
        len(chosen) // len(slots), _text_capacity(progress),
        VOCABULARY=tables.history.shape[1], H=size, BH=padded(size), num_warps=4,
    )  # fmt: skip
