"""What the ops must return: the token recurrence in fp64, with each sequence run alone.

Only the recurrence itself comes from the package, so that no indexing or convolution code is on both sides of a test.
"""

import itertools

import torch
import torch.nn.functional as F

from qwen_gdn.kernels.reference.recurrent import recurrence


def unit(x):
    return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()


def each_sequence(function, cu_seqlens, per_token, per_sequence):
    if cu_seqlens is None:
        return function(*per_token, *per_sequence)
    runs = [
        function(*(x[:, start:end] for x in per_token), *(x if x is None else x[n : n + 1] for x in per_sequence))
        for n, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist()))
    ]
    outputs, *states = zip(*runs, strict=True)
    return torch.cat(outputs, 1), *map(torch.cat, states)


def rule(q, k, v, g, beta, scale=None, initial_state=None, use_qk_l2norm_in_kernel=False, cu_seqlens=None):
    if use_qk_l2norm_in_kernel:
        q, k = unit(q), unit(k)
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    return each_sequence(recurrence, cu_seqlens, (q, k, v, g, beta), (initial_state,))


def heads_of(mixed, Hv, K, V):
    q, k = mixed[..., : -Hv * V].unflatten(-1, (2, (mixed.shape[-1] - Hv * V) // (2 * K), K)).unbind(-3)
    return q, k, mixed[..., -Hv * V :].unflatten(-1, (Hv, V))


def mixer(
    x, z, a, b, conv_weight, A_log, dt_bias, norm_weight, key_dim,
    conv_state=None, initial_state=None, cu_seqlens=None, eps=1e-6, gate="silu", beta_scale=1.0,
):  # fmt: skip
    def convolve(x, history):
        width = conv_weight.shape[1]
        seen = F.pad(x.mT, (width, 0)) if history is None else torch.cat([history, x.mT], 2)
        return (seen.unfold(2, width, 1)[:, :, 1:] * conv_weight[:, None]).sum(3).mT, seen[..., -width:]

    mixed, new_conv_state = each_sequence(convolve, cu_seqlens, (x,), (conv_state,))
    q, k, v = heads_of(F.silu(mixed), z.shape[2], key_dim, z.shape[3])
    g = -A_log.exp() * F.softplus(a + dt_bias)
    o, state = rule(q, k, v, g, beta_scale * b.sigmoid(), None, initial_state, True, cu_seqlens)
    y = norm_weight * o / (o.square().mean(-1, keepdim=True) + eps).sqrt() * z.sigmoid()
    return y * z if gate == "silu" else y, new_conv_state, state


def pool(mixed_qkv, a, b, A_log, dt_bias, state, state_indices, scale=None, use_qk_l2norm_in_kernel=True):
    """(output, the pool afterwards)."""
    slots, Hv, V, K = state.shape
    q, k, v = heads_of(mixed_qkv, Hv, K, V)
    g = -A_log.exp() * F.softplus(a + dt_bias)
    output, state = torch.zeros_like(v), state.clone()
    for row, slot in enumerate(state_indices.tolist()):
        if 0 <= slot < slots:
            token = (x[None, None, row] for x in (q, k, v, g, b.sigmoid()))
            o, after = rule(*token, scale, state[None, slot].mT, use_qk_l2norm_in_kernel)
            output[row], state[slot] = o[0, 0], after[0].mT
    return output, state


def tree(mixed_qkv, a, b, state, state_indices, parent_ids, num_accepted_tokens, cu_seqlens, pool_dtype, **rest):
    """(output, the pool afterwards). A state is rounded to `pool_dtype` as it is stored."""
    output, state, W = state.new_zeros(len(a), *state.shape[1:3]), state.clone(), state_indices.shape[1]
    for n, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        slots, columns = state_indices[n].tolist(), [num_accepted_tokens[n].item() - 1, *parent_ids[n, 1:].tolist()]
        for row, target, column in zip(range(start, end), slots, columns, strict=False):
            source = slots[min(max(column, 0), W - 1)]
            before = state[None, source] if 0 <= source < len(state) else state.new_zeros(1, *state.shape[1:])
            token = (x[None, row] for x in (mixed_qkv, a, b))
            (output[row],), (after,) = pool(*token, state=before, state_indices=torch.tensor([0]), **rest)
            if 0 <= target < len(state):
                state[target] = after.to(pool_dtype)
    return output, state


def norm(x, y=None, weight=None, bias=None, norm_type="rms", eps=1e-6, zero_centered=False):
    if weight is not None and zero_centered:
        weight = 1 + weight
    size = x.shape[-1:]
    out = F.rms_norm(x, size, weight, eps) if norm_type == "rms" else F.layer_norm(x, size, weight, bias, eps)
    if y is None:
        return out
    if y.ndim == 4:
        y = y[:, torch.arange(x.shape[1], device=x.device) // (x.shape[1] // y.shape[1]), 0]
    return out + (y[:, None] if y.ndim == 2 else y)


def cumsum(g, chunk_size=64, cu_seqlens=None, reverse=False):
    def sums(g):
        chunks = g.split(chunk_size, 1)
        return (torch.cat([x.flip(1).cumsum(1).flip(1) if reverse else x.cumsum(1) for x in chunks], 1),)

    return each_sequence(sums, cu_seqlens, (g,), ())[0]
