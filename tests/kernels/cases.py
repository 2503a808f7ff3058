"""Seeded inputs, as the keyword arguments of the public ops.

Every `Shape` and every row stride compiles kernels of its own on a GPU, so the tests share the few named here.
"""

import functools
import itertools
import math
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
DTYPES = (torch.bfloat16, torch.float16, torch.float32)

PER_TOKEN = ("q", "k", "v", "g", "beta", "o", "x", "z", "a", "b", "y")
PER_SEQUENCE = ("initial_state", "state", "conv_state", "new_conv_state")

# Parameters of cases that repeat a code path of another case. They run with --full and on a GPU, and the second kind
# always runs on the reference, where it is quick.
full = functools.partial(pytest.param, marks=pytest.mark.full)
full_for_kernels = functools.partial(pytest.param, marks=pytest.mark.full_for_kernels)


class Shape(NamedTuple):
    dtype: torch.dtype
    Hk: int = 1
    Hv: int = 2
    K: int = 128
    V: int = 128

    def __str__(self):
        return f"{str(self.dtype).removeprefix('torch.')}-{self.Hk}x{self.K}-{self.Hv}x{self.V}"

    @property
    def channels(self):
        return 2 * self.Hk * self.K + self.Hv * self.V


BF16, FP16, FP32 = BASIC = tuple(Shape(dtype) for dtype in DTYPES)
SMALL_HEADS = Shape(torch.bfloat16, 2, 2, 64, 64)
ODD_HEADS = Shape(torch.float16, 2, 6, 96, 192)
WIDE_HEADS = Shape(torch.bfloat16, 1, 4, 256, 256)
NARROW_VALUES = Shape(torch.float32, 2, 4, 128, 64)
GEOMETRIES = (SMALL_HEADS, ODD_HEADS, WIDE_HEADS, NARROW_VALUES)
RELEASED = {heads: Shape(torch.bfloat16, 16, heads) for heads in (16, 32, 48, 64)}


class Batch(NamedTuple):
    lengths: tuple[int, ...]
    packed: bool
    axes: tuple[int, int]  # B and T

    def __str__(self):
        return "varlen-" + "-".join(map(str, self.lengths)) if self.packed else "{}x{}".format(*self.axes)

    @property
    def cu_seqlens(self):
        bounds = [0, *itertools.accumulate(self.lengths)]
        return torch.tensor(bounds, dtype=torch.int32, device=DEVICE) if self.packed else None

    def select(self, tensors, first, stop=None):
        """The part of sequences `first` to `stop` (or of `first` alone) in inputs, results or gradients, as views."""
        stop = first + 1 if stop is None else stop
        start, end = sum(self.lengths[:first]), sum(self.lengths[:stop])
        selected = {}
        for name, tensor in tensors.items():
            if tensor is not None and name.removeprefix("d_") in PER_TOKEN and self.packed:
                selected[name] = tensor[:, start:end]
            elif tensor is not None and name.removeprefix("d_") in PER_TOKEN + PER_SEQUENCE:
                selected[name] = tensor[first:stop]
        return selected


def dense(rows, tokens):
    return Batch((tokens,) * rows, False, (rows, tokens))


def varlen(*lengths):
    return Batch(lengths, True, (1, sum(lengths)))


def normal(seed):
    """A source of normal tensors. Small ones have the same values on every device; large ones are drawn in place."""
    host, device = torch.Generator().manual_seed(seed), torch.Generator(DEVICE).manual_seed(seed + 1000)

    def draw(*shape, dtype=torch.float32):
        if math.prod(shape) > 2**24:
            return torch.randn(shape, generator=device, device=DEVICE, dtype=dtype)
        return torch.randn(shape, generator=host).to(DEVICE, dtype)

    return draw


def rule_inputs(shape, batch, regime="ordinary", states=True, seed=0):
    """Unit q and k. In the ordinary regime the heads' memories last from about 100 tokens down to about 5."""
    draw, (dtype, Hk, Hv, K, V), (B, T) = normal(seed), shape, batch.axes
    q, k, beta = draw(B, T, Hk, K), draw(B, T, Hk, K), draw(B, T, Hv).sigmoid()
    g = -F.softplus(draw(B, T, Hv)) * torch.logspace(-2, -0.6, Hv, device=DEVICE)
    if regime == "strong decay":
        g = -20 + 0.5 * draw(B, T, Hv)
    elif regime == "mixed decay":
        g = torch.where(draw(B, T, Hv) > 1, -100.0, -0.01)
    elif regime == "resets":
        g = torch.where(draw(B, T, Hv) > 1.5, -math.inf, g)
    elif regime == "no decay":  # nothing is forgotten, so every chunk's state reaches the end
        g, beta, k = torch.zeros_like(g), 0.04 * beta, draw(B, T, Hk, 8) @ draw(8, K)
    elif regime == "repeated keys":
        g, beta, k = 0.01 * g, torch.full_like(beta, 0.98), draw(Hk, K) + 0.05 * k
    elif regime == "beta up to 2":
        beta = (2.4 * beta - 0.2).clamp(0, 2)
    else:
        assert regime == "ordinary"
    return {
        "q": F.normalize(q, dim=-1).to(dtype),
        "k": F.normalize(k, dim=-1).to(dtype),
        "v": draw(B, T, Hv, V, dtype=dtype),
        "g": g,
        "beta": beta.to(dtype),
        "initial_state": draw(len(batch.lengths), Hv, K, V).mul_(0.3) if states else None,
        "cu_seqlens": batch.cu_seqlens,
    }


def mixer_inputs(shape, batch, regime="ordinary", states=True, seed=0):
    """Parameters in the dtypes of a released checkpoint: `A_log` and the norm's weight are fp32."""
    draw, (dtype, Hk, Hv, K, V), (B, T), N = normal(seed), shape, batch.axes, len(batch.lengths)
    x, a, b = draw(B, T, shape.channels, dtype=dtype), draw(B, T, Hv), draw(B, T, Hv)
    A_log, dt_bias = torch.linspace(-4.5, -1.5, Hv, device=DEVICE), 0.3 * draw(Hv)
    keys = x[..., Hk * K : 2 * Hk * K].unflatten(-1, (Hk, K))
    if regime == "strong decay":
        A_log, a, dt_bias = torch.full_like(A_log, math.log(4)), 0.1 * a, 5 + 0.1 * dt_bias
    elif regime == "no decay":
        A_log, b = torch.full_like(A_log, -8), b - 4
        keys[..., 8:] = 0
    elif regime == "repeated keys":
        A_log, b = A_log - 4, torch.full_like(b, math.log(0.98 / 0.02))
        keys.copy_(draw(Hk, K) + 0.05 * keys)
    else:
        assert regime == "ordinary"
    return {
        "x": x,
        "z": draw(B, T, Hv, V, dtype=dtype),
        "a": a.to(dtype),
        "b": b.to(dtype),
        "conv_weight": (0.5 * draw(shape.channels, 4)).to(dtype),
        "A_log": A_log,
        "dt_bias": dt_bias.to(dtype),
        "norm_weight": 1 + 0.2 * draw(V),
        "conv_state": draw(N, shape.channels, 4, dtype=dtype) if states else None,
        "initial_state": draw(N, Hv, K, V).mul_(0.1) if states else None,
        "cu_seqlens": batch.cu_seqlens,
        "key_dim": K,
    }


def pool_inputs(shape, indices, slots=5, pool_dtype=torch.float32, seed=0):
    draw, (dtype, _, Hv, K, V), T = normal(seed), shape, len(indices)
    return {
        "mixed_qkv": draw(T, shape.channels, dtype=dtype),
        "a": draw(T, Hv, dtype=dtype),
        "b": draw(T, Hv, dtype=dtype),
        "A_log": torch.linspace(-2, 0, Hv, device=DEVICE),
        "dt_bias": draw(Hv, dtype=dtype),
        "state": draw(slots, Hv, V, K, dtype=pool_dtype),
        "state_indices": torch.tensor(indices, dtype=torch.int32, device=DEVICE),
    }


def tree_inputs(shape, lengths, indices, parents, accepted, slots=8, pool_dtype=torch.float32, seed=0):
    inputs = pool_inputs(shape, [0] * sum(lengths), slots, pool_dtype, seed)
    tree = {"state_indices": indices, "parent_ids": parents, "num_accepted_tokens": accepted}
    inputs |= {name: torch.tensor(values, dtype=torch.int32, device=DEVICE) for name, values in tree.items()}
    return inputs | {"cu_seqlens": varlen(*lengths).cu_seqlens}


def as_slices(inputs, names, before=0, width=None):
    """The inputs with `names` as slices of one wider tensor, whose other columns are NaN."""
    first = inputs[names[0]]
    sizes = [math.prod(inputs[name].shape[2:]) for name in names]
    wide = first.new_full((*first.shape[:2], width or (before + sum(sizes)) // 16 * 16 + 16), math.nan)
    parts = wide[..., before : before + sum(sizes)].split(sizes, -1)
    return inputs | {
        name: part.unflatten(-1, inputs[name].shape[2:]).copy_(inputs[name])
        for name, part in zip(names, parts, strict=True)
    }


def transposed(inputs):
    """The same values, with the axes of every tensor in reverse order in memory."""

    def reverse(tensor):
        return tensor.permute(*reversed(range(tensor.ndim)))

    return {name: reverse(reverse(x).contiguous()) if torch.is_tensor(x) else x for name, x in inputs.items()}
