"""The one test of whether a module may be bypassed: whether anyone has hooked or wrapped its call."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from qwen_gdn.compat.torch import assume_constant_result

# The kinds of hooks and wrappers whose effect we know. Each caller names those that do not matter to it.
Kind = Literal[
    "backward",  # backward hooks
    "placement",  # Accelerate's hook, where it only moves the inputs to the module's device
    "offload",  # Accelerate's hook, where it also brings the weights
    "autocast",  # the wrapper that Accelerate leaves on a model that it prepared for mixed precision
    "trl",  # the wrapper by which TRL's trainers add their fused head, which acts only in a call that asks for it
    "stock",  # the stock forward behind ours, left by a wrapper from before `patch` or by Accelerate's `unwrap_model`
    "fsdp",  # FSDP's hooks, which gather and free the weights
    "deepspeed",  # those of ZeRO-3, likewise
    "idle",  # Transformers' hooks, which act only in a call that wants inner outputs or gradients
]

_HOOK_KINDS: dict[str, Kind] = {
    "torch.distributed.fsdp": "fsdp",
    "deepspeed.": "deepspeed",
    "transformers.utils.output_capturing": "idle",
}
_OWN_LIBRARIES = ("torch.", "transformers.", "kernels.", "qwen_gdn.")  # Transformers decorates with `kernels`


def interception(module: nn.Module, ignoring: tuple[Kind, ...] = (), depth: int = 0) -> str | None:
    """Why a call of `module`, or of one up to `depth` levels inside it, does more than its class's forward, or None."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return "a global module hook is registered"
    if "backward" not in ignoring:
        if torch_module._global_backward_hooks or torch_module._global_backward_pre_hooks:
            return "a global backward hook is registered"
        if module._backward_hooks or module._backward_pre_hooks:
            return f"a {type(module).__name__} has a backward hook"
    if module._forward_hooks or module._forward_pre_hooks:
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
            if hook_kind(hook) not in ignoring:
                return f"a {type(module).__name__} has a hook"
    if "forward" in module.__dict__:
        for kind, _ in _wrappers(module):
            if kind not in ignoring:
                return f"the forward of a {type(module).__name__} is wrapped or replaced"
    if depth > 0:
        for child in module._modules.values():
            if child is not None and (reason := interception(child, ignoring, depth - 1)):
                return reason
    return None


def is_bare(module: nn.Module) -> bool:
    """Whether calling `module` would do nothing but run the forward of its class."""
    return interception(module) is None


def hook_kind(hook: Callable[..., object]) -> Kind | None:
    """None for a hook whose effect we do not know."""
    if getattr(hook, "__name__", None) == "make_inputs_require_grads":
        return "idle"
    home = getattr(hook, "__module__", None) or ""
    for prefix, kind in _HOOK_KINDS.items():
        if home.startswith(prefix):
            return kind
    return None


def parameter_of(module: nn.Module, name: str) -> torch.Tensor | None:
    """`getattr(module, name)`, without the microsecond that it takes to reach `Module.__getattr__`."""
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name)


def is_replica(module: nn.Module) -> bool:
    """Whether `module` is one of the copies that `DataParallel` makes for a step."""
    return vars(module).get("_is_replica", False)


def is_fsdp_managed(module: nn.Module) -> bool:
    """Whether FSDP, applied to `module` or to one above it, brings and frees its weights."""
    return vars(module).get("_is_fsdp_managed_module", False)


def compiled_calls(attributes: list[dict[str, object]]) -> list[object]:
    """What `Module.compile` has left in the `vars` of some modules."""
    return [own["_compiled_call_impl"] for own in attributes if "_compiled_call_impl" in own]


def hook_tables(modules: list[nn.Module], backward: bool = False) -> list[dict[int, Callable[..., object]]]:
    """The live dictionaries that hold the global forward hooks and those of `modules`, and the `backward` ones too."""
    tables = [torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks]
    if backward:
        tables += [torch_module._global_backward_hooks, torch_module._global_backward_pre_hooks]
        tables += [table for module in modules for table in (module._backward_hooks, module._backward_pre_hooks)]
    return tables + [table for module in modules for table in (module._forward_hooks, module._forward_pre_hooks)]


def member_tables(modules: list[nn.Module]) -> list[dict[str, nn.Module | None] | dict[str, torch.Tensor | None]]:
    """The live dictionaries that hold the children, parameters and buffers of `modules`."""
    return [table for module in modules for table in (module._modules, module._parameters, module._buffers)]  # type: ignore[misc]


@assume_constant_result
def defining_module(function: object) -> str:
    """The module whose source holds a function's code. Unlike `__module__`, `functools.wraps` does not copy it."""
    return getattr(function, "__globals__", {}).get("__name__", "")


@assume_constant_result
def is_library_code(function: object) -> bool:
    """Whether a function, and each that it wraps, comes from torch, Transformers or this package."""
    while function is not None:
        if isinstance(function, functools.partial):
            function = function.func
        elif defining_module(function).startswith(_OWN_LIBRARIES):
            function = getattr(function, "__wrapped__", None)
        else:
            return False
    return True


def has_known_wrappers(module: nn.Module) -> bool:
    """Whether we know what each wrapper around the forward of `module` does."""
    return all(kind is not None for kind, _ in _wrappers(module))


def wrapper_autocast(module: nn.Module, device_type: str) -> torch.dtype | None:
    """The dtype of the autocast that Accelerate's wrapper enters around the forward of `module`, if it enters one."""
    for kind, wrapper in _wrappers(module):
        if kind == "autocast" and defining_module(wrapper) == "torch.amp.autocast_mode":
            autocast = _closure(wrapper)["autocast_instance"]
            if autocast.device == device_type and autocast._enabled:
                return autocast.fast_dtype
    return None


def _wrappers(module: nn.Module) -> Iterator[tuple[Kind | None, Callable[..., object]]]:
    """What stands between a call and the forward of the class, outermost first. It ends at an unknown wrapper."""
    own = type(module).forward
    forward = module.__dict__.get("forward", own)
    while getattr(forward, "__self__", module) is module:
        forward = getattr(forward, "__func__", forward)
        if forward is own:
            return
        if isinstance(forward, functools.partial) and defining_module(forward.func) == "accelerate.hooks":
            hook = module.__dict__["_hf_hook"]
            if type(hook).__name__ != "AlignDevicesHook":
                break
            yield ("offload" if hook.offload else "placement"), forward
            forward = module.__dict__["_old_forward"]
        elif _is_autocast_wrapper(forward):
            yield "autocast", forward
            forward = forward.__wrapped__
        elif defining_module(forward) == "trl.trainer.utils" and "original_forward" in _closure(forward):
            yield "trl", forward
            forward = _closure(forward)["original_forward"]
        elif is_library_code(forward) and inspect.unwrap(forward) is inspect.unwrap(own):
            yield "stock", forward
            return
        else:
            break
    yield None, forward


def _closure(function: Callable[..., object]) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def _is_autocast_wrapper(function: object) -> bool:
    homes = ("accelerate.utils.operations", "torch.amp.autocast_mode")
    return (defining_module(function) or type(function).__module__) in homes and hasattr(function, "__wrapped__")
