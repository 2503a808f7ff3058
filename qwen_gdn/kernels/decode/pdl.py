"""Programmatic dependent launch (PDL, SM90 and later): a kernel starts and fetches its weights before its inputs exist.

Before `await_inputs` a kernel may read only what no earlier kernel of the step writes, and may write nothing. A step's
first kernel is launched without PDL, so that all earlier work is complete for every kernel of the step.

Each kernel says when the next may start: at its own start, once it has its inputs, or at its end. Sooner is not always
faster, since the early programs crowd onto the first free SMs, and their loads queue in front of the running kernel's.
Prefetching the next layer's weights into L2 as well measured no faster on an H100. At 32 rows on an H200,
a GEMM that prefetched its own weights was slower, whenever it was allowed to start.
"""

from typing import Literal

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from qwen_gdn.kernels.launch import gpu_info

Release = Literal["start", "inputs", "end"]


def _has_pdl(like: Tensor) -> bool:
    return like.is_cuda and gpu_info(like.device).capability >= 90


def pdl_options(like: Tensor, release: Release, first: bool = False) -> dict[str, str | bool]:
    """The constants of a launch on the device of `like`."""
    able = _has_pdl(like)
    return {"RELEASE": release if able else "", "launch_pdl": able and not first}


@triton.jit
def enter(RELEASE: tl.constexpr):
    if RELEASE == "start":
        gdc_launch_dependents()


@triton.jit
def await_inputs(RELEASE: tl.constexpr):
    if RELEASE != "":
        gdc_wait()
    if RELEASE == "inputs":
        gdc_launch_dependents()
