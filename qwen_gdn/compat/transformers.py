"""The private names of Transformers that the layers and generation use. tests/compat checks each of them."""

import copy
import functools
import inspect
from collections.abc import Callable

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.integrations import moe
from transformers.masking_utils import create_causal_mask
from transformers.utils import output_capturing

NEWEST_TESTED = {"torch": (2, 13), "transformers": (5, 27), "triton": (3, 9), "peft": (0, 22)}

# Transformers renamed this keyword, and the output field with it.
CACHE_KEYWORD = "cache" if "cache" in inspect.signature(create_causal_mask).parameters else "past_key_values"
PERSISTENT_MANAGER = "_cached_continuous_batching_manager"  # the attribute in which a model keeps one


def collected_outputs() -> dict[str, list[Tensor | None]]:
    """The hidden states, attention weights and router logits that this call is collecting, by name."""
    return output_capturing._active_collector.get() or {}


def register_recordable_outputs(model_class: type) -> None:
    """Lets a class return inner outputs. Transformers does this in `__init__`, which a patched module never runs."""
    output_capturing._CAN_RECORD_REGISTRY.update({str(model_class): getattr(model_class, "_can_record_outputs", None)})


def checkpoints_plainly(layer: nn.Module) -> bool:
    """Whether a layer's gradient checkpointing keeps its input on the device and computes everything else again."""
    function = layer._gradient_checkpointing_func
    if isinstance(function, functools.partial) and function.keywords.keys() <= {"use_reentrant"}:
        return function.func is checkpoint
    return function is checkpoint


def attention_implementation(config: PreTrainedConfig) -> str:
    return config._attn_implementation


def set_attention_implementation(config: PreTrainedConfig, name: str) -> None:
    config._attn_implementation = name


def experts_implementation(config: PreTrainedConfig) -> str:
    return config._experts_implementation


def grouped_linear(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """A grouped GEMM: the rows up to each of `ends` are multiplied by that expert's weight."""
    return moe._grouped_linear(rows, weight, ends)


def has_default_gate(experts: nn.Module) -> bool:
    """Whether the experts compute activation(gate) * up."""
    return getattr(experts._apply_gate, "__func__", None) is moe._default_apply_gate


def is_expert_parallel(experts: nn.Module) -> bool:
    return getattr(experts, "_is_expert_parallel", False)


def drop_default_hub_kernels(model: PreTrainedModel) -> None:
    """Undoes the kernels that newer releases fetch from the Hub by default. A caller's own `kernel_config` stays."""
    if hasattr(model, "reset_kernels") and model.use_kernels and model.kernel_config is None:
        attributes = [vars(module) for module in model.modules()]
        others = [(own, own["forward"]) for own in attributes if "forward" in own and "_kernel_repo" not in own]
        model.reset_kernels()  # which also removes the forwards of other libraries
        for own, forward in others:
            own["forward"] = forward


def pad_token_of(config: GenerationConfig) -> int | None:
    """The pad token that `generate` has settled on for this call."""
    token = config._pad_token_tensor  # type: ignore[attr-defined]
    return None if token is None else int(token)


def mask_length_of(config: GenerationConfig, mask: Tensor | None) -> int | None:
    """The length of the call's attention mask. Newer releases drop a mask of ones, and note its length."""
    return getattr(config, "_mask_length", None) if mask is None else mask.shape[-1]


def is_callers_cache(cache: object) -> bool:
    """Whether the caller of `generate` passed this cache in."""
    return getattr(cache, "_is_user_defined", False)


def prepare_generation_config_quickly(
    model: nn.Module, upstream: Callable[..., object], *args: object, **kwargs: object
) -> object:
    """`_prepare_generation_config` for a call without a config, less a millisecond of its time.

    Upstream builds a default model config, only to look for generation settings in the model's own. It also makes a
    deep copy of each unset generation setting.
    """
    config, defaults = model.config, GenerationConfig._get_default_generation_params().keys() - {"use_cache"}
    if any(value is not None for value in map(vars(config).get, defaults)):
        return upstream(None, *args, **kwargs)
    slim = copy.copy(model.generation_config)
    for name in _generation_settings() & vars(slim).keys():
        if vars(slim)[name] is None:
            del vars(slim)[name]
    view = _View(
        model,
        config=_View(config, _get_generation_parameters=dict),
        generation_config=_View(model.generation_config, to_dict=slim.to_dict),  # type: ignore[union-attr]
    )
    return upstream.__func__(view, None, *args, **kwargs)  # type: ignore[attr-defined]


def default_generation_settings() -> dict[str, object]:
    """Each setting of a generation config, with the value that `generate` takes where nobody has set it."""
    return dict.fromkeys(sorted(_generation_settings())) | GenerationConfig._get_default_generation_params()


@functools.cache
def _generation_settings() -> set[str]:
    return {name for name in vars(GenerationConfig()) if not name.startswith("_")}


class _View:
    """An object with some attributes replaced, for one reader. Other threads see the object as it is."""

    def __init__(self, whole: object, **replaced: object) -> None:
        vars(self).update(replaced, _whole=whole)

    def __getattr__(self, name: str) -> object:
        return getattr(self._whole, name)
