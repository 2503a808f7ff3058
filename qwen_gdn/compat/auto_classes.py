"""The private names of Transformers, Accelerate and PEFT that the model classes and `patch` rely on."""

import re
from collections.abc import Callable

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

# The methods of the stock modules whose work our forwards do themselves.
INLINED_METHODS = ("forward", "_norm", "fix_query_key_value_ordering")


def placed_forward(module: nn.Module) -> Callable | None:
    """The forward behind Accelerate's device hook, if that hook's wrapper is what a call of `module` runs."""
    attributes = vars(module)
    wrapper = getattr(attributes.get("forward"), "func", None)
    return attributes.get("_old_forward") if getattr(wrapper, "__module__", None) == "accelerate.hooks" else None


def hooked_forward(module: nn.Module) -> Callable | None:
    """The forward behind Accelerate's device hook, whatever else has wrapped that hook since."""
    return vars(module).get("_old_forward")


def set_hooked_forward(module: nn.Module, forward: Callable) -> None:
    vars(module)["_old_forward"] = forward


def drop_device_hook(module: nn.Module) -> None:
    """Forget Accelerate's hook on `module` itself, without moving any weight back."""
    for name in ("forward", "_old_forward", "_hf_hook"):
        vars(module).pop(name, None)


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    """The table of a module's children, not a copy."""
    return module._modules


def was_loaded_from_checkpoint(model: PreTrainedModel) -> bool:
    return getattr(model, "_weight_conversions", None) is not None and bool(model.name_or_path)


def loaded_revision(config: PreTrainedConfig) -> str | None:
    return getattr(config, "_commit_hash", None)


def without_wrappers(path: str) -> str:
    """A module's path without the levels that checkpointing, FSDP and `torch.compile` add."""
    return re.sub(r"\._(checkpoint_wrapped_module|fsdp_wrapped_module|orig_mod)\b", "", path)


class AdapterKeyMapping:
    """Hands a model's renaming rule to `PeftModel.from_pretrained`, which needs it for `modules_to_save`."""

    _renaming: Callable[[], tuple[str, str]]

    @property
    def _checkpoint_conversion_mapping(self) -> dict[str, str]:
        return dict([self._renaming()])
