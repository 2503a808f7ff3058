"""The full-attention layer. Packed and padded batches attend sequence by sequence, with no T x T mask."""

import contextlib
import functools
import inspect
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.qwen3_5.modeling_qwen3_5 import eager_attention_forward

from qwen_gdn.modeling.layout import Layout, Spans
from qwen_gdn.modeling.swap import Mixin

# Torch 2.11 takes grouped heads as they are; later versions want to be told.
_GROUPED: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, *_WITHOUT_CUDNN]
_CUDNN_STEP = 1024


class Attention(Mixin):
    """Upstream's gated attention. With a `layout`, `position_embeddings` is what `rotation` returns."""

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None,
        *unnamed: Any,
        layout: Layout | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        if layout is None:
            return super().forward(hidden_states, position_embeddings, attention_mask, *unnamed, **kwargs)
        rows, width, _ = hidden_states.shape
        query, gate = self.q_proj(hidden_states).view(rows, width, -1, 2 * self.head_dim).chunk(2, dim=-1)
        key = self.k_proj(hidden_states).view(rows, width, -1, self.head_dim)
        value = self.v_proj(hidden_states).view(rows, width, -1, self.head_dim)
        query = _rotate(self.q_norm(query), *position_embeddings)
        key = _rotate(self.k_norm(key), *position_embeddings)
        if query.dtype != value.dtype:  # under autocast the rotation is in fp32
            query, key = query.to(value.dtype), key.to(value.dtype)

        keys, values = key.transpose(1, 2), value.transpose(1, 2)
        if layout.cache is not None:
            keys, values = layout.cache.update(keys, values, self.layer_idx)
        dropout, weights = self.attention_dropout if self.training else 0.0, None
        implementation = self.config._attn_implementation
        if layout.spans is not None and layout.attend_by_span:
            output = _attend_by_span(query, key, value, layout.spans, self.scaling, dropout)
        elif implementation == "sdpa" and attention_mask is None:
            if width > 1 and keys.shape[2] > width:  # the first call on a static cache, whose tail is still empty
                keys, values = keys[:, :, :width], values[:, :, :width]
            output = _attend(query.transpose(1, 2), keys, values, self.scaling, dropout).transpose(1, 2)
        else:
            attend = ALL_ATTENTION_FUNCTIONS.get_interface(implementation, eager_attention_forward)
            for name in ("cache", "past_key_values"):  # the decoder layer passes its own, which is None
                kwargs.pop(name, None)
            with _sdpa_choice(query.device, cudnn=False):
                output, weights = attend(
                    self,
                    query.transpose(1, 2),
                    keys,
                    values,
                    attention_mask,
                    dropout=dropout,
                    scaling=self.scaling,
                    **kwargs,
                )
        return self.o_proj((output * gate.sigmoid()).flatten(2)), weights


def rotation(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The rotary tables [B, T, R] as [B, T, 1, R], with the sign that each layer would otherwise apply again."""
    first, second = sin.chunk(2, dim=-1)
    return cos.unsqueeze(2), torch.cat((-first, second), dim=-1).unsqueeze(2)


def _rotate(heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    size = cos.shape[-1]
    turning, still = heads.split([size, heads.shape[-1] - size], dim=-1)
    return torch.cat((torch.addcmul(turning * cos, turning.roll(size // 2, -1), signed_sin), still), dim=-1)


@functools.cache
def _card_has_flash(device: torch.device) -> bool:
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device)[0] >= 8


@torch.compiler.assume_constant_result
def _has_flash(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Whether torch's own FlashAttention kernels take such heads."""
    fits = dtype in (torch.bfloat16, torch.float16) and head_dim % 8 == 0 and head_dim <= 256
    return fits and device.type == "cuda" and _card_has_flash(device)


@torch.compiler.assume_constant_result
def _may_use_cudnn(device: torch.device) -> bool:
    """False also where the caller has narrowed SDPA's choice, which then stands."""
    cuda = torch.backends.cuda
    choices = (cuda.cudnn_sdp_enabled, cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.math_sdp_enabled)
    return device.type == "cuda" and all(enabled() for enabled in choices)


def _sdpa_choice(device: torch.device, cudnn: bool) -> contextlib.AbstractContextManager:
    if not _may_use_cudnn(device):
        return contextlib.nullcontext()
    return sdpa_kernel(_CUDNN_FIRST, set_priority=True) if cudnn else sdpa_kernel(_WITHOUT_CUDNN)


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
    """Causal attention of whole sequences, or of one new token, on [B, heads, T, D]."""
    width, flash = query.shape[2], _has_flash(query.device, query.dtype, operator.index(query.shape[3]))
    grouped = flash or not query.is_cuda  # CUDA's other fused kernel takes no grouped heads, and its fallback is T x T
    if not grouped:
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
    # cuDNN is twice as fast on long rows (H100, heads of 256) but builds a plan for each new length. Round lengths
    # are those that come again.
    with _sdpa_choice(query.device, cudnn=flash and width % _CUDNN_STEP == 0):
        if width > 1:
            return F.scaled_dot_product_attention(
                query, key, value, None, dropout, True, scale=scale, enable_gqa=grouped
            )
        return F.scaled_dot_product_attention(query, key, value, None, dropout, scale=scale, enable_gqa=grouped)


def _attend_by_span(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float, dropout: float) -> Tensor:
    """Causal attention within each span, on [B, T, heads, D]."""
    if not spans.longest:
        return torch.zeros_like(query)
    q, k, v = spans.gather(query), spans.gather(key), spans.gather(value)
    if not dropout and _has_flash(q.device, q.dtype, operator.index(q.shape[2])):
        # Told of a longest sequence of 1, the kernel takes it for decoding, where no sequence is empty.
        cuts, longest = spans.cu_seqlens, max(spans.longest, 2)
        output: Any = varlen_attn(q, k, v, cuts, cuts, longest, longest, scale=scale, window_size=(-1, 0), **_GROUPED)
    else:
        lengths = [length for length in spans.lengths if length]
        sequences = zip(*(part.transpose(0, 1)[None].split(lengths, dim=2) for part in (q, k, v)), strict=True)
        output = torch.cat([_attend(q, k, v, scale, dropout)[0].transpose(0, 1) for q, k, v in sequences])
    return spans.scatter(output, *query.shape[:2])
