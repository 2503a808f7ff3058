"""The gate and up projections of an MLP as one GEMM, with SwiGLU in its epilogue. It needs Hopper's TMA.

Two programs share an SM, so that the epilogue of one overlaps the matmuls of the other. Tiles of 128 x 128 with one
program an SM were slower at 8,192 tokens, whether or not Triton flattened the loops.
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


@triton.jit(do_not_specialize=["tiles"])
def _swiglu_gemm(x, gate, up, out, tiles, BLOCKS: tl.constexpr, K: tl.constexpr):
    BM: tl.constexpr = out.block_shape[0]
    BN: tl.constexpr = out.block_shape[1]
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0)):
        row, output = tile // BLOCKS * BM, tile % BLOCKS * BN
        gates, values = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
        for start in range(0, K, x.block_shape[1]):
            inputs = x.load([row, start])
            gates = tl.dot(inputs, gate.load([output, start]).T, gates)
            values = tl.dot(inputs, up.load([output, start]).T, values)
        # Separate GEMMs round these too, so a model gives nearly the same logits in inference as in training.
        g, v = gates.to(out.dtype).to(tl.float32), values.to(out.dtype).to(tl.float32)
        out.store([row, output], (v * sigmoid(g) * g).to(out.dtype))


def swiglu_gemm(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    """silu(x gate^T) x up^T. The three are contiguous matrices whose rows start at multiples of 16 bytes."""
    out = torch.empty((len(x), len(gate)), dtype=x.dtype, device=x.device)
    blocks = cdiv(len(gate), _OUTPUTS)
    tiles = cdiv(len(x), _ROWS) * blocks
    describe = TensorDescriptor.from_tensor
    launch(
        _swiglu_gemm, min(tiles, 2 * gpu_info(x.device).processors),
        describe(x, [_ROWS, _DEPTH]), describe(gate, [_OUTPUTS, _DEPTH]), describe(up, [_OUTPUTS, _DEPTH]),
        describe(out, [_ROWS, _OUTPUTS]), tiles, BLOCKS=blocks, K=x.shape[1], num_warps=4, num_stages=3,
    )  # fmt: skip
    return out
