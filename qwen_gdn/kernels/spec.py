"""The types that ops, autograd functions and backends share, and the interface of a backend.

Shapes use these letters: B batch size, T tokens, N sequences, Hk key heads, Hv value heads, K key size and V value
size. Value head h reads key head h // (Hv // Hk). A recurrent state is [N, Hv, K, V]. A convolution state is
[N, channels, width] and holds the raw inputs, newest last.

A backend is a package that follows `Backend`. A kernel backend also follows the protocol in `KERNELS_OF` for each op
that it accepts. The reference has plain PyTorch functions in their place, which autograd differentiates.

The arguments of these functions are already validated and have their public shapes, but may have any strides. A
forward function returns its results, followed by the tensors to save for its backward function. That one takes the
results' gradients, the saved tensors and the forward arguments, and returns a gradient for each floating-point input.
A custom op cannot return None, so a missing tensor in these lists is `absent(...)`.

`cu_seqlens` is None for B sequences of T tokens. Otherwise B is 1, and it is an int32 or int64 tensor on the inputs'
device, whose values are unchecked on a GPU. Tokens before its first entry and from its last entry on are padding:
their outputs and gradients are zero, and their inputs affect nothing.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from qwen_gdn.kernels.descriptors import Quantization

CONV_WIDTH = 4  # the only width that has kernels
L2_EPS = 1e-6
WIDEST_RESIDUAL = 8192
GATES = ("silu", "sigmoid")
KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

Op = Literal[
    "chunk_gated_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "gated_delta_mixer",
    "gdn_decode_pool",
    "gdn_decode_tree",
    "chunk_local_cumsum",
    "group_reduce_vector",
    "norm",
    "fused_linear_cross_entropy",
    "dequantize",
]


class OpSignature(NamedTuple):
    """Everything that the choice of a backend depends on. Ops without heads leave the head sizes at 0."""

    op: Op
    device: torch.device
    dtype: torch.dtype
    key_dim: int = 0
    value_dim: int = 0
    conv_width: int = CONV_WIDTH


class RuleArgs(NamedTuple):
    """The arguments of the gated delta rule. q, k and v have one dtype."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    scale: float
    l2norm: bool
    output_final_state: bool


class MixerArgs(NamedTuple):
    """The arguments of `gated_delta_mixer`."""

    x: Tensor
    z: Tensor
    a: Tensor
    b: Tensor
    conv_weight: Tensor
    A_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    conv_state: Tensor | None
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    key_dim: int
    eps: float
    gate: str
    beta_scale: float
    output_final_state: bool


class Backend(Protocol):
    """What every backend has."""

    def decline(self, signature: OpSignature) -> str | None:
        """Returns the reason why the backend cannot run such a call, or None if it can."""


class KernelBackend(Backend, Protocol):
    """A backend that launches kernels. Its functions are registered as custom ops."""

    def tracing(self) -> AbstractContextManager[None]:
        """While this is active, the functions allocate their results but launch nothing, so fake tensors work."""


class ChunkedKernels(KernelBackend, Protocol):
    """The chunked gated delta rule."""

    def rule_forward(self, args: RuleArgs) -> list[Tensor]:
        """Returns [o, state, *saved]."""

    def rule_infer(self, args: RuleArgs) -> list[Tensor]:
        """Like `rule_forward`, where no backward pass follows. Only the first two results count."""

    def rule_backward(self, do: Tensor, dstate: Tensor | None, saved: list[Tensor], args: RuleArgs) -> list[Tensor]:
        """Returns [dq, dk, dv, dg, dbeta, dinitial_state]."""


class MixerKernels(KernelBackend, Protocol):
    """The Gated DeltaNet layer between its projections."""

    def mixer_forward(self, args: MixerArgs) -> list[Tensor]:
        """Returns [y, conv_state, state, *saved]."""

    def mixer_infer(self, args: MixerArgs) -> list[Tensor]:
        """Like `mixer_forward`, but no backward pass follows, so it need not save anything."""

    def mixer_step(self, args: MixerArgs) -> list[Tensor]:
        """Like `mixer_infer`, for one token in each row, with an initial state and without `cu_seqlens`."""

    def mixer_backward(
        self, dy: Tensor, dconv_state: Tensor | None, dstate: Tensor | None, saved: list[Tensor], args: MixerArgs
    ) -> list[Tensor]:
        """Returns the gradients of the arguments from x to initial_state."""


class RecurrentKernels(KernelBackend, Protocol):
    """The token-by-token ops, which have no backward pass."""

    def recurrent_rule(self, args: RuleArgs) -> list[Tensor]:
        """Returns [o, state]."""

    def decode_pool(
        self, mixed_qkv: Tensor, a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor,
        state: Tensor, state_indices: Tensor, output: Tensor, scale: float, l2norm: bool,
    ) -> None:  # fmt: skip
        """Updates `state` and fills `output`, as `gdn_decode_pool` describes."""

    def decode_tree(
        self, mixed_qkv: Tensor, a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor,
        state: Tensor, state_indices: Tensor, output: Tensor,
        parent_ids: Tensor, num_accepted_tokens: Tensor, cu_seqlens: Tensor, scale: float, l2norm: bool,
    ) -> None:  # fmt: skip
        """Updates `state` and fills `output`, as `gdn_decode_tree` describes."""


class SumKernels(KernelBackend, Protocol):
    """The two sums. Both are linear, so they need no backward kernels."""

    def chunk_cumsum(self, g: Tensor, cu_seqlens: Tensor | None, chunk_size: int, reverse: bool) -> Tensor:
        """Returns the result of `chunk_local_cumsum`."""

    def group_reduce(self, buffer: Tensor, groups: int) -> Tensor:
        """Returns the result of `group_reduce_vector`."""


class NormKernels(KernelBackend, Protocol):
    """The norms, and the other elementwise ops of a decoder layer: those in `ops/decoder.py` and `ops/experts.py`."""

    def norm_forward(
        self, x: Tensor, y: Tensor | None, weight: Tensor | None, bias: Tensor | None,
        layer: bool, eps: float, zero_centered: bool,
    ) -> list[Tensor]:  # fmt: skip
        """Returns [out, *saved]. y is [B or 1, F, D or 1], and position s of S takes frame s // (S // F)."""

    def norm_backward(
        self, dout: Tensor, saved: list[Tensor], x: Tensor, y: Tensor | None, weight: Tensor | None,
        bias: Tensor | None, layer: bool, eps: float, zero_centered: bool,
    ) -> list[Tensor]:  # fmt: skip
        """Returns [dx, dy, dweight, dbias]."""

    def add_norm_forward(
        self, x: Tensor, update: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype
    ) -> list[Tensor]:
        """Returns [normed], followed by x + update if there is an update."""

    def add_norm_backward(
        self, dnormed: Tensor, dtotal: Tensor | None, total: Tensor, weight: Tensor, eps: float, for_weight: bool
    ) -> list[Tensor]:
        """Returns [dx], followed by dweight if `for_weight` is set."""

    def gated_forward(self, value: Tensor, gate: Tensor, silu: bool) -> list[Tensor]:
        """Returns [value silu(gate)] or [value sigmoid(gate)]."""

    def gated_backward(self, dout: Tensor, value: Tensor, gate: Tensor, silu: bool) -> list[Tensor]:
        """Returns [dvalue, dgate]."""

    def norm_rotate_forward(
        self, heads: Tensor, weight: Tensor, cos: Tensor, signed_sin: Tensor, eps: float
    ) -> list[Tensor]:
        """Returns [the heads after their RMS norm and RoPE]."""

    def norm_rotate_backward(
        self, dout: Tensor, heads: Tensor, weight: Tensor, cos: Tensor, signed_sin: Tensor, eps: float, for_weight: bool
    ) -> list[Tensor]:
        """Returns [dheads], followed by dweight if `for_weight` is set."""

    def sum_routes(self, rows: Tensor, places: Tensor) -> list[Tensor]:
        """Returns [rows[places].sum(1)]."""

    def weighted_swiglu_forward(self, gate_up: Tensor, routing_weights: Tensor) -> list[Tensor]:
        """Returns [routing_weights silu(gate) up]."""

    def weighted_swiglu_backward(self, dout: Tensor, gate_up: Tensor, routing_weights: Tensor) -> list[Tensor]:
        """Returns [dgate_up, drouting_weights]."""


class LossKernels(KernelBackend, Protocol):
    """The parts of the fused loss that lie between its GEMMs."""

    def softmax_loss(self, logits: Tensor, labels: Tensor, dlosses: Tensor | None) -> Tensor:
        """Returns each row's loss. Given the losses' gradients, it overwrites the logits with theirs."""

    def scaled(self, x: Tensor, factor: Tensor, dtype: torch.dtype) -> list[Tensor]:
        """Returns [x factor] in `dtype`, for a scalar factor on the device."""


class QuantizedKernels(KernelBackend, Protocol):
    """The ops on quantized weights, which have no backward pass. The codes are contiguous."""

    def dequantize(self, codes: Tensor, quantization: Quantization, dtype: torch.dtype) -> Tensor:
        """Returns the weights [..., outputs, inputs], with the same bits as the reference."""

    def quantized_linear(self, x: Tensor, codes: Tensor, quantization: Quantization) -> Tensor:
        """Returns x times one transposed matrix. x is [rows, inputs] and contiguous, with at most FEW_ROWS rows."""


KERNELS_OF: dict[Op, type] = {
    "chunk_gated_delta_rule": ChunkedKernels,
    "fused_recurrent_gated_delta_rule": RecurrentKernels,
    "gated_delta_mixer": MixerKernels,
    "gdn_decode_pool": RecurrentKernels,
    "gdn_decode_tree": RecurrentKernels,
    "chunk_local_cumsum": SumKernels,
    "group_reduce_vector": SumKernels,
    "norm": NormKernels,
    "fused_linear_cross_entropy": LossKernels,
    "dequantize": QuantizedKernels,
}


def unsupported(signature: OpSignature) -> str | None:
    """Returns the reason why no kernel backend can run such a call, or None."""
    if signature.dtype not in KERNEL_DTYPES:
        return f"it takes bfloat16, float16 and float32, not {signature.dtype}"
    if signature.conv_width != CONV_WIDTH:
        return f"it takes a convolution of width {CONV_WIDTH}, not {signature.conv_width}"
    return None


def needs_gradient(tensors: Iterable[Tensor | None]) -> bool:
    """Whether a backward pass may follow an op on these tensors."""
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def absent(like: Tensor) -> Tensor:
    """The placeholder for None in a list that a custom op returns."""
    return like.new_empty(0)
