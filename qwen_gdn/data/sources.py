"""From the name of some data to its rows: a file, a folder, a `save_to_disk` folder, or a data set on the Hub."""

import json
import mimetypes
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Protocol

from qwen_gdn.data.arrow import BATCH_ROWS, rows_of
from qwen_gdn.data.files import suffix_of
from qwen_gdn.data.readers import READERS
from qwen_gdn.data.reading import Reading, Row

_KINDS = f"{', '.join(READERS)}, gzipped or not"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_NOT_DATA = re.compile(  # hidden files, a data set's card, and what archivers and `datasets` put beside the data
    r"\..*|__MACOSX|_SUCCESS|dataset_infos?\.json|(readme|licen[cs]e|notice|changelog|citation|dataset_?card)"
    r"([._-][a-z]{2})?(\.md|\.txt|\.cff)?",
    re.IGNORECASE,
)


class Source(Protocol):
    """Data that can be read any number of times."""

    name: str
    size: int  # in bytes, as `Reading.progress` counts them

    def rows(self, reading: Reading) -> Iterator[Row]: ...


def open_source(
    name: str | Path, split: str | None = None, subset: str | None = None, exclude: Collection[Path] = ()
) -> Source:
    """`exclude` lists files and folders that are not part of the data, even if its folder holds them."""
    path = Path(name).expanduser()
    if not path.exists():
        if _HUB_NAME.fullmatch(str(name)) and suffix_of(path) not in READERS and not path.parent.exists():
            return _HubDataset(str(name), split, subset)
        raise FileNotFoundError(f"{name} does not exist. Give a file ({_KINDS}), a folder, or a data set's Hub name.")
    if subset is not None:
        raise ValueError(f"--subset is for a data set on the Hub, but {name} is on this machine. Drop that flag.")
    if split is not None and not (path / "dataset_dict.json").is_file():
        raise ValueError(f"--split is for a data set with splits, but {name} has none. Give that split's files.")
    return _Files(path, split, exclude)


class _Files:
    def __init__(self, path: Path, split: str | None, exclude: Collection[Path]) -> None:
        self.name, self._split = str(path), split
        self._visited = {other.resolve() for other in exclude} - {path.resolve()}
        self._notes: list[str] = []
        self._others: list[Path] = []
        if path.is_dir():
            self._paths = list(self._walk(path))
            if not self._paths:
                raise FileNotFoundError(f"{path} holds no data file. Give a folder with files of {_KINDS}.")
            self._notes.append(f"Data files in {path}: {_listed(self._paths, path)}.")
            if self._others:
                self._notes.append(f"Not read, as their format is unknown: {_listed(self._others, path)}.")
        elif not path.is_file():
            raise FileNotFoundError(f"{path} is not a file or a folder. Save the data in a file of {_KINDS}.")
        elif suffix_of(path) not in READERS:
            raise ValueError(f"{path} is not of a known kind. Save it as, or rename it to, one of {_KINDS}.")
        else:
            self._paths = [path]
        self.size = sum(file.stat().st_size for file in self._paths)

    def rows(self, reading: Reading) -> Iterator[Row]:
        reading.notes += self._notes
        for path in self._paths:
            yield from READERS[suffix_of(path)](path, reading)

    def _walk(self, path: Path) -> Iterator[Path]:
        if path.resolve() in self._visited:
            return
        if not path.exists():
            raise FileNotFoundError(f"{path} is missing, or links to a missing file. Copy the data again.")
        if not path.is_dir():
            if suffix_of(path) in READERS and path.is_file():
                yield path
            elif not (mimetypes.guess_type(path)[0] or "").startswith("image/"):  # records name those
                self._others.append(path)
            return
        self._visited.add(path.resolve())
        if (path / "dataset_dict.json").is_file():
            splits = _read_listing(path / "dataset_dict.json", "splits")
            inside = [path / _choose_split(str(path), splits, self._split, self._notes)]
        elif (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
            inside = [path / name for name in _read_listing(path / "state.json", "_data_files")]
        else:
            inside = [child for child in sorted(path.iterdir()) if not _NOT_DATA.fullmatch(child.name)]
        for child in inside:
            yield from self._walk(child)


def _listed(paths: list[Path], folder: Path) -> str:
    more = f" and {len(paths) - 5:,} more" if len(paths) > 5 else ""
    return ", ".join(str(path.relative_to(folder)) for path in paths[:5]) + more


def _read_listing(path: Path, key: str) -> list[str]:
    """The names of the splits or the shards that `save_to_disk` lists under `key`."""
    try:
        entries = json.loads(path.read_bytes())[key]
        names = [entry["filename"] if isinstance(entry, dict) else entry for entry in entries]
        if all(Path(name).name == name != ".." for name in names):
            return names
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    raise ValueError(f"{path} does not list the folder's own {key}. Write the folder again with save_to_disk.")


def _choose_split(name: str, splits: list[str], asked: str | None, notes: list[str]) -> str:
    split = asked or "train"
    if split not in splits:
        raise ValueError(f"{name} has no split {split}. Choose one with --split: {', '.join(splits)}.")
    if others := [other for other in splits if other != split]:
        notes.append(f"Reading the split {split} of {name}, and not {', '.join(others)}.")
    return split


class _HubDataset:
    def __init__(self, name: str, split: str | None, subset: str | None) -> None:
        try:
            import datasets
        except ImportError:
            raise ImportError(
                f"{name} is not a file or a folder, and a data set on the Hub needs the datasets package. Check the "
                f"path, or run: pip install datasets"
            ) from None
        try:
            splits = datasets.load_dataset(name, subset)
        except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
            raise ValueError(
                f"{name} is not a file or a folder, and the Hub gave no such data set ({error}). Check the name, "
                f"--subset, your login and the connection."
            ) from None
        self.name = name
        self._notes: list[str] = []
        self._dataset = splits[_choose_split(name, list(map(str, splits)), split, self._notes)].with_format("arrow")
        self.size = self._dataset.data.nbytes

    def rows(self, reading: Reading) -> Iterator[Row]:
        reading.notes += self._notes
        row_size = self.size // max(len(self._dataset), 1)
        for row in rows_of(self._dataset.iter(BATCH_ROWS), self.name, Path()):
            yield row
            reading.progress(row_size)
