"""Matches a checkpoint's `mtp.*` tensors with the parameters of an `MTPHead`, and copies the values either way."""

from collections.abc import Collection, Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from qwen_gdn.checkpoint.files import missing_tensors
from qwen_gdn.checkpoint.quantizer import adopt
from qwen_gdn.layers.mtp import MTPHead
from qwen_gdn.quantization import stacks
from qwen_gdn.quantization.formats import Settings
from qwen_gdn.quantization.layouts import FLOATS, Header
from qwen_gdn.quantization.plan import Plan, plan_quantized
from qwen_gdn.quantization.spare import header_of

_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def head_names(names: Iterable[str]) -> dict[str, str]:
    """Those of `names` that belong to the head, by their released names, which start with `mtp.`."""
    return {f"mtp.{f'.{name}'.partition('.mtp.')[2]}": name for name in names if ".mtp." in f".{name}"}


def check_head(head: MTPHead, headers: Mapping[str, Header], settings: Settings, source: object) -> Plan:
    """Refuse a checkpoint whose tensors do not fill `head` exactly. Returns the plan of the quantized ones."""
    headers = {name: headers[stored] for name, stored in head_names(headers).items()}
    if not headers:
        raise ValueError(
            f"{source} has no MTP head: its safetensors weights list no mtp.* tensor. Stock Transformers leaves "
            f"those out when it saves a model. Use a checkpoint that has them, or go without the head."
        )
    plan = plan_quantized(nn.ModuleDict({"mtp": head}), headers, settings, lambda name: False, source)
    coded = {f"{weight.module}.{weight.name}" for weight in plan.weights}
    wanted = {name: tuple(part.shape) for name, part in _stored_parts(head, headers, coded)}
    if missing := wanted.keys() - headers.keys():
        raise missing_tensors(f"{source} has only part of an MTP head: it", missing)
    for name, shape in wanted.items():
        if headers[name].shape != shape or headers[name].dtype not in (*FLOATS, "F64"):
            raise ValueError(
                f"{name} of {source} is {headers[name].dtype} {headers[name].shape}, but the config calls for 16 or "
                f"32 bits and {shape}. Check that this MTP head belongs to this model."
            )
    read = wanted.keys() | {name for origin in plan.sources for parts in origin.matrices for name in parts.values()}
    # A quantized checkpoint may also hold the scales of activations and of the KV cache, which are not used.
    if unplaced := sorted(name for name in headers.keys() - read if name.endswith((".weight", ".bias"))):
        raise ValueError(
            f"{source} has {unplaced[0]}, for which there is no place in an MTP head of one layer that shares the "
            f"model's embedding and lm_head. Use a checkpoint with such a head, or go without the head."
        )
    return plan


def fill_head(
    head: MTPHead, tensors: Mapping[str, Tensor], settings: Settings, device: torch.device, source: object
) -> None:
    """Give `head`, which is on the meta device, copies of its tensors. Quantized weights stay packed."""
    tensors = {name: tensors[stored] for name, stored in head_names(tensors).items()}
    plan = check_head(head, {name: header_of(tensor) for name, tensor in tensors.items()}, settings, source)
    owner = nn.ModuleDict({"mtp": head})
    for planned, origin in zip(plan.weights, plan.sources, strict=True):
        matrices = stacks.read_matrices(planned, origin, None, tensors.__getitem__, device)
        adopt(owner, planned, stacks.join(planned, matrices, device))
    packed = {name for name, parameter in owner.named_parameters() if not parameter.is_meta}
    for name, parameter in list(owner.named_parameters()):
        if name not in packed:
            module, _, own = name.rpartition(".")
            setattr(owner.get_submodule(module), own, nn.Parameter(torch.empty_like(parameter, device=device)))
    for name, part in _stored_parts(head, tensors, packed):
        part.copy_(tensors[name])


def with_head(tensors: Mapping[str, Tensor], head: MTPHead) -> dict[str, Tensor]:
    """`tensors` with the values of `head`, which is not quantized, under the names and in the dtypes that they had."""
    names, result = head_names(tensors), dict(tensors)
    for released, part in _stored_parts(head, names, ()):
        name = names.get(released, released)
        result[name] = part.to("cpu", tensors.get(name, part).dtype, copy=True)
    return result


def _stored_parts(head: MTPHead, stored: Collection[str], left_out: Collection[str]) -> Iterator[tuple[str, Tensor]]:
    """A view of a parameter for each tensor of a checkpoint. Experts are stored one by one, or else as a stack."""
    for name, parameter in head.named_parameters("mtp"):
        owner, _, own = name.rpartition(".")
        if name in left_out:
            continue
        if own not in _STACKS or name in stored:
            yield name, parameter.detach()
            continue
        for number, expert in enumerate(parameter.detach()):
            for part, matrix in zip(_STACKS[own], expert.chunk(len(_STACKS[own])), strict=True):
                yield f"{owner}.{number}.{part}.weight", matrix
