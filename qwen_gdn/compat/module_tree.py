"""Faster forms of torch's walks through a model's modules, with the same results.

`Trainer` asks for five such walks in each step, while the GPU waits. LoRA gives the 0.8B over 2,000 modules.
"""

from collections.abc import Iterable, Iterator

from torch import nn

from qwen_gdn.compat.hooks import is_library_code


def set_training(modules: Iterable[nn.Module | None], mode: bool) -> None:
    """`module.train(mode)` for each. It takes a tenth of the time for modules that are in that mode already."""
    for module in modules:
        if module is None:
            continue
        attributes = module.__dict__  # faster than attribute access on a class with a `__getattr__`
        if type(module).train is nn.Module.train and "train" not in attributes and attributes.get("training") is mode:
            if children := attributes["_modules"]:
                set_training(children.values(), mode)
        else:
            module.train(mode)


def named_descendants(
    root: nn.Module, memo: set[nn.Module], prefix: str, remove_duplicate: bool
) -> Iterator[tuple[str, nn.Module]]:
    """`root.named_modules(...)`, from one generator in place of one for each module."""
    stack: list[tuple[str, Iterator[tuple[str, nn.Module | None]]]] = [("", iter([(prefix, root)]))]
    while stack:
        head, children = stack[-1]
        for name, module in children:
            if module is None:
                continue
            if type(module).named_modules is not nn.Module.named_modules and module is not root:
                yield from module.named_modules(memo, head + name, remove_duplicate)
            elif module not in memo:
                if remove_duplicate:
                    memo.add(module)
                yield (path := head + name), module
                if module._modules:
                    stack.append((path and f"{path}.", iter(module._modules.items())))
                    break
        else:
            stack.pop()


def count_parameters(root: nn.Module, only_trainable: bool, exclude_embeddings: bool) -> int | None:
    """Transformers' `num_parameters`, from one walk that builds no names. None if a class has a walk of its own.

    As there, a shared weight counts once, and is an embedding's if the first module that holds it is one.
    """
    counts: dict[int, int] = {}
    seen: set[nn.Module] = set()
    stack: list[nn.Module | None] = [root]
    while stack:
        if (module := stack.pop()) is None or module in seen:
            continue
        seen.add(module)
        attributes = module.__dict__
        if parameters := attributes["_parameters"]:
            skipped = "weight" if exclude_embeddings and isinstance(module, nn.Embedding) else None
            for name, weight in parameters.items():
                if weight is not None:
                    is_counted = name != skipped and (not only_trainable or weight.requires_grad)
                    counts.setdefault(id(weight), weight.numel() if is_counted else 0)
        if children := attributes["_modules"]:
            stack += reversed(children.values())
    walks = [type(root).named_parameters, *(kind.named_modules for kind in {type(module) for module in seen})]
    return sum(counts.values()) if all(map(is_library_code, set(walks))) else None
