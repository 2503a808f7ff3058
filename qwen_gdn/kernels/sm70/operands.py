"""Tensors as the structs of `cuda/numbers.cuh` and `cuda/operands.cuh`. Each tuple lists its struct's fields."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qwen_gdn.kernels.launch import rows
from qwen_gdn.kernels.sm70.runtime import cdiv, is_tracing
from qwen_gdn.kernels.sm70.support import HEAD_SIZE

CHUNK = 32
_ALIGNMENT = 16
_FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.float64: 3}

Fields = tuple[Any, ...]


def is_aligned(tensor: Tensor, stride: int = 0) -> bool:
    """Whether rows that are `stride` elements apart can move 16 bytes at a time."""
    return is_tracing() or (tensor.data_ptr() | stride * tensor.element_size()) % _ALIGNMENT == 0


def dense(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy that is contiguous and aligned."""
    tensor = tensor.contiguous()
    return tensor if is_aligned(tensor) else tensor.clone()


def dense_fp32(tensor: Tensor | None) -> Tensor | None:
    """The same in fp32, for a tensor that may be absent."""
    return None if tensor is None else dense(tensor.float())


def aligned_rows(tensor: Tensor, leading: int = 2) -> tuple[Tensor, int]:
    """`Rows`, counted by the first `leading` axes. An aligned slice of a wider tensor is not copied."""
    tensor, stride = rows(tensor, leading)
    if is_aligned(tensor, stride):
        return tensor, stride
    return rows(tensor.clone(memory_format=torch.contiguous_format), leading)


def floats(tensor: Tensor | None, stride: int = 0) -> Fields:
    """`Floats`, from a tensor whose rows are `stride` apart."""
    return tensor, stride, 0 if tensor is None else _FORMATS[tensor.dtype]


def parameter(tensor: Tensor | None) -> Fields:
    """`Floats` that a kernel indexes as one contiguous row."""
    return floats(None if tensor is None else tensor.contiguous())


def integers(tensor: Tensor | None) -> Fields:
    """`Integers`."""
    return (None, 0) if tensor is None else (tensor.contiguous(), tensor.dtype == torch.int64)


def gates_of(
    decay: Tensor, write: Tensor, A_log: Tensor | None = None, dt_bias: Tensor | None = None,
    beta_scale: float = 1.0, decay_is_factor: bool = False,
) -> Fields:  # fmt: skip
    """`Gates`, from [..., Hv] tensors."""
    per_token = (*floats(*rows(decay, decay.ndim - 1)), *floats(*rows(write, write.ndim - 1)))
    return *per_token, *parameter(A_log), *parameter(dt_bias), beta_scale, decay_is_factor


class Sequences(NamedTuple):
    """`Sequences`."""

    cu: Tensor | None
    wide: bool
    total: int
    tokens: int
    length: int

    @property
    def slots(self) -> int:
        """How many chunk slots there are."""
        if self.cu is None:
            return self.total * torch.sym_max(cdiv(self.length, CHUNK), 1)
        return torch.sym_min(self.total, 1) * (self.tokens // CHUNK) + self.total


def sequences_of(batch: int, length: int, cu_seqlens: Tensor | None) -> Sequences:
    """The sequences in `batch` rows of `length` tokens."""
    cu, wide = integers(cu_seqlens)
    return Sequences(cu, wide, batch if cu is None else cu.shape[0] - 1, batch * length, length)


class Operands(NamedTuple):
    """The inputs of the delta rule. q, k and v are `Rows`."""

    sequences: Sequences
    key_heads: int
    value_heads: int
    q: tuple[Tensor, int]
    k: tuple[Tensor, int]
    v: tuple[Tensor, int]
    gates: Fields
    scale: float

    @property
    def like(self) -> Tensor:
        """A tensor of the op's dtype and device."""
        return self.v[0]

    @property
    def layout(self) -> Fields:
        """`Sequences` and `Heads`, with which most kernels' parameters start."""
        return *self.sequences, self.key_heads, self.value_heads

    def new_fp32(self, *shape: int) -> Tensor:
        """An unwritten fp32 tensor."""
        return self.like.new_empty(shape, dtype=torch.float32)

    def new_state(self) -> Tensor:
        """An unwritten fp32 [N, Hv, 128, 128]."""
        return self.new_fp32(self.sequences.total, self.value_heads, HEAD_SIZE, HEAD_SIZE)

    def values(self, tensor: Tensor) -> Fields:
        """`Floats`, from a contiguous [..., Hv, V]."""
        return floats(tensor, self.value_heads * HEAD_SIZE)


def operands_of(q: Tensor, k: Tensor, v: Tensor, gates: Fields, cu_seqlens: Tensor | None, scale: float) -> Operands:
    """Operands from [B, T, heads, 128] tensors."""
    sequences = sequences_of(v.shape[0], v.shape[1], cu_seqlens)
    return Operands(sequences, k.shape[2], v.shape[2], aligned_rows(q), aligned_rows(k), aligned_rows(v), gates, scale)


def split_heads(mixed: Tensor, value_heads: int) -> list[Tensor]:
    """The q, k and v columns of [..., 2 Hk K + Hv V], as views."""
    key_width = (mixed.shape[-1] - value_heads * HEAD_SIZE) // 2
    return list(mixed.split_with_sizes((key_width, key_width, value_heads * HEAD_SIZE), -1))


def mixed_operands(mixed: Tensor, value_heads: int, gates: Fields, sequences: Sequences, scale: float) -> Operands:
    """Operands from [..., 2 Hk K + Hv V]."""
    mixed, stride = aligned_rows(mixed, mixed.ndim - 1)
    q, k, v = split_heads(mixed, value_heads)
    return Operands(
        sequences, k.shape[-1] // HEAD_SIZE, value_heads, (q, stride), (k, stride), (v, stride), gates, scale
    )
