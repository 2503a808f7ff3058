"""The gate and up projections of an MLP as one GEMM, with SwiGLU in its epilogue. It needs Hopper's TMA.

One tensor map spans both weights, so that a tile of each makes one operand. Two programs share an SM, so that the
epilogue of one overlaps the matmuls of the other. Tiles of 128 x 128 with one program an SM were no faster.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from qwen_gdn.kernels.launch import gpu_info
from qwen_gdn.kernels.triton.maths import sigmoid
from qwen_gdn.kernels.triton.runtime import cdiv, launch

_ROWS, _OUTPUTS, _DEPTH = 128, 64, 64  # of a tile


@triton.jit(do_not_specialize=["tiles", "gate_is_first"])
def _swiglu_gemm(x, weights, out, tiles, gate_is_first, BLOCKS: tl.constexpr, K: tl.constexpr):
    BM: tl.constexpr = out.block_shape[0]
    BN: tl.constexpr = out.block_shape[1]
    BK: tl.constexpr = x.block_shape[1]
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row, output = tile // BLOCKS * BM, tile % BLOCKS * BN
        sums = tl.zeros((BM, 2 * BN), tl.float32)
        for start in range(0, K, BK):
            sums = tl.dot(x.load([row, start]), weights.load([0, output, start]).reshape(2 * BN, BK).T, sums)
        # Separate GEMMs round these too, so a model gives nearly the same logits in inference as in training.
        first, second = sums.to(out.dtype).to(tl.float32).reshape(BM, 2, BN).permute(0, 2, 1).split()
        gates = tl.where(gate_is_first != 0, first, second)
        out.store([row, output], (first * second * sigmoid(gates)).to(out.dtype))


def swiglu_gemm(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    """silu(x gate^T) x up^T. The three are contiguous matrices whose rows start at multiples of 16 bytes."""
    out = torch.empty((len(x), len(gate)), dtype=x.dtype, device=x.device)
    blocks, distance = cdiv(len(gate), _OUTPUTS), (up.data_ptr() - gate.data_ptr()) // x.itemsize
    tiles, describe = cdiv(len(x), _ROWS) * blocks, TensorDescriptor.from_tensor
    weights = TensorDescriptor(
        gate if distance > 0 else up, [2, *gate.shape], [abs(distance), x.shape[1], 1], [2, _OUTPUTS, _DEPTH]
    )
    launch(
        _swiglu_gemm, min(tiles, 2 * gpu_info(x.device).processors),
        describe(x, [_ROWS, _DEPTH]), weights, describe(out, [_ROWS, _OUTPUTS]), tiles, int(distance > 0),
        BLOCKS=blocks, K=x.shape[1], num_warps=4, num_stages=3,
    )  # fmt: skip
    return out
