"""Turns stock modules into ours by changing their class, which leaves parameters, hooks and names as they are."""

import functools
from collections.abc import Callable
from typing import NoReturn, TypeVar

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from qwen_gdn.compat.auto_classes import INLINED_METHODS, hooked_forward, set_hooked_forward
from qwen_gdn.compat.mixin import Mixin
from qwen_gdn.distributed.fsdp import Shardable
from qwen_gdn.modeling.stock import describe_callable, foreign_code, is_stock_method

_Class = TypeVar("_Class", bound=type[nn.Module])

OURS: dict[type[nn.Module], type[nn.Module]] = {}  # by the stock class that each replaces
REQUIRED: set[type[nn.Module]] = set()  # the stock classes that cannot stay: ours handle padding, packing and the cache
_REPLACEMENTS: dict[type[nn.Module], "_Replacement"] = {}


def speeds_up(cls: _Class) -> _Class:
    """Register `cls` in place of its last base. If another library changes that class, its code runs instead."""
    OURS[cls.__bases__[-1]] = cls
    _REPLACEMENTS[cls.__bases__[-1]] = _Replacement(cls)
    return cls


def replaces_stock(cls: _Class) -> _Class:
    """Register `cls` in place of its last base. If another library changes that class, the model is refused."""
    REQUIRED.add(cls.__bases__[-1])
    return speeds_up(cls)


def wraps_stock(cls: _Class) -> _Class:
    """Register `cls`, whose forward calls that of its last base, and so runs whatever that has become."""
    OURS[cls.__bases__[-1]] = cls
    REQUIRED.add(cls.__bases__[-1])
    return cls


class _Replacement:
    """One of our classes, and what the stock class behind it looked like when it was last checked."""

    def __init__(self, cls: type[nn.Module]) -> None:
        self.cls = cls
        self.stock: type[nn.Module] = cls.__bases__[-1]
        if issubclass(cls, PreTrainedModel) and self.stock not in REQUIRED:
            cls.forward = _following_stock(self.stock, cls.forward)
        self.own = vars(cls).get("forward")
        self.methods: dict[str, Callable | None] = {name: None for name in INLINED_METHODS if hasattr(self.stock, name)}
        self.replaced: str | None = None

    def update(self) -> None:
        self.methods = {name: getattr(self.stock, name) for name in self.methods}
        before = self.replaced
        self.replaced = next((name for name in self.methods if not is_stock_method(self.stock, name)), None)
        if self.replaced:
            forward = _refusing(self.stock, self.replaced) if self.stock in REQUIRED else self.stock.forward
            self.cls.forward = forward
        elif before and self.own:
            self.cls.forward = self.own
        elif before:
            del self.cls.forward


@torch.compiler.assume_constant_result  # so it runs once, as a call is traced
def follow_stock() -> None:
    """Give each of our classes the forward of its stock class, for as long as another library has changed that.

    Nothing reports such a change, so this runs whenever a model is built or called.
    """
    for replacement in _REPLACEMENTS.values():
        for name, method in replacement.methods.items():
            if getattr(replacement.stock, name) is not method:
                replacement.update()
                break


def _following_stock(stock: type[nn.Module], ours: Callable) -> Callable:
    """The forward of a model with a head. PEFT calls it directly, so `__call__` is no place for the check."""

    @functools.wraps(ours)
    def forward(self: nn.Module, *args: object, **kwargs: object) -> object:
        return (stock.forward if replaced_method(stock) else ours)(self, *args, **kwargs)

    return forward


def _refusing(stock: type[nn.Module], name: str) -> Callable:
    @functools.wraps(getattr(stock, name))
    def forward(*args: object, **kwargs: object) -> NoReturn:
        raise refusal(describe_replacement(stock, name))

    return forward


@torch.compiler.assume_constant_result
def replaced_method(stock: type[nn.Module]) -> str | None:
    """The name of a method of `stock` that another library has replaced and our class would not call, or None."""
    follow_stock()
    return _REPLACEMENTS[stock].replaced if stock in _REPLACEMENTS else None


def refusal(change: str) -> ValueError:
    """The error for a `change` to a module that padding, packing and the cache depend on."""
    return ValueError(
        f"{change}. qwen_gdn needs its own text model, attention and Gated DeltaNet forwards to handle padding, "
        f"packing and the cache. Undo that change, make it with a forward hook, or use the stock Transformers class."
    )


def describe_replacement(stock: type[nn.Module], name: str) -> str:
    method = getattr(stock, name)
    return f"{stock.__name__}.{name} was replaced by {describe_callable(foreign_code(method) or method)}"


class Upstream(Mixin):
    """Makes Transformers treat a subclass of one of its models as it treats that model."""

    @classmethod
    def is_custom_code(cls) -> bool:
        return False  # custom code gets no renaming of checkpoint tensors

    @classmethod
    def register_for_auto_class(cls, auto_class: str | type | None = None) -> None:
        """Do nothing: a registered class has its source files copied into every checkpoint."""

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        # Transformers answers this by searching the source file of the class.
        models = (base for base in cls.__mro__ if issubclass(base, PreTrainedModel))
        stock = next(base for base in models if base.__module__.startswith("transformers.models."))
        return stock._can_set_experts_implementation()


def check_config(config: PreTrainedConfig) -> None:
    """Refuse a text config whose layers the mixer would not compute."""
    if "linear_attention" not in config.layer_types:
        raise ValueError("The config's layer_types has no Gated DeltaNet layer. Use the stock Transformers class.")
    if config.hidden_act not in ("silu", "swish"):
        raise ValueError(
            f"qwen_gdn needs hidden_act='silu', but the config has {config.hidden_act!r}. "
            f"Use the stock Transformers class."
        )


def swap_modules(model: nn.Module) -> None:
    """Give our class to every module of `model` whose type is exactly a stock class that we replace.

    A forward that someone else put on an instance stays there.
    """
    follow_stock()
    for module in model.modules():
        stock = type(module)
        if stock not in OURS:
            continue
        module.__class__ = OURS[stock]
        # The stock forward, bound to the instance, would go on running. Accelerate leaves one when it removes a hook.
        if getattr(vars(module).get("forward"), "__func__", None) is stock.forward:
            del module.forward
        if getattr(hooked_forward(module), "__func__", None) is stock.forward:
            set_hooked_forward(module, type(module).forward.__get__(module))
        if isinstance(module, Shardable):
            module.match_sharded_gates()
