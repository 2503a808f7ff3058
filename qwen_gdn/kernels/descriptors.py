"""What the decode kernels are told about weights and about the rows of a batch. Importing this loads no compiler."""

from typing import NamedTuple

from torch import Tensor

PAGE_TOKENS = 256  # the tokens in one page of the KV cache
MAX_LORA_RANK = 256  # the decode kernels hold a tile of this width in registers


class Adapter(NamedTuple):
    """A LoRA adapter, which adds scale * up(down(dropout(x))). For routed experts, both tensors have an expert axis."""

    down: Tensor  # [..., rank, inputs], contiguous
    up: Tensor  # [..., outputs, rank]; that of routed experts may be strided
    scale: float
    dropout: float = 0.0


class Weight(NamedTuple):
    """The weight of a linear layer or of routed experts. The tensors are the parameters themselves, never copies."""

    data: Tensor  # [..., outputs, inputs], contiguous
    adapter: Adapter | None = None

    @property
    def outputs(self) -> int:
        return self.data.shape[-2]

    @property
    def rank(self) -> int:
        """The adapter's rank, or 0."""
        return 0 if self.adapter is None else self.adapter.down.shape[-2]


class RowMetadata(NamedTuple):
    """Where each row of a decode step keeps its sequence. All are device tensors, so one graph serves any values.

    A KV tensor is [blocks, key heads, capacity, D]. An entry of `pages` is the offset of a page of key head 0 from the
    start of that tensor, counted in pages; the other key heads follow at intervals of `capacity` tokens.
    """

    active: Tensor  # bool [rows]; a step leaves the states and the KV cache of an inactive row alone
    slots: Tensor  # int32 [rows], the row's index among the convolution and recurrent states
    lengths: Tensor  # int64 [rows], the tokens in the row's KV cache before this step
    positions: Tensor  # int64 [3, rows], the rotary positions in time, height and width
    pages: Tensor  # int32 [rows, pages a row], the page table
    token_mask: Tensor  # bool [rows, pages a row * PAGE_TOKENS], false where the KV cache holds padding
