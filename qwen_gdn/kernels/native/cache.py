"""The disk cache of compiled kernels.

A file is named after all that it is built from, written whole by a rename, and checked when read. So processes may
share a cache, and one that is killed leaves nothing that another would load.
"""

import contextlib
import hashlib
import os
import uuid
import warnings
from pathlib import Path

from qwen_gdn import env

_DIGEST_BYTES = 32


def path_of(name: str, inputs: object) -> Path:
    """The cache path of a file that is built from `inputs`."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:24]
    return Path(env.read(env.CACHE_DIR) or home / "qwen_gdn") / f"{name}-{key}.bin"


def read(path: Path) -> bytes | None:
    """Returns the file's content, or None if the file is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def write(path: Path, content: bytes) -> None:
    """Writes the file atomically, or warns if it cannot."""
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(hashlib.sha256(content).digest() + content)
        partial.replace(path)
    except OSError as error:
        warnings.warn(
            f"qwen_gdn cannot write to {path.parent} ({error.strerror}), so each process compiles its kernels anew. "
            f"Set {env.CACHE_DIR} to a writable folder.",
            stacklevel=1,
        )
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
