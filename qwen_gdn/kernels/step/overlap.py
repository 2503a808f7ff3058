"""Lets a kernel start, and fetch its weights, while the one before it still runs (SM90 and later).

Before `await_inputs` a kernel may read only what no earlier kernel of the step writes, and may write nothing. A step's
first kernel does not overlap, so that all earlier work is complete for every kernel of the step.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from qwen_gdn.kernels.launch import card

MODE = [1]


def _can_overlap(like: Tensor) -> bool:
    return like.is_cuda and card(like.device).capability >= 90


def overlap_options(like: Tensor, first: bool = False) -> dict[str, bool]:
    """The constants of a launch on the device of `like`."""
    able = _can_overlap(like)
    return {"OVERLAP": MODE[0] * able, "launch_pdl": bool(MODE[0]) and able and not first}


@triton.jit
def let_next_start(OVERLAP: tl.constexpr):
    if OVERLAP == 1:
        gdc_launch_dependents()


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    if OVERLAP:
        gdc_wait()
    if OVERLAP == 2:
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers, BYTES: tl.constexpr):
    """Starts BYTES bytes at each pointer on their way into L2."""
    sizes = tl.full(pointers.shape, BYTES, tl.int32)
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;",
        "=r,l,r", [pointers.to(tl.int64), sizes], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip
