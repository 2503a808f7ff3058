"""The forward and backward passes of the gated delta rule, which the plain op and the mixer share."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qwen_gdn import env
from qwen_gdn.kernels.tilelang import formats
from qwen_gdn.kernels.tilelang.formats import CHUNK, HEAD_SIZE
from qwen_gdn.kernels.tilelang.runtime import launch, tiles
from qwen_gdn.kernels.tilelang.schedule import divide, schedule
from qwen_gdn.kernels.tilelang.sums import group_reduce_into
from qwen_gdn.kernels.triton.gated_norm import GatedNorm
from qwen_gdn.kernels.triton.operands import Operands
from qwen_gdn.kernels.triton.runtime import is_tracing

_CUTOFF = -16 * math.log2(math.e)  # what has decayed by exp(-16) is below fp32's rounding


class Saved(NamedTuple):
    """The schedule, and for each split and head: the state there, M, and whether M was needed.

    Inference leaves those of the splits inside the last range unwritten.
    """

    records: Tensor
    table: Tensor
    splits: Tensor
    order: Tensor
    split_states: Tensor
    links: Tensor
    linked: Tensor


def decay_cutoff() -> float:
    """The log decay, in base 2, beyond which a state is not propagated across a split."""
    return -math.inf if env.flag(env.EXACT, False) else _CUTOFF


def _arguments(ops: Operands, saved: Saved, cutoff: float) -> dict[str, Any]:
    heads = ops.layout["HV"]
    shared = {"heads": heads, "group": heads // ops.layout["HK"], "cutoff": cutoff}
    shared["ranges"], shared["segments"], _ = divide(ops)
    return shared | saved._asdict() | {"q": tiles(ops.q), "k": tiles(ops.k), "values": tiles(ops.v)}


def _given(state: Tensor | None) -> dict[str, Any]:
    return {"given": 0, "has_given": 0} if state is None else {"given": state.float().contiguous(), "has_given": 1}


def _compute_split_states(ops: Operands, arguments: dict[str, Any], reverse: bool, training: bool = True) -> None:
    """Fills `split_states`. Only the backward pass needs the links inside the last range."""
    if is_tracing():  # the count of splits may be symbolic
        return
    (_, segments, splits), heads = divide(ops), ops.layout["HV"]
    needed = splits if training else splits - (segments - 1)
    name, blocks = ("summary_backward", needed * heads) if reverse else ("summary", 2 * needed * heads)
    launch(name, ops.v, blocks, summaries=needed, **arguments)
    # The chain leaves out the splits inside the range that its pass reaches last.
    if (steps := splits - segments) > 0:
        start = (segments - 1) * reverse
        launch("chain", ops.v, 4 * heads, start=start, steps=steps, reverse=int(reverse), **arguments)


def forward(
    ops: Operands, initial: Tensor | None, final: bool, cutoff: float, training: bool, o: Tensor | None,
    norm: GatedNorm | None = None, y: Tensor | None = None,
) -> tuple[Tensor, Saved]:  # fmt: skip
    """Fills `o` and the gated norm's result `y`, where they are given. Returns the final state or an absent tensor.

    The last of the two gets zeros in its padding rows.
    """
    (ranges, _, splits), heads = divide(ops), ops.layout["HV"]
    planned, weight = schedule(ops, norm and norm.weight, o if y is None else y)
    # Flat and never empty, or torch.compile would tell the lengths that have splits from those that have none.
    pairs = splits * heads
    saved = Saved(
        *planned,
        split_states=ops.v.new_empty(pairs * HEAD_SIZE**2 + 2, dtype=torch.float32),
        links=ops.v.new_empty(pairs * 2 * HEAD_SIZE**2 + 2),
        linked=ops.v.new_empty(pairs + 2, dtype=torch.int32),
    )
    state = ops.new_state(final)
    arguments = _arguments(ops, saved, cutoff) | _given(initial)
    _compute_split_states(ops, arguments, False, training)
    if o is not None:
        arguments |= {"result": tiles(o), "wants_result": 1}
    if norm is not None:
        z = tiles(norm.z)
        arguments |= {"gated": 1, "z": z, "z_rows": z.tensor, "z_stride": z.shape[2], "weight": weight, "y": y}
        arguments |= {"eps": norm.eps, "silu": int(norm.gate == "silu")}
    launch("scan", ops.v, ranges * heads, last=state, wants_last=int(final), **arguments)
    return state, saved


def backward(
    ops: Operands, saved: Saved, do: Tensor, initial: Tensor | None, dfinal: Tensor | None, cutoff: float,
    dq: Tensor, dk: Tensor, dv: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Fills `dq`, `dk` and `dv`. Returns the gates' partial sums, and the initial state's gradient if any."""
    slots, heads, key_heads = ops.slots, ops.layout["HV"], ops.layout["HK"]
    blocks, dout, dvalues = divide(ops).ranges * heads, tiles(do), tiles(dv)
    arguments: dict[str, Any] = _arguments(ops, saved, cutoff) | {
        "states": do.new_empty((slots, heads, HEAD_SIZE, HEAD_SIZE)),
        "systems": do.new_empty((slots, heads, CHUNK, CHUNK), dtype=torch.float16),
        "progress": do.new_empty(blocks, dtype=torch.int32),
    }
    launch("replay", ops.v, blocks, result=dvalues, **arguments, **_given(initial))

    arguments |= {"values": dout, "split_states": torch.empty_like(saved.split_states), **_given(dfinal)}
    _compute_split_states(ops, arguments, True)
    sums = do.new_empty((slots, heads, formats.PARTS, formats.SUMS, CHUNK), dtype=torch.float32)
    dinitial = ops.new_state(initial is not None)
    cluster = 1 if heads // key_heads % 2 else 2  # two heads of a group sum their dq and dk as they go
    summed = heads // cluster == key_heads
    terms = [total if summed else do.new_empty((*do.shape[:2], heads // cluster, HEAD_SIZE)) for total in (dq, dk)]
    launch(
        "backward", ops.v, blocks, cluster, paired=cluster - 1, dout=dout, dvalues=dvalues, sums=sums,
        dq=tiles(terms[0]), dk=tiles(terms[1]), last=dinitial, wants_last=int(initial is not None), **arguments,
    )  # fmt: skip
    if not summed:
        for parts, total in zip(terms, (dq, dk), strict=True):
            group_reduce_into(parts, key_heads, total)
    return sums, dinitial if initial is None else dinitial.to(initial.dtype)
