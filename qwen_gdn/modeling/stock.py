"""Tells Transformers' own classes and functions from those that another library has put in their place."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import os
from collections.abc import Callable, Iterator
from types import ModuleType

import transformers
from torch import nn
from transformers.utils import is_kernels_available

_FAMILIES = ("qwen3_5", "qwen3_5_moe", "qwen3_next")
# Where Hugging Face's `kernels` package is installed, Transformers decorates some stock forwards with it.
_LIBRARIES = (transformers, *([importlib.import_module("kernels")] if is_kernels_available() else []))
_FOLDERS = (os.path.dirname(os.path.dirname(__file__)), *(library.__path__[0] for library in _LIBRARIES))
_KNOWN_FOLDERS = tuple(folder + os.sep for folder in _FOLDERS)


def foreign_code(function: Callable | None) -> Callable | None:
    """The first of `function` and those that it wraps that comes from neither Transformers nor this package.

    The source file decides, since `functools.wraps` copies the name and the module.
    """
    while function is not None:
        if isinstance(function, functools.partial):
            function = function.func
            continue
        function = getattr(function, "__func__", function)
        if not (inspect.isfunction(function) and function.__code__.co_filename.startswith(_KNOWN_FOLDERS)):
            return function
        function = getattr(function, "__wrapped__", None)
    return None


def is_stock_method(stock: type, name: str) -> bool:
    """Whether the method `name` of a stock class is the one that Transformers gave it."""
    method = getattr(stock, name)
    owners = {f"{base.__name__}.{name}" for base in stock.__mro__}
    return foreign_code(method) is None and inspect.unwrap(method).__qualname__ in owners


def describe_callable(function: Callable) -> str:
    """A function or a class by its own module and name, whatever it wraps."""
    if inspect.isfunction(function):
        return f"{function.__globals__.get('__name__')}.{function.__code__.co_name}"
    kind = function if isinstance(function, type) else type(function)
    return f"{kind.__module__}.{kind.__name__}"


@contextlib.contextmanager
def original_classes() -> Iterator[None]:
    """Inside, the stock modeling files hold their original classes, with their original forwards.

    Our classes are defined inside, so they are the same whether another library made its changes before or after.
    """
    with contextlib.ExitStack() as undo:

        def restore(owner: object, name: str, original: object) -> None:
            undo.callback(setattr, owner, name, vars(owner)[name])
            setattr(owner, name, original)

        for family in _FAMILIES:
            module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
            for name, found in [item for item in vars(module).items() if item[0].startswith("Qwen3")]:
                try:
                    stock = original_class(module, name)
                except AttributeError:  # a name that the other library added
                    continue
                if stock is not found:
                    restore(module, name, stock)
                if "forward" in vars(stock) and not is_stock_method(stock, "forward"):
                    restore(stock, "forward", getattr(_fresh_copy(module), name).forward)
        yield


def original_class(module: ModuleType, name: str) -> type:
    """The class that a stock modeling file defined or imported as `name`, whatever has that name now."""
    found = getattr(module, name)
    if isinstance(found, type) and found.__module__.startswith("transformers.") and found.__name__ == name:
        return found
    classes: list[type] = [nn.Module]
    for cls in classes:
        if (cls.__module__, cls.__name__) == (module.__name__, name):
            return cls
        classes += cls.__subclasses__()
    return getattr(_fresh_copy(module), name)  # nothing kept it alive, so no model has it and a copy will do


@functools.cache
def _fresh_copy(module: ModuleType) -> ModuleType:
    """The module's source, run again outside `sys.modules`."""
    spec = module.__spec__
    if spec is None or spec.loader is None:
        raise ImportError(f"Another library has replaced {module.__name__}. Use qwen_gdn without that library.")
    copy = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(copy)
    return copy
