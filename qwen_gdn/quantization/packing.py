"""Repacks a matrix from a checkpoint's layout into that of `Quantization`, and back without any loss."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_gdn.kernels.descriptors import Quantization, Weight
from qwen_gdn.quantization.layouts import DTYPES, Layout, activation_order, blocks_of
from qwen_gdn.quantization.rounding import pack_nibbles

# Its reciprocal is held, which may not give it back exactly. So it is kept as it was stored.
KEPT_PART = "weight_global_scale"
_ONES = 0x11111111  # the first version of GPTQ's format subtracts this from each word of zero points
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # the column that each nibble of a word holds
_AWQ_PLACES = [_AWQ_ORDER.index(column) for column in range(8)]


def read(layout: Layout, parts: Mapping[str, Tensor]) -> Weight:
    """The result's tensors may be strided views of `parts`."""
    rows = layout.shape[-2]
    scales, zero_points, factor = parts[layout.scale_part], None, None
    if layout.packing == "fp8":
        codes = parts["weight"].view(torch.uint8)
        scales = scales.to(layout.scale_dtype).reshape(blocks_of(layout.shape, layout.block))
    elif layout.packing == "nvfp4":
        codes = parts["weight_packed" if KEPT_PART in parts else "weight"].view(torch.int32)
        factor = 1 / parts[KEPT_PART].float() if KEPT_PART in parts else parts["weight_scale_2"].float()
        scales, factor = scales.view(torch.uint8), factor.reshape(1)
    elif layout.packing == "compressed-tensors":
        codes = parts["weight_packed"]
        if "weight_zero_point" in parts:
            zero_points = _nibbles(parts["weight_zero_point"].T).T[:rows]
    elif layout.packing == "awq":
        codes = pack_nibbles(_reordered(_nibbles(parts["qweight"]), _AWQ_PLACES).T)
        scales, zero_points = scales.T, _reordered(_nibbles(parts["qzeros"]), _AWQ_PLACES).T
    else:
        if "g_idx" in parts and is_reordered(layout, parts["g_idx"]):
            raise activation_order()
        codes, scales = parts["qweight"].T, scales.T
        zero_points = _nibbles(parts["qzeros"] + _ONES * (layout.packing == "gptq")).T[:rows]
    return Weight(codes, None, Quantization(layout.format, layout.block, scales, zero_points, factor))


def write(layout: Layout, weight: Weight) -> dict[str, Tensor]:
    """Each of the layout's parts but `KEPT_PART`, as a new tensor on the CPU."""
    assert weight.quantization is not None
    codes, (_, _, scales, zero_points, factor) = weight.data, weight.quantization
    if zero_points is None and layout.parts.keys() & {"qzeros", "weight_zero_point"}:
        zero_points = torch.full_like(scales, 8, dtype=torch.uint8)
    if layout.packing == "fp8":
        parts = {"weight": codes.view(torch.float8_e4m3fn)}
    elif layout.packing == "nvfp4":
        assert factor is not None
        parts = dict.fromkeys(("weight", "weight_packed"), codes.view(torch.uint8)) | {"weight_scale_2": factor}
        scales = scales.view(torch.float8_e4m3fn)
    elif layout.packing == "compressed-tensors":
        parts = {"weight_packed": codes, "weight_shape": torch.tensor(layout.shape)}
        if zero_points is not None:
            parts["weight_zero_point"] = _words(zero_points.T).T
    else:
        assert zero_points is not None
        scales = scales.T
        if layout.packing == "awq":
            nibbles = {"qweight": _nibbles(codes), "qzeros": zero_points}
            parts = {name: pack_nibbles(_reordered(values.T, _AWQ_ORDER)) for name, values in nibbles.items()}
        else:
            zeros = _words(zero_points.T) - _ONES * (layout.packing == "gptq")
            parts = {"qweight": codes.T, "qzeros": zeros, "g_idx": _groups(layout.shape[-1], layout)}
    parts[layout.scale_part] = scales
    return {
        name: torch.empty(shape, dtype=DTYPES[dtype]).copy_(parts[name].reshape(shape))
        for name, (dtype, shape) in layout.parts.items()
        if name != KEPT_PART
    }


def is_reordered(layout: Layout, g_idx: Tensor) -> bool:
    """Whether GPTQ's group of each column differs from that of consecutive groups."""
    return not g_idx.long().equal(_groups(layout.shape[-1], layout).to(g_idx.device))


def _nibbles(words: Tensor) -> Tensor:
    """int32 [..., n] to uint8 [..., 8 n], low nibble first."""
    pairs = words.flatten().contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).view(*words.shape[:-1], -1)


def _words(nibbles: Tensor) -> Tensor:
    return pack_nibbles(F.pad(nibbles, (0, -nibbles.shape[-1] % 8)))


def _reordered(nibbles: Tensor, order: list[int]) -> Tensor:
    return nibbles.unflatten(-1, (-1, 8))[..., order].flatten(-2)


def _groups(columns: int, layout: Layout) -> Tensor:
    return torch.arange(columns) // layout.block[1]
