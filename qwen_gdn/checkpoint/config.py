"""From what a caller passes to the config that a model is built from."""

import copy
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import find_adapter_config_file

from qwen_gdn.checkpoint.files import read_json

MODEL_TYPES = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next")

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# Attributes of a config that `from_pretrained` wants to see as its own arguments.
_LOADER_OPTIONS = ("dtype", "torch_dtype", "quantization_config", "distributed_config", "fusion_config")


def check_model_type(model_type: object, source: object) -> None:
    if model_type not in MODEL_TYPES:
        raise ValueError(
            f"{source} has model_type {model_type!r}, but qwen_gdn runs only {', '.join(MODEL_TYPES)}. "
            f"Give it a Qwen3.5, Qwen3.6 or Qwen3-Next model."
        )


def load_config(source: Any, options: dict[str, Any]) -> PreTrainedConfig:
    """The config for `from_pretrained(source, **options)`. The options that set its fields are used up."""
    config = options.pop("config", None)
    if isinstance(config, PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        hub = {name: options[name] for name in _HUB_OPTIONS if name in options}
        place = source if config is None else config
        fields = PreTrainedConfig.get_config_dict(place, **hub)[0]
        if not fields and (adapter := find_adapter_config_file(place, **hub)):
            place, hub = read_json(Path(adapter))["base_model_name_or_path"], {**hub, "revision": None, "subfolder": ""}
            fields = PreTrainedConfig.get_config_dict(place, **hub)[0]
        if not fields:
            raise FileNotFoundError(f"{place} has no config.json. Give the folder or Hub name of a checkpoint.")
        check_model_type(fields.get("model_type"), place)
        config = AutoConfig.from_pretrained(place, trust_remote_code=False, **hub)
    for name in [name for name in options if name not in _LOADER_OPTIONS]:
        owners = [part for part in (config, config.get_text_config()) if hasattr(part, name)]
        if owners:
            value = options.pop(name)
            if name in config.sub_configs and isinstance(value, dict):
                getattr(config, name).update(value)
                continue
            for owner in owners:
                setattr(owner, name, value)
    return config


def text_config(config: Any) -> Any:
    """The language model's config, with what only the multimodal one around it may say."""
    if not hasattr(config, "text_config"):
        return config
    text = copy.deepcopy(config.text_config)
    text.name_or_path = config.name_or_path
    text.dtype = text.dtype or config.dtype
    text.tie_word_embeddings = text.tie_word_embeddings or config.tie_word_embeddings
    if getattr(config, "quantization_config", None) is not None:
        text.quantization_config = config.quantization_config
    return text
