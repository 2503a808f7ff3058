"""A checkpoint folder on disk: its shards, and the stub that leads to our classes."""

import json
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from qwen_gdn.checkpoint.standalone import LATER_CLASSES, package_stub

Json = dict[str, Any]  # a JSON object

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"

# Saved checkpoints contain this text and these names, so both must work with every later version of the package.
# The import is inside `try` because Transformers otherwise tells the user to install a package of that name.
STUB_MODULE = "modeling_qwen_gdn"
STUB_FILE = f"{STUB_MODULE}.py"
_IMPORTS = '''"""Opens this checkpoint with the qwen_gdn package."""

try:
    import qwen_gdn
    from qwen_gdn import QwenGDNForCausalLM, QwenGDNForConditionalGeneration, QwenGDNModel
except ModuleNotFoundError as error:
    if error.name != "qwen_gdn":
        raise
    raise ImportError(
        "This checkpoint runs on the qwen_gdn package, which is not installed. Install it from a clone of the "
        "qwen_gdn project, as its README describes. Or load without trust_remote_code=True to get the stock model."
    ) from None
'''
STUB = _IMPORTS + LATER_CLASSES


class Stored(NamedTuple):
    """A tensor as a shard's header lists it."""

    file: Path
    dtype: str
    shape: tuple[int, ...]


def check_link(path: Path) -> None:
    """Refuse a symbolic link that leads nowhere. It would otherwise pass for a file that was never there."""
    if path.is_symlink() and not path.exists():
        raise FileNotFoundError(
            f"{path} is a broken link, to {path.readlink()}. Restore that file or delete the link. When you copy a "
            f"folder out of the Hub's cache, follow its links, as `cp -rL` does."
        )


def read_json(path: Path) -> Json:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Copy or download it again.") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} should hold a JSON object. Copy or download it again.")
    return content


def write_json(path: Path, content: Json) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def weight_files(variant: str = "") -> re.Pattern[str]:
    """Matches the names that `save_pretrained` gives to a single file, to shards and to their index."""
    tag = re.escape(variant)
    return re.compile(
        rf"(model{tag}((\.safetensors)?-\d{{5}}-of-\d{{5}})?\.safetensors|model\.safetensors\.index{tag}\.json)\Z"
    )


def find_shards(folder: Path) -> list[Path]:
    """The weight files that Transformers would load from `folder`; none if it has no safetensors checkpoint."""
    check_link(folder / WEIGHTS)
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    check_link(folder / INDEX)
    if not (folder / INDEX).is_file():
        return []
    names = sorted(set(read_index(folder / INDEX)["weight_map"].values()))
    for name in names:
        check_link(folder / name)
        if Path(name).name != name or not (folder / name).is_file():
            raise FileNotFoundError(f"{folder / INDEX} lists {name}, which is not in that folder. Fetch it again.")
    return [folder / name for name in names]


def read_index(path: Path) -> Json:
    index = read_json(path)
    places = index.get("weight_map")
    if not (isinstance(places, dict) and places and all(isinstance(name, str) for name in places.values())):
        raise ValueError(f"{path} has no weight_map that names each tensor's file. Copy or download it again.")
    return index


def make_index(shards: list[Path]) -> Json:
    return {
        "metadata": {"total_size": sum(map(_data_bytes, shards))},
        "weight_map": {name: entry.file.name for name, entry in read_headers(shards).items()},
    }


def _data_bytes(shard: Path) -> int:
    """A safetensors file is the length of its header in 8 bytes, the header, and the tensors."""
    with shard.open("rb") as file:
        return shard.stat().st_size - 8 - int.from_bytes(file.read(8), "little")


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


def write_entry_points(folder: Path, config: Json, standalone: bool = False, code: Path | None = None) -> None:
    """Write the stub, with the package inside if `standalone`, and `config` with an `auto_map` that points at it.

    `code` is the folder in which the source's own `auto_map` finds its modules, if that is not `folder`.
    """
    classes = {"AutoModel": "QwenGDNModel", "AutoModelForCausalLM": "QwenGDNForCausalLM"}
    classes |= {
        f"AutoModelFor{task}": f"QwenGDNFor{task}" for task in ("SequenceClassification", "TokenClassification")
    }
    if "text_config" in config:
        classes["AutoModelForImageTextToText"] = classes["AutoModelForMultimodalLM"] = "QwenGDNForConditionalGeneration"
    (folder / STUB_FILE).write_text(package_stub() if standalone else STUB, encoding="utf-8")
    ours = {auto: f"{STUB_MODULE}.{name}" for auto, name in classes.items()}
    write_json(folder / CONFIG, {**config, "auto_map": _other_entries(config, ours, code or folder) | ours})


def _other_entries(config: Json, ours: Json, code: Path) -> Json:
    """The entries of the source's own `auto_map` that can stay beside ours. The rest are named in a warning."""
    entries = (config.get("auto_map") or {}).items()
    foreign = {auto: target for auto, target in entries if f"{STUB_MODULE}." not in str(target)}
    # Our classes are built from the stock config class.
    kept = {auto: target for auto, target in foreign.items() if auto not in (*ours, "AutoConfig")}
    kept = {auto: target for auto, target in kept.items() if _finds_code(target, code)}
    if dropped := [f"{auto} ({target})" for auto, target in foreign.items() if auto not in kept]:
        warnings.warn(
            f"The source's auto_map names code of its own for {', '.join(dropped)}. The new {CONFIG} does not, so "
            f"that code will not run. If the model needs it, keep the source and load that.",
            stacklevel=3,
        )
    return kept


def _finds_code(target: object, folder: Path) -> bool:
    """A target is `module.Class`, or `repository--module.Class`. A tokenizer has a list of them."""
    names = [str(name) for name in (target if isinstance(target, list) else [target]) if name is not None]
    return all("--" in name or (folder / f"{name.rpartition('.')[0]}.py").is_file() for name in names)
