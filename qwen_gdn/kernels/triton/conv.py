"""The mixer's causal convolution, SiLU and the L2 norm of q and k; a program owns a span of tokens of a few heads.

    p_t = w_0 x_{t-3} + w_1 x_{t-2} + w_2 x_{t-1} + w_3 x_t    s = silu(p)    out = r s,  r = rsqrt(|s|^2 + eps) or 1
    ds = r (dout - out <out, dout>)    dp = silu'(p) ds    dx_t = sum_j w_j dp_{t+3-j}    dw_j = sum_t dp_t x_{t-3+j}

The last three rows stay in registers, so each row is read once and each SiLU is taken once, in both directions.
The rows before a sequence's start are its convolution state, or zeros.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.launch import rows
from qwen_gdn.kernels.spec import CONV_WIDTH, absent
from qwen_gdn.kernels.triton.maths import L2_EPS, sigmoid, within
from qwen_gdn.kernels.triton.operands import Operands
from qwen_gdn.kernels.triton.runtime import cdiv, launch, padded
from qwen_gdn.kernels.triton.sequences import SIZES, find_chunk
from qwen_gdn.kernels.triton.settings import Options

# After three steps or more, no register of the window is carried over by name alone, which Triton mishandles.
UNROLL = tl.constexpr(4)
_SPAN_STEP, _SHORTEST_SPAN, _LONGEST_SPAN, _PROGRAMS_PER_SM = 16, 32, 256, 8  # in the backward pass


@triton.jit
def _channels(
    block, OFFSET: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, BD: tl.constexpr, LANES: tl.constexpr
):
    """The channels of a block of heads, each padded to BD, and which of them exist.

    The tile is flat: with two axes, Triton lays the strided taps out unlike the rows and converts at every step.
    """
    lanes = block * LANES + tl.arange(0, LANES)
    if SIZE == BD:
        return OFFSET + lanes, within(lanes, HEADS * BD)
    else:
        return OFFSET + lanes // BD * SIZE + lanes % BD, within(lanes, HEADS * BD) & (lanes % BD < SIZE)


@triton.jit
def _head_sums(values, BD: tl.constexpr):
    """Each lane's sum over its head."""
    heads = tl.reshape(values, (values.shape[0] // BD, BD))
    return tl.reshape(tl.broadcast_to(tl.sum(heads, 1, keep_dims=True), heads.shape), values.shape)


@triton.jit
def _taps(weight, channels, exists):
    w0 = tl.load(weight + channels * 4, mask=exists, other=0.0).to(tl.float32)
    w1 = tl.load(weight + channels * 4 + 1, mask=exists, other=0.0).to(tl.float32)
    w2 = tl.load(weight + channels * 4 + 2, mask=exists, other=0.0).to(tl.float32)
    w3 = tl.load(weight + channels * 4 + 3, mask=exists, other=0.0).to(tl.float32)
    return w0, w1, w2, w3


@triton.jit
def _input(x, history, has_history, offset, before, channels, exists, STRIDE: tl.constexpr):
    """The input `offset` tokens from the span's start, which may lie up to four before the sequence's."""
    position = before + offset
    value = tl.load(x + offset * STRIDE + channels, mask=exists & (position >= 0), other=0.0).to(tl.float32)
    if (position < 0) & (has_history != 0):
        value = tl.load(history + channels * 4 + 4 + position, mask=exists, other=0.0).to(tl.float32)
    return value


@triton.jit
def _forward_span(
    x, weight, history, has_history, out, new_history, final, before, count, channels, exists,
    NORM_SIZE: tl.constexpr, CHANNELS: tl.constexpr, STRIDE: tl.constexpr,
    SPAN: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    w0, w1, w2, w3 = _taps(weight, channels, exists)
    x0 = _input(x, history, has_history, -3, before, channels, exists, STRIDE)
    x1 = _input(x, history, has_history, -2, before, channels, exists, STRIDE)
    x2 = _input(x, history, has_history, -1, before, channels, exists, STRIDE)
    for step in tl.range(0, tl.minimum(count, SPAN), UNROLL, num_stages=STAGES):
        for j in tl.static_range(UNROLL):
            t = step + j
            live = exists & (t < count)
            x3 = tl.load(x + t * STRIDE + channels, mask=live, other=0.0).to(tl.float32)
            p = w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
            s = p * sigmoid(p)
            if NORM_SIZE:
                s *= tl.rsqrt(_head_sums(s * s, NORM_SIZE) + L2_EPS)
            tl.store(out + t * CHANNELS + channels, s.to(out.dtype.element_ty), mask=live)
            x0, x1, x2 = x1, x2, x3
    if (final != 0) & (count <= SPAN):
        for j in range(4):
            last = _input(x, history, has_history, count - 4 + j, before, channels, exists, STRIDE)
            tl.store(new_history + channels * 4 + j, last.to(new_history.dtype.element_ty), mask=exists)


@triton.jit
def _backward_span(
    x, weight, history, has_history, dout, dnew_history, dx, dweight, dhistory, before, count, channels, exists,
    span, NORM_SIZE: tl.constexpr, CHANNELS: tl.constexpr, STRIDE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Step t makes dp_t and with it dx_{t-3}, so the loop runs three tokens past the span."""
    w0, w1, w2, w3 = _taps(weight, channels, exists)
    x0 = _input(x, history, has_history, -3, before, channels, exists, STRIDE)
    x1 = _input(x, history, has_history, -2, before, channels, exists, STRIDE)
    x2 = _input(x, history, has_history, -1, before, channels, exists, STRIDE)
    zero = tl.zeros(channels.shape, tl.float32)
    dp0, dp1, dp2, dw0, dw1, dw2, dw3 = zero, zero, zero, zero, zero, zero, zero
    own = tl.minimum(count, span)
    for step in tl.range(0, own + 3, UNROLL, num_stages=STAGES):
        for j in tl.static_range(UNROLL):
            t = step + j
            live = exists & (t < count)
            x3 = tl.load(x + t * STRIDE + channels, mask=live, other=0.0).to(tl.float32)
            ds = tl.load(dout + t * CHANNELS + channels, mask=live, other=0.0).to(tl.float32)
            p = w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
            gate = sigmoid(p)
            s = p * gate
            if NORM_SIZE:
                r = tl.rsqrt(_head_sums(s * s, NORM_SIZE) + L2_EPS)
                ds = r * ds - s * (r * r * r * _head_sums(s * ds, NORM_SIZE))
            dp3 = ds * (gate + s - s * gate)
            counted = tl.where(t < own, dp3, 0.0)
            dw0, dw1, dw2, dw3 = dw0 + counted * x0, dw1 + counted * x1, dw2 + counted * x2, dw3 + counted * x3
            grad = w3 * dp0 + w2 * dp1 + w1 * dp2 + w0 * dp3
            if dnew_history is not None:
                column = t + 1 - count
                kept = exists & (column >= 0) & (column < 4)
                grad += tl.load(dnew_history + channels * 4 + column, mask=kept, other=0.0).to(tl.float32)
            if dhistory is not None:
                older = exists & (before == 0) & (t < 3)
                tl.store(dhistory + channels * 4 + t + 1, grad.to(dhistory.dtype.element_ty), mask=older)
            mine = exists & (t >= 3) & (t < own + 3)
            tl.store(dx + (t - 3) * CHANNELS + channels, grad.to(dx.dtype.element_ty), mask=mine)
            x0, x1, x2, dp0, dp1, dp2 = x1, x2, x3, dp1, dp2, dp3
    if dhistory is not None:
        # The oldest column matters only where an empty sequence passes it through.
        oldest = zero
        if dnew_history is not None:
            oldest = tl.load(dnew_history + channels * 4, mask=exists & (count == 0), other=0.0).to(tl.float32)
        tl.store(dhistory + channels * 4, oldest.to(dhistory.dtype.element_ty), mask=exists & (before == 0))
    tl.store(dweight + channels, dw0, mask=exists)
    tl.store(dweight + CHANNELS + channels, dw1, mask=exists)
    tl.store(dweight + 2 * CHANNELS + channels, dw2, mask=exists)
    tl.store(dweight + 3 * CHANNELS + channels, dw3, mask=exists)


@triton.jit(do_not_specialize=["has_history", "final", *SIZES])
def _conv(
    x, weight, history, has_history, out, new_history, final, cu, sequences, tokens, length,
    HK: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    KEY_BLOCKS: tl.constexpr, BLOCKS: tl.constexpr, STRIDE: tl.constexpr,
    LANES: tl.constexpr, SPAN: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = 2 * HK * K + HV * V
    slot, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    n, first, before, count = find_chunk(slot, cu, sequences, tokens, length, SPAN)
    if (count <= 0) & (before != 0):  # an empty sequence still passes its state through
        return
    x += first * STRIDE
    out += first * CHANNELS
    history += n.to(tl.int64) * (CHANNELS * 4)
    new_history += n.to(tl.int64) * (CHANNELS * 4)
    if block < KEY_BLOCKS:
        key_channels, key_exists = _channels(block, 0, 2 * HK, K, BK, LANES)
        _forward_span(
            x, weight, history, has_history, out, new_history, final, before, count, key_channels, key_exists,
            BK, CHANNELS, STRIDE, SPAN, STAGES,
        )  # fmt: skip
    else:
        channels, exists = _channels(block - KEY_BLOCKS, 2 * HK * K, HV, V, BV, LANES)
        _forward_span(
            x, weight, history, has_history, out, new_history, final, before, count, channels, exists,
            0, CHANNELS, STRIDE, SPAN, STAGES,
        )  # fmt: skip


@triton.jit(do_not_specialize=["has_history", "span", *SIZES])
def _conv_backward(
    x, weight, history, has_history, dout, dnew_history, dx, dweight, dhistory, span, cu, sequences, tokens, length,
    HK: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    KEY_BLOCKS: tl.constexpr, BLOCKS: tl.constexpr, STRIDE: tl.constexpr,
    LANES: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = 2 * HK * K + HV * V
    slot, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    n, first, before, count = find_chunk(slot, cu, sequences, tokens, length, span)
    # A slot without a chunk reads no token, but still writes its zeros of dweight.
    idle = (count <= 0) & (before != 0)
    count, before, has_history = tl.where(idle, -3, count), tl.where(idle, -1, before), tl.where(idle, 0, has_history)
    x += first * STRIDE
    dout += first * CHANNELS
    dx += first * CHANNELS
    dweight += slot.to(tl.int64) * (CHANNELS * 4)
    history += n.to(tl.int64) * (CHANNELS * 4)
    if dnew_history is not None:
        dnew_history += n.to(tl.int64) * (CHANNELS * 4)
    if dhistory is not None:
        dhistory += n.to(tl.int64) * (CHANNELS * 4)
    if block < KEY_BLOCKS:
        key_channels, key_exists = _channels(block, 0, 2 * HK, K, BK, LANES)
        _backward_span(
            x, weight, history, has_history, dout, dnew_history, dx, dweight, dhistory, before, count,
            key_channels, key_exists, span, BK, CHANNELS, STRIDE, STAGES,
        )  # fmt: skip
    else:
        channels, exists = _channels(block - KEY_BLOCKS, 2 * HK * K, HV, V, BV, LANES)
        _backward_span(
            x, weight, history, has_history, dout, dnew_history, dx, dweight, dhistory, before, count,
            channels, exists, span, 0, CHANNELS, STRIDE, STAGES,
        )  # fmt: skip


def _constants(ops: Operands, options: Options) -> Options:
    layout = {name: ops.layout[name] for name in ("HK", "HV", "K", "V")}
    keys, values = padded(layout["K"]), padded(layout["V"])
    key_blocks = cdiv(2 * layout["HK"], options["LANES"] // keys)
    blocks = key_blocks + cdiv(layout["HV"], options["LANES"] // values)
    return {**layout, **options, "BK": keys, "BV": values, "KEY_BLOCKS": key_blocks, "BLOCKS": blocks}


def _backward_span_for(ops: Operands, blocks: int) -> int:
    """The span with which the programs fill whole waves. It is long, as a program's start costs a dozen tokens."""
    tokens, at_once = ops.sequences.tokens, max(ops.settings.processors * _PROGRAMS_PER_SM // blocks, 1)
    waves = torch.sym_max(cdiv(tokens, at_once * _LONGEST_SPAN), 1)
    return torch.sym_max(cdiv(tokens, at_once * waves * _SPAN_STEP) * _SPAN_STEP, _SHORTEST_SPAN)


def _history(history: Tensor | None, placeholder: Tensor) -> tuple[Tensor, int]:
    return (placeholder, 0) if history is None else (history.contiguous(), 1)


def conv(ops: Operands, x: Tensor, weight: Tensor, history: Tensor | None, final: bool) -> Tensor:
    """Fills the tensor that `ops` views as q, k and v. Returns the new convolution state, or an absent tensor."""
    x, stride = rows(x)
    constants = _constants(ops, ops.settings.conv)
    new_history = x.new_empty((ops.sequences.sequences, x.shape[2], CONV_WIDTH)) if final else absent(x)
    launch(
        _conv, ops.sequences.slots(constants["SPAN"]) * constants["BLOCKS"],
        x, weight.contiguous(), *_history(history, x), ops.q, new_history, int(final), *ops.sequences,
        STRIDE=stride, **constants,
    )  # fmt: skip
    return new_history


def conv_backward(
    ops: Operands, x: Tensor, weight: Tensor, history: Tensor | None, dout: Tensor, dnew_history: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """(dx, partial sums of dweight [_, 4, channels], the convolution state's gradient or an absent tensor)."""
    x, stride = rows(x)
    constants = _constants(ops, ops.settings.conv_backward)
    span = _backward_span_for(ops, constants["BLOCKS"])
    slots = ops.sequences.slots(span)
    dx = x.new_empty(x.shape)
    partial = x.new_empty((slots, CONV_WIDTH, x.shape[2]), dtype=torch.float32)
    dhistory = None if history is None else history.new_empty(history.shape)
    dnew_history = None if dnew_history is None else dnew_history.contiguous()
    launch(
        _conv_backward, slots * constants["BLOCKS"],
        x, weight.contiguous(), *_history(history, x), dout, dnew_history,
        dx, partial, dhistory, span, *ops.sequences, STRIDE=stride, **constants,
    )  # fmt: skip
    return dx, partial, absent(x) if dhistory is None else dhistory
