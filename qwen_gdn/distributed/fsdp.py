"""Lets FSDP2 shard a layer that has fp32 gate parameters among 16-bit weights.

FSDP2 wants one dtype for all that a group trains, and callers choose the groups. So the gates take the weights' dtype
as they are sharded, and the layer keeps their few fp32 values. The forward, like a save, uses the fp32 value wherever
training has not changed its rounded one.
"""

import functools
import sys
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from qwen_gdn.compat.mixin import Mixin


class Shardable(Mixin):
    """Goes in front of a Gated DeltaNet layer."""

    _gates_rounded = False

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name in ("A_log", "dt_bias"):  # FSDP2 assigns a module's shards after those of its children
            self.match_sharded_gates()

    def _gates(self) -> Iterator[tuple[str, nn.Module, str, nn.Parameter]]:
        """Each gate's path within the layer, its owner, its name there, and the parameter itself."""
        for path, owner in (("A_log", self), ("dt_bias", self), ("norm.weight", self._modules.get("norm"))):
            name = path.rpartition(".")[2]
            if owner is not None and (gate := owner._parameters.get(name)) is not None:
                yield path, owner, name, gate

    def keep_stored_gates(self, stored: dict[str, Tensor]) -> None:
        """Note the checkpoint's fp32 gates, by path. They serve if the layer is sharded before it has any values."""
        self.__dict__.setdefault("_fp32_gates", {}).update(stored)

    def match_sharded_gates(self) -> None:
        """Give each sharded gate the dtype of the weights."""
        weight = getattr(self._modules.get("conv1d"), "weight", None)
        unsharded = self.__dict__.setdefault("_unsharded_gates", {})
        for path, owner, name, gate in self._gates():
            if not _is_sharded(gate):
                if not getattr(self, "_is_fsdp_managed_module", False):  # FSDP2 frees the tensors that it gathers
                    unsharded[path] = gate
                continue
            whole = unsharded.pop(path, None)
            if weight is None or gate.dtype == weight.dtype or not (_trains_sharded(weight) and gate.requires_grad):
                continue
            if whole is not None and not (whole.is_meta or gate.is_meta):
                self.keep_stored_gates({path: whole.detach()})
            self._gates_rounded = True
            # FSDP2 adopts a replaced shard before its first forward, as it does after load_state_dict(assign=True).
            owner._parameters[name] = rounded = nn.Parameter(gate.detach().to(weight.dtype))
            vars(rounded).update(vars(gate))  # such as Transformers' mark that it is loaded
            if gate.is_meta:
                owner.register_state_dict_post_hook(functools.partial(_report_dtype, name, gate.dtype))

    def __call__(self, *args: object, **kwargs: object) -> object:
        if not self._gates_rounded:
            return super().__call__(*args, **kwargs)
        # A hook runs after FSDP2's own, which may gather these very gates. One that stayed would be taken for a
        # user's, and turn the removal of padding off.
        try:
            with self.register_forward_pre_hook(Shardable._show_fp32_gates):
                return super().__call__(*args, **kwargs)
        finally:
            for _, owner, name, _ in self._gates():
                vars(owner).pop(name, None)

    def _show_fp32_gates(self, args: tuple) -> None:
        """Put an attribute in front of each rounded parameter. Its gradient goes to that parameter unchanged."""
        stored = vars(self).get("_fp32_gates", {})
        for path, owner, name, gate in self._gates():
            if path in stored and gate.element_size() == 2 and not _is_sharded(gate):
                exact = stored[path] = stored[path].to(gate.device)
                lost = torch.where(exact.to(gate.dtype) == gate, exact - gate.detach().float(), 0)
                vars(owner)[name] = gate.float() + lost


def _report_dtype(
    name: str, dtype: torch.dtype, module: nn.Module, state: dict[str, Tensor], prefix: str, metadata: dict
) -> None:
    """An empty shard reports its former dtype: Accelerate sizes by that the buffer into which rank 0 sends values."""
    if state[prefix + name].is_meta:
        state[prefix + name] = state[prefix + name].to(dtype)


def _is_sharded(tensor: Tensor) -> bool:
    tensors = sys.modules.get("torch.distributed.tensor")  # not every build of torch has it
    return tensors is not None and isinstance(tensor, tensors.DTensor)


def _trains_sharded(parameter: Tensor) -> bool:
    return _is_sharded(parameter) and parameter.requires_grad
