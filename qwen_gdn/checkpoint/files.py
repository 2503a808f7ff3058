"""A checkpoint folder on disk: its shards, the stub that leads to our classes, and how it is written safely."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from qwen_gdn.checkpoint.standalone import package_stub

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
STAGING_PREFIX = ".qwen_gdn-unfinished-"

# Saved checkpoints contain this text and these names, so both must work with every later version of the package.
# The import is inside `try` because Transformers otherwise tells the user to install a package of that name.
STUB_MODULE = "modeling_qwen_gdn"
STUB_FILE = f"{STUB_MODULE}.py"
STUB = '''"""Opens this checkpoint with the qwen_gdn package."""

try:
    from qwen_gdn import QwenGDNForCausalLM, QwenGDNForConditionalGeneration, QwenGDNModel
except ModuleNotFoundError as error:
    if error.name != "qwen_gdn":
        raise
    raise ImportError(
        "This checkpoint runs on the qwen_gdn package, which is not installed. Install it from a clone of the "
        "qwen_gdn project, as its README describes. Or load without trust_remote_code=True to get the stock model."
    ) from None
'''


class Stored(NamedTuple):
    """A tensor as a shard's header lists it."""

    file: Path
    dtype: str
    shape: tuple[int, ...]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Copy or download it again.") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} should hold a JSON object. Copy or download it again.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def find_shards(folder: Path) -> list[Path]:
    """The weight files that Transformers would load from `folder`; none if it has no safetensors checkpoint."""
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if not (folder / INDEX).is_file():
        return []
    names = sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))
    for name in names:
        if Path(name).name != name or not (folder / name).is_file():
            raise FileNotFoundError(f"{folder / INDEX} lists {name}, which is not in that folder. Fetch it again.")
    return [folder / name for name in names]


def read_headers(shards: Iterable[Path]) -> dict[str, Stored]:
    """Every tensor in `shards`, by name, without reading its values."""
    tensors = {}
    for shard in shards:
        try:
            with safe_open(shard, framework="pt") as opened:
                for name in opened.keys():  # noqa: SIM118  (not a dict)
                    part = opened.get_slice(name)
                    tensors[name] = Stored(shard, part.get_dtype(), tuple(part.get_shape()))
        except SafetensorError as error:
            raise ValueError(f"{shard} is truncated or damaged ({error}). Copy or download it again.") from None
    return tensors


def missing_tensors(source: object, names: Iterable[str]) -> ValueError:
    """The error for a checkpoint that lacks `names`."""
    listed = sorted(names)
    more = f" and {len(listed) - 8} more" if len(listed) > 8 else ""
    remedy = "Copy or download the checkpoint again, and check that config.json belongs to these weights."
    if all("visual." in name for name in listed):
        remedy = "Load it with QwenGDNForCausalLM or AutoModelForCausalLM, which need no vision tower."
    return ValueError(f"The checkpoint {source} lacks {', '.join(listed[:8])}{more}. {remedy}")


def write_entry_points(folder: Path, config: dict[str, Any], standalone: bool = False) -> None:
    """Write the stub, with the package inside if `standalone`, and `config` with an `auto_map` that points at it."""
    classes = {"AutoModel": "QwenGDNModel", "AutoModelForCausalLM": "QwenGDNForCausalLM"}
    if "text_config" in config:
        classes["AutoModelForImageTextToText"] = "QwenGDNForConditionalGeneration"
    (folder / STUB_FILE).write_text(package_stub() if standalone else STUB, encoding="utf-8")
    write_json(
        folder / CONFIG, {**config, "auto_map": {auto: f"{STUB_MODULE}.{ours}" for auto, ours in classes.items()}}
    )


@contextlib.contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """A scratch folder whose files move to `destination` only if the block succeeds.

    Files are replaced, never written over, so a model that still maps the old ones, and whatever they link to, is safe.
    """
    existed = destination.is_dir()
    scratch = (destination if existed else destination.parent) / f"{STAGING_PREFIX}{uuid.uuid4().hex[:8]}"
    scratch.mkdir(parents=True)
    try:
        yield scratch
        if not destination.is_dir():
            scratch.rename(destination)
            return
        # The index follows its shards and the config comes last: nothing refers to a file that is not there yet.
        for path in sorted(scratch.iterdir(), key=lambda path: (path.name == CONFIG, path.suffix == ".json")):
            os.replace(path, destination / path.name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
