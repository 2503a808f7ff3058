"""Lets an adapter move between the text class and the multimodal class, which name the same layers differently.

PEFT and Transformers skip a tensor whose name they do not find, so the adapter would load and do nothing.
"""

import re

from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_utils import LoadStateDictConfig, load_state_dict
from transformers.utils.loading_report import LoadStateDictInfo

from qwen_gdn.compat.auto_classes import AdapterKeyMapping, without_wrappers
from qwen_gdn.compat.mixin import Mixin

_PEFT_PREFIX = "base_model.model."
_UNNAMED_ADAPTER = re.compile(r"\.lora_(?:[AB]\.weight|embedding_[AB])$")
_TEXT_PARTS = ("embed_tokens", "layers", "norm")


class AdapterNames(AdapterKeyMapping, Mixin):
    """Renames the text model's tensors as they load. Overrides steps of `load_state_dict` and `load_adapter`."""

    def _renaming(self) -> tuple[str, str]:
        """A pattern for the start of a text model's tensor name in any of the classes, and that start in this one."""
        is_body, is_multimodal = self.base_model is self, hasattr(self.config, "vision_config")
        # A subclass may have a `norm` of its own beside its body.
        optional = "?" if is_body or not any(hasattr(self, part) for part in _TEXT_PARTS) else ""
        pattern = rf"^(?:model\.language_model\.|model\.|language_model\.){optional}(?=(?:{'|'.join(_TEXT_PARTS)})\.)"
        return pattern, ("" if is_body else "model.") + ("language_model." if is_multimodal else "")

    def _renamed(self, state_dict: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
        pattern, ours = self._renaming()
        names = {
            key: prefix + re.sub(pattern, ours, key[len(prefix) :]) for key in state_dict if key.startswith(prefix)
        }
        return {names.get(key, key): tensor for key, tensor in state_dict.items()}

    def _check_adapter(self, names: list[str]) -> None:
        """Refuse a LoRA adapter whose config names modules by paths that exist only in another class."""
        ours = self._renaming()[1]
        names = [name for name in names if ".lora_" in name and name.startswith(f"{ours}layers.")]
        paths = [without_wrappers(path) for path, _ in self.named_modules()] if names else []
        adapted = {path.partition(".lora_")[0] for path in paths if ".lora_" in path}
        # PEFT has yet to stack the adapters of experts that were stored one by one.
        wanted = {without_wrappers(name).partition(".lora_")[0] for name in names if ".experts." not in name}
        unmatched = sorted(wanted - adapted) if adapted else []
        for config in getattr(self, "peft_config", {}).values() if wanted else ():
            for key in getattr(config, "alpha_pattern", None) or ():
                if "model" in key and not any(re.match(rf"(.*\.)?({key})$", path) for path in paths):
                    unmatched.append(key)
        if unmatched:
            raise ValueError(
                f"The adapter's config does not reach {unmatched[0]} in {type(self).__name__}, whose layers are named "
                f"{ours}layers.*. Load the adapter on the class that it was trained on, or correct the paths in "
                f"its adapter_config.json."
            )

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: object, **kwargs: object
    ) -> None:
        renamed = self._renamed(state_dict, prefix)
        self._check_adapter([key.removeprefix(prefix) for key in renamed])
        # PEFT puts the adapter's name only into the keys that it found, and nothing here says which adapter is meant.
        if any(_UNNAMED_ADAPTER.search(key) for key in renamed.keys() - state_dict.keys()):
            raise ValueError(
                f"The adapter was trained on a class that names its layers differently from {type(self).__name__}. "
                f"Load it with PeftModel.from_pretrained, or pass key_mapping={dict([self._renaming()])} to "
                f"load_adapter."
            )
        state_dict.clear()
        state_dict.update(renamed)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    @classmethod
    def _load_pretrained_model(
        cls,
        model: PreTrainedModel,
        state_dict: dict[str, Tensor] | None,
        checkpoint_files: list[str] | None,
        load_config: LoadStateDictConfig,
        *args: object,
        **kwargs: object,
    ) -> tuple[LoadStateDictInfo, dict]:
        is_adapter = kwargs.get("expected_keys") is not None  # only `load_adapter` gives them
        if is_adapter and isinstance(model, AdapterNames):
            if state_dict is None:
                files = checkpoint_files or ()
                state_dict = {name: tensor for file in files for name, tensor in load_state_dict(file).items()}
            state_dict = model._renamed({name.removeprefix(_PEFT_PREFIX): t for name, t in state_dict.items()}, "")
            model._check_adapter(list(state_dict))
        return super()._load_pretrained_model(model, state_dict, checkpoint_files, load_config, *args, **kwargs)
