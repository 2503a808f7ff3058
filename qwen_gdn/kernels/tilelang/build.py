"""Gets the compiled kernels: from the disk cache, or from a process that compiles them.

That process imports TileLang, so this one never does. It holds a lock, so that processes which start together compile
once, and it may outlive this one.
"""

import functools
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import IO, NamedTuple

import torch

from qwen_gdn import env
from qwen_gdn.kernels.native import cache

FOLDER = Path(__file__).with_name("programs")
ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
SUMS = ("cumsum", "group_sum")
RULE = ("backward", "scan", "replay", "summary", "summary_backward", "chain")  # the slowest to compile first

_COMPILER = "qwen_gdn.kernels.tilelang.compiler"
_TIMEOUT = 1200  # seconds; a compile takes about 15


class Image(NamedTuple):
    """A compiled kernel and how to launch it."""

    parameters: dict[str, str]  # "map", "pointer", "int" or "float" for each name, in order
    threads: int
    shared_bytes: int
    cubin: bytes


class Unavailable(RuntimeError):
    """The kernels cannot be compiled here."""


_loaded: dict[torch.dtype, dict[str, Image]] = {}
_unstarted: dict[torch.dtype, str] = {}
_starting = threading.Lock()
_started: dict[torch.dtype, "_Compile"] = {}


def kernels_for(dtype: torch.dtype) -> tuple[str, ...]:
    """The kernels that exist for a dtype."""
    return SUMS if dtype == torch.float32 else RULE + SUMS


@functools.cache
def _sources() -> list[str]:
    files = [*sorted(FOLDER.glob("*.py")), FOLDER / "ptx.cuh", FOLDER.with_name("formats.py")]
    return [file.read_text(encoding="utf-8") for file in files]


def cache_path(dtype: torch.dtype) -> Path:
    """One file holds all kernels of a dtype. A driver cannot load the cubins of a later major CUDA version."""
    return cache.path_of(f"hopper-{ELEMENTS[dtype]}-cuda{(torch.version.cuda or '').split('.')[0]}", _sources())


def to_bytes(images: dict[str, Image]) -> bytes:
    """A line of JSON, then the cubins."""
    heading = {name: [*image[:3], len(image.cubin)] for name, image in images.items()}
    return b"".join([json.dumps(heading).encode(), b"\n", *(image.cubin for image in images.values())])


def _from_bytes(content: bytes) -> dict[str, Image]:
    heading, _, rest = content.partition(b"\n")
    found = {}
    for name, (parameters, threads, shared_bytes, size) in json.loads(heading).items():
        found[name], rest = Image(parameters, threads, shared_bytes, rest[:size]), rest[size:]
    return found


class _Compile:
    """A run of the compiler. It finds this very package, wherever that came from, and stays off the GPU."""

    def __init__(self, dtype: torch.dtype) -> None:
        search = [
            str(Path(__file__).parents[3]),
            *(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)),
        ]
        places = {"PYTHONPATH": os.pathsep.join(search), env.CACHE_DIR: str(cache_path(dtype).parent.absolute())}
        self.dtype, self.result, self.log = dtype, tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-m", _COMPILER, ELEMENTS[dtype]],
            stdin=subprocess.DEVNULL, stdout=self.result, stderr=self.log, cwd="/", start_new_session=True,
            env=os.environ | places | {"CUDA_VISIBLE_DEVICES": ""},
        )  # fmt: skip

    def wait(self) -> None:
        try:
            self.process.wait(_TIMEOUT)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def failure(self) -> str | None:
        """What went wrong, if it has ended badly."""
        status = self.process.poll()  # 0 whatever happened, where the program ignores SIGCHLD
        if status is None or (status == 0 and os.fstat(self.result.fileno()).st_size):
            return None
        lines = _content(self.log).decode(errors="replace").strip().splitlines()
        errors = [line for line in lines if re.match(r"[\w.]*(Error|Exception)\b", line)]
        cause = (errors or lines or ["no message"])[-1][:300] + f"; exit status {status}"
        return (
            f"TileLang could not compile its kernels ({cause}); run pip install tilelang==0.1.16, "
            f"or for the whole error python -m {_COMPILER} {ELEMENTS[self.dtype]} > /dev/null"
        )


def _content(file: IO[bytes]) -> bytes:
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0)


def is_ready(dtype: torch.dtype) -> bool:
    """Whether the kernels are loaded. Once this process has started a compile, only `images` loads its result."""
    if dtype not in _loaded and dtype not in _started and (content := cache.read(cache_path(dtype))) is not None:
        _loaded[dtype] = _from_bytes(content)
    return dtype in _loaded


def unavailable_reason(dtype: torch.dtype) -> str | None:
    """Why the kernels are unavailable, as far as is known without waiting."""
    if is_ready(dtype):
        return None
    if dtype in _started:
        return _started[dtype].failure()
    if getattr(sys, "frozen", False):
        return "a frozen program cannot start TileLang's compiler; fill the kernel cache with qwen-gdn doctor"
    if importlib.util.find_spec("tilelang") is None:
        return "TileLang is not installed; run pip install tilelang"
    return _unstarted.get(dtype)


def start(dtype: torch.dtype) -> None:
    """Starts a compile if one is needed, and does not wait for it."""
    with _starting:
        if not is_ready(dtype) and dtype not in _started and not unavailable_reason(dtype):
            try:
                _started[dtype] = _Compile(dtype)
            except OSError as error:
                _unstarted[dtype] = f"TileLang's compiler did not start ({error}); fill the cache with qwen-gdn doctor"


def images(dtype: torch.dtype) -> dict[str, Image]:
    """The kernels by name. Waits for the compiler if need be."""
    start(dtype)
    if dtype not in _loaded:
        if dtype in _started:
            _started[dtype].wait()
        if reason := unavailable_reason(dtype):
            raise Unavailable(reason)
        content = _content(_started[dtype].result)
        _loaded[dtype] = _from_bytes(content)
        if cache.read(cache_path(dtype)) is None:
            cache.write(cache_path(dtype), content)  # for its warning
    return _loaded[dtype]
