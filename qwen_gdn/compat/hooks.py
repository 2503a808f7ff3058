"""Whether anything else has a stake in a module's call: a fused step stands in only for calls that nobody watches."""

import torch
from torch import nn
from torch.nn.modules import module as _every_module

# Their hooks move weights or note outputs, and take tensors of any shape.
SHARDING = ("torch.distributed.fsdp",)
_INDIFFERENT = (*SHARDING, "transformers.utils.output_capturing")


def is_eager() -> bool:
    """Whether no compiler, tracer or function transform follows the call. Those need PyTorch's own ops."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def is_bare(module: nn.Module) -> bool:
    """Whether calling `module` would do nothing but run the forward of its class."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or _every_module._global_forward_hooks
        or _every_module._global_forward_pre_hooks
        or _every_module._global_backward_hooks
        or _every_module._global_backward_pre_hooks
    )


def is_watched(module: nn.Module, depth: int = 0, known: tuple[str, ...] = _INDIFFERENT) -> bool:
    """Whether `module`, or one up to `depth` levels inside it, has a wrapper, or a hook from outside `known`."""
    if module._backward_hooks or module._backward_pre_hooks:
        return True
    if "forward" in module.__dict__ and "_hf_hook" not in module.__dict__:  # Accelerate's wrapper only moves tensors
        return True
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        if hooks and not all((getattr(hook, "__module__", None) or "").startswith(known) for hook in hooks.values()):
            return True
    return depth > 0 and any(
        child is not None and is_watched(child, depth - 1, known) for child in module._modules.values()
    )
