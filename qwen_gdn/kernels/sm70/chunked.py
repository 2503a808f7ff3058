"""Launches the chunked kernels of the gated delta rule. `cuda/chunks.cuh` describes their buffers."""

from typing import NamedTuple

import torch
from torch import Tensor

from qwen_gdn.kernels.sm70.operands import CHUNK, Fields, Operands, dense_fp32, floats
from qwen_gdn.kernels.sm70.runtime import launch
from qwen_gdn.kernels.sm70.support import HEAD_SIZE

_FACTORS = 4
_RECORD = 2 * HEAD_SIZE + 3 * CHUNK
_BLOCKS_PER_HEAD = 2


def _new_operands(ops: Operands, *shape: int) -> Tensor:
    """An unwritten buffer for each chunk and value head, in the dtype that the matmuls take."""
    dtype = torch.float16 if ops.like.dtype == torch.float16 else torch.float32
    return ops.like.new_empty((ops.sequences.slots, ops.value_heads, *shape), dtype=dtype)


def _prepare(ops: Operands) -> tuple[Tensor, Tensor]:
    """(factors, squares). The backward pass runs this again, so that neither has to be saved."""
    factors = ops.new_fp32(ops.sequences.slots, ops.value_heads, _FACTORS, CHUNK)
    squares = _new_operands(ops, 2 * CHUNK, CHUNK)
    blocks = ops.sequences.slots * ops.key_heads
    launch("prepare", ops.like, blocks, 128, *ops.layout, *ops.q, *ops.k, *ops.gates, factors, squares)
    return factors, squares


def _find_peaks(ops: Operands, rows: Fields, scale: float, state: Tensor | None) -> Tensor | None:
    """The largest magnitudes, from which the fp16 kernels choose their scale factors. Other dtypes need none."""
    if ops.like.dtype != torch.float16:
        return None
    peaks = ops.new_fp32(ops.sequences.total, ops.value_heads).zero_()
    launch("find_peaks", ops.like, ops.sequences.slots * ops.value_heads, 128, *ops.layout, *rows, scale, state, peaks)
    return peaks


def forward(ops: Operands, o: Tensor, initial: Tensor | None, final: bool) -> Tensor | None:
    """Fills `o`, which is contiguous and in fp32 or the op's dtype. Returns the final state if it is wanted."""
    initial, state = dense_fp32(initial), ops.new_state() if final else None
    peaks = _find_peaks(ops, floats(*ops.v), 1.0, initial)
    launch(
        "scan", ops.like, ops.sequences.total * ops.value_heads * _BLOCKS_PER_HEAD, 128,
        *ops.layout, *ops.q, *ops.k, *_prepare(ops), *ops.v, initial, peaks, ops.scale, *ops.values(o), state,
    )  # fmt: skip
    return state


class Gradients(NamedTuple):
    """What `backward` fills. The first three are [B, T, ...] rows in fp32 or the op's dtype; the gates' are dense."""

    q: Tensor
    k: Tensor
    v: Tensor
    decay: Tensor
    write: Tensor
    parameters: Tensor | None  # for raw gates, zeros [slots, 2, Hv]: each chunk's partial dA_log and d dt_bias


def backward(
    ops: Operands, do: Tensor, initial: Tensor | None, dfinal: Tensor | None, grads: Gradients
) -> Tensor | None:
    """Fills `grads`, given a dense fp32 `do`. Returns the gradient of the initial state, if there is one."""
    start, dfinal = dense_fp32(initial), dense_fp32(dfinal)
    dinitial = None if initial is None else ops.new_state()
    peaks, dpeaks = _find_peaks(ops, floats(*ops.v), 1.0, start), _find_peaks(ops, ops.values(do), ops.scale, dfinal)
    (factors, squares), records = _prepare(ops), _new_operands(ops, _RECORD, HEAD_SIZE)
    dq, dk, dv = (floats(grad, grad.stride(1)) for grad in (grads.q, grads.k, grads.v))
    launch(
        "scan_backward", ops.like, 2 * ops.sequences.total * ops.value_heads * _BLOCKS_PER_HEAD, 128,
        *ops.layout, *ops.q, *ops.k, factors, squares, *ops.v, start, peaks, do, dfinal, dpeaks, ops.scale,
        records, *dv, dinitial,
    )  # fmt: skip
    launch(
        "chunk_grads", ops.like, ops.sequences.slots * ops.key_heads, 256,
        *ops.layout, *ops.q, *ops.k, *ops.gates, factors, records, peaks, dpeaks, *dq, *dk,
        *floats(grads.decay), *floats(grads.write), grads.parameters,
    )  # fmt: skip
    return None if initial is None or dinitial is None else dinitial.to(initial.dtype)
