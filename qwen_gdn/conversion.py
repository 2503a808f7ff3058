"""Turns an upstream checkpoint into a folder that `trust_remote_code=True` opens with our classes."""

import errno
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.utils import tqdm
from transformers import AutoConfig

from qwen_gdn.modeling import QwenGDNForCausalLM, folder, quantised
from qwen_gdn.modeling.carried import HEAD
from qwen_gdn.modeling.configs import check_model_type

# Weights in other formats, and a trainer's state.
_NOT_COPIED = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".index.json")
_TEMPLATES = "additional_chat_templates"
_UNQUANTISED = ("BF16", "F16", "F32", "F64")
_BLOCK_BYTES = 4 * 2**20


def convert(source: str | os.PathLike, destination: str | os.PathLike, *, standalone: bool = False) -> Path:
    """Copy the checkpoint `source`, a folder or a Hub name, to `destination`, and add `auto_map` and the stub.

    The weights are checked by their headers and copied byte for byte, with the tokenizer and processor files.
    `destination` must be new or empty, and gets its files only once all are there. Returns its path.
    With `standalone`, the stub holds the whole package, and the folder loads where that is not installed.
    """
    target = Path(destination).expanduser()
    if target.exists() and not (target.is_dir() and _is_empty(target)):
        raise FileExistsError(f"{target} exists and is not an empty folder. Choose a new destination, or empty it.")
    origin = fetch(source)
    if target.resolve().is_relative_to(origin.resolve()):
        raise ValueError(f"{target} is inside the source, {origin}, which must not change. Choose another destination.")
    config = _read_config(origin / folder.CONFIG, source)
    shards = folder.find_shards(origin)
    if not shards:
        _refuse_gguf(origin)
        raise FileNotFoundError(
            f"{source} has neither {folder.WEIGHTS} nor {folder.INDEX}. Give a checkpoint in safetensors format."
        )
    _check_tensors(origin, folder.read_headers(shards), source)

    index = [] if shards == [origin / folder.WEIGHTS] else [origin / folder.INDEX]
    try:
        with folder.staged(target) as scratch:
            _copy_weights([*shards, *index], scratch)
            copy_companions(origin, scratch)
            folder.write_entry_points(scratch, config, standalone)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        remedy = "Make room there for a copy of the checkpoint, or choose another destination."
        raise OSError(error.errno, f"Cannot write {target}: {error.strerror}. {remedy}") from None
    return target


def _is_empty(path: Path) -> bool:
    return all(entry.name.startswith(folder.STAGING_PREFIX) for entry in path.iterdir())


def _copy_weights(paths: list[Path], target: Path) -> None:
    """Copies, not links: a later save that writes into one of these files must not reach the source."""
    total = sum(path.stat().st_size for path in paths)
    pause = 0.1 if sys.stderr.isatty() else 10  # a log keeps every update
    with tqdm(desc="Copying weights", total=total, unit="B", unit_scale=True, mininterval=pause) as bar:
        for path in paths:
            with path.open("rb") as original, (target / path.name).open("wb") as copy:
                while block := original.read(_BLOCK_BYTES):
                    bar.update(copy.write(block))


def copy_companions(origin: Path, target: Path) -> None:
    """Copy all but the weights and the stub: the config, the tokenizer and processor files, the licence."""
    for path in origin.iterdir():
        if path.is_file() and not path.name.endswith(_NOT_COPIED) and path.name != folder.STUB_FILE:
            shutil.copyfile(path, target / path.name)
    if (origin / _TEMPLATES).is_dir():
        shutil.copytree(origin / _TEMPLATES, target / _TEMPLATES, copy_function=shutil.copyfile)


def check_source(source: str | os.PathLike) -> None:
    """Refuse a folder or Hub name that is not a checkpoint of a model that we run. Only its config is fetched."""
    path = Path(source).expanduser()
    if not (path / folder.CONFIG).is_file():
        _refuse_gguf(path)
    if path.is_dir():
        _read_config(path / folder.CONFIG, source)
        return
    if path.exists() or not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
        raise FileNotFoundError(f"{source} is not a folder. Give the folder of a checkpoint, or its Hub name.")
    try:
        config_file = hf_hub_download(source, folder.CONFIG)
    except OSError as error:
        raise FileNotFoundError(
            f"{source} is not a folder, and the Hub gave no {folder.CONFIG} for it. Check the name, your login and "
            f"the connection."
        ) from error
    _read_config(Path(config_file), source)


def fetch(source: str | os.PathLike) -> Path:
    """The folder that holds `source`, downloaded if it is a Hub name."""
    check_source(source)  # before gigabytes of the wrong model arrive
    if (path := Path(source).expanduser()).is_dir():
        return path
    return Path(snapshot_download(str(source), ignore_patterns=["*.bin", "*.pt", "*.pth", "*.gguf", "*.onnx"]))


def _read_config(path: Path, source: object) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{source} has no {folder.CONFIG}. Give the folder of a checkpoint, or its Hub name.")
    config = folder.read_json(path)
    check_model_type(config.get("model_type"), source)
    quantised.check_quantisation(config, source)
    return config


def _refuse_gguf(path: Path) -> None:
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        if file.suffix == ".gguf" and file.is_file():
            raise ValueError(f"{file} is in GGUF format, but qwen_gdn reads only safetensors. {quantised.REMEDY}")


def _check_tensors(origin: Path, stored: dict[str, folder.Stored], source: object) -> None:
    """Refuse a checkpoint that lacks a tensor of its language model, or has one of the wrong shape."""
    config = AutoConfig.from_pretrained(origin, trust_remote_code=False)
    with torch.device("meta"):
        model = QwenGDNForCausalLM.from_config(config)
    body = next((p for p in ("model.language_model.", "language_model.", "model.") if _any_under(stored, p)), "")
    wanted = {re.sub(r"^model\.", body, name): tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    if model.config.tie_word_embeddings:  # either of the two will do
        del wanted[HEAD if HEAD not in stored else f"{body}embed_tokens.weight"]
    for name in [name for name in wanted if ".experts." in name and name not in stored]:
        owner, _, stack = name.rpartition(".")
        if _any_under(stored, f"{owner}.0."):  # stored one expert at a time
            count, height, width = wanted.pop(name)
            parts = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
            shape = (height // len(parts), width)
            wanted |= {f"{owner}.{number}.{part}.weight": shape for number in range(count) for part in parts}

    if getattr(model.config, "quantization_config", None) is not None:  # each format has its own names and shapes
        modules = {name.rpartition(".")[0] for name in stored}
        wanted = {name: shape for name, shape in wanted.items() if name.removesuffix(".weight") not in modules}
        stored = {name: entry._replace(shape=wanted.get(name, ())) for name, entry in stored.items()}
    elif coded := [name for name in wanted if name in stored and stored[name].dtype not in _UNQUANTISED]:
        raise ValueError(
            f"{coded[0]} in {stored[coded[0]].file} is quantised to {stored[coded[0]].dtype}, but {folder.CONFIG} has "
            f"no quantization_config that says how. {quantised.REMEDY}"
        )
    if missing := wanted.keys() - stored.keys():
        raise folder.missing_tensors(source, missing)
    for name, shape in wanted.items():
        if stored[name].shape != shape:
            raise ValueError(
                f"{name} in {stored[name].file} has shape {stored[name].shape}, but {folder.CONFIG} calls for "
                f"{shape}. Check that the config belongs to these weights."
            )


def _any_under(stored: dict[str, folder.Stored], prefix: str) -> bool:
    return any(name.startswith(prefix) for name in stored)
