"""Modules that another library has subclassed, replaced or wrapped: their code runs, or the model is refused."""

import contextlib
import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn

from qwen_gdn.compat.auto_classes import children, placed_forward
from qwen_gdn.compat.hooks import has_known_wrappers
from qwen_gdn.compat.mixin import Mixin
from qwen_gdn.layers.attention import Attention
from qwen_gdn.layers.gdn import GatedDeltaNet
from qwen_gdn.modeling.backbone import TextModel
from qwen_gdn.modeling.hybrids.layers import HybridGatedDeltaNet
from qwen_gdn.modeling.registry import OURS, REQUIRED, describe_replacement, follow_stock, refusal, replaced_method
from qwen_gdn.modeling.stock import describe_callable, foreign_code

TOKEN_MIXERS = ("linear_attn", "self_attn")
_OUR_MIXERS = (GatedDeltaNet, Attention, HybridGatedDeltaNet)
_FUSED_PARTS = (*TOKEN_MIXERS, "mlp", "shared_expert", "experts")  # and the norms


def foreign_modules(model: nn.Module) -> list[str]:
    """A sentence for each kind of module in `model` that has another library's code in place of ours."""
    paths = defaultdict(list)
    for path, module in _replaceable_modules(model):
        if change := _change(module):
            stock = next((base for base in type(module).__mro__ if base in REQUIRED), None)
            refused = stock is not None and replaced_method(stock)
            paths[change, "so calls are refused" if refused else "so it runs as written, unfused"].append(path)
    return [f"{change}{_places(found)}, {effect}." for (change, effect), found in paths.items()]


def _replaceable_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Our text models, the modules around them that we have a class for, and the parts that we fuse."""
    modules = dict(model.named_modules())
    inside = tuple(f"{path}." if path else "" for path, module in modules.items() if isinstance(module, TextModel))
    for path, module in modules.items() if inside else ():
        owner, name = ["", *path.split(".")][-2:]
        is_part = owner == "layers" or name in _FUSED_PARTS or name.endswith("norm")
        if isinstance(module, tuple(OURS)) or (is_part and path.startswith(inside)):
            yield path, module


def _places(paths: list[str]) -> str:
    if len(paths) > 1:
        return f" ({paths[0]} and {len(paths) - 1} more)"
    return f" ({paths[0]})" if paths[0] else ""


def _change(module: nn.Module) -> str | None:
    """What another library did to `module`, or None."""
    cls = type(module)
    stock = next((base for base in cls.__mro__ if base in OURS), None)
    if stock is not None and isinstance(module, OURS[stock]) and (name := replaced_method(stock)):
        return describe_replacement(stock, name)
    if stock is not None and cls is not stock and not isinstance(module, OURS[stock]):
        return f"{describe_callable(cls)} is a subclass of the stock {stock.__name__}"
    if stock is None and foreign_code(cls.forward):
        return f"{describe_callable(cls)} is in the place of a stock class"
    if (code := foreign_code(_forward_of(module))) and not _only_passes_through(module):
        return f"The forward of {cls.__name__} was replaced by {describe_callable(code)}"
    return None


def _only_passes_through(module: nn.Module) -> bool:
    """Whether the wrappers on `module` are those of Accelerate and TRL, which call the forward of its class."""
    return "forward" in vars(module) and has_known_wrappers(module) and not foreign_code(type(module).forward)


def _forward_of(module: nn.Module) -> Callable:
    """What a call of `module` runs, behind the wrapper by which Accelerate moves tensors between devices."""
    return placed_forward(module) or vars(module).get("forward") or type(module).forward


def check_replaceable(text_model: nn.Module, mixers: Iterable[str] = TOKEN_MIXERS) -> None:
    """Refuse a text model that we could not give our class, or whose `mixers` we could not give ours."""
    _check_module(text_model)
    for path, module in text_model.named_modules():
        if path.rpartition(".")[2] in mixers:
            # It may be inside a wrapper, such as that of activation checkpointing.
            known = [part for part in module.modules() if issubclass(type(part), tuple(REQUIRED))]
            _check_module(known[0] if known else module)


def _check_module(module: nn.Module) -> None:
    cls = type(module)
    stock = next((base for base in cls.__mro__ if base in REQUIRED), None)
    if stock is None:
        raise refusal(f"Cannot patch a {cls.__name__}, which {cls.__module__} put in the place of a stock class")
    if name := replaced_method(stock):
        raise refusal(describe_replacement(stock, name))
    if isinstance(module, OURS[stock]):
        return
    if cls is not stock:
        raise refusal(
            f"Cannot patch a {cls.__name__}, a subclass of the stock {stock.__name__} "
            f"(to shard a model, patch it first)"
        )
    if (forward := _forward_of(module)) is not stock.forward and (code := foreign_code(forward)):
        raise refusal(
            f"Cannot patch a {cls.__name__} whose forward was replaced by {describe_callable(code)} "
            f"(to wrap or prepare a model, patch it first)"
        )


def check_model_class(cls: type[nn.Module]) -> None:
    """Refuse to build `cls` while a stock modeling file has something else in the place of its stock base."""
    stock = next(base for base in cls.__mro__ if base.__module__.startswith("transformers.models."))
    if (found := getattr(sys.modules[stock.__module__], stock.__name__)) is not stock:
        raise ValueError(
            f"Transformers' {stock.__name__} was replaced by {describe_callable(found)}, which qwen_gdn's class would "
            f"not run. Load the model with that class, then call qwen_gdn.patch(model)."
        )


class CheckedLayers(Mixin):
    """Goes in front of a text model whose layers may be changed after loading."""

    def __call__(self, *args: object, **kwargs: object) -> object:
        follow_stock()
        if torch.compiler.is_compiling() or all(map(_is_unchanged_layer, self.layers)):
            return super().__call__(*args, **kwargs)
        with checking_mixers(self.layers):
            return super().__call__(*args, **kwargs)


def _is_unchanged_layer(layer: nn.Module) -> bool:
    parts = children(layer)
    mixer = parts.get("linear_attn") or parts.get("self_attn")
    return mixer is not None and _is_known(layer) and _is_known(mixer) and isinstance(mixer, _OUR_MIXERS)


def _is_known(module: nn.Module) -> bool:
    if "forward" in vars(module):
        return foreign_code(_forward_of(module)) is None
    return _is_known_method(type(module).forward)


@functools.lru_cache(maxsize=64)
def _is_known_method(forward: Callable) -> bool:
    return foreign_code(forward) is None


@contextlib.contextmanager
def checking_mixers(layers: Iterable[nn.Module], mixers: Iterable[str] = TOKEN_MIXERS) -> Iterator[None]:
    """Inside, a call of one of the `mixers` of a changed layer is refused unless it ends in our forward.

    The cache and the sequence boundaries travel in the `metadata` argument. Code that passes its arguments on is
    exact. Code written for the stock model may drop that one, and would then compute without them.
    """
    with contextlib.ExitStack() as hooks:
        for layer in layers:
            if _is_unchanged_layer(layer):
                continue
            for path, mixer in layer.named_modules():
                if path.rpartition(".")[2] in mixers:
                    track = functools.partial(_track_metadata, layer)
                    hooks.enter_context(mixer.register_forward_pre_hook(track, with_kwargs=True))
                    hooks.enter_context(mixer.register_forward_hook(_check_metadata_was_read, with_kwargs=True))
        yield


class _TrackedMetadata:
    """Stands for a call's `BatchMetadata`, and notes whether anything read it."""

    def __init__(self, metadata: object) -> None:
        self.tracked, self.was_read = metadata, False

    def __getattr__(self, name: str) -> object:
        value = getattr(self.tracked, name)
        self.was_read = True
        return value


@torch.compiler.disable
def _track_metadata(layer: nn.Module, mixer: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    if kwargs.get("metadata") is None:
        change = _change(layer) or f"{type(layer).__name__} was changed"
        raise refusal(f"{change}, and does not pass its keyword arguments on to {type(mixer).__name__}")
    return args, {**kwargs, "metadata": _TrackedMetadata(kwargs["metadata"])}


@torch.compiler.disable
def _check_metadata_was_read(mixer: nn.Module, args: tuple, kwargs: dict, output: object) -> None:
    if not getattr(kwargs.get("metadata"), "was_read", True):
        change = _change(mixer) or f"A stock {type(mixer).__name__} was put into the model"
        raise refusal(f"{change}, and does not call qwen_gdn's forward with the arguments that it was given")
