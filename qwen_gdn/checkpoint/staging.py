"""Writes a folder whole or not at all, one writer at a time."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from re import Pattern

from filelock import FileLock

STAGING_PREFIX = ".qwen_gdn-unfinished-"
UNFINISHED_SAVE = f"{STAGING_PREFIX}save"
_LOCK = f"{STAGING_PREFIX}save.lock"
_CONFIGS = ("config.json", "adapter_config.json")


@contextlib.contextmanager
def staged(destination: Path, *, replace: bool = True, obsolete: Pattern[str] | None = None) -> Iterator[Path]:
    """A scratch folder whose files move to `destination` only if the block succeeds.

    They take the place of the files of the same names, and of those that match `obsolete`. Without `replace`, the
    destination must be empty. Files are replaced, never written over, so a model that still maps the old ones is
    safe, and so is whatever they link to. A second writer waits for the first.
    """
    if destination.is_dir():
        with _workspace(destination, replace) as workspace:
            (scratch := workspace / "new").mkdir()
            yield scratch
            _commit(scratch, destination, obsolete)
        return

    scratch = destination.parent / f"{STAGING_PREFIX}{uuid.uuid4().hex[:8]}"
    try:
        scratch.mkdir(parents=True)
        yield scratch
        try:
            scratch.rename(destination)  # a new folder appears in one step, and so needs no lock
        except OSError:
            if not destination.is_dir():
                raise
            with _workspace(destination, replace) as workspace:  # another writer has made it meanwhile
                _commit(Path(shutil.move(scratch, workspace / "new")), destination, obsolete)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def check_empty(destination: Path) -> None:
    """Refuse all but a new path and an empty folder. What a killed writer left behind does not count."""
    if not os.path.lexists(destination):
        return
    if not destination.is_dir() or any(not path.name.startswith(STAGING_PREFIX) for path in destination.iterdir()):
        raise FileExistsError(
            f"{destination} exists and is not an empty folder. Choose a new destination, or empty it."
        )


@contextlib.contextmanager
def _workspace(destination: Path, replace: bool) -> Iterator[Path]:
    """Lock `destination`, and give a hidden folder inside it. The system frees the lock of a killed writer."""
    workspace, lock = destination / UNFINISHED_SAVE, destination / _LOCK
    with FileLock(lock):
        try:
            if not replace:
                check_empty(destination)
            shutil.rmtree(workspace, ignore_errors=True)  # a killed writer's
            workspace.mkdir()
            yield workspace
            shutil.rmtree(workspace, ignore_errors=True)
        finally:
            if not any(workspace.glob("old/*")):  # or else they could not be put back, and this is their only copy
                shutil.rmtree(workspace, ignore_errors=True)
            # While it is held: a waiting writer then locks a new file. Windows refuses, and filelock deletes it there.
            with contextlib.suppress(OSError):
                lock.unlink()


def _commit(scratch: Path, destination: Path, obsolete: Pattern[str] | None) -> None:
    """Move the old files out, then the new ones in, so that the folder never holds weights of both.

    The files that loading starts from leave first and arrive last: in between, the folder refuses to load. An error
    or Ctrl-C undoes the moves.
    """
    new = [path.name for path in scratch.iterdir()]
    old = [path.name for path in destination.iterdir() if path.name in new or (obsolete and obsolete.match(path.name))]
    if old:
        _flush(scratch)  # a power cut must not leave new names without their bytes, once the old files are gone
    (aside := scratch.with_name("old")).mkdir()
    moves = [(destination / name, aside / name) for name in sorted(old, key=_loading_order)]
    moves += [(scratch / name, destination / name) for name in sorted(new, key=_loading_order, reverse=True)]
    started = []
    try:
        for origin, target in moves:
            started.append((origin, target))
            os.replace(origin, target)
    except BaseException:
        for origin, target in reversed(started):
            if not os.path.lexists(origin):
                os.replace(target, origin)
        raise


def _loading_order(name: str) -> tuple[bool, bool, str]:
    """A config leads to an index, and an index to the shards."""
    return name not in _CONFIGS, ".index." not in name, name


def _flush(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
