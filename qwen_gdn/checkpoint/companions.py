"""The files that go with a checkpoint's weights. Each is copied, or is known to be harmless, or is named."""

import dataclasses
import os
import shutil
import warnings
from collections.abc import Iterable
from pathlib import Path

from qwen_gdn.checkpoint import files
from qwen_gdn.checkpoint.staging import STAGING_PREFIX

# Weights and a trainer's state. Copied beside other weights, they would be stale or twice the size.
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp", ".gguf", ".onnx", ".index.json")
_ADAPTER_WEIGHTS = "adapter_model.bin"  # at the top of a checkpoint, Transformers loads it with the model
_TEMPLATES = "additional_chat_templates"
# What tools keep for themselves.
_HARMLESS = (".git", ".cache", "__pycache__", ".ipynb_checkpoints")


@dataclasses.dataclass
class Companions:
    """The files of the checkpoint folder `origin` other than its shards, its index and the stub."""

    origin: Path
    copied: list[Path] = dataclasses.field(default_factory=list)
    left_out: list[Path] = dataclasses.field(default_factory=list)

    @classmethod
    def find(cls, origin: Path) -> "Companions":
        """Sort the files of `origin`, and refuse a broken link among those to be copied."""
        found, shards = cls(origin), files.find_shards(origin)
        for path in _entries(origin):
            if path in shards or path.name in (files.INDEX, files.STUB_FILE):
                continue
            if path.name.endswith(_WEIGHT_SUFFIXES) and not path.is_dir():
                (found.copied if _adds_to(shards, path) else found.left_out).append(path)
            else:
                found._add(path)
        return found

    def _add(self, path: Path) -> None:
        files.check_link(path)
        if path.is_file():
            self.copied.append(path)
        elif self._is_plain_folder(path):
            for entry in _entries(path):
                self._add(entry)
        else:
            self.left_out.append(path)

    def _is_plain_folder(self, path: Path) -> bool:
        """Not another checkpoint, such as a trainer's or an adapter, and not a link, which could lead to anything."""
        if not path.is_dir() or (path.is_symlink() and path != self.origin / _TEMPLATES):
            return False
        return not any(name.endswith(_WEIGHT_SUFFIXES) for _, _, names in os.walk(path) for name in names)


def copy_companions(origin: Path, target: Path) -> None:
    """Copy all but the weights and the stub: the config, the tokenizer and processor files, the licence, subfolders."""
    companions = Companions.find(origin)
    if companions.left_out:
        names = ", ".join(f"{path.relative_to(origin)}{'/' * path.is_dir()}" for path in companions.left_out)
        warnings.warn(
            f"Not copied from {origin}: {names}. They hold other weights or a trainer's state, or are links to "
            f"folders or special files. Copy any that you need.",
            stacklevel=2,
        )
    warn_of_outside_links(origin, companions.copied)
    for path in companions.copied:
        copy = target / path.relative_to(origin)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)


def warn_of_outside_links(origin: Path, paths: Iterable[Path]) -> None:
    """Name those of `paths` whose content lies outside `origin`, since the copy may be published."""
    home = origin.resolve()
    outside = [path for path in paths if not (path.resolve().is_relative_to(home) or _is_hub_blob(home, path))]
    if outside:
        links = ", ".join(f"{path.relative_to(origin)} -> {path.resolve()}" for path in outside)
        warnings.warn(
            f"Links in {origin} lead outside it, and what they lead to is copied: {links}. Check these files before "
            f"you publish the copy.",
            stacklevel=2,
        )


def _is_hub_blob(folder: Path, path: Path) -> bool:
    """In the Hub's cache, `models--NAME/snapshots/COMMIT` holds links to the files in `models--NAME/blobs`."""
    repositories = [parent.parent for parent in folder.parents if parent.name == "snapshots"]
    return any(
        path.resolve().is_relative_to((owner / "blobs").resolve())
        for repository in repositories
        if repository.name.startswith("models--")
        for owner in (repository, repository.parent)  # repositories may share the blobs at the top of the cache
    )


def _adds_to(shards: list[Path], path: Path) -> bool:
    """Whether `path` has only tensors that the shards lack, as a separate file of `mtp.*` has."""
    if path.name == _ADAPTER_WEIGHTS:
        return path.is_file()
    if path.suffix != ".safetensors" or not path.is_file() or files.weight_files().match(path.name):
        return False
    try:
        names = files.read_headers([path]).keys()
    except ValueError:
        return False
    return names.isdisjoint(files.read_headers(shards))


def _entries(folder: Path) -> list[Path]:
    return sorted(
        path for path in folder.iterdir() if path.name not in _HARMLESS and not path.name.startswith(STAGING_PREFIX)
    )
