"""The inputs of the gated delta rule, in the form that all of its kernels take."""

from typing import NamedTuple

import torch
from torch import Tensor

from qwen_gdn.kernels.launch import gpu_info, rows
from qwen_gdn.kernels.triton.sequences import Sequences
from qwen_gdn.kernels.triton.settings import Settings, settings_for


class Gates(NamedTuple):
    """g and beta themselves, or with `A_log` the projections a and b that they are made from."""

    decay: Tensor
    write: Tensor
    A_log: Tensor | None
    dt_bias: Tensor | None
    beta_scale: float
    strides: dict[str, int]

    @property
    def arguments(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, float]:
        """What a kernel takes as (decay, write, A_log, dt_bias, beta_scale)."""
        return self[:5]


def gates_of(
    decay: Tensor, write: Tensor, A_log: Tensor | None = None, dt_bias: Tensor | None = None, beta_scale: float = 1.0
) -> Gates:
    """Gates from [..., Hv] tensors."""
    (decay, decay_stride), (write, write_stride) = rows(decay, decay.ndim - 1), rows(write, write.ndim - 1)
    if A_log is not None and dt_bias is not None:
        A_log, dt_bias = A_log.contiguous(), dt_bias.contiguous()
    return Gates(decay, write, A_log, dt_bias, beta_scale, {"DECAY_STRIDE": decay_stride, "WRITE_STRIDE": write_stride})


class Operands(NamedTuple):
    """q, k and v as token rows, their gates and sequences, and the constants that describe them."""

    q: Tensor
    k: Tensor
    v: Tensor
    gates: Gates
    sequences: Sequences
    scale: float
    l2norm: bool
    layout: dict[str, int]  # HK, HV, K, V and the spacing of the rows of q, k and v
    settings: Settings

    @property
    def slots(self) -> int:
        """How many chunk slots there are."""
        return self.sequences.slots(self.settings.chunk)

    def new_state(self, wanted: bool) -> Tensor:
        """An unwritten fp32 [N, Hv, K, V], or an absent tensor."""
        shape = (self.sequences.sequences, self.layout["HV"], self.layout["K"], self.layout["V"])
        return self.v.new_empty(shape if wanted else 0, dtype=torch.float32)

    def new_values(self) -> Tensor:
        """An unwritten, contiguous [B, T, Hv, V]."""
        return self.v.new_empty((*self.v.shape[:2], self.layout["HV"], self.layout["V"]))


def operands_of(
    q: Tensor, k: Tensor, v: Tensor, gates: Gates, sequences: Sequences, scale: float, l2norm: bool
) -> Operands:
    """Operands from [B, T, heads, size] tensors."""
    (q, q_stride), (k, k_stride), (v, v_stride) = rows(q), rows(k), rows(v)
    key_heads, key_dim, value_heads, value_dim = map(int, (*k.shape[2:], *v.shape[2:]))
    layout = {"HK": key_heads, "HV": value_heads, "K": key_dim, "V": value_dim}
    layout |= {"Q_STRIDE": q_stride, "K_STRIDE": k_stride, "V_STRIDE": v_stride}
    return Operands(
        q, k, v, gates, sequences, scale, l2norm, layout, settings_for(gpu_info(v.device), v.dtype, key_dim, value_dim)
    )


def mixed_operands(
    mixed: Tensor,
    value_heads: int,
    key_dim: int,
    value_dim: int,
    gates: Gates,
    sequences: Sequences,
    scale: float,
    l2norm: bool,
) -> Operands:
    """Operands from a [B, T, 2 Hk K + Hv V] tensor. Their q, k and v are views that keep the heads flat."""
    mixed, stride = rows(mixed)
    value_heads, value_dim = int(value_heads), int(value_dim)
    key_width = (int(mixed.shape[2]) - value_heads * value_dim) // 2
    q, k, v = mixed.split_with_sizes((key_width, key_width, value_heads * value_dim), 2)
    layout = {"HK": key_width // key_dim, "HV": value_heads, "K": key_dim, "V": value_dim}
    layout |= {"Q_STRIDE": stride, "K_STRIDE": stride, "V_STRIDE": stride}
    return Operands(
        q, k, v, gates, sequences, scale, l2norm, layout, settings_for(gpu_info(v.device), v.dtype, key_dim, value_dim)
    )


def given_state(state: Tensor | None, placeholder: Tensor) -> tuple[Tensor, int]:
    """(pointer, flag) for an optional fp32 state. A run-time flag lets calls with and without one share a kernel."""
    return (placeholder, 0) if state is None else (state.float().contiguous(), 1)
