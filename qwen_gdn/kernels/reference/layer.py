"""The mixer, step by step, with no rounding between the steps."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_gdn.kernels.reference.chunked import chunk_rule
from qwen_gdn.kernels.reference.maths import log_decay, split_heads, working_dtype
from qwen_gdn.kernels.reference.packing import pad, unpad
from qwen_gdn.kernels.reference.recurrent import recurrent_rule
from qwen_gdn.kernels.spec import MixerArgs, RuleArgs


def mixer(args: MixerArgs) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns y, the convolution state or None, and the state or None."""
    (x, z, a, b), cu_seqlens, padding = unpad((args.x, args.z, args.a, args.b), args.cu_seqlens)
    dtype, final, (channels, width) = working_dtype(x), args.output_final_state, args.conv_weight.shape
    sequences = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    history = x.new_zeros(sequences, width, channels) if args.conv_state is None else args.conv_state.mT
    mixed, history = _convolve(x.to(dtype), args.conv_weight.to(dtype), history.to(dtype), cu_seqlens)
    q, k, v = split_heads(F.silu(mixed), args.key_dim, *z.shape[2:])
    g, beta = log_decay(a, args.A_log, args.dt_bias, dtype), args.beta_scale * b.to(dtype).sigmoid()
    rule = recurrent_rule if x.shape[1] == 1 else chunk_rule
    o, state = rule(RuleArgs(q, k, v, g, beta, args.initial_state, cu_seqlens, args.key_dim**-0.5, True, final))
    gate = F.silu(z.to(dtype)) if args.gate == "silu" else z.to(dtype).sigmoid()
    y = o * torch.rsqrt(o.square().mean(-1, keepdim=True) + args.eps) * args.norm_weight.to(dtype) * gate
    y = pad(y.to(x.dtype), padding).contiguous()
    if not final:
        return y, None, None
    # The history is copied, because a view would keep every token alive in the caller's cache.
    return y, history.mT.to(x.dtype).clone(memory_format=torch.contiguous_format), state


def _convolve(x: Tensor, weight: Tensor, history: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """The causal convolution of x, and each sequence's last rows. Both histories are [N, width, channels]."""
    width = weight.shape[1]
    if cu_seqlens is None:
        stream = torch.cat([history, x], 1)
        return _slide(stream, weight), stream[:, -width:]
    # One stream holds each sequence after its own history, which shifts sequence n by width (n + 1) rows.
    sequences, tokens, device = history.shape[0], x.shape[1], x.device
    if sequences == 0:
        return x, history
    shift = width * torch.arange(sequences, device=device)
    window = torch.arange(width, device=device)
    place = torch.arange(tokens, device=device) + shift.repeat_interleave(cu_seqlens.diff(), output_size=tokens)
    first, last = (((bounds + shift)[:, None] + window).flatten() for bounds in (cu_seqlens[:-1], cu_seqlens[1:]))
    stream = torch.cat([history.flatten(0, 1), x[0]]).index_select(0, torch.cat([first, place + width]).argsort())
    return _slide(stream[None], weight).index_select(1, place), stream.index_select(0, last).view(history.shape)


def _slide(stream: Tensor, weight: Tensor) -> Tensor:
    """The convolution at the last T rows of [B, width + T, channels]."""
    tokens = stream.shape[1] - weight.shape[1]
    taps = weight.mT.contiguous().unbind()
    total = stream[:, 1 : 1 + tokens] * taps[0]
    for j in range(1, len(taps)):
        total = torch.addcmul(total, stream[:, 1 + j : 1 + j + tokens], taps[j])
    return total
