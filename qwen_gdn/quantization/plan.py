"""Matches a checkpoint's tensors with the weights of a model that are, or are to be, quantized. Reads no values."""

import collections
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from torch import nn

from qwen_gdn.kernels.descriptors import Format
from qwen_gdn.layers.moe import Experts
from qwen_gdn.quantization.formats import OTHER_LIBRARY, Settings
from qwen_gdn.quantization.layouts import FLOATS, Header, Layout, LayoutError, is_quantized, recognize, rounded_layout

_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_STACKED_PART = re.compile(r"(.*\.experts\.(?:gate_up|down)_proj)(_\w+)?")
# The small projections of a Gated DeltaNet layer set its decay and beta, and gain nothing from fewer bits.
_ROUNDED = re.compile(r"layers\.\d+\.(self_attn|linear_attn|mlp)\.(?!in_proj_(a|b|ba)$|shared_expert_gate$)")

Parts = dict[str, str]  # the names of a matrix's tensors in the checkpoint, by their last word


class Planned(NamedTuple):
    """One weight of the model. That of routed experts has a matrix for each expert's gate, up or down projection."""

    module: str
    name: str  # weight, gate_up_proj or down_proj
    shape: tuple[int, ...]
    layout: Layout  # of each matrix

    @property
    def is_split(self) -> bool:
        """Whether it is stored, or will be saved, expert by expert."""
        return len(self.layout.shape) < len(self.shape)

    def matrices(self, module: str) -> list[str]:
        """What a checkpoint calls each matrix, if it calls the module `module`."""
        if self.is_split:
            return [f"{module}.{number}.{part}" for number in range(self.shape[0]) for part in _STACKS[self.name]]
        return [module if self.name == "weight" else f"{module}.{self.name}"]

    def tensor_name(self, matrix: str, part: str) -> str:
        is_stack = len(self.layout.shape) == 3
        return matrix + part.removeprefix("weight") if is_stack else f"{matrix}.{part}"


class Source(NamedTuple):
    """Where a planned weight is in the checkpoint."""

    module: str  # as the checkpoint calls it
    matrices: list[Parts]  # one for a stack that is stored whole, even if the plan splits it


class Plan(NamedTuple):
    weights: list[Planned]
    sources: list[Source]
    rounds: Format | None  # the format to which the sources' 16-bit weights are rounded

    @property
    def rounded(self) -> set[str]:
        """The names of those weights in the checkpoint."""
        return {parts["weight"] for source in self.sources for parts in source.matrices} if self.rounds else set()


def plan_quantized(
    model: nn.Module, headers: Mapping[str, Header], settings: Settings, is_spare: Callable[[str], bool], source: object
) -> Plan:
    """For a quantized checkpoint. `is_spare` says whether a tensor is one that the model is right not to take."""
    stored, plan = by_matrix(headers), Plan([], [], None)
    coded = {matrix for matrix, parts in stored.items() if is_quantized(_headers(parts, headers))}
    for path, name, shape, module in _weights(model, stored):
        matrices, each = _matrices(module, name, shape, stored)
        if coded.isdisjoint(matrices):
            continue
        layouts = []
        for matrix in matrices:
            try:
                if matrix not in coded:
                    raise LayoutError(_UNEQUAL if matrix in stored else "is missing. Copy or download it again.")
                parts = _headers(stored[matrix], headers)
                if len(each) == 3 and parts.get("weight", Header("", ())).dtype != "F8_E4M3":
                    raise LayoutError(f"is a stack of experts, which is read only as FP8 codes. {OTHER_LIBRARY}")
                layouts.append(recognize(parts, each, settings))
                if layouts[-1] != layouts[0]:
                    raise LayoutError(_UNEQUAL)
            except LayoutError as error:
                raise ValueError(f"{matrix} of {source} {error}") from None
        plan.weights.append(Planned(path, name, shape, layouts[0]))
        plan.sources.append(Source(module, [stored[matrix] for matrix in matrices]))
        coded.difference_update(matrices)
    if unplaced := [matrix for matrix in coded if not is_spare(min(stored[matrix].values()))]:
        raise ValueError(
            f"{min(unplaced)} of {source} is quantized, but is neither a linear layer nor a routed expert of the model "
            f"that the config describes. {OTHER_LIBRARY}"
        )
    return plan


_UNEQUAL = f"is not quantized like the other experts of its layer, and qwen_gdn needs them alike. {OTHER_LIBRARY}"


def plan_rounded(model: nn.Module, headers: Mapping[str, Header], format: Format, source: object) -> Plan:
    """For a 16-bit checkpoint: the large projections of the language model, and the routed experts."""
    stored, plan = by_matrix(headers), Plan([], [], format)
    for path, name, shape, module in _weights(model, stored):
        if not _ROUNDED.search(path):
            continue
        matrices, each = _matrices(module, name, shape, stored)
        for matrix in matrices:
            found = headers.get(stored.get(matrix, {}).get("weight", ""))
            if found is None or found.dtype not in FLOATS or found.shape != each:
                raise ValueError(
                    f"{matrix} of {source} is {'missing' if found is None else f'{found.dtype} {found.shape}'}, but "
                    f"the config calls for 16 or 32 bits and {each}. Check that the config belongs to these weights."
                )
        each = shape if name == "weight" else (shape[1] // len(_STACKS[name]), shape[2])
        try:
            layout = rounded_layout(format, each, headers[stored[matrices[0]]["weight"]].dtype)
        except LayoutError as error:
            raise ValueError(f"{matrices[0]} of {source} {error}") from None
        plan.weights.append(Planned(path, name, shape, layout))
        plan.sources.append(Source(module, [stored[matrix] for matrix in matrices]))
    return plan


def by_matrix(names: Iterable[str]) -> dict[str, Parts]:
    """Groups a checkpoint's tensors by their module, or by their stack of experts."""
    matrices = collections.defaultdict[str, Parts](dict)
    for name in names:
        if stacked := _STACKED_PART.fullmatch(name):
            matrices[stacked[1]][f"weight{stacked[2] or ''}"] = name
        else:
            matrix, _, part = name.rpartition(".")
            matrices[matrix][part] = name
    return dict(matrices)


def _headers(parts: Parts, headers: Mapping[str, Header]) -> dict[str, Header]:
    return {part: headers[name] for part, name in parts.items()}


def _weights(model: nn.Module, stored: Mapping[str, Parts]) -> Iterator[tuple[str, str, tuple[int, ...], str]]:
    """The module, name and shape of each weight that can be quantized, and the checkpoint's name for the module."""
    bodies = ("model.language_model.", "language_model.", "model.", "")
    body = next((body for body in bodies if any(name.startswith(f"{body}layers.") for name in stored)), "model.")
    tower = "visual." if any(name.startswith("visual.") for name in stored) else "model.visual."
    for path, module in model.named_modules():
        names = ("weight",) if type(module) is nn.Linear else _STACKS if isinstance(module, Experts) else ()
        if path.startswith("model.visual."):
            spelt = tower + path.removeprefix("model.visual.")
        else:
            spelt = re.sub(r"^model\.(language_model\.)?", body, path)
        yield from ((path, name, tuple(module.get_parameter(name).shape), spelt) for name in names)


def _matrices(
    module: str, name: str, shape: tuple[int, ...], stored: Mapping[str, Parts]
) -> tuple[list[str], tuple[int, ...]]:
    """The matrices in which the checkpoint should store a weight, and the shape of each."""
    if name == "weight" or f"{module}.{name}" in stored:
        return [module if name == "weight" else f"{module}.{name}"], shape
    parts = _STACKS[name]
    matrices = [f"{module}.{number}.{part}" for number in range(shape[0]) for part in parts]
    return matrices, (shape[1] // len(parts), shape[2])
