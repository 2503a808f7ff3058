"""The gates' gradients from the partial sums of `chunk_grads`; a program owns one chunk of a few value heads.

For the mixer it goes on to the raw projections, where g = -exp(A_log) softplus(a + dt_bias), beta = s sigmoid(b):

    da = -exp(A_log) sigmoid(a + dt_bias) dg    d dt_bias = sum da    dA_log = sum g dg    db = sigmoid(-b) beta dbeta
"""

import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.triton.chunk_grads import BEFORE, DBETA, FROM_HERE, SUMS
from qwen_gdn.kernels.triton.maths import gates, sigmoid
from qwen_gdn.kernels.triton.operands import Operands
from qwen_gdn.kernels.triton.runtime import cdiv, launch
from qwen_gdn.kernels.triton.sequences import SIZES, find_chunk

_HEADS = 8


@triton.jit(do_not_specialize=["decay", "write", "A_log", "dt_bias", *SIZES])
def _gate_grads(
    sums, decay, write, A_log, dt_bias, beta_scale, ddecay, dwrite, dparameters, cu, sequences, tokens, length,
    HV: tl.constexpr, C: tl.constexpr, PARTS: tl.constexpr, HEADS: tl.constexpr,
    DECAY_STRIDE: tl.constexpr, WRITE_STRIDE: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (HV + HEADS - 1) // HEADS
    slot, heads = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * HEADS + tl.arange(0, HEADS)[:, None]
    _, first, _, count = find_chunk(slot, cu, sequences, tokens, length, C)
    t = tl.arange(0, C)[None, :]
    exists = heads < tl.where(count > 0, HV, 0)
    live = exists & (t < count)

    sums += (slot.to(tl.int64) * HV + heads) * (PARTS * SUMS * C) + t
    from_here = tl.load(sums + FROM_HERE * C, mask=exists, other=0.0)
    dbeta = tl.load(sums + DBETA * C, mask=exists, other=0.0)
    before = tl.zeros((HEADS, C), tl.float32)
    for part in tl.static_range(1, PARTS):
        from_here += tl.load(sums + (part * SUMS + FROM_HERE) * C, mask=exists, other=0.0)
        # Shifted by a token: subtracting a token's own, undecayed term from an inclusive sum would cancel.
        before += tl.load(sums + (part * SUMS + BEFORE) * C - 1, mask=exists & (t > 0), other=0.0)
        dbeta += tl.load(sums + (part * SUMS + DBETA) * C, mask=exists, other=0.0)
    dg = tl.cumsum(from_here, 1, reverse=True) + tl.cumsum(before, 1)

    if A_log is not None:
        a = tl.load(decay + (first + t) * DECAY_STRIDE + heads, mask=live, other=0.0).to(tl.float32)
        b = tl.load(write + (first + t) * WRITE_STRIDE + heads, mask=live, other=0.0).to(tl.float32)
        rate = tl.load(A_log + heads, mask=exists, other=0.0).to(tl.float32)
        bias = tl.load(dt_bias + heads, mask=exists, other=0.0).to(tl.float32)
        g, beta = gates(a, b, rate, bias, beta_scale)
        dg = tl.where(live, dg, 0.0)
        dparameters += slot.to(tl.int64) * (2 * HV) + heads
        tl.store(dparameters, tl.sum(g * dg, 1, keep_dims=True), mask=heads < HV)
        dg *= -tl.exp(rate) * sigmoid(a + bias)
        tl.store(dparameters + HV, tl.sum(dg, 1, keep_dims=True), mask=heads < HV)
        dbeta *= beta * sigmoid(-b)
    tl.store(ddecay + (first + t) * HV + heads, dg.to(ddecay.dtype.element_ty), mask=live)
    tl.store(dwrite + (first + t) * HV + heads, dbeta.to(dwrite.dtype.element_ty), mask=live)


def gate_grads(ops: Operands, sums: Tensor) -> list[Tensor]:
    """[dg, dbeta], or for raw gates [da, db, partial sums of dA_log and d dt_bias [_, 2, Hv]]."""
    given, heads, slots = ops.gates, ops.layout["HV"], ops.slots
    grads = [given.decay.new_empty(given.decay.shape), given.write.new_empty(given.write.shape)]
    dparameters = None if given.A_log is None else sums.new_empty((slots, 2, heads))
    launch(
        _gate_grads, slots * cdiv(heads, _HEADS),
        sums, *given.arguments, *grads, dparameters, *ops.sequences,
        HV=heads, C=ops.settings.chunk, PARTS=sums.shape[2], HEADS=_HEADS, **given.strides,
    )  # fmt: skip
    return grads if dparameters is None else [*grads, dparameters]
