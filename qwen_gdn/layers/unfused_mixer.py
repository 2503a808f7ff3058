"""The mixer as separate steps, for a layer whose gated norm is hooked or replaced and so has to be called."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qwen_gdn import kernels


def unfused_mixer(
    x: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    norm: nn.Module,
    conv_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    key_dim: int,
    beta_scale: float = 1.0,
    cu_seqlens: Tensor | None = None,
    conv_state: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`kernels.gated_delta_mixer`, with `norm` called as upstream calls it: on outputs and gates of [tokens Hv, V]."""
    if conv_state is None:
        conv_state = x.new_zeros(len(x) if cu_seqlens is None else len(cu_seqlens) - 1, *conv_weight.shape)
    if cu_seqlens is None:
        mixed, conv_state = _convolve(x, conv_weight, conv_state)
    else:
        bounds = itertools.pairwise(cu_seqlens.tolist())
        parts = [
            _convolve(x[:, i:j], conv_weight, state[None]) for (i, j), state in zip(bounds, conv_state, strict=True)
        ]
        mixed, conv_state = torch.cat([part[0] for part in parts], 1), torch.cat([part[1] for part in parts])
    values = z.shape[2] * z.shape[3]
    q, k, v = mixed.split([(mixed.shape[2] - values) // 2] * 2 + [values], -1)
    g = -A_log.float().exp() * F.softplus(a.float() + dt_bias.float())
    output, state = kernels.chunk_gated_delta_rule(
        q.unflatten(-1, (-1, key_dim)), k.unflatten(-1, (-1, key_dim)), v.unflatten(-1, z.shape[2:]), g,
        beta_scale * b.sigmoid(), initial_state=initial_state, output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=True, cu_seqlens=cu_seqlens,
    )  # fmt: skip
    return norm(output.flatten(0, 2), z.flatten(0, 2)).view(z.shape), conv_state, state


def _convolve(x: Tensor, weight: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """SiLU of the causal convolution of x [B, T, channels], and the state [B, channels, width] that follows it."""
    width = weight.shape[1]
    stream = torch.cat([state.to(x.dtype), x.mT], 2)
    summed = (stream.unfold(2, width, 1)[:, :, 1:].float() * weight[:, None].float()).sum(-1)
    return F.silu(summed).mT.to(x.dtype).contiguous(), stream[..., -width:].clone()
