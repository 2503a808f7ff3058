"""The mixer's gated RMS norm; a row is one head of one token.

n = r o,  r = rsqrt(mean(o^2) + eps)        y = w n gate(z)
dn = w gate(z) dy       do = r (dn - n mean(n dn))       dz = w n gate'(z) dy       dw = sum n gate(z) dy
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.launch import rows
from qwen_gdn.kernels.triton.maths import sigmoid, within
from qwen_gdn.kernels.triton.operands import Operands
from qwen_gdn.kernels.triton.runtime import cdiv, launch
from qwen_gdn.kernels.triton.sequences import SIZES, token_range


@triton.jit
def _read(
    o,
    z,
    eps,
    block,
    tokens,
    HV: tl.constexpr,
    V: tl.constexpr,
    Z_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    BV: tl.constexpr,
):
    """(n, r, z) of a block of rows, then the rows' offsets in a contiguous tensor, and their mask."""
    first = block.to(tl.int64) * ROWS
    heads = ((first % HV).to(tl.int32) + tl.arange(0, ROWS))[:, None]
    vs = tl.arange(0, BV)
    mask = (heads // HV < tokens - (first // HV).to(tl.int32)) & within(vs, V)[None, :]
    offsets = first * V + (tl.arange(0, ROWS)[:, None] * V + vs[None, :])
    out = tl.load(o + offsets, mask=mask, other=0.0).to(tl.float32)
    z += first // HV * Z_STRIDE + (heads // HV * Z_STRIDE + heads % HV * V + vs[None, :])
    r = tl.rsqrt(tl.sum(out * out, 1, keep_dims=True) * (1.0 / V) + eps)
    return out * r, r, tl.load(z, mask=mask, other=0.0).to(tl.float32), offsets, mask


@triton.jit(do_not_specialize=["tokens"])
def _gated_norm(
    o, z, weight, y, eps, tokens,
    HV: tl.constexpr, V: tl.constexpr, Z_STRIDE: tl.constexpr, SILU: tl.constexpr, ROWS: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    vs = tl.arange(0, BV)
    w = tl.load(weight + vs, mask=within(vs, V), other=0.0).to(tl.float32)[None, :]
    n, _, raw, offsets, mask = _read(o, z, eps, tl.program_id(0), tokens, HV, V, Z_STRIDE, ROWS, BV)
    gate = raw * sigmoid(raw) if SILU else sigmoid(raw)
    tl.store(y + offsets, (w * n * gate).to(y.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=SIZES)
def _gated_norm_backward(
    o, z, weight, dy, do, dz, dweight, eps, cu, sequences, tokens, length,
    HV: tl.constexpr, V: tl.constexpr, Z_STRIDE: tl.constexpr, SILU: tl.constexpr, ROWS: tl.constexpr, BV: tl.constexpr,
    STEPS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    vs = tl.arange(0, BV)
    w = tl.load(weight + vs, mask=within(vs, V), other=0.0).to(tl.float32)[None, :]
    dw = tl.zeros((ROWS, BV), tl.float32)
    start, end = token_range(cu, sequences, tokens, length)
    for step in tl.range(STEPS, num_stages=STAGES):
        block = tl.program_id(0) * STEPS + step
        n, r, raw, offsets, mask = _read(o, z, eps, block, tokens, HV, V, Z_STRIDE, ROWS, BV)
        grad = tl.load(dy + offsets, mask=mask, other=0.0).to(tl.float32)
        s = sigmoid(raw)
        gate = raw * s if SILU else s
        slope = s + gate - gate * s if SILU else s - s * s
        dn = w * gate * grad
        dout = r * (dn - n * (tl.sum(n * dn, 1, keep_dims=True) * (1.0 / V)))
        tl.store(do + offsets, dout.to(do.dtype.element_ty), mask=mask)
        tl.store(dz + offsets, (w * n * slope * grad).to(dz.dtype.element_ty), mask=mask)
        # The padding rows of o were never written, so they must stay out of the sum.
        row = block.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        dw += tl.where(mask & (row >= start.to(tl.int64) * HV) & (row < end.to(tl.int64) * HV), n * gate * grad, 0.0)
    tl.store(dweight + tl.program_id(0).to(tl.int64) * V + vs, tl.sum(dw, 0), mask=within(vs, V))


class GatedNorm(NamedTuple):
    """The norm's arguments other than o."""

    z: Tensor
    weight: Tensor
    eps: float
    gate: str


def gated_norm(ops: Operands, o: Tensor, norm: GatedNorm) -> Tensor:
    """y, from a contiguous `o`."""
    z, stride = rows(norm.z)
    options, heads, tokens = ops.settings.gated_norm, ops.layout["HV"], ops.sequences.tokens
    y = torch.empty_like(o)
    launch(
        _gated_norm, cdiv(tokens * heads, options["ROWS"]), o, z, norm.weight.contiguous(), y, norm.eps, tokens,
        HV=heads, V=ops.layout["V"], Z_STRIDE=stride, SILU=norm.gate == "silu", **options,
    )  # fmt: skip
    return y


def gated_norm_backward(ops: Operands, o: Tensor, norm: GatedNorm, dy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(do, dz, partial sums of dweight [_, V])."""
    z, stride = rows(norm.z)
    options, heads, tokens = ops.settings.gated_norm_backward, ops.layout["HV"], ops.sequences.tokens
    programs = cdiv(tokens * heads, options["ROWS"] * options["STEPS"])
    do, dz = torch.empty_like(o), torch.empty_like(o)
    partial = o.new_empty((programs, ops.layout["V"]), dtype=torch.float32)
    launch(
        _gated_norm_backward, programs, o, z, norm.weight.contiguous(), dy.contiguous(), do, dz, partial, norm.eps,
        *ops.sequences, HV=heads, V=ops.layout["V"], Z_STRIDE=stride, SILU=norm.gate == "silu", **options,
    )  # fmt: skip
    return do, dz, partial
