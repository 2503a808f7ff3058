"""Up to four tokens times up to four weight matrices, as `linear.py` does it for one row.

The weights wait in registers until the inputs are ready, the RMS norm in front is fused, and the products are plain
multiplications. That saves the launches and the pipeline's latency of the tensor-core GEMM, which in a small model take
longer than reading the weights. It takes neither adapters nor quantized weights.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.decode.linear import Convolution, Epilogue
from qwen_gdn.kernels.decode.norm import Norm
from qwen_gdn.kernels.decode.pdl import Release, await_inputs, enter, pdl_options
from qwen_gdn.kernels.decode.tiles import few_token_tiles
from qwen_gdn.kernels.descriptors import Weight
from qwen_gdn.kernels.triton.maths import sigmoid, within
from qwen_gdn.kernels.triton.runtime import cdiv, launch

_RELEASE: dict[str, Release] = {"convolve": "inputs", "store": "inputs", "gate": "start", "add": "start"}


@triton.jit
def _multiply(weights, rows, PARTS: tl.constexpr):
    """The product as [tokens, outputs]."""
    if PARTS > 0:
        return tl.trans(tl.sum(tl.dot(weights, tl.trans(rows.to(weights.dtype), 0, 2, 1)), 0))
    else:
        return tl.sum(weights.to(tl.float32) * rows.to(tl.float32), 2)


@triton.jit(do_not_specialize=["tokens"])
def _project_tokens(
    x, norm_weight, eps, w0, w1, w2, w3, out, taps, history, slots, inputs, tokens,
    K: tl.constexpr, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, N3: tl.constexpr, EPILOGUE: tl.constexpr,
    BT: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PARTS: tl.constexpr, RELEASE: tl.constexpr,
):  # fmt: skip
    enter(RELEASE)
    END0: tl.constexpr = (N0 + BN - 1) // BN
    END1: tl.constexpr = END0 + (N1 + BN - 1) // BN
    END2: tl.constexpr = END1 + (N2 + BN - 1) // BN
    block = tl.program_id(0)
    weight, start, size, column = w0, block * BN, N0, 0
    if N1 > 0 and block >= END0:
        weight, start, size, column = w1, (block - END0) * BN, N1, N0
    if N2 > 0 and block >= END1:
        weight, start, size, column = w2, (block - END1) * BN, N2, N0 + N1
    if N3 > 0 and block >= END2:
        weight, start, size, column = w3, (block - END2) * BN, N3, N0 + N1 + N2
    ts, ns = tl.arange(0, BT)[:, None], tl.arange(0, BN)[None, :]
    exists = ns < size - start
    if PARTS > 0:  # x is [parts, tokens, K / parts], and the weights likewise
        ks = tl.arange(0, PARTS)[:, None, None] * (BK // PARTS) + tl.arange(0, BK // PARTS)[None, None, :]
        inside, x_rows = ks < K, tl.arange(0, BT)[None, :, None]
    else:  # x is [tokens, 1, K], and the weights are [1, outputs, K]
        ks = tl.arange(0, BK)
        if x.dtype.element_ty == tl.float32:  # weights in wider vectors than x would pass through shared memory
            ks = tl.max_contiguous(ks, 4)
        inside, ks, x_rows = within(ks, K)[None, None, :], ks[None, None, :], ts[:, :, None]
    places, mask = start.to(tl.int64) * K + (ns[:, :, None] * K + ks), exists[:, :, None] & inside
    left = tl.load(weight + places, mask=mask, other=0.0, eviction_policy="evict_first")
    if EPILOGUE == "gate":
        right = tl.load(w1 + places, mask=mask, other=0.0, eviction_policy="evict_first")
    if norm_weight is not None:
        gain = tl.load(norm_weight + ks, mask=inside, other=0.0)
    if EPILOGUE == "convolve":  # entry [t, n, j] stands for token j's input, or for the state's j-th
        js, convolved = tl.arange(0, BT)[None, None, :], column + start + ns < N0
        windows, earlier = ((start + ns) * 4)[:, :, None], js - ts[:, :, None]
        precedes = (earlier < 0) & (earlier > -4)
        history += tl.load(slots).to(tl.int64) * (N0 * 4)
        stored = tl.load(history + windows + js, mask=convolved[:, :, None] & (js < 4), other=0.0).to(tl.float32)
        stored *= tl.load(
            taps + windows + (earlier - 1), mask=convolved[:, :, None] & (earlier > 0) & (js < 4), other=0.0
        )
        past = tl.sum(stored, 2)
        weights = tl.load(taps + windows + (earlier + 3), mask=convolved[:, :, None] & precedes, other=0.0)
        last_tap = tl.load(taps + (start + ns) * 4 + 3, mask=convolved, other=0.0).to(tl.float32)
    await_inputs(RELEASE)

    rows = tl.load(x + (x_rows * K + ks), mask=inside & (x_rows < tokens), other=0.0)
    out += ts * (N0 + N1 + N2 + N3) + (column + start + ns)
    factor, stores = 1.0, (ts < tokens) & exists
    if EPILOGUE == "add":
        residual = tl.load(out, mask=stores, other=0.0)
    if norm_weight is not None:
        squares = tl.sum(rows * rows, 2)
        rows *= 1.0 + gain.to(tl.float32)
        if PARTS > 0:  # before the rounding, at which fp16 could overflow
            rows *= tl.rsqrt(tl.sum(squares, 0) * (1.0 / K) + eps)[None, :, None]
        else:
            factor = tl.rsqrt(squares * (1.0 / K) + eps)
    result = _multiply(left, rows, PARTS) * factor
    if EPILOGUE == "gate":
        result *= sigmoid(result) * _multiply(right, rows, PARTS) * factor
    elif EPILOGUE == "add":
        result += residual
    elif EPILOGUE == "convolve":
        rounded = result.to(inputs.dtype.element_ty)  # as the earlier inputs would be in the state
        tl.store(inputs + ts * N0 + (start + ns), rounded, mask=stores & convolved)
        recent = tl.where(precedes, tl.trans(rounded.to(tl.float32))[None, :, :] * weights.to(tl.float32), 0.0)
        summed = past + tl.sum(recent, 2) + result * last_tap
        result = tl.where(convolved, summed * sigmoid(summed), result)
    tl.store(out, result.to(out.dtype.element_ty), mask=stores)


def _tiles(x: Tensor, weights: Sequence[Weight], gated: bool) -> dict[str, int] | None:
    outputs = sum(weight.outputs for weight in weights)
    return few_token_tiles(x.device, weights[0].data.dtype, len(x), outputs, x.shape[1], gated)


def takes_few_tokens(x: Tensor, weights: Sequence[Weight]) -> bool:
    """Whether `project_tokens` computes this product, and does so faster than the GEMM."""
    is_plain = not any(weight.adapter or weight.quantization for weight in weights)
    return is_plain and _tiles(x, weights, False) is not None


def project_tokens(
    x: Tensor, norm: Norm | None, weights: Sequence[Weight], out: Tensor, epilogue: Epilogue,
    convolution: Convolution | None = None, inputs: Tensor | None = None, first: bool = False,
) -> None:  # fmt: skip
    """As `project`, `project_gated` or `project_onto`, by `epilogue`. It leaves `norm.output` alone.

    A `convolution` takes the tokens as those of one row, and fills `inputs` as `convolve_tokens` does.
    """
    (tokens, width), gated = x.shape, epilogue == "gate"
    tiles = _tiles(x, weights, gated)
    assert tiles is not None
    sizes = [weight.outputs for weight in weights[: 1 if gated else None]]
    launch(
        _project_tokens, sum(cdiv(size, tiles["BN"]) for size in sizes),
        x, *((norm.weight, norm.eps) if norm else (None, 0.0)), *[w.data for w in [*weights, *[weights[0]] * 3][:4]],
        out, *(convolution[:3] if convolution else [None] * 3), inputs, tokens,
        K=width, **dict(zip(("N0", "N1", "N2", "N3"), [*sizes, 0, 0, 0], strict=False)), EPILOGUE=epilogue,
        **tiles, **pdl_options(x, _RELEASE[epilogue], first),
    )  # fmt: skip
