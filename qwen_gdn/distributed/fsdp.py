"""Lets FSDP2 shard a layer that has fp32 gate parameters among 16-bit weights.

FSDP2 wants one dtype for all that a group trains, and callers choose the groups. So the gates take the weights' dtype
as they are sharded, which is how the stock model holds them. A save puts back the stored digits of unchanged values.
"""

import functools
import sys
from typing import Any

import torch
from torch import nn

from qwen_gdn.compat.mixin import Mixin


class Shardable(Mixin):
    """Goes in front of a Gated DeltaNet layer."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("A_log", "dt_bias"):  # FSDP2 assigns a module's shards after those of its children
            self.match_sharded_gates()

    def match_sharded_gates(self) -> None:
        weight = getattr(self._modules.get("conv1d"), "weight", None)
        if weight is None or not _trains_sharded(weight):
            return
        for owner, name in ((self, "A_log"), (self, "dt_bias"), (self.norm, "weight")):
            gate = owner._parameters[name]
            if gate.dtype != weight.dtype and _trains_sharded(gate):
                # FSDP2 adopts a replaced shard before its first forward, as it does after load_state_dict(assign=True).
                owner._parameters[name] = nn.Parameter(gate.detach().to(weight.dtype))
                vars(owner._parameters[name]).update(vars(gate))  # such as Transformers' mark that it is loaded
                if gate.is_meta:
                    owner.register_state_dict_post_hook(functools.partial(_announce, name, gate.dtype))


def _announce(name: str, dtype: torch.dtype, module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """An empty shard reports its former dtype: Accelerate sizes by that the buffer into which rank 0 sends values."""
    if state[prefix + name].is_meta:
        state[prefix + name] = state[prefix + name].to(dtype)


def _trains_sharded(parameter: nn.Parameter) -> bool:
    tensors = sys.modules.get("torch.distributed.tensor")  # not every build of torch has it
    return tensors is not None and isinstance(parameter, tensors.DTensor) and parameter.requires_grad
