"""Device functions that several kernels share."""

import triton
import triton.language as tl

from qwen_gdn.kernels import spec

LOG2_E = tl.constexpr(1.4426950408889634)
L2_EPS = tl.constexpr(spec.L2_EPS)


@triton.jit
def dot(left, right, acc=None):
    """A matmul that accumulates in fp32. Plain tf32 would cost fp32 operands half their digits."""
    if left.dtype == tl.float32:
        return tl.dot(left, right, acc, input_precision="tf32x3")
    else:
        return tl.dot(left, right, acc)


@triton.jit
def sigmoid(x):
    # Squaring a reciprocal root takes two instructions; a division takes six.
    root = tl.rsqrt(1.0 + tl.exp2(x * -LOG2_E))
    return root * root


@triton.jit
def softplus(x):
    """log(1 + exp(x)), with a series where 1 + exp(x) would round away the whole decay of a slow head."""
    small = tl.exp(-tl.abs(x))
    series = small * (1.0 - small * (0.5 - small * (1.0 / 3.0 - small * 0.25)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1.0 + small))


@triton.jit
def gates(a, b, A_log, dt_bias, beta_scale):
    """The log decay g and the write strength beta, in fp32, from the layer's raw projections."""
    g = -tl.exp(A_log.to(tl.float32)) * softplus(a.to(tl.float32) + dt_bias.to(tl.float32))
    return g, beta_scale * sigmoid(b.to(tl.float32))


@triton.constexpr_function
def divides(tile: int, size: int) -> bool:
    return size % tile == 0


@triton.jit
def within(index, SIZE: tl.constexpr, TILE: tl.constexpr = None):
    """index < SIZE for a tile of an axis; a constant when such tiles cover it evenly. TILE defaults to len(index)."""
    mask = tl.full(index.shape, True, tl.int1)
    if not divides(index.shape[0] if TILE is None else TILE, SIZE):
        mask &= index < SIZE
    return mask


@triton.jit
def load_tile(base, STRIDE: tl.constexpr, rows, live, columns, WIDTH: tl.constexpr):
    """base[rows, columns], with zeros for rows that are not `live` and for columns past WIDTH."""
    mask = live[:, None] & within(columns, WIDTH)[None, :]
    return tl.load(base + (rows[:, None] * STRIDE + columns[None, :]), mask=mask, other=0.0)


@triton.jit
def store_tile(base, STRIDE: tl.constexpr, rows, live, columns, WIDTH: tl.constexpr, tile):
    """The counterpart of `load_tile`; rounds to the type of `base`."""
    mask = live[:, None] & within(columns, WIDTH)[None, :]
    tl.store(base + (rows[:, None] * STRIDE + columns[None, :]), tile.to(base.dtype.element_ty), mask=mask)


@triton.jit
def opaque(tile):
    """The same 2-D tile, as a sum of one term. That costs nothing, and hides from Triton where the tile came from."""
    return tl.sum(tl.reshape(tile, (tile.shape[0], tile.shape[1], 1)), 2)


@triton.jit
def awaited_dot(left, right, acc):
    """`dot` in a pipelined loop that computes `left` in registers.

    On Hopper, Triton 3.6 to 3.9 let such a wgmma run on while the next iteration overwrites those registers, which gave
    wrong sums on an H100. Any use of the result within the iteration makes Triton wait for it.
    """
    return opaque(dot(left, right, acc))
