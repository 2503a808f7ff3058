"""Launches the kernels of `cuda/quantized.cu`."""

import math

import torch
from torch import Tensor

from qwen_gdn.kernels.descriptors import Quantization, Weight
from qwen_gdn.kernels.sm70.operands import Fields, dense, floats
from qwen_gdn.kernels.sm70.runtime import cdiv, launch

_WARPS = 2
_WARP_OUTPUTS = 4
_PIECE = 16  # the codes of a row that a lane of the GEMV loads at a time
_ENCODINGS = {"fp8": 0, "fp8 bytes": 1, "int4": 2, "nvfp4": 3}


def _weights(codes: Tensor, quantization: Quantization) -> Fields:
    """`Weights`."""
    format, (height, width), scales, zero_points, global_scales = quantization
    outputs, inputs = codes.shape[-2], Weight(codes, None, quantization).inputs
    is_ragged = inputs % _PIECE != 0 or (width % _PIECE != 0 and width < inputs)
    row_blocks, column_blocks = scales.shape[-2:]
    scale_rows = (scales, column_blocks, 0) if format == "nvfp4" else floats(scales, column_blocks)
    global_rows = 0 if global_scales is None else outputs // global_scales.shape[-1]
    return (
        _ENCODINGS["fp8 bytes" if is_ragged else format], dense(codes), math.prod(codes.shape[:-1]), outputs, inputs,
        height, width, row_blocks, *scale_rows, zero_points, global_scales, global_rows,
    )  # fmt: skip


def dequantize(codes: Tensor, quantization: Quantization, dtype: torch.dtype) -> Tensor:
    """Takes the arguments of `dequantize` in `spec`."""
    out = codes.new_empty((*codes.shape[:-1], Weight(codes, None, quantization).inputs), dtype=dtype)
    blocks = cdiv(math.prod(codes.shape[:-1]), _WARPS)
    launch("dequantize", out, blocks, 32 * _WARPS, *_weights(codes, quantization), out)
    return out


def quantized_linear(x: Tensor, codes: Tensor, quantization: Quantization) -> Tensor:
    """Takes the arguments of `quantized_linear` in `spec`."""
    rows, outputs = x.shape[0], codes.shape[0]
    kernel, tiles = ("gemv", 1) if rows == 1 else ("gemv_4_rows", cdiv(rows, 4))
    y, blocks = x.new_empty((rows, outputs)), tiles * cdiv(outputs, _WARPS * _WARP_OUTPUTS)
    launch(kernel, x, blocks, 32 * _WARPS, *_weights(codes, quantization), dense(x), rows, y)
    return y
