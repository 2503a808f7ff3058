"""Lets a kernel start, and fetch its weights, while the one before it still runs (SM90 and later).

Before `await_inputs` a kernel may read only what no earlier kernel of the step writes, and may write nothing. A step's
first kernel does not overlap, so that all earlier work is complete for every kernel of the step.

Each kernel says when the next may start. Sooner is not always faster: the early programs crowd onto the first free SMs,
and their loads queue in front of the running kernel's.
"""

from typing import Any, Literal

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from qwen_gdn.kernels.launch import card

Release = Literal["start", "inputs", "end"]


def _can_overlap(like: Tensor) -> bool:
    return like.is_cuda and card(like.device).capability >= 90


def overlap_options(like: Tensor, release: Release, first: bool = False) -> dict[str, Any]:
    """The constants of a launch on the device of `like`."""
    able = _can_overlap(like)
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
