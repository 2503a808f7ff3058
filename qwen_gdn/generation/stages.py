"""Divides a model into stages: runs of consecutive layers on one device. Each stage decodes under its own graph."""

import itertools
from typing import NamedTuple

import torch
from torch import nn

from qwen_gdn.layers.types import TextBackbone


class Stage(NamedTuple):
    """The final norm belongs to the last stage, which has no layers if that norm is alone on its device."""

    device: torch.device
    layers: range
    is_last: bool


def devices_of(module: nn.Module) -> set[torch.device]:
    return {parameter.device for parameter in module.parameters()}


def find_stages(backbone: TextBackbone) -> list[Stage]:
    """For a model whose every layer is whole on one device."""
    count, stages, start = backbone.config.num_hidden_layers, [], 0
    devices = [devices_of(module).pop() for module in (*backbone.layers[:count], backbone.norm)]
    for device, run in itertools.groupby(devices):
        stop = start + len(list(run))
        stages.append(Stage(device, range(start, min(stop, count)), stop > count))
        start = stop
    return stages
