"""What the decode kernels are told about weights and about the rows of a batch. Importing this loads no compiler."""

from typing import NamedTuple

from torch import Tensor

PAGE_TOKENS = 256  # the tokens in one page of the KV cache
MAX_LORA_RANK = 256  # the decode kernels hold a tile of this width in registers
FEW_ROWS = 64  # up to here a GEMM also convolves; the large tiles of a larger batch leave no registers for that

SEGMENT_TOKENS = 128  # the sampler draws a segment of the vocabulary, and then a token in it
IN_PROMPT, TOO_EARLY, SUPPRESSED, GENERATED = 1, 2, 4, 8  # the parts of an entry in a sampler's history
# The increment and the two multipliers of the SplitMix64 generator, as signed numbers.
SPLITMIX = (0x9E3779B97F4A7C15 - 2**64, 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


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
    token_mask: Tensor | None  # bool [rows, capacity], false where the KV cache holds padding; None if it never does

    @property
    def capacity(self) -> int:
        """The most tokens that a row's page table can hold."""
        return self.pages.shape[1] * PAGE_TOKENS


class SamplingTables(NamedTuple):
    """What the engine's sampler keeps on the device for each state slot."""

    # fp32 [slots, 6]: the temperature, which is 0 for greedy search, top-p, min-p, and the repetition, presence and
    # frequency penalties.
    reals: Tensor
    # int64 [slots, 4]: top-k, the seed, the length up to which TOO_EARLY applies, and whether `history` is in use.
    integers: Tensor
    history: Tensor  # int32 [slots, vocabulary]: the flags above, plus GENERATED for each time that a token was chosen
    tokens: Tensor  # int64 [slots], the last token that was chosen
