"""Writes an int4 checkpoint of any size in an instant: its weights are zeros, which a sparse file does not store."""

import json
import math
import struct
from collections.abc import Iterator
from pathlib import Path

import torch

from harness.quantized import Config, Matrix, empty_model, matrices

_NAMES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.int32: "I32", torch.int64: "I64"}
_STORED_APART = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def _stored(matrix: Matrix) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The name and shape of each matrix in a checkpoint, which stores every expert apart."""
    if matrix.name == "weight":
        yield matrix.path, matrix.shape
        return
    (experts, rows, columns), parts = matrix.shape, _STORED_APART[matrix.name]
    yield from ((f"{matrix.path}.{n}.{part}", (rows // len(parts), columns)) for n in range(experts) for part in parts)


def write_int4_checkpoint(config: Config, dtype: torch.dtype, folder: Path) -> None:
    """In the layout of compressed-tensors, as a model with `QuantizationConfig("int4")` is saved."""
    from qwen_gdn.quantization.config import saved_settings
    from qwen_gdn.quantization.rounding import INT4_GROUP

    model = empty_model(config, False, dtype)
    packed = {name: shape for matrix in matrices(model) for name, shape in _stored(matrix)}
    plain = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    for path, name, _ in matrices(model):
        del plain[f"{path}.{name}"]

    # The shapes come first, since they alone are not zeros.
    tensors: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {f"{x}.weight_shape": (torch.int64, (2,)) for x in packed}
    tensors |= {f"{x}.weight_packed": (torch.int32, (rows, columns // 8)) for x, (rows, columns) in packed.items()}
    tensors |= {f"{x}.weight_scale": (dtype, (rows, columns // INT4_GROUP)) for x, (rows, columns) in packed.items()}
    tensors |= {name: (dtype, shape) for name, shape in plain.items()}
    header, size = dict[str, object](__metadata__={"format": "pt"}), 0
    for name, (kind, shape) in tensors.items():
        start, size = size, size + kind.itemsize * math.prod(shape)
        header[name] = {"dtype": _NAMES[kind], "shape": shape, "data_offsets": (start, size)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text + b"".join(struct.pack("<2q", *x) for x in packed.values()))
        file.truncate(8 + len(text) + size)

    unquantized = [name.rpartition(".")[0] for name, shape in plain.items() if len(shape) > 1]
    settings = model.config.to_dict() | {"quantization_config": saved_settings("int4", unquantized)}
    (folder / "config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")
