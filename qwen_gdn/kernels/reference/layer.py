"""The mixer, step by step, with no rounding between the steps."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_gdn.kernels.reference.chunked import chunk_rule
from qwen_gdn.kernels.reference.maths import log_decay, split_heads, working_dtype
from qwen_gdn.kernels.reference.packing import lengths_of
from qwen_gdn.kernels.reference.recurrent import recurrent_rule
from qwen_gdn.kernels.spec import CONV_WIDTH


def mixer(
    x: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    conv_state: Tensor | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    key_dim: int,
    eps: float,
    gate: str,
    beta_scale: float,
    final: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Takes the arguments of `mixer_forward` in `spec`; returns (y, convolution state or None, state or None)."""
    dtype = working_dtype(x)
    sequences = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    history = x.new_zeros(sequences, CONV_WIDTH, x.shape[2]) if conv_state is None else conv_state.mT
    mixed, history = _convolve(x.to(dtype), conv_weight.to(dtype), history.to(dtype), cu_seqlens)
    q, k, v = split_heads(F.silu(mixed), key_dim, *z.shape[2:])
    g, beta = log_decay(a, A_log, dt_bias, dtype), beta_scale * b.to(dtype).sigmoid()
    rule = recurrent_rule if x.shape[1] == 1 else chunk_rule
    o, state = rule(q, k, v, g, beta, initial_state, cu_seqlens, key_dim**-0.5, True, final)
    opening = F.silu(z.to(dtype)) if gate == "silu" else z.to(dtype).sigmoid()
    y = o * torch.rsqrt(o.square().mean(-1, keepdim=True) + eps) * norm_weight.to(dtype) * opening
    if not final:
        return y.to(x.dtype).contiguous(), None, None
    # A copy, as a view would keep every token alive in the caller's cache.
    return y.to(x.dtype).contiguous(), history.mT.to(x.dtype).clone(memory_format=torch.contiguous_format), state


def _convolve(x: Tensor, weight: Tensor, history: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """The causal convolution of x, and each sequence's last rows. Both histories are [N, 4, channels]."""
    if cu_seqlens is None:
        stream = torch.cat([history, x], 1)
        return _slide(stream, weight), stream[:, -CONV_WIDTH:]
    # One stream holds each sequence behind its own history, which moves sequence n back by 4 (n + 1) rows.
    sequences, tokens, device = history.shape[0], x.shape[1], x.device
    if sequences == 0:
        return x, history
    lengths = torch.tensor(lengths_of(cu_seqlens, tokens), device=device)
    shift = CONV_WIDTH * torch.arange(sequences, device=device)
    window = torch.arange(CONV_WIDTH, device=device)
    place = torch.arange(tokens, device=device) + shift.repeat_interleave(lengths, output_size=tokens)
    first, last = (((bounds + shift)[:, None] + window).flatten() for bounds in (cu_seqlens[:-1], cu_seqlens[1:]))
    stream = torch.cat([history.flatten(0, 1), x[0]]).index_select(0, torch.cat([first, place + CONV_WIDTH]).argsort())
    return _slide(stream[None], weight).index_select(1, place), stream.index_select(0, last).view(history.shape)


def _slide(stream: Tensor, weight: Tensor) -> Tensor:
    """The convolution at every row of [B, 4 + T, channels] but the first four."""
    tokens = stream.shape[1] - CONV_WIDTH
    taps = weight.mT.contiguous().unbind()
    total = stream[:, 1 : 1 + tokens] * taps[0]
    for j in range(1, CONV_WIDTH):
        total = torch.addcmul(total, stream[:, 1 + j : 1 + j + tokens], taps[j])
    return total
