"""Reads a planned weight matrix by matrix, and joins the matrices of routed experts into one stack or parts them."""

import math
from collections.abc import Callable, Iterator
from types import EllipsisType
from typing import Protocol

import torch
from torch import Tensor

from qwen_gdn.kernels.descriptors import Format, Quantization, Weight
from qwen_gdn.quantization import packing
from qwen_gdn.quantization.layouts import LayoutError, blocks_of
from qwen_gdn.quantization.plan import Planned, Source
from qwen_gdn.quantization.rounding import quantize


class LazyTensor(Protocol):
    """A tensor, or a slice of a safetensors file."""

    def __getitem__(self, index: int | EllipsisType, /) -> Tensor: ...


def read_matrices(
    planned: Planned, source: Source, rounds: Format | None, tensor: Callable[[str], LazyTensor], device: torch.device
) -> Iterator[Weight]:
    """Each matrix of `planned` on `device`, in the order of `Planned.matrices`."""
    for name, matrix in zip(planned.matrices(source.module), _stored(planned, source, tensor), strict=True):
        parts = {part: values.to(device) for part, values in matrix.items()}
        try:
            weight = packing.read(planned.layout, parts) if rounds is None else quantize(parts["weight"], rounds)
            _check_finite(weight)
        except LayoutError as error:
            raise ValueError(f"{name} of the checkpoint {error}") from None
        yield weight


def _stored(planned: Planned, source: Source, tensor: Callable[[str], LazyTensor]) -> Iterator[dict[str, Tensor]]:
    if planned.is_split and source.matrices[0].get("weight", "").endswith(planned.name):
        stack = tensor(source.matrices[0]["weight"])
        for number in range(planned.shape[0]):
            yield from ({"weight": rows} for rows in stack[number].split(planned.layout.shape[0]))
        return
    for parts in source.matrices:
        yield {part: tensor(name)[...] for part, name in parts.items() if part in ("weight", *planned.layout.parts)}


def _check_finite(weight: Weight) -> None:
    assert weight.quantization is not None
    format, _, scales, _, factor = weight.quantization
    e4m3 = {"fp8": weight.data, "nvfp4": scales}.get(format)  # the kernels would read its NaN as a number
    floats = scales if factor is None else factor
    if not floats.isfinite().all() or (e4m3 is not None and (e4m3 & 127).max() == 127):
        raise LayoutError("holds NaN or infinity. Copy or download the checkpoint again.")


def empty(planned: Planned, device: torch.device) -> Weight:
    """The tensors of a planned weight."""
    layout, shape = planned.layout, planned.shape
    height, width = layout.block
    pieces = shape[-2] // layout.shape[-2]
    # No block may hold rows of both the gate and the up projection.
    block = math.gcd(height, layout.shape[-2]) if pieces > 1 else height, width
    if layout.format == "fp8":
        codes = torch.empty(shape, dtype=torch.uint8, device=device)
    else:
        codes = torch.empty((*shape[:-1], shape[-1] // 8), dtype=torch.int32, device=device)
    scales = codes.new_empty(blocks_of(shape, block), dtype=layout.scale_dtype)
    is_asymmetric = layout.parts.keys() & {"qzeros", "weight_zero_point"}
    zero_points = torch.empty_like(scales, dtype=torch.uint8) if is_asymmetric else None
    factors = codes.new_empty((*shape[:-2], pieces), dtype=torch.float32) if layout.format == "nvfp4" else None
    return Weight(codes, None, Quantization(layout.format, block, scales, zero_points, factors))


def join(planned: Planned, matrices: Iterator[Weight], device: torch.device) -> Weight:
    """Zero points that are all 8, as those of symmetric GPTQ, are dropped so that no kernel has to read them."""
    whole = empty(planned, device)
    assert whole.quantization is not None
    repeats = planned.layout.block[0] // whole.quantization.block[0]
    for places, matrix in zip(_pieces(planned, whole), matrices, strict=True):
        codes, scales, *others = _tensors(matrix)
        assert scales is not None and places[1] is not None
        scales = scales.repeat_interleave(repeats, -2)[..., : places[1].shape[-2], :] if repeats > 1 else scales
        for place, values in zip(places, (codes, scales, *others), strict=True):
            if place is not None and values is not None:
                place.copy_(values)
    zero_points = whole.quantization.zero_points
    if zero_points is not None and (zero_points == 8).all():
        return whole._replace(quantization=whole.quantization._replace(zero_points=None))
    return whole


def part(planned: Planned, whole: Weight) -> Iterator[Weight]:
    """The matrices that `join` was given, as views."""
    assert whole.quantization is not None
    layout = planned.layout
    for codes, scales, zero_points, factor in _pieces(planned, whole):
        assert codes is not None and scales is not None
        scales = scales[..., :: layout.block[0] // whole.quantization.block[0], :]
        yield Weight(codes, None, Quantization(layout.format, layout.block, scales, zero_points, factor))


def _tensors(weight: Weight) -> list[Tensor | None]:
    assert weight.quantization is not None
    return [weight.data, *weight.quantization[2:]]


def _pieces(planned: Planned, whole: Weight) -> Iterator[list[Tensor | None]]:
    """Views of the codes, scales, zero points and global scale of each matrix."""
    if not planned.is_split:
        yield _tensors(whole)
        return
    count = planned.shape[0] * planned.shape[1] // planned.layout.shape[0]
    split = [None if x is None else x.flatten(0, 1).unflatten(0, (count, -1)) for x in _tensors(whole)]
    yield from ([None if x is None else x[number] for x in split] for number in range(count))
