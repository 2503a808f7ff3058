"""From what a caller passes to the config that a model is built from."""

import copy
import os
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import find_adapter_config_file

from qwen_gdn.checkpoint import files
from qwen_gdn.checkpoint.staging import UNFINISHED_SAVE
from qwen_gdn.checkpoint.validation import MODEL_TYPES, check_model_type, check_values, parse_config

__all__ = ["MODEL_TYPES", "adapter_base", "check_model_type", "load_config", "missing_config", "text_config"]

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# Attributes of a config that `from_pretrained` wants to see as its own arguments.
_LOADER_OPTIONS = ("dtype", "torch_dtype", "quantization_config", "distributed_config", "fusion_config")


def load_config(source: str | os.PathLike | None, options: dict[str, Any]) -> PreTrainedConfig:
    """The config for `from_pretrained(source, **options)`. The options that set its fields are used up."""
    config = options.pop("config", None)
    place = source if config is None or isinstance(config, PreTrainedConfig) else config
    if source is not None and options.get("use_safetensors") is not False and not options.get("variant"):
        _check_index(Path(source, options.get("subfolder") or ""))
    if isinstance(config, PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        config = _fetch_config(str(place), {name: options[name] for name in _HUB_OPTIONS if name in options})
    for name in [name for name in options if name not in _LOADER_OPTIONS]:
        owners = [part for part in (config, config.get_text_config()) if hasattr(part, name)]
        if owners:
            value = options.pop(name)
            if name in config.sub_configs and isinstance(value, dict):
                getattr(config, name).update(value)
                continue
            for owner in owners:
                setattr(owner, name, value)
    check_model_type(config.model_type, place)
    check_values(config, place, check_dtype=(options.get("dtype") or options.get("torch_dtype")) in (None, "auto"))
    return config


def _fetch_config(place: str, hub: dict[str, Any]) -> PreTrainedConfig:
    """The config of a checkpoint, or of an adapter's base."""
    folder = Path(place, hub.get("subfolder") or "")
    if (folder / files.CONFIG).is_file():
        files.read_json(folder / files.CONFIG)  # for its errors
    fields = PreTrainedConfig.get_config_dict(place, **hub)[0]
    if not fields and (adapter := find_adapter_config_file(place, **hub)):
        place, hub = adapter_base(Path(adapter)), {**hub, "revision": None, "subfolder": ""}
        fields = PreTrainedConfig.get_config_dict(place, **hub)[0]
    if not fields:
        raise missing_config(place)
    parse_config(fields, place)
    return AutoConfig.from_pretrained(place, trust_remote_code=False, **hub)


def adapter_base(adapter_config: Path) -> str:
    """The folder or Hub name of the checkpoint that an adapter was trained on."""
    base = files.read_json(adapter_config).get("base_model_name_or_path")
    if not isinstance(base, str) or not base:
        raise ValueError(f"{adapter_config} names no base model. Set its base_model_name_or_path.")
    return base


def missing_config(source: str | os.PathLike) -> FileNotFoundError:
    """The error for a checkpoint without a config."""
    files.check_link(Path(source, files.CONFIG))
    if (workspace := Path(source, UNFINISHED_SAVE)).is_dir():
        return FileNotFoundError(
            f"{source} has no {files.CONFIG}, because a save into it is running or was killed. If it was killed, save "
            f"again. The files that it had taken out are in {workspace / 'old'}, and those that it had yet to put in "
            f"are in {workspace / 'new'}."
        )
    return FileNotFoundError(f"{source} has no {files.CONFIG}. Give the folder of a checkpoint, or its Hub name.")


def _check_index(folder: Path) -> None:
    """Transformers raises a bare KeyError for an index that lacks a field."""
    index = folder / files.INDEX
    if (folder / files.WEIGHTS).is_file() or not index.is_file():
        return
    if not isinstance(files.read_index(index).get("metadata"), dict):
        raise ValueError(
            f'{index} has no metadata, which Transformers needs. Add "metadata": {{}} to it, or load the copy that '
            f"`qwen-gdn convert` writes."
        )


def text_config(config: PreTrainedConfig) -> PreTrainedConfig:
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
