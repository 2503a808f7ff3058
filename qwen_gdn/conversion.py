"""Turns an upstream checkpoint into a folder that `trust_remote_code=True` opens with our classes."""

import codecs
import errno
import os
import re
import sys
from pathlib import Path
from typing import Literal

import torch
from huggingface_hub.utils import tqdm
from transformers import PreTrainedModel

from qwen_gdn.checkpoint import files
from qwen_gdn.checkpoint.companions import copy_companions, warn_of_outside_links
from qwen_gdn.checkpoint.extra import HEAD
from qwen_gdn.checkpoint.hub import fetch, read_config, refuse_gguf
from qwen_gdn.checkpoint.quantized_copy import write_quantized
from qwen_gdn.checkpoint.quantizer import already_quantized, check_group_order, make_plan, settings_of, stored_settings
from qwen_gdn.checkpoint.staging import check_empty, staged
from qwen_gdn.checkpoint.validation import parse_config
from qwen_gdn.modeling import QwenGDNForCausalLM
from qwen_gdn.quantization import formats

_UNQUANTIZED = ("BF16", "F16", "F32", "F64")
_BLOCK_BYTES = 4 * 2**20


def convert(
    source: str | os.PathLike,
    destination: str | os.PathLike,
    *,
    standalone: bool = False,
    quantize: Literal["fp8", "int4"] | None = None,
) -> Path:
    """Copy the checkpoint `source`, a folder or a Hub name, to `destination`, and add `auto_map` and the stub.

    The weights are checked by their headers and copied byte for byte, with the tokenizer and processor files.
    A warning names each file that is left out, and each link that leads outside `source`.
    `destination` must be new or empty, and gets its files only once all are there. Returns its path.
    With `standalone`, the stub holds the whole package, and the folder loads where that is not installed.
    With `quantize`, the weights are quantized one matrix at a time, as `QuantizationConfig` would.
    """
    target = Path(destination).expanduser()
    check_empty(target)
    origin = fetch(source)
    if target.resolve().is_relative_to(origin.resolve()):
        raise ValueError(f"{target} is inside the source, {origin}, which must not change. Choose another destination.")
    config = read_config(origin / files.CONFIG, source)
    shards = files.find_shards(origin)
    if not shards:
        refuse_gguf(origin)
        raise FileNotFoundError(
            f"{source} has neither {files.WEIGHTS} nor {files.INDEX}. Give a checkpoint in safetensors format."
        )
    model, stored = _empty_model(config, source), files.read_headers(shards)
    settings = stored_settings(model.config)
    if settings and quantize is not None:
        raise already_quantized(source)
    if formats.is_ours(settings):
        formats.check_settings(settings, source)
        check_group_order(make_plan(model, stored, settings, source), stored, source)
    _check_tensors(model, stored, source)
    plan = None if quantize is None else make_plan(model, stored, quantize, source)

    try:
        with staged(target, replace=False) as scratch:
            copy_companions(origin, scratch)
            warn_of_outside_links(origin, shards)
            if plan is not None:
                write_quantized(plan, stored, scratch)
                config["quantization_config"] = settings_of(plan, stored)
            else:
                _copy_weights(shards, scratch)
                if shards != [origin / files.WEIGHTS]:
                    _copy_index(origin / files.INDEX, shards, scratch)
            files.write_entry_points(scratch, config, standalone)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        remedy = "Make room there for a copy of the checkpoint, or choose another destination."
        raise OSError(error.errno, f"Cannot write {target}: {error.strerror}. {remedy}") from None
    return target


def _copy_weights(paths: list[Path], target: Path) -> None:
    """Copies, not links: a later save that writes into one of these files must not reach the source."""
    total = sum(path.stat().st_size for path in paths)
    pause = 0.1 if sys.stderr.isatty() else 10  # a log keeps every update
    with tqdm(desc="Copying weights", total=total, unit="B", unit_scale=True, mininterval=pause) as bar:
        for path in paths:
            with path.open("rb") as original, (target / path.name).open("wb") as copy:
                while block := original.read(_BLOCK_BYTES):
                    bar.update(copy.write(block))


def _copy_index(path: Path, shards: list[Path], target: Path) -> None:
    """Some tools leave out the metadata, and some editors add a byte order mark. Transformers reads neither."""
    index = files.read_index(path)
    if isinstance(index.get("metadata"), dict):
        (target / path.name).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
    else:
        files.write_json(target / path.name, index | {"metadata": files.make_index(shards)["metadata"]})


def _empty_model(config: files.Json, source: object) -> PreTrainedModel:
    """The language model that `config` describes, without weights."""
    parsed = parse_config(config, source)
    try:
        with torch.device("meta"):
            return QwenGDNForCausalLM.from_config(parsed)
    except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise ValueError(f"No model can be built from the {files.CONFIG} of {source}. {cause}") from None


def _check_tensors(model: PreTrainedModel, stored: dict[str, files.Stored], source: object) -> None:
    """Refuse a checkpoint that lacks a tensor of `model`, or has one of the wrong shape."""
    body = next(
        (p for p in ("model.language_model.", "language_model.", "model.") if _any_under(stored, f"{p}layers.")), ""
    )
    wanted = {re.sub(r"^model\.", body, name): tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    if model.config.tie_word_embeddings:  # either of the two will do
        del wanted[HEAD if HEAD not in stored else f"{body}embed_tokens.weight"]
    elif HEAD not in stored and "score.weight" in stored:  # a classifier
        del wanted[HEAD]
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
    elif coded := [name for name in wanted if name in stored and stored[name].dtype not in _UNQUANTIZED]:
        raise ValueError(
            f"{coded[0]} in {stored[coded[0]].file} is quantized to {stored[coded[0]].dtype}, but {files.CONFIG} has "
            f"no quantization_config that says how. {formats.REMEDY}"
        )
    if missing := wanted.keys() - stored.keys():
        raise files.missing_tensors(source, missing)
    for name, shape in wanted.items():
        if stored[name].shape != shape:
            raise ValueError(
                f"{name} in {stored[name].file} has shape {stored[name].shape}, but {files.CONFIG} calls for "
                f"{shape}. Check that the config belongs to these weights."
            )


def _any_under(stored: dict[str, files.Stored], prefix: str) -> bool:
    return any(name.startswith(prefix) for name in stored)
