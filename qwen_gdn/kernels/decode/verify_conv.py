"""The convolution of several consecutive tokens a row, which leaves its state as it is; otherwise as `regroup.py`.

A program owns a block of one token's columns. It records the token's inputs, from which `commit.py` advances the state.
"""

import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.decode.linear import Convolution
from qwen_gdn.kernels.decode.pdl import await_inputs, enter, pdl_options
from qwen_gdn.kernels.descriptors import TokenMetadata
from qwen_gdn.kernels.triton.maths import sigmoid
from qwen_gdn.kernels.triton.runtime import cdiv, launch


@triton.jit(do_not_specialize=["width"])
def _convolve_tokens(
    grouped, sources, taps, history, slots, counts, inputs, out, width, N: tl.constexpr, CHANNELS: tl.constexpr,
    BN: tl.constexpr, RELEASE: tl.constexpr,
):  # fmt: skip
    enter(RELEASE)
    DTYPE: tl.constexpr = history.dtype.element_ty
    BLOCKS: tl.constexpr = (N + BN - 1) // BN
    token, ns = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * BN + tl.arange(0, BN)
    row, depth, convolved = token // width, token % width, ns < CHANNELS
    slot = tl.load(slots + row).to(tl.int64)
    if (depth >= tl.load(counts + row)) | (slot < 0):
        await_inputs(RELEASE)
        return
    history += (slot * CHANNELS + ns) * 4
    total, weights = tl.zeros((BN,), tl.float32), ()
    for back in tl.static_range(4):
        weights += (tl.load(taps + ns * 4 + (3 - back), mask=convolved, other=0.0).to(tl.float32),)  # type: ignore[assignment]
        stored = tl.load(history + (4 - back + depth), mask=ns < tl.where(depth < back, CHANNELS, 0), other=0.0)
        total += stored.to(tl.float32) * weights[back]
    grouped += token * N + (ns if sources is None else tl.load(sources + ns, mask=ns < N, other=0))
    await_inputs(RELEASE)
    newest = tl.load(grouped, mask=ns < N, other=0.0)
    total += newest * weights[0]  # type: ignore[misc]
    for back in tl.static_range(1, 4):  # the earlier inputs are rounded, as they would be in the state
        earlier = tl.load(grouped - back * N, mask=ns < tl.where(depth >= back, CHANNELS, 0), other=0.0)
        total += earlier.to(DTYPE).to(tl.float32) * weights[back]
    tl.store(inputs + token * CHANNELS + ns, newest.to(DTYPE), mask=convolved)
    tl.store(out + token * N + ns, tl.where(convolved, total * sigmoid(total), newest), mask=ns < N)


def convolve_tokens(
    grouped: Tensor,
    sources: Tensor | None,
    convolution: Convolution,
    tokens: TokenMetadata,
    inputs: Tensor,
    out: Tensor,
) -> None:
    """Fills `out` from the columns `sources` of `grouped`, two fp32 buffers [tokens, N], and one layer's `inputs`."""
    (count, size), (taps, history, slots, _) = out.shape, convolution
    launch(
        _convolve_tokens, count * cdiv(size, 512), grouped, sources, taps, history, slots, tokens.counts, inputs, out,
        tokens.width, N=size, CHANNELS=len(taps), BN=512, num_warps=4,
        **pdl_options(out, "start" if len(slots) == 1 else "inputs"),
    )  # fmt: skip
