"""The public classes. Each picks the concrete class of a config's family, which is a subclass of it."""

import copy
import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ClassVar, SupportsIndex, cast

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig, PreTrainedModel
from transformers.generation.utils import GenerateOutput
from transformers.utils.loading_report import LoadStateDictInfo

from qwen_gdn.cache.history import note_forward
from qwen_gdn.cache.recompute import detach_cache
from qwen_gdn.checkpoint.config import check_model_type, load_config, text_config
from qwen_gdn.checkpoint.extra import HEAD
from qwen_gdn.checkpoint.files import missing_tensors
from qwen_gdn.checkpoint.load import Loading, fit_state_dict
from qwen_gdn.checkpoint.quantizer import choose_quantizer
from qwen_gdn.checkpoint.save import Saving
from qwen_gdn.compat.auto_classes import children, drop_device_hook
from qwen_gdn.compat.modes import call_observer
from qwen_gdn.compat.module_tree import count_parameters
from qwen_gdn.distributed.fsdp import Shardable
from qwen_gdn.engine.request import RequestOutput
from qwen_gdn.layers.quantized import refuse_unfreezing
from qwen_gdn.modeling.adapter_names import AdapterNames
from qwen_gdn.modeling.batching import ContinuousBatching
from qwen_gdn.modeling.classification import SequencePooling
from qwen_gdn.modeling.foreign import check_model_class, check_replaceable
from qwen_gdn.modeling.loss import FusedLoss
from qwen_gdn.modeling.registry import Upstream, check_config, follow_stock, swap_modules
from qwen_gdn.quantization.formats import check_quantization

Source = str | os.PathLike | None

_CONCRETE: list[type["AutoClass"]] = []  # the classes of `families` that derive from a public class
_COMBINED: dict[tuple[type, type], type] = {}
_head_is_optional = ContextVar("head_is_optional", default=False)


class AutoClass(Upstream):
    """Not a `PreTrainedModel`: one with a `config_class` of its own could serve only one family."""

    takes_text_config: ClassVar[bool] = False  # as well as the multimodal config that is its `config_class`

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__ == "qwen_gdn.modeling.families" and "_combined_from" not in vars(cls):
            _CONCRETE.append(cls)

    def __new__(cls, *args: object, **kwargs: object) -> "AutoClass":
        if not issubclass(cls, PreTrainedModel):
            raise TypeError(f"Build it with {cls.__name__}.from_config(config) or .from_pretrained(name).")
        return super().__new__(cls)

    def __init__(self, config: PreTrainedConfig, *args: object, **kwargs: object) -> None:
        check_config(config.get_text_config())
        check_model_class(type(self))
        super().__init__(config, *args, **kwargs)
        check_replaceable(children(self.base_model).get("language_model") or self.base_model)
        swap_modules(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple:
        """Pickle cannot find a class that `_combine` made by its name, so it makes that class again."""
        reduced = super().__reduce_ex__(protocol)
        bases = vars(type(self)).get("_combined_from")
        return reduced if bases is None else (_empty_instance, bases, *reduced[2:])

    @classmethod
    def from_config(cls, config: PreTrainedConfig, **kwargs: object) -> Any:
        """A model with random weights."""
        kwargs.pop("trust_remote_code", None)
        return cls._from_config(config, **kwargs)

    @staticmethod
    def detach_cache(cache: Cache) -> None:
        """Stop gradients at the tokens now in `cache`, so that the next segment of a document has its own backward."""
        detach_cache(cache)

    @classmethod
    def _concrete_class(cls, config: PreTrainedConfig) -> Any:
        """The subclass of `cls` that takes `config`. For a user's subclass of a public class, it is made here."""
        if issubclass(cls, PreTrainedModel) and _takes(cls, config):
            return cls
        public = next(base for base in cls.__mro__ if base.__module__ == __name__)
        for concrete in () if issubclass(cls, PreTrainedModel) else _CONCRETE:
            if issubclass(concrete, public) and _takes(concrete, config):
                return concrete if cls is public else _combine(cls, concrete)
        raise ValueError(
            f"{cls.__name__} cannot be built from a {config.model_type!r} config. "
            f"QwenGDNForCausalLM takes every family, with or without a vision tower."
        )


def _takes(cls: type[AutoClass], config: PreTrainedConfig) -> bool:
    whole = cls.config_class
    return isinstance(config, whole) or (cls.takes_text_config and isinstance(config, whole.sub_configs["text_config"]))


def _combine(subclass: type, concrete: type) -> type:
    """`subclass` in front of `concrete`. It keeps the stock name, by which Transformers knows what the model is."""
    bases = subclass, concrete
    if bases not in _COMBINED:
        _COMBINED[bases] = type(concrete.__name__, bases, {"__module__": concrete.__module__, "_combined_from": bases})
    return _COMBINED[bases]


def _empty_instance(subclass: type, concrete: type) -> object:
    return object.__new__(_combine(subclass, concrete))


class TaskModel(AutoClass, AdapterNames, Loading, Saving):
    """What the classes with a head of any kind share: they load a checkpoint and save all of it again."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Source, *args: object, **kwargs: object) -> Any:
        """Load a checkpoint, converted or untouched. Takes the arguments of `PreTrainedModel.from_pretrained`."""
        config = load_config(pretrained_model_name_or_path, kwargs)
        return cls._load(pretrained_model_name_or_path, config, args, kwargs)

    @classmethod
    def _from_config(cls, config: PreTrainedConfig, **kwargs: object) -> Any:
        concrete, config = cls._choose(config)
        return super(TaskModel, concrete)._from_config(config, **kwargs)

    @classmethod
    def _load(cls, source: Source, config: PreTrainedConfig, args: tuple, options: dict[str, object]) -> Any:
        check_quantization(config.to_dict(), source)
        concrete, config = cls._choose(config)
        choose_quantizer(config, options, source)
        options.setdefault("use_kernels", False)  # kernels from the Hub would take the place of our forwards
        loaded = super(TaskModel, concrete).from_pretrained(source, *args, config=config, **options)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        # A classifier's head, and whatever a subclass adds, may start from random values. Transformers reports those.
        if missing := [name for name in model._missing if name.startswith(("model.", "lm_head."))]:
            raise missing_tensors(source, missing)
        for layer in model.modules():
            if isinstance(layer, Shardable):
                start, gates = f"{layer.layer_idx}.linear_attn.", model._carried.gates
                layer.keep_stored_gates({name[len(start) :]: gates[name] for name in gates if name.startswith(start)})
        return loaded

    def requires_grad_(self, requires_grad: bool = True) -> "TaskModel":
        if requires_grad:
            refuse_unfreezing(self)
        return super().requires_grad_(requires_grad)

    @classmethod
    def _choose(cls, config: PreTrainedConfig) -> tuple[Any, PreTrainedConfig]:
        """The concrete class for `config`, and the part of `config` that it takes."""
        check_model_type(getattr(config, "model_type", None), getattr(config, "name_or_path", "") or "The config")
        if issubclass(cls, QwenGDNForCausalLM):
            config = text_config(config)
        return cls._concrete_class(config), config

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        """Transformers' count in a fraction of its time. `Trainer` asks for it at each step, while the GPU waits."""
        is_packed = getattr(self, "is_loaded_in_4bit", False)  # Transformers counts bitsandbytes' weights, not bytes
        count = None if is_packed else count_parameters(cast(nn.Module, self), only_trainable, exclude_embeddings)
        return super().num_parameters(only_trainable, exclude_embeddings) if count is None else count


class WithHead(TaskModel, FusedLoss, ContinuousBatching):
    """What the two classes with a language-model head share."""

    accepts_loss_kwargs = True  # or Trainer withholds num_items_in_batch, and accumulation misweights tokens
    _lacks_head = False

    def _validate_model_kwargs(self, model_kwargs: dict[str, object]) -> None:
        """An early step of `generate`, before it decides which forwards a CUDA graph may stand in for."""
        follow_stock()
        super()._validate_model_kwargs(model_kwargs)

    def _adjust_missing_and_unexpected_keys(self, loading_info: LoadStateDictInfo) -> None:
        """The last step before Transformers reports what is missing. `QwenGDNModel` does not miss a head."""
        super()._adjust_missing_and_unexpected_keys(loading_info)
        if _head_is_optional.get() and HEAD in loading_info.missing_keys:
            loading_info.missing_keys.discard(HEAD)
            self._lacks_head = True


class QwenGDNForCausalLM(WithHead):
    """The language model of a Qwen3.5, Qwen3.5-MoE or Qwen3-Next checkpoint, with its head."""


class QwenGDNForConditionalGeneration(WithHead):
    """The vision tower and the language model of a multimodal checkpoint, with its head."""

    def __call__(self, *args: object, **kwargs: object) -> object:
        output = super().__call__(*args, **kwargs)
        if not call_observer():  # the text model cannot note the cache's tokens, as it gets only their embeddings
            note_forward(args, kwargs, output)
        return output


class Classifier(TaskModel):
    """What the two classes with a `score` head share. They hold the vision tower, if the checkpoint has one."""

    accepts_loss_kwargs = False  # their losses are means, which Trainer must divide by the accumulation steps

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: object, **kwargs: object
    ) -> None:
        state_dict.pop(prefix + HEAD, None)  # a save keeps the source's head
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class QwenGDNForSequenceClassification(Classifier, SequencePooling):
    """The model with a linear head, `score`, on the last token of each sequence: a classifier or a reward model."""


class QwenGDNForTokenClassification(Classifier):
    """The model with a linear head, `score`, on every token."""


class QwenGDNModel(AutoClass, AdapterNames):
    """The model without its head: `forward` returns `last_hidden_state`.

    The checkpoint's head is kept aside, outside `parameters()`, for `generate` and `save_pretrained`.
    """

    _shell: WithHead | None = None  # the model with a head that this one was taken from, less this one

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Source, *args: object, **kwargs: object) -> Any:
        """Load a checkpoint, converted or untouched. Takes the arguments of `PreTrainedModel.from_pretrained`."""
        config = load_config(pretrained_model_name_or_path, kwargs)
        concrete, previous = cls._body_class(config), _head_is_optional.set(True)
        try:
            loaded = _headed_class(config)._load(pretrained_model_name_or_path, config, args, kwargs)
        finally:
            _head_is_optional.reset(previous)
        return (concrete._body_of(loaded[0]), loaded[1]) if isinstance(loaded, tuple) else concrete._body_of(loaded)

    @classmethod
    def _from_config(cls, config: PreTrainedConfig, **kwargs: object) -> Any:
        return cls._body_class(config)._body_of(_headed_class(config)._from_config(config, **kwargs))

    @classmethod
    def _body_class(cls, config: PreTrainedConfig) -> Any:
        check_model_type(getattr(config, "model_type", None), getattr(config, "name_or_path", "") or "The config")
        concrete = cls._concrete_class(config)
        if concrete.__init__ is not AutoClass.__init__:
            raise TypeError(
                f"{cls.__name__} has an __init__ of its own, which would not run: a QwenGDNModel is taken out of a "
                f"model with a head. To add modules, subclass QwenGDNForCausalLM, or hold the model in an nn.Module."
            )
        check_model_class(concrete)
        return concrete

    @classmethod
    def _body_of(cls, whole: WithHead) -> "QwenGDNModel":
        body = cast("QwenGDNModel", children(whole).pop("model"))
        if type(body) not in cls.__mro__:
            raise ValueError(
                f"Another library put {type(body).__name__} in the place of the stock model, and QwenGDNModel would "
                f"not run it. Load the model with AutoModel, then call qwen_gdn.patch(model)."
            )
        body.__class__ = cls
        if whole._lacks_head:
            whole.lm_head, whole._missing = nn.Identity(), frozenset([HEAD])  # in place of random values
        drop_device_hook(whole)  # it is bound to `whole`, not to a view
        # What loading noted on the outer model: its device map, quantizer and the like.
        noted = {name: value for name, value in vars(whole).items() if name not in vars(body)}
        if "hf_device_map" in noted:
            places = noted["hf_device_map"].items()
            noted["hf_device_map"] = {name.removeprefix("model").lstrip("."): place for name, place in places}
        body.__dict__.update(noted, _shell=whole)
        return body

    def generate(self, *args: object, **kwargs: object) -> GenerateOutput | Tensor:
        """Generate through the checkpoint's head. Takes the arguments of `GenerationMixin.generate`."""
        return self._generator().generate(*args, **kwargs)

    def generate_batch(self, *args: object, **kwargs: object) -> dict[str, RequestOutput]:
        """Takes the arguments of `QwenGDNForCausalLM.generate_batch`."""
        return self._generator().generate_batch(*args, **kwargs)  # type: ignore[arg-type]

    def dequantize(self, dtype: torch.dtype | None = None) -> "QwenGDNModel":
        """Dequantize the head that is kept aside as well."""
        super().dequantize(dtype)
        if self._shell is not None:
            self._shell.dequantize(dtype or self.dtype)
        return self

    def _generator(self) -> WithHead:
        if self._shell is None or HEAD in self._shell._missing:
            raise ValueError(f"This model came without {HEAD}, so it cannot generate. Load a checkpoint that has it.")
        return self._with_head()

    def save_pretrained(
        self,
        save_directory: str | os.PathLike,
        is_main_process: bool = True,
        state_dict: dict | None = None,
        **kwargs: Any,
    ) -> None:
        """Save the whole checkpoint, head included."""
        if self._shell is None:
            super().save_pretrained(save_directory, is_main_process, state_dict, **kwargs)
            return
        whole = self._with_head()
        if state_dict is not None:
            state_dict = {f"model.{name}": tensor for name, tensor in state_dict.items()}
            if not whole.all_tied_weights_keys:
                state_dict |= whole.lm_head.state_dict(prefix="lm_head.")
        whole.save_pretrained(save_directory, is_main_process, state_dict, **kwargs)

    def resize_token_embeddings(self, *args: object, **kwargs: object) -> nn.Embedding:
        if self._shell is None or HEAD in self._shell._missing:
            return super().resize_token_embeddings(*args, **kwargs)
        whole = self._with_head()
        embedding = whole.resize_token_embeddings(*args, **kwargs)
        self._shell.lm_head = whole.lm_head
        return embedding

    def _with_head(self) -> WithHead:
        """A temporary view that shares our modules. A permanent one would be a reference cycle, and hold GPU memory."""
        whole = copy.copy(cast(WithHead, self._shell))
        whole._modules = {"model": self, **children(whole)}
        whole.training, whole.generation_config = self.training, self.generation_config
        if whole.all_tied_weights_keys:
            whole.lm_head.weight = self.get_input_embeddings().weight
        return whole

    def _apply(self, fn: Callable, *args: object, **kwargs: object) -> "QwenGDNModel":
        if self._shell is not None:
            self._shell._apply(fn, *args, **kwargs)
        return super()._apply(fn, *args, **kwargs)

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: object, **kwargs: object
    ) -> None:
        state_dict.pop(prefix + HEAD, None)
        fit_state_dict(self, state_dict, prefix, "")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _headed_class(config: PreTrainedConfig) -> type[WithHead]:
    return QwenGDNForConditionalGeneration if hasattr(config, "vision_config") else QwenGDNForCausalLM
