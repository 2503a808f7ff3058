"""The three public classes. Each picks the concrete class of a config's family, which is a subclass of it."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig, PreTrainedModel

from qwen_gdn.cache.recompute import detach_cache
from qwen_gdn.checkpoint.config import check_model_type, load_config, text_config
from qwen_gdn.checkpoint.extra import HEAD
from qwen_gdn.checkpoint.files import missing_tensors
from qwen_gdn.checkpoint.load import Loading, fit_state_dict
from qwen_gdn.checkpoint.save import Saving
from qwen_gdn.modeling.generate import Generation
from qwen_gdn.modeling.loss import FusedLoss
from qwen_gdn.modeling.registry import OURS, Upstream, check_config, swap_modules
from qwen_gdn.quantization.formats import check_quantization


class AutoClass(Upstream):
    """Not a `PreTrainedModel`: one with a `config_class` of its own could serve only one family."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if not issubclass(cls, PreTrainedModel):
            raise TypeError(f"Build it with {cls.__name__}.from_config(config) or .from_pretrained(name).")
        return super().__new__(cls)

    def __init__(self, config: PreTrainedConfig, *args: Any, **kwargs: Any) -> None:
        check_config(config.get_text_config())
        super().__init__(config, *args, **kwargs)
        swap_modules(self)

    @classmethod
    def from_config(cls, config: PreTrainedConfig, **kwargs: Any) -> Any:
        """A model with random weights."""
        kwargs.pop("trust_remote_code", None)
        return cls._from_config(config, **kwargs)

    @staticmethod
    def detach_cache(cache: Cache) -> None:
        """Stop gradients at the tokens now in `cache`, so that the next piece of a document has its own backward."""
        detach_cache(cache)


class WithHead(AutoClass, FusedLoss, Generation, Loading, Saving):
    """What the two classes with a language-model head share."""

    accepts_loss_kwargs = True  # or Trainer withholds num_items_in_batch, and accumulation misweights tokens

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Load a checkpoint, converted or untouched. Takes the arguments of `PreTrainedModel.from_pretrained`."""
        config = load_config(pretrained_model_name_or_path, kwargs)
        return cls._load(pretrained_model_name_or_path, config, args, kwargs)

    @classmethod
    def _from_config(cls, config: PreTrainedConfig, **kwargs: Any) -> Any:
        concrete, config = cls._choose(config)
        return super(WithHead, concrete)._from_config(config, **kwargs)

    @classmethod
    def _load(cls, source: Any, config: Any, args: tuple, options: dict, optional: tuple[str, ...] = ()) -> Any:
        check_quantization(config.to_dict(), source)
        concrete, config = cls._choose(config)
        options.setdefault("use_kernels", False)  # kernels from the Hub would take the place of our forwards
        loaded = super(WithHead, concrete).from_pretrained(source, *args, config=config, **options)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        if missing := model._missing.difference(optional):
            raise missing_tensors(source, missing)
        return loaded

    @classmethod
    def _choose(cls, config: Any) -> tuple[Any, Any]:
        """The concrete class for `config`, and the part of `config` that it takes."""
        check_model_type(getattr(config, "model_type", None), getattr(config, "name_or_path", "") or "The config")
        if issubclass(cls, QwenGDNForCausalLM):
            config = text_config(config)
        candidate: Any
        for candidate in (cls, *OURS.values()):
            if issubclass(candidate, cls) and isinstance(config, getattr(candidate, "config_class", ())):
                return candidate, config
        raise ValueError(
            f"{cls.__name__} cannot be built from a {config.model_type!r} config. "
            f"QwenGDNForCausalLM takes every family, with or without a vision tower."
        )


class QwenGDNForCausalLM(WithHead):
    """The language model of a Qwen3.5, Qwen3.5-MoE or Qwen3-Next checkpoint, with its head."""


class QwenGDNForConditionalGeneration(WithHead):
    """The vision tower and the language model of a multimodal checkpoint, with its head."""


class QwenGDNModel(AutoClass):
    """The model without its head: `forward` returns `last_hidden_state`.

    The checkpoint's head is kept aside, outside `parameters()`, for `generate` and `save_pretrained`.
    """

    _by_config: ClassVar[dict[type, type]] = {}
    _shell: Any = None  # the model with a head that this one was taken from, less this one

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._by_config.setdefault(cls.config_class, cls)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Load a checkpoint, converted or untouched. Takes the arguments of `PreTrainedModel.from_pretrained`."""
        config = load_config(pretrained_model_name_or_path, kwargs)
        loaded = _headed_class(config)._load(pretrained_model_name_or_path, config, args, kwargs, optional=(HEAD,))
        return (cls._body_of(loaded[0]), loaded[1]) if isinstance(loaded, tuple) else cls._body_of(loaded)

    @classmethod
    def _from_config(cls, config: PreTrainedConfig, **kwargs: Any) -> Any:
        return cls._body_of(_headed_class(config)._from_config(config, **kwargs))

    @classmethod
    def _body_of(cls, whole: Any) -> Any:
        body = whole._modules.pop("model")
        body.__class__ = cls._by_config[type(whole.config)]
        if HEAD in whole._missing:
            whole.lm_head = nn.Identity()  # in place of random values
        for name in ("forward", "_old_forward", "_hf_hook"):  # Accelerate's hook is bound to `whole`, not to a view
            vars(whole).pop(name, None)
        # What loading noted on the outer model: its device map, quantizer and the like.
        noted = {name: value for name, value in vars(whole).items() if name not in vars(body)}
        if "hf_device_map" in noted:
            places = noted["hf_device_map"].items()
            noted["hf_device_map"] = {name.removeprefix("model").lstrip("."): place for name, place in places}
        vars(body).update(noted, _shell=whole)
        return body

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Generate through the checkpoint's head. Takes the arguments of `GenerationMixin.generate`."""
        if self._shell is None or HEAD in self._shell._missing:
            raise ValueError(f"This model came without {HEAD}, so it cannot generate. Load a checkpoint that has it.")
        return self._with_head().generate(*args, **kwargs)

    def save_pretrained(
        self, save_directory: Any, is_main_process: bool = True, state_dict: dict | None = None, **kwargs: Any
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

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        if self._shell is None or HEAD in self._shell._missing:
            return super().resize_token_embeddings(*args, **kwargs)
        whole = self._with_head()
        embedding = whole.resize_token_embeddings(*args, **kwargs)
        self._shell.lm_head = whole.lm_head
        return embedding

    def _with_head(self) -> Any:
        """A passing view that shares our modules. A lasting one would be a reference cycle, and hold GPU memory."""
        whole = copy.copy(self._shell)
        whole._modules = {"model": self, **self._shell._modules}
        whole.training, whole.generation_config = self.training, self.generation_config
        if whole.all_tied_weights_keys:
            whole.lm_head.weight = self.get_input_embeddings().weight
        return whole

    def _apply(self, fn: Callable, *args: Any, **kwargs: Any) -> Any:
        if self._shell is not None:
            self._shell._apply(fn, *args, **kwargs)
        return super()._apply(fn, *args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        state_dict.pop(prefix + HEAD, None)
        fit_state_dict(self, state_dict, prefix, "")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _headed_class(config: PreTrainedConfig) -> type[WithHead]:
    return QwenGDNForConditionalGeneration if hasattr(config, "vision_config") else QwenGDNForCausalLM
