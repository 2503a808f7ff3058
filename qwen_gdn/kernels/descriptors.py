"""What the decode kernels are told about weights and about the rows of a batch. Importing this loads no compiler."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

PAGE_TOKENS = 256  # the tokens in one page of the KV cache
MAX_LORA_RANK = 256  # the decode kernels hold a tile of this width in registers
FEW_ROWS = 64  # a batch of up to so many rows takes small tiles, and a linear layer decodes its codes in the GEMM
VECTOR = 16  # the quantized weights of one row that a thread of a Triton kernel decodes at a time

MOST_TOKENS = 16  # that a row verifies in one round of speculative decoding: its newest token and the drafts
EOS_IDS = 8  # the most that the device looks for in a round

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


Format = Literal["fp8", "int4", "nvfp4"]


class Quantization(NamedTuple):
    """How the codes in `Weight.data` become weights. Every tensor is contiguous.

    fp8:    uint8 [..., outputs, inputs], the bits of e4m3 numbers. The weight is code * scale.
    int4:   int32 [..., outputs, inputs / 8], low nibble first. The weight is (code - zero point) * scale.
    nvfp4:  packed as int4, with e2m1 numbers as codes. The weight is code * (scale * global scale).

    A 4-bit block has one row, and its width is a multiple of 16 that divides `inputs`; for nvfp4 it is 16. An fp8 block
    may have any size, such as a row or the whole matrix, and the last one of each axis may be cut short.
    """

    format: Format
    block: tuple[int, int]  # the rows and columns that share a scale
    scales: Tensor  # [..., row blocks, column blocks] in fp32, bf16 or fp16; for nvfp4, the bits of e4m3 as uint8
    zero_points: Tensor | None = None  # for int4, uint8 in the shape of `scales`; None stands for 8
    global_scales: Tensor | None = None  # for nvfp4, fp32 [..., 1], or [..., 2] for the two halves of the outputs


class Weight(NamedTuple):
    """The weight of a linear layer or of routed experts. The tensors are the parameters themselves, never copies."""

    data: Tensor  # [..., outputs, inputs], contiguous; or the codes that `quantization` describes
    adapter: Adapter | None = None
    quantization: Quantization | None = None

    @property
    def outputs(self) -> int:
        return self.data.shape[-2]

    @property
    def inputs(self) -> int:
        is_4_bit = self.quantization is not None and self.quantization.format != "fp8"
        return self.data.shape[-1] * (8 if is_4_bit else 1)

    def multiplies(self, dtype: torch.dtype) -> bool:
        """Whether it takes inputs of `dtype` without a conversion. Codes are dequantized to any dtype."""
        return self.quantization is not None or self.data.dtype == dtype

    def why_not_in_vectors(self) -> str | None:
        """Why a GEMM cannot decode these codes a VECTOR at a time, or None. Only fp8 allows such shapes."""
        if self.quantization is None:
            return None
        width = self.quantization.block[1]
        if self.inputs % VECTOR:
            return f"a quantized matrix has {self.inputs} inputs, which is not a multiple of {VECTOR}"
        if width % VECTOR and width < self.inputs:
            return f"a quantized matrix has blocks of {width} columns, which is not a multiple of {VECTOR}"
        if self.data.storage_offset() * self.data.itemsize % 4:
            return "the codes of a quantized matrix do not start at a multiple of 4 bytes"
        return None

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

    @classmethod
    def zeros(cls, slots: int, vocabulary: int, device: torch.device) -> "SamplingTables":
        """Greedy search in every slot. `history` is not in use, and so not initialized."""
        return cls(
            torch.zeros((slots, 6), dtype=torch.float32, device=device),
            torch.zeros((slots, 4), dtype=torch.int64, device=device),
            torch.empty((slots, vocabulary), dtype=torch.int32, device=device),
            torch.zeros(slots, dtype=torch.int64, device=device),
        )


class TokenMetadata(NamedTuple):
    """Beside a `RowMetadata`, for a step of `width` consecutive tokens a row. The step's buffers go row by row."""

    width: int
    counts: Tensor  # int32 [rows], how many of the row's tokens are real; 0 for an inactive row
    active: Tensor  # bool [rows width]
    lengths: Tensor  # int64 [rows width], the tokens before the row's last real one


class Records(NamedTuple):
    """What a step of several tokens a row keeps of each token, so that the accepted ones can enter the states later."""

    inputs: Tensor  # [layers, tokens, channels], of the convolution and in the dtype of its state
    updates: Tensor  # fp32 [layers, tokens, Hv, K + V + RECORD_TAIL]: k, then u / |k|, then the summed log decay


RECORD_TAIL = 16  # more than the one number needs, so that every record is aligned


class Progress(NamedTuple):
    """How far each slot's sequence has come. Rounds advance it on the device, so the host need not wait for them."""

    # int64 [slots, 5 + EOS_IDS]: the tokens in the cache; the number at which the sequence ends; its three rotary
    # positions less that first number; and its EOS ids, filled up with -1.
    counters: Tensor
    texts: Tensor | None  # int32 [slots, capacity], the tokens so far, for prompt lookup
    hidden: Tensor | None  # [slots, H], the last hidden state of the newest cached token, for the MTP head
