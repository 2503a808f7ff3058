"""What a graph of some modules depends on, and whether a graph may stand in for them.

A graph reads the weights where they lie, so an optimizer step or `load_state_dict` needs no notice. All else that
could change a result is in the snapshot.
"""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from qwen_gdn.compat.peft import LORA_MODULE

_KNOWN = ("torch.nn.modules.", "transformers.activations", "transformers.models.qwen3_", "qwen_gdn.")
# Transformers leaves these in place for good. They act only on a call that wants inner outputs or gradients.
_IDLE_HOOKS = ("output_capturing_hook", "make_inputs_require_grads")
_ADAPTER_STATE = operator.attrgetter("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")
_TRAINING = operator.attrgetter("training")
_SHAPE = operator.attrgetter("shape")
_values = itertools.chain.from_iterable


class Snapshot:
    """Tells in a fraction of a millisecond whether anything in or under `roots` has changed."""

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        self.roots = list(roots)
        self.modules = [module for root in self.roots for module in root.modules()]
        self.attributes = [vars(module) for module in self.modules]
        self.tensors: list[Any] = [
            tensor for module in self.modules for tensor in (*module.parameters(False), *module.buffers(False))
        ]
        self.tables: list[Any] = [torch_modules._global_forward_hooks, torch_modules._global_forward_pre_hooks]
        for module in self.modules:
            self.tables += module._modules, module._parameters, module._buffers
            self.tables += module._forward_hooks, module._forward_pre_hooks
        self.adapters = [module for module in self.modules if _is_lora(module)]
        self.routers: list[Any] = [module for module in self.modules if _is_router(module)]
        self.mixtures = [module for module in self.modules if "experts" in module._modules]
        self.reading = self._read()

    def _read(self) -> list[Any]:
        return [
            list(map(id, _values(table.values() for table in self.tables if table))),
            [type(tensor) in (Tensor, nn.Parameter) and tensor.data_ptr() for tensor in self.tensors],
            list(map(_SHAPE, self.tensors)),
            list(map(type, self.modules)),
            list(map(_TRAINING, self.modules)),
            ["forward" in attributes for attributes in self.attributes],
            [tensor.dtype for tensor in self.tensors[:1]],
            repr(list(map(_ADAPTER_STATE, self.adapters))),
            list(map(routing_rule, self.routers)),
        ]

    def holds(self, roots: Iterable[nn.Module]) -> bool:
        return list(roots) == self.roots and self._read() == self.reading

    def obstacle(self) -> str | None:
        """Why no graph may stand in for these modules, or None."""
        if any(self.tables[:2]):
            return "a global module hook is registered"
        if len({tensor.device for tensor in self.tensors}) > 1 or any(tensor.is_meta for tensor in self.tensors):
            return "its weights are offloaded or lie on several devices"
        if any(type(tensor) not in (Tensor, nn.Parameter) or tensor.itemsize < 2 for tensor in self.tensors):
            return "its weights are quantized or sharded"
        return next(filter(None, map(module_obstacle, self.modules)), None)


def routing_rule(router: Any) -> tuple[int, bool]:
    """How many experts a token takes, and whether their shares are made to sum to 1."""
    return router.top_k, bool(getattr(router, "norm_topk_prob", True))


def _is_router(module: nn.Module) -> bool:
    return type(module).__module__.startswith(_KNOWN) and type(module).__name__.endswith("Router")


def _is_lora(module: nn.Module) -> bool:
    return type(module).__module__ == LORA_MODULE and type(module).__name__ in ("Linear", "Embedding")


def module_obstacle(module: Any) -> str | None:
    """Why a call of this one module may do more than a graph would replay, or None."""
    name, hooks = type(module).__name__, (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    if "forward" in vars(module):
        return f"Accelerate or another library has wrapped the forward of a {name}"
    if any(getattr(hook, "__name__", None) not in _IDLE_HOOKS for hook in hooks):
        return f"a {name} has a hook"
    if _is_lora(module):
        return "an adapter is a variant of LoRA" if getattr(module, "lora_variant", None) else None
    if not type(module).__module__.startswith(_KNOWN):
        return f"it holds a {type(module).__module__}.{name}"
    if module.training and (module.p if isinstance(module, nn.Dropout) else getattr(module, "attention_dropout", 0)):
        return "dropout is on; call model.eval()"
    if getattr(module, "rope_type", "default") not in ("default", "yarn", "linear", "llama3"):
        return f"its {module.rope_type!r} rotary frequencies depend on the length"
    return None


def is_plain_inference(device: torch.device) -> bool:
    """Whether no gradient, cast, compiler, mode or outer capture has a say in the call that is being made."""
    return not (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or torch.is_autocast_enabled(device.type)
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
    )
