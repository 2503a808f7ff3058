"""The checkpoint that a command names: checked, and its tokenizer loaded, before any weights are fetched."""

import os
import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, snapshot_download
from transformers import AutoTokenizer

from qwen_gdn.checkpoint import files
from qwen_gdn.checkpoint.config import check_model_type
from qwen_gdn.quantization import formats


def check_source(source: str | os.PathLike) -> None:
    """Refuse a folder or Hub name that is not a checkpoint of a model that we run. Only its config is fetched."""
    path = Path(source).expanduser()
    if not (path / files.CONFIG).is_file():
        refuse_gguf(path)
    if path.is_dir():
        read_config(path / files.CONFIG, source)
        return
    if path.exists() or not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
        raise FileNotFoundError(f"{source} is not a folder. Give the folder of a checkpoint, or its Hub name.")
    try:
        config_file = hf_hub_download(source, files.CONFIG)
    except OSError as error:
        raise FileNotFoundError(
            f"{source} is not a folder, and the Hub gave no {files.CONFIG} for it. Check the name, your login and "
            f"the connection."
        ) from error
    read_config(Path(config_file), source)


def fetch(source: str | os.PathLike) -> Path:
    """The folder that holds `source`, downloaded if it is a Hub name."""
    check_source(source)  # before gigabytes of the wrong model arrive
    if (path := Path(source).expanduser()).is_dir():
        return path
    return Path(snapshot_download(str(source), ignore_patterns=["*.bin", "*.pt", "*.pth", "*.gguf", "*.onnx"]))


def read_config(path: Path, source: object) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{source} has no {files.CONFIG}. Give the folder of a checkpoint, or its Hub name.")
    config = files.read_json(path)
    check_model_type(config.get("model_type"), source)
    formats.check_quantization(config, source)
    return config


def refuse_gguf(path: Path) -> None:
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        if file.suffix == ".gguf" and file.is_file():
            raise ValueError(f"{file} is in GGUF format, but qwen_gdn reads only safetensors. {formats.REMEDY}")


def load_tokenizer(name: str) -> Any:
    check_source(name)
    remedy = "Copy tokenizer.json and tokenizer_config.json from the model that it came from."
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, KeyError) as error:
        raise ValueError(f"The tokenizer of {name} does not load ({error}). {remedy}") from None
    if not tokenizer("a", add_special_tokens=False).input_ids:  # without its files, Transformers makes an empty one
        raise FileNotFoundError(f"{name} has no tokenizer. {remedy}")
    return tokenizer


def half_precision() -> torch.dtype | None:
    """The 16-bit type that the GPU computes in; None without a GPU."""
    if not torch.cuda.is_available():
        return None
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
