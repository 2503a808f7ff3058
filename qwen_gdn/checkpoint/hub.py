"""The checkpoint that a command names: checked, and its tokenizer loaded, before any weights are fetched."""

import os
import re
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError
from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from qwen_gdn.checkpoint import files
from qwen_gdn.checkpoint.companions import Companions
from qwen_gdn.checkpoint.config import adapter_base, missing_config
from qwen_gdn.checkpoint.validation import check_values, parse_config
from qwen_gdn.quantization import formats

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


def check_source(source: str | os.PathLike) -> None:
    """Refuse a folder or Hub name that is not a checkpoint of a model that we run. Only its config is fetched."""
    config_file = _find_config(source)
    if config_file.name == files.ADAPTER_CONFIG:
        raise ValueError(
            f"{source} has no {files.CONFIG}: it is an adapter for {adapter_base(config_file)}. Give that model, or "
            f"the folder into which the adapter was merged."
        )
    read_config(config_file, source)


def find_base(source: str) -> str:
    """The checkpoint that `source` runs on, checked: `source` itself, or its base if it is an adapter."""
    config_file = _find_config(source)
    if config_file.name == files.CONFIG:
        read_config(config_file, source)
        return source
    base = adapter_base(config_file)
    try:
        check_source(base)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"The base of the adapter {source} is missing: {error} If it has moved, correct base_model_name_or_path "
            f"in {config_file}."
        ) from None
    return base


def _find_config(source: str | os.PathLike) -> Path:
    """The config of a checkpoint, or else of an adapter."""
    path, names = Path(source).expanduser(), (files.CONFIG, files.ADAPTER_CONFIG)
    if found := [path / name for name in names if (path / name).is_file()]:
        return found[0]
    refuse_gguf(path)
    if path.is_dir():
        raise missing_config(path)
    if path.exists() or not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
        raise FileNotFoundError(f"{source} is not a folder. Give the folder of a checkpoint, or its Hub name.")
    try:
        try:
            return Path(hf_hub_download(source, files.CONFIG))
        except EntryNotFoundError:
            return Path(hf_hub_download(source, files.ADAPTER_CONFIG))
    except OSError as error:
        raise FileNotFoundError(
            f"{source} is not a folder, and the Hub gave no {files.CONFIG} for it. Check the name, your login and "
            f"the connection."
        ) from error


def fetch(source: str | os.PathLike) -> Path:
    """The folder that holds `source`, downloaded if it is a Hub name."""
    check_source(source)  # before gigabytes of the wrong model arrive
    if not (path := Path(source).expanduser()).is_dir():
        path = Path(snapshot_download(str(source), ignore_patterns=["*.bin", "*.pt", "*.pth", "*.gguf", "*.onnx"]))
    Companions.find(path)  # refuses a broken link now, and not after hours of training
    return path


def read_config(path: Path, source: object) -> files.Json:
    """The fields of a config.json, checked."""
    fields = files.read_json(path)
    check_values(parse_config(fields, source), source)
    formats.check_quantization(fields, source)
    return fields


def refuse_gguf(path: Path) -> None:
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        if file.suffix == ".gguf" and file.is_file():
            raise ValueError(f"{file} is in GGUF format, but qwen_gdn reads only safetensors. {formats.REMEDY}")


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    """The tokenizer of a checkpoint. An adapter that was saved without one has its base's."""
    if (base := find_base(name)) != name and not get_tokenizer_config(name):
        name = base
    for file in _TOKENIZER_FILES:
        files.check_link(Path(name, file))
    remedy = "Copy tokenizer.json and tokenizer_config.json from the model that it came from."
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises a bare Exception for a damaged file
        raise ValueError(f"The tokenizer of {name} does not load ({error}). {remedy}") from None
    if not tokenizer("a", add_special_tokens=False).input_ids:  # without its files, Transformers makes an empty one
        raise FileNotFoundError(f"{name} has no tokenizer. {remedy}")
    return tokenizer


def half_precision() -> torch.dtype | None:
    """The 16-bit type that the GPU computes in; None without a GPU."""
    if not torch.cuda.is_available():
        return None
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
