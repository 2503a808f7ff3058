"""Recognizes how a checkpoint stores one quantized matrix, from the names, dtypes and shapes of its tensors.

The config's list of skipped modules is never read. Of the config, only what the tensors cannot say is used.
"""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

import torch

from qwen_gdn.kernels.descriptors import Format
from qwen_gdn.quantization.formats import OTHER_LIBRARY, Settings, stored_layout, weight_schemes
from qwen_gdn.quantization.rounding import FP8_BLOCK, INT4_GROUP

Packing = Literal["fp8", "gptq", "gptq_v2", "awq", "compressed-tensors", "nvfp4"]

DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I32": torch.int32,
    "I64": torch.int64,
    "U8": torch.uint8,
}
FLOATS = ("BF16", "F16", "F32")
# Activations and the KV cache stay in 16 bits, so these are only kept for a save.
ACTIVATION_PARTS = ("input_scale", "input_global_scale", "input_zero_point", "activation_scale", "k_scale", "v_scale")


class Header(NamedTuple):
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]


class Layout(NamedTuple):
    """One matrix of a checkpoint, or a stack of experts that is stored as one tensor."""

    packing: Packing
    shape: tuple[int, ...]  # of the weights
    block: tuple[int, int]
    parts: dict[str, Header]  # its tensors, by the last word of their names

    @property
    def format(self) -> Format:
        return self.packing if self.packing == "fp8" or self.packing == "nvfp4" else "int4"

    @property
    def scale_part(self) -> str:
        return next(part for part in ("weight_scale_inv", "weight_scale", "scales") if part in self.parts)

    @property
    def scale_dtype(self) -> torch.dtype:
        """In memory."""
        stored = self.parts[self.scale_part].dtype
        return torch.uint8 if self.format == "nvfp4" else DTYPES[stored if stored in FLOATS else "F32"]


class LayoutError(Exception):
    """The message goes on from the matrix's name."""


def is_quantized(parts: Mapping[str, Header]) -> bool:
    """Whether a module has any tensor of a quantized weight."""
    if "weight" in parts and parts["weight"].dtype not in (*FLOATS, "F64"):
        return True
    return any(part.startswith("weight_") or part in ("qweight", "qzeros", "scales", "g_idx") for part in parts)


def recognize(parts: Mapping[str, Header], shape: tuple[int, ...], settings: Settings) -> Layout:
    """The layout of weights of `shape`. It leaves out those of `parts` that do not belong to the weight."""
    if "weight_g_idx" in parts:
        raise activation_order()
    if parts.keys() & {"qweight", "qzeros", "scales", "g_idx"}:
        layout = _gptq_or_awq(parts, shape, settings)
    elif (codes := parts.get("weight_packed") or parts.get("weight")) is None:
        raise LayoutError(f"has {min(parts)} but no weight. Copy or download the checkpoint again.")
    elif codes.dtype == "F8_E4M3":
        layout = _fp8(parts, shape, settings)
    elif codes.dtype == "U8":
        layout = _nvfp4(parts, shape)
    elif "weight_packed" in parts:
        layout = _compressed_tensors(parts, shape, settings)
    elif codes.dtype in FLOATS:
        scale = min(part for part in parts if part.startswith("weight_"))
        raise LayoutError(
            f"has {scale}, but its weight is in {codes.dtype} and so is not quantized. Save the checkpoint compressed, "
            f"or use the 16-bit original."
        )
    else:
        raise LayoutError(f"is stored in {codes.dtype}, which qwen_gdn does not run. {OTHER_LIBRARY}")
    if unknown := parts.keys() - layout.parts.keys() - {"bias", *ACTIVATION_PARTS}:
        raise LayoutError(f"has {min(unknown)}, which qwen_gdn would not apply. {OTHER_LIBRARY}")
    return layout


def rounded_layout(format: Format, shape: tuple[int, ...], dtype: str) -> Layout:
    """How a matrix of `dtype` is saved once `quantize` has rounded it."""
    rows, columns = shape
    if format == "fp8":
        block = min(FP8_BLOCK, rows), min(FP8_BLOCK, columns)
        scales = Header("F32", blocks_of(shape, block))
        return Layout("fp8", shape, block, {"weight": Header("F8_E4M3", shape), "weight_scale_inv": scales})
    if columns % INT4_GROUP:
        raise LayoutError(f"has {columns} inputs, which do not divide into groups of {INT4_GROUP}. Use 'fp8'.")
    parts = {
        "weight_packed": Header("I32", (rows, columns // 8)),
        "weight_scale": Header(dtype, (rows, columns // INT4_GROUP)),
        "weight_shape": Header("I64", (2,)),
    }
    return Layout("compressed-tensors", shape, (1, INT4_GROUP), parts)


def blocks_of(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    """The shape of the scales."""
    return *shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1])


def activation_order() -> LayoutError:
    return LayoutError(f"is quantized in activation order (desc_act), which qwen_gdn does not run. {OTHER_LIBRARY}")


def _fp8(parts: Mapping[str, Header], shape: tuple[int, ...], settings: Settings) -> Layout:
    name = "weight_scale" if "weight_scale" in parts else "weight_scale_inv"
    taken = _take(parts, weight=(("F8_E4M3",), shape), **{name: ((*FLOATS, "F8_E8M0"), None)})
    found, (rows, columns) = taken[name].shape, shape[-2:]
    if len(found) < len(shape) or math.prod(found) == math.prod(shape[:-2]):
        found = *shape[:-2], math.prod(found) // math.prod(shape[:-2]), 1  # one scale, or one for each row
    blocks = _declared_blocks(settings)
    if not settings.get("weight_block_size"):
        blocks += [(rows, columns), (1, columns)]
    for height, width in blocks:
        if blocks_of(shape, (height, width)) == found:
            return Layout("fp8", shape, (min(height, rows), min(width, columns)), taken)
    raise _misfit(name, taken[name].shape, blocks_of(shape, blocks[0]))


def _declared_blocks(settings: Settings) -> list[tuple[int, int]]:
    """Where the last block is cut short, the scales' shape does not tell the block's size."""
    sizes = [settings.get("weight_block_size")]
    for scheme in weight_schemes(settings):
        sizes += [scheme.get("block_structure"), [1, scheme.get("group_size")]]
    pairs = [size for size in sizes if isinstance(size, (list, tuple)) and len(size) == 2]
    blocks = [(size[0], size[1]) for size in pairs if all(isinstance(n, int) and n > 0 for n in size)]
    return blocks or [(FP8_BLOCK, FP8_BLOCK)]


def _gptq_or_awq(parts: Mapping[str, Header], shape: tuple[int, ...], settings: Settings) -> Layout:
    method, (rows, columns) = settings.get("quant_method"), shape
    if method not in ("gptq", "awq"):
        raise LayoutError(
            f"has the tensors of GPTQ or AWQ, but the config's quant_method is {method!r}. Check that the config "
            f"belongs to these weights."
        )
    _check_bits(parts.get("qweight"), shape)
    group = _group_size(parts, "scales", 0, columns)
    taken = _take(
        parts,
        qweight=(("I32",), (columns // 8, rows) if method == "gptq" else (columns, rows // 8)),
        scales=(FLOATS, (columns // group, rows)),
        qzeros=(("I32",), (columns // group, -(-rows // 8))),
    )
    if method == "awq":
        return Layout("awq", shape, (1, group), taken)
    if "g_idx" in parts:
        taken |= _take(parts, g_idx=(("I32", "I64"), (columns,)))
    elif settings.get("desc_act") and not settings.get("static_groups"):
        raise activation_order()
    return Layout("gptq_v2" if stored_layout(settings) == "gptq_v2" else "gptq", shape, (1, group), taken)


def _compressed_tensors(parts: Mapping[str, Header], shape: tuple[int, ...], settings: Settings) -> Layout:
    rows, columns = shape
    schemes = [scheme for scheme in weight_schemes(settings) if scheme.get("type") == "int"]
    # "weight" and "static" order the columns only while quantizing. The others need a weight_g_idx, and it has none.
    if schemes and all(scheme.get("actorder") in (True, "group", "dynamic") for scheme in schemes):
        raise activation_order()
    _check_bits(parts["weight_packed"], shape)
    group = _group_size(parts, "weight_scale", -1, columns)
    taken = _take(
        parts, weight_packed=(("I32",), (rows, columns // 8)), weight_scale=(FLOATS, (rows, columns // group))
    )
    if "weight_shape" in parts:
        taken |= _take(parts, weight_shape=(("I32", "I64"), (2,)))
    symmetric = {bool(scheme.get("symmetric", True)) for scheme in schemes}
    if "weight_zero_point" in parts or symmetric == {False}:
        taken |= _take(parts, weight_zero_point=(("I32",), (-(-rows // 8), columns // group)))
    return Layout("compressed-tensors", shape, (1, group), taken)


def _nvfp4(parts: Mapping[str, Header], shape: tuple[int, ...]) -> Layout:
    rows, columns = shape
    codes, factor = (
        ("weight_packed", "weight_global_scale") if "weight_packed" in parts else ("weight", "weight_scale_2")
    )
    if columns % 16 or parts.get("weight_scale", Header("F8_E4M3", ())).dtype != "F8_E4M3":
        raise LayoutError(f"is in a 4-bit format that is not NVFP4, which qwen_gdn does not run. {OTHER_LIBRARY}")
    wanted = {codes: (("U8",), (rows, columns // 2)), "weight_scale": (("F8_E4M3",), (rows, columns // 16))}
    taken = _take(parts, **wanted, **{factor: (FLOATS, None)})
    if math.prod(taken[factor].shape) != 1:
        raise _misfit(factor, taken[factor].shape, ())
    return Layout("nvfp4", shape, (1, 16), taken)


def _take(parts: Mapping[str, Header], **wanted: tuple[tuple[str, ...], tuple[int, ...] | None]) -> dict[str, Header]:
    """The parts that `wanted` names, which must have one of its dtypes and, unless that is None, its shape."""
    for name, (dtypes, shape) in wanted.items():
        if name not in parts:
            raise LayoutError(f"is quantized, but lacks its {name}. Copy or download the checkpoint again.")
        if parts[name].dtype not in dtypes:
            raise LayoutError(f"has its {name} in {parts[name].dtype}, not in {' or '.join(dtypes)}. {OTHER_LIBRARY}")
        if shape is not None and parts[name].shape != shape:
            raise _misfit(name, parts[name].shape, shape)
    return {name: parts[name] for name in wanted}


def _check_bits(codes: Header | None, shape: tuple[int, ...]) -> None:
    bits = 32 * math.prod(codes.shape) / math.prod(shape) if codes and codes.dtype == "I32" else 4
    if bits in (2, 3, 5, 6, 8):
        raise LayoutError(f"has {bits:g} bits for each weight, and of integers qwen_gdn runs only 4. {OTHER_LIBRARY}")


def _group_size(parts: Mapping[str, Header], name: str, axis: int, columns: int) -> int:
    shape = _take(parts, **{name: (FLOATS, None)})[name].shape
    if len(shape) != 2 or not shape[axis] or columns % (16 * shape[axis]):
        raise LayoutError(
            f"has {name} of shape {shape}, which does not divide its {columns} inputs into equal groups of a multiple "
            f"of 16. Check that the config belongs to these weights."
        )
    return columns // shape[axis]


def _misfit(name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> LayoutError:
    return LayoutError(
        f"has {name} of shape {found}, but the config calls for {wanted}. Check that it belongs to these weights."
    )
