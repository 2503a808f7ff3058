"""What a CUDA graph of some modules depends on, and whether a graph may stand in for them.

A graph reads the weights in place, so an optimizer step or `load_state_dict` needs no notice. All else that could
change a result is in the snapshot.
"""

import itertools
import operator
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from qwen_gdn.compat.bitsandbytes import is_4_bit_linear, scale_addresses
from qwen_gdn.compat.hooks import (
    Kind,
    compiled_calls,
    hook_kind,
    hook_tables,
    interception,
    is_library_code,
    member_tables,
)
from qwen_gdn.compat.peft import is_lora_layer, lora_state
from qwen_gdn.generation.fallback import Fallback
from qwen_gdn.layers.quantized import Quantized

# These change nothing in a call without gradients whose tensors are already on the module's device.
INERT_HOOKS: tuple[Kind, ...] = ("backward", "idle", "placement")
INERT_IN_TRAINING: tuple[Kind, ...] = ("idle", "placement")

_KNOWN_CLASSES = ("torch.nn.modules.", "transformers.activations", "transformers.models.qwen3_", "qwen_gdn.")
_FIXED_ROPE = ("default", "yarn", "linear", "llama3")
_SHAPE = operator.attrgetter("shape")
_VALUES = operator.methodcaller("values")
_chain = itertools.chain.from_iterable


class Snapshot:
    """Tells in a fraction of a millisecond whether anything in or under `roots` has changed.

    For the graphs of a `training` step, backward hooks matter and dropout is allowed.
    """

    def __init__(self, roots: Iterable[nn.Module], training: bool = False) -> None:
        self.roots, self._training = list(roots), training
        self.modules = [module for root in self.roots for module in root.modules()]
        self.tensors: list[Tensor] = [
            tensor for module in self.modules for tensor in (*module.parameters(False), *module.buffers(False))
        ]
        self._types = list(map(type, self.tensors))
        self._4_bit_layers = list(filter(is_4_bit_linear, self.modules))
        packed = [module for module in self.modules if isinstance(module, Quantized)] + self._4_bit_layers
        self._packed = {id(part) for module in packed for part in module.parameters(False)}
        self._plain = [x for x in self.tensors if type(x) in (Tensor, nn.Parameter) or id(x) in self._packed]
        self._attributes = [vars(module) for module in self.modules]
        self._members, self._hooks = member_tables(self.modules), hook_tables(self.modules, backward=training)
        self._classes = list(dict.fromkeys(type(module) for module in self.modules))
        self._adapters = [module for module in self.modules if is_lora_layer(module)]
        self._routers = [module for module in self.modules if "top_k" in vars(module)]
        self._dropouts = [module for module in self.modules if _dropout_rate(module) is not None]
        self.state = self._read()

    def _read(self) -> list[object]:
        """The prefill waits for this, so its loops are left to `map` where they can be."""
        # Enabling gradient checkpointing adds an idle hook each time, which TRL does at each step.
        hooks = _chain(map(_VALUES, filter(None, self._hooks)))
        return [
            self._member_ids(),
            [id(hook) for hook in hooks if hook_kind(hook) != "idle"],
            list(map(Tensor.data_ptr, self._plain)),
            list(map(scale_addresses, self._4_bit_layers)),
            list(map(_SHAPE, self.tensors)),
            [tensor.dtype for tensor in self.tensors[:1]],
            list(map(type, self.modules)),
            [kind.forward for kind in self._classes],
            [attributes["forward"] for attributes in self._attributes if "forward" in attributes],
            [module.training and _dropout_rate(module) for module in self._dropouts],
            repr(list(map(lora_state, self._adapters))),
            list(map(routing_rule, self._routers)),
            self._training and compiled_calls(self._attributes),
        ]

    def _member_ids(self) -> list[int]:
        return list(map(id, _chain(map(_VALUES, filter(None, self._members)))))

    @property
    def has_same_members(self) -> bool:
        """Whether no module, parameter or buffer has been replaced. This is a small part of `holds`."""
        return self._member_ids() == self.state[0]

    def holds(self, roots: Iterable[nn.Module]) -> bool:
        same_objects = list(roots) == self.roots and list(map(type, self.tensors)) == self._types
        return same_objects and self._read() == self.state

    def is_graphable(self, device: torch.device) -> bool:
        """Whether a graph on `device` may stand in for these modules."""
        return self.fallback() is None and all(tensor.device == device for tensor in self.tensors)

    def fallback(self) -> Fallback | None:
        """Why no graph may stand in for these modules, or None."""
        if any(tensor.is_meta for tensor in self.tensors):
            return Fallback("some weights are offloaded", "Give the model enough GPU memory")
        others = [tensor for tensor in self.tensors if id(tensor) not in self._packed]
        if any(type(tensor) not in (Tensor, nn.Parameter) or tensor.itemsize < 2 for tensor in others):
            return Fallback(
                "the weights are sharded, or quantized by another library",
                "Load them whole, in 16 or 32 bits or with qwen_gdn.QuantizationConfig",
            )
        return next(filter(None, (_module_fallback(module, self._training) for module in self.modules)), None)


def routing_rule(router: nn.Module) -> tuple[int, bool]:
    """How many experts a token takes, and whether their routing weights are made to sum to 1."""
    return vars(router)["top_k"], bool(getattr(router, "norm_topk_prob", True))


def _dropout_rate(module: nn.Module) -> float | None:
    return module.p if isinstance(module, nn.Dropout) else vars(module).get("attention_dropout")


def _module_fallback(module: nn.Module, training: bool) -> Fallback | None:
    """Why a call of this one module may do more than a graph would replay, or None."""
    kind, activity = type(module), "training" if training else "generating"
    if reason := interception(module, INERT_IN_TRAINING if training else INERT_HOOKS):
        return Fallback(reason, f"Remove the hook or wrapper while {activity}")
    if is_4_bit_linear(module):
        return None
    if is_lora_layer(module):
        if getattr(module, "lora_variant", None):
            return Fallback(
                "an adapter is a variant of LoRA, such as DoRA", "" if training else "Call merge_and_unload()"
            )
        if module.merged and module.disable_adapters:
            return Fallback("an adapter is both merged and disabled")
        return None
    if not kind.__module__.startswith(_KNOWN_CLASSES):
        return Fallback(f"the model holds a {kind.__module__}.{kind.__name__}", f"Merge or remove it before {activity}")
    if not is_library_code(kind.forward):
        return Fallback(f"the forward of the class {kind.__name__} is replaced", f"Restore it before {activity}")
    if module.training and _dropout_rate(module) and not training:
        return Fallback("dropout is on", "Call model.eval(), or set the dropout rates to 0")
    if getattr(module, "rope_type", "default") not in _FIXED_ROPE:
        return Fallback(f"the {module.rope_type!r} rotary frequencies depend on the length", "Use 'yarn' scaling")
    return None
