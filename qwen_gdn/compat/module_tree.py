"""Faster forms of torch's walks through a model's modules, with the same results.

`Trainer` makes five such walks in each step, while the GPU waits. LoRA gives the 0.8B over 2,000 modules.
"""

from collections.abc import Iterable, Iterator

from torch import nn


def set_training(modules: Iterable[nn.Module | None], mode: bool) -> None:
    """`module.train(mode)` for each. It takes a tenth of the time for modules that are in that mode already."""
    for module in modules:
        if module is None:
            continue
        if type(module).train is nn.Module.train and "train" not in vars(module) and module.training is mode:
            if module._modules:
                set_training(module._modules.values(), mode)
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
