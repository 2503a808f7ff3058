"""Turns stock modules into ours by changing their class, which leaves parameters, hooks and names as they are."""

from typing import Any, TypeVar

from torch import nn

from qwen_gdn.compat.mixin import Mixin
from qwen_gdn.kernels.spec import CONV_WIDTH

_Class = TypeVar("_Class", bound=type)

OURS: dict[type, type] = {}  # by the stock class that each replaces
_FASTER: dict[type, type] = {}  # likewise, where the stock class would be right too


def replaces_stock(cls: _Class) -> _Class:
    """Register `cls` in place of its last base."""
    OURS[cls.__bases__[-1]] = cls
    return cls


def speeds_up(cls: _Class) -> _Class:
    """Register `cls` in place of its last base, whose subclasses and wrapped forwards may stay."""
    _FASTER[cls.__bases__[-1]] = cls
    return cls


class Upstream(Mixin):
    """Makes Transformers treat a subclass of one of its models as it treats that model."""

    @classmethod
    def is_custom_code(cls) -> bool:
        return False  # custom code gets no renaming of checkpoint tensors

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing: a registered class has its source files copied into every checkpoint."""

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        # Transformers answers this by searching the source file of the class.
        stock: Any = next(base for base in cls.__mro__ if base.__module__.startswith("transformers.models."))
        return stock._can_set_experts_implementation()


def check_config(config: Any) -> None:
    """Refuse a text config whose layers the mixer would not compute."""
    if "linear_attention" not in config.layer_types:
        raise ValueError("The config's layer_types has no Gated DeltaNet layer. Use the stock Transformers class.")
    if config.linear_conv_kernel_dim != CONV_WIDTH or config.hidden_act not in ("silu", "swish"):
        raise ValueError(
            f"qwen_gdn needs linear_conv_kernel_dim={CONV_WIDTH} and hidden_act='silu', but the config has "
            f"{config.linear_conv_kernel_dim} and {config.hidden_act!r}. Use the stock Transformers class."
        )


def swap_modules(model: nn.Module) -> None:
    """Give every module of `model` that we have a class for that class."""
    for module in model.modules():
        ours: Any = OURS.get(type(module)) or _FASTER.get(type(module))
        if ours is None:
            continue
        module.__class__ = ours
        if ours in _FASTER.values() or hasattr(module, "lm_head"):  # a trainer's wrapper of this forward stays
            if getattr(vars(module).get("_old_forward"), "__func__", None) is ours.__bases__[-1].forward:
                module._old_forward = ours.forward.__get__(module)
            continue
        # A forward bound to the instance would keep the stock code running. Accelerate's calls `_old_forward`.
        if "_old_forward" in vars(module):
            module._old_forward = ours.forward.__get__(module)
        else:
            vars(module).pop("forward", None)
