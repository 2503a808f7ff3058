"""The full-attention layer. Packed and padded batches attend sequence by sequence, with no T x T mask."""

import contextlib
import functools
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.qwen3_5.modeling_qwen3_5 import eager_attention_forward

from qwen_gdn import kernels
from qwen_gdn.batch.metadata import BatchMetadata, SequenceInfo
from qwen_gdn.batch.shard import TokenShard
from qwen_gdn.compat.mixin import Mixin
from qwen_gdn.compat.modes import is_eager
from qwen_gdn.compat.transformers import attention_implementation
from qwen_gdn.layers.linear import project
from qwen_gdn.layers.norm import is_fusable_norm
from qwen_gdn.layers.types import NormModule

# Torch 2.11 takes grouped heads as they are; later versions want to be told.
_GROUPED: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, *_WITHOUT_CUDNN]
_CUDNN_STEP = 1024
_LOWER_RIGHT = 2  # among the memory-efficient kernel's masks


class Attention(Mixin):
    """Upstream's gated attention. With a `metadata`, `position_embeddings` is what `rotation` returns."""

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None,
        *unnamed: Any,
        metadata: BatchMetadata | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        if metadata is None:
            return super().forward(hidden_states, position_embeddings, attention_mask, *unnamed, **kwargs)
        shape, sequences = hidden_states.shape[:2], metadata.sequences
        if metadata.last_only:
            last, cos, sin = map(metadata.last_tokens, (hidden_states, *position_embeddings))
            query, key, value = self.q_proj(last), self.k_proj(hidden_states), self.v_proj(hidden_states)
        else:
            cos, sin = position_embeddings
            query, key, value = project(hidden_states, self.q_proj, self.k_proj, self.v_proj)
        query, gate = query.view(*query.shape[:2], -1, 2 * self.head_dim).chunk(2, dim=-1)
        query = _norm_rotate(self.q_norm, query, cos, sin)
        key = _norm_rotate(self.k_norm, key.view(*shape, -1, self.head_dim), *position_embeddings)
        value = value.view(*shape, -1, self.head_dim)
        if query.dtype != value.dtype or key.dtype != value.dtype:  # an unfused rotation is in fp32 under autocast
            query, key = query.to(value.dtype), key.to(value.dtype)

        def spread(part: Tensor) -> Tensor:
            """As [B, heads, T, D], with the padding back in."""
            if sequences is not None and metadata.compacted is not None:
                part = sequences.scatter(part.squeeze(0), *metadata.compacted)
            return part.transpose(1, 2)

        dropout, weights = self.attention_dropout if self.training else 0.0, None
        if metadata.paged is not None:
            output = metadata.paged(query, key, value, self.layer_idx, self.scaling)
        elif metadata.shard is not None:
            output = _attend_shared(query, key, value, metadata.shard, sequences, self.scaling, dropout)
        elif sequences is not None and (metadata.varlen or metadata.last_only):
            if metadata.cache is not None:
                metadata.cache.update(spread(key), spread(value), self.layer_idx)
            dense = sequences if metadata.compacted is None else sequences._replace(real=None)
            attend = _attend_last if metadata.last_only else _attend_varlen
            output = attend(query, key, value, dense, self.scaling, dropout)
        else:
            keys, values = spread(key), spread(value)
            if metadata.cache is not None:
                keys, values = metadata.cache.update(keys, values, self.layer_idx)
            output, weights = self._attend_rows(spread(query), keys, values, attention_mask, dropout, metadata, kwargs)
            if sequences is not None and metadata.compacted is not None:
                output = sequences.gather(output)[None]
        return project(kernels.decoder.gated(output, gate, False).flatten(2), self.o_proj)[0], weights

    def _attend_rows(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
        dropout: float,
        metadata: BatchMetadata,
        options: dict,
    ) -> tuple[Tensor, Tensor | None]:
        """From [B, heads, T, D] to [B, T, heads, D], and the attention weights if there are any."""
        implementation, width = attention_implementation(self.config), query.shape[2]
        if implementation == "sdpa" and mask is not None and _must_widen(query.device, query.dtype):
            q, k, v, mask = (part.float() if part.is_floating_point() else part for part in (query, keys, values, mask))
            with torch.autocast(query.device.type, enabled=False):
                return self._attend_rows(q, k, v, mask, dropout, metadata, options)[0].to(query.dtype), None
        if implementation != "sdpa" or mask is not None:
            attend = ALL_ATTENTION_FUNCTIONS.get_interface(implementation, eager_attention_forward)
            for name in ("cache", "past_key_values"):  # a stock decoder layer passes its own, which is None
                options.pop(name, None)
            with _sdpa_choice(query.device, cudnn=False):
                return attend(self, query, keys, values, mask, dropout=dropout, scaling=self.scaling, **options)
        if width > 1 and metadata.continues:
            return attend_after(query, keys, values, self.scaling, dropout).transpose(1, 2), None
        if width > 1 and keys.shape[2] > width:  # the first call on a static cache, whose tail is still empty
            keys, values = keys[:, :, :width], values[:, :, :width]
        return _attend(query, keys, values, self.scaling, dropout).transpose(1, 2), None


def rotation(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The rotary tables [B, T, R] as [B, T, 1, R], with the sign that each layer would otherwise apply again."""
    first, second = sin.chunk(2, dim=-1)
    return cos.unsqueeze(2), torch.cat((-first, second), dim=-1).unsqueeze(2)


def _norm_rotate(norm: NormModule, heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    size = cos.shape[-1]
    if size and is_fusable_norm(norm) and not cos.requires_grad:
        return kernels.decoder.norm_rotate(heads, norm.weight, cos, signed_sin, norm.eps)
    heads = norm(heads)
    rotated, still = heads.split([size, heads.shape[-1] - size], dim=-1)
    return torch.cat((torch.addcmul(rotated * cos, rotated.roll(size // 2, -1), signed_sin), still), dim=-1)


@functools.cache
def _gpu_has_flash(device: torch.device) -> bool:
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device)[0] >= 8


@torch.compiler.assume_constant_result
def has_flash(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Whether torch's own FlashAttention kernels take such heads."""
    fits = dtype in (torch.bfloat16, torch.float16) and head_dim % 8 == 0 and head_dim <= 256
    return fits and device.type == "cuda" and _gpu_has_flash(device)


@functools.cache
def _gpu_predates_bfloat16(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] < 8


@torch.compiler.assume_constant_result
def _must_widen(device: torch.device, dtype: torch.dtype) -> bool:
    """Before SM80 no fused kernel takes bf16, and the fallback is T x T."""
    return dtype == torch.bfloat16 and device.type == "cuda" and _gpu_predates_bfloat16(device)


def _in_fp32(attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, *options: float) -> Tensor:
    with torch.autocast(query.device.type, enabled=False):
        return attend(query.float(), key.float(), value.float(), *options).to(query.dtype)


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
    if _must_widen(query.device, query.dtype):
        return _in_fp32(_attend, query, key, value, scale, dropout)
    width, flash = query.shape[2], has_flash(query.device, query.dtype, operator.index(query.shape[3]))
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


def attend_after(query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
    """Causal attention of the last T of S tokens, on [B, heads, T or S, D].

    SDPA's `is_causal` means the first T. The fused kernels behind it can take the last, and need no T x S mask.
    """
    if _must_widen(query.device, query.dtype):
        return _in_fp32(attend_after, query, key, value, scale, dropout)
    fused, width, length = _may_use_cudnn(query.device), query.shape[2], key.shape[2]
    if fused and has_flash(query.device, query.dtype, operator.index(query.shape[3])):
        return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, dropout, True, scale=scale)[0]
    if query.is_cuda:
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
    if fused and not torch.compiler.is_compiling() and _has_efficient(query, key, value, dropout):
        parts = (part.transpose(1, 2) for part in (query, key, value))
        output = torch.ops.aten._efficient_attention_forward(
            *parts, None, None, None, None, None, dropout, _LOWER_RIGHT, torch.is_grad_enabled(), scale=scale
        )
        return output[0].transpose(1, 2)
    mask = torch.ones(width, length, dtype=torch.bool, device=query.device).tril(length - width)
    with _sdpa_choice(query.device, cudnn=False):
        return F.scaled_dot_product_attention(
            query, key, value, mask, dropout, scale=scale, enable_gqa=not query.is_cuda
        )


def _has_efficient(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> bool:
    cuda = torch.backends.cuda
    return query.is_cuda and cuda.can_use_efficient_attention(
        cuda.SDPAParams(query, key, value, None, dropout, False, False)
    )


def _attend_shared(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    shard: TokenShard,
    sequences: SequenceInfo | None,
    scale: float,
    dropout: float,
) -> Tensor:
    """Causal attention of a rank's tokens [1, n, heads, D] under context parallelism."""
    size = shard.group.size()
    if (copies := size // math.gcd(size, key.shape[2])) > 1:  # several ranks read each KV head
        key, value = (part.repeat_interleave(copies, dim=2) for part in (key, value))
    q, k, v = (shard.to_heads(part) for part in (query, key, value))
    if sequences is None or len(sequences.lengths) == 1:
        output = _attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scale, dropout).transpose(1, 2)
    else:
        output = _attend_varlen(q, k, v, sequences._replace(real=None), scale, dropout)
    return shard.to_tokens(output)


def _attend_last(
    query: Tensor, key: Tensor, value: Tensor, sequences: SequenceInfo, scale: float, dropout: float
) -> Tensor:
    """Attention of the first sequence's last token, on [1, 1 or T, heads, D]. Never waits for the device."""
    if has_flash(query.device, query.dtype, query.shape[3]):
        ends = sequences.cu_seqlens[:2]
        arguments = query[0], key[0], value[0], ends.clamp(max=1), ends, 1, sequences.longest
        return torch.ops.aten._flash_attention_forward(*arguments, dropout, False, False, scale=scale)[0][None]
    mask = torch.arange(key.shape[1], device=key.device)[None] < sequences.cu_seqlens[1]
    grouped = query.reshape(1, key.shape[2], -1, query.shape[3])  # a KV head's queries take the place of tokens
    with _sdpa_choice(query.device, cudnn=False):
        heads = key.transpose(1, 2), value.transpose(1, 2)
        return F.scaled_dot_product_attention(grouped, *heads, mask, dropout, scale=scale).reshape(query.shape)


def _attend_varlen(
    query: Tensor, key: Tensor, value: Tensor, sequences: SequenceInfo, scale: float, dropout: float
) -> Tensor:
    """Causal attention within each sequence, on [B, T, heads, D]."""
    if not sequences.longest:
        return torch.zeros_like(query)
    q, k, v = sequences.gather(query), sequences.gather(key), sequences.gather(value)
    if not dropout and has_flash(q.device, q.dtype, operator.index(q.shape[2])):
        # Told of a longest sequence of 1, the kernel takes it for decoding, where no sequence is empty.
        offsets, longest = sequences.cu_seqlens, max(sequences.longest, 2)
        arguments = q, k, v, offsets, offsets, longest, longest
        if not is_eager():
            output: Any = varlen_attn(*arguments, scale=scale, window_size=(-1, 0), **_GROUPED)
        else:  # the kernel behind it: the wrapper's Python takes longer than the attention of a short packed batch
            output = torch.ops.aten._flash_attention_forward(*arguments, 0.0, True, False, scale=scale)[0]
    else:
        lengths = [length for length in sequences.lengths or sequences.cu_seqlens.diff().tolist() if length]
        parts = zip(*(part.transpose(0, 1)[None].split(lengths, dim=2) for part in (q, k, v)), strict=True)
        output = torch.cat([_attend(q, k, v, scale, dropout)[0].transpose(0, 1) for q, k, v in parts])
    return sequences.scatter(output, *query.shape[:2])
