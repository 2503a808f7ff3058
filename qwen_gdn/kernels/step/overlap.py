"""Lets a kernel start, and fetch its weights, while the one before it still runs (SM90 and later).

Before `await_inputs` a kernel may read only what no earlier kernel of the step writes, and may write nothing. A step's
first kernel does not overlap, so that all earlier work is complete for every kernel of the step.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from qwen_gdn.kernels.launch import card

MODE = {}


def _can_overlap(like: Tensor) -> bool:
    return like.is_cuda and card(like.device).capability >= 90


def overlap_options(like: Tensor, kind: str, first: bool = False) -> dict[str, int]:
    """The constants of a launch on the device of `like`."""
    able = _can_overlap(like)
    trigger, early = MODE.get(kind, MODE.get("all", (1, 1)))
    return {"OVERLAP": trigger * able, "launch_pdl": bool(early) and able and not first}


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
def prefetch(pointer, count):
    """Starts `count` elements on their way into L2. Both ends must lie on 16 bytes."""
    tl.inline_asm_elementwise(
        """{
        .reg .pred p;
        mov.u32 $0, %tid.x;
        setp.eq.u32 p, $0, 0;
        setp.gt.and.s32 p, $2, 0, p;
        @p cp.async.bulk.prefetch.L2.global [$1], $2;
        }""",
        "=&r,l,r", [pointer.to(tl.int64), count * (pointer.dtype.element_ty.primitive_bitwidth // 8)], tl.int32,
        is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def prefetch_share(pointer, count):
    """This program's part of `prefetch`."""
    share = tl.cdiv(count, tl.num_programs(0) * 64) * 64
    start = tl.program_id(0) * share
    prefetch(pointer + start, tl.minimum(share, count - start))
