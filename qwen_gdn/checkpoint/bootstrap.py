"""Opens a standalone checkpoint, with the qwen_gdn package that is installed or else with the checkpoint's copy."""

# This file is the top of a standalone checkpoint's stub, where it runs before the package can be imported.

import hashlib
import importlib
import importlib.util
import re
import sys
import uuid
import warnings
from pathlib import Path

# Copies from different releases know each other by this start of their folder's name, so it must not change.
COPY_PREFIX = "qwen_gdn-standalone-"
OLDEST = {"torch": (2, 11), "transformers": (5, 17)}


def provide(files: dict[str, str], parent: Path) -> None:
    """Make qwen_gdn importable, if it is not, by writing `files` under `parent`. Kernel compilers need real files."""
    home = parent / (COPY_PREFIX + hashlib.sha256(ascii(files).encode()).hexdigest()[:16])
    found = importlib.util.find_spec("qwen_gdn")
    if found is not None and found.origin is not None:  # a mere folder of that name has no origin
        in_use = Path(found.origin).parents[1]
        if in_use.name.startswith(COPY_PREFIX) and in_use.name != home.name:
            warnings.warn(
                f"This checkpoint holds another version of qwen_gdn than the one in {in_use}, which an earlier "
                f"checkpoint brought and which will run both. To use its own, load it in a process of its own.",
                stacklevel=2,
            )
        return
    _check_versions()
    try:
        for name, text in files.items():
            _write(home / "qwen_gdn" / name, text.encode())
    except OSError as error:
        raise OSError(
            f"Cannot unpack this checkpoint's copy of qwen_gdn in {parent} ({error}). Make room there, or set "
            f"HF_MODULES_CACHE to a writable folder."
        ) from None
    sys.path.append(str(home))
    importlib.invalidate_caches()


def _check_versions() -> None:
    """No installer has done it."""
    for name, oldest in OLDEST.items():
        version = importlib.import_module(name).__version__
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest:
            raise ImportError(
                f"This checkpoint's copy of qwen_gdn needs {name} {oldest[0]}.{oldest[1]} or later, and found "
                f"{version}. Upgrade it, or load without trust_remote_code=True to get the stock model."
            )


def _write(path: Path, content: bytes) -> None:
    """By a rename, as other processes may be unpacking or importing the same file."""
    if path.is_file() and path.read_bytes() == content:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
