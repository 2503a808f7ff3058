"""Dequantizes the tensors that a model keeps only for a save, such as `mtp.*`. No module gives their shapes."""

from collections.abc import Mapping

import torch
from torch import Tensor

from qwen_gdn.layers.quantized import expand
from qwen_gdn.quantization import packing
from qwen_gdn.quantization.formats import Settings
from qwen_gdn.quantization.layouts import DTYPES, Header, LayoutError, is_quantized, recognize
from qwen_gdn.quantization.plan import by_matrix

_NAMES = {dtype: name for name, dtype in DTYPES.items()} | {torch.float64: "F64"}


def expand_spare(tensors: Mapping[str, Tensor], settings: Settings, dtype: torch.dtype) -> dict[str, Tensor]:
    """`tensors`, with the parts of each quantized matrix replaced by its weights."""
    result = dict(tensors)
    for matrix, names in by_matrix(tensors).items():
        parts = {part: tensors[name] for part, name in names.items()}
        headers = {part: header_of(x) for part, x in parts.items()}
        codes = next((part for part in ("weight", "weight_packed", "qweight") if part in parts), None)
        if codes is None or parts[codes].ndim < 2 or not is_quantized(headers):
            continue
        try:
            layout = recognize(headers, _shape(codes, parts[codes], settings), settings)
            weight = packing.read(layout, parts)
        except LayoutError as error:
            raise ValueError(f"{matrix}, which the model keeps for a save, {error}") from None
        for part in names.keys() - {"bias"}:
            del result[names[part]]
        result[names.get("weight", f"{matrix}.weight")] = expand(weight, dtype).contiguous()
    return result


def header_of(tensor: Tensor) -> Header:
    return Header(_NAMES.get(tensor.dtype, str(tensor.dtype)), tuple(tensor.shape))


def _shape(part: str, codes: Tensor, settings: Settings) -> tuple[int, ...]:
    *experts, rows, columns = codes.shape
    if part == "qweight":
        return (8 * columns, rows) if settings.get("quant_method") == "awq" else (columns, 8 * rows)
    return *experts, rows, columns * {torch.uint8: 2, torch.int32: 8}.get(codes.dtype, 1)
