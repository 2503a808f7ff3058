"""The process that compiles a dtype's kernels side by side, puts them in the cache, and prints them.

python -m qwen_gdn.kernels.tilelang.compiler bf16 > /dev/null
"""

import contextlib
import ctypes
import fcntl
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path

from qwen_gdn.kernels.native import cache, nvrtc
from qwen_gdn.kernels.tilelang import build

_SET_PARENT_DEATH_SIGNAL = 1
_MOST_WORKERS = 5  # each holds TileLang in memory


def compile_text(text: str, element: str) -> nvrtc.Compiled:
    """Builds a lowered program for sm_90a. The log has each kernel's registers and spills."""
    files = {
        "kernel.cu": f'#include "ptx.cuh"\n{text}',
        "ptx.cuh": (build.FOLDER / "ptx.cuh").read_text(encoding="utf-8"),
    }
    return nvrtc.compile_source(
        "kernel.cu", files, "sm_90a", ["-std=c++17", f"-DELEMENT={element}", "--ptxas-options=-v"]
    )


def _compile_kernel(name: str, element: str) -> build.Image:
    from qwen_gdn.kernels.tilelang.programs.lowering import lower

    source = lower(name, element)
    return build.Image(source.parameters, source.threads, source.shared_bytes, compile_text(source.text, element).image)


def _die_with_parent(parent: int) -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))
    if os.getppid() != parent:  # it died before that call
        os._exit(1)


def _compile_all(names: tuple[str, ...], element: str) -> bytes:
    """The workers are forked, so that torch is imported once.

    Each imports TileLang by itself, since that initialises the CUDA driver, which does not survive a fork.
    """
    workers = min(len(names), len(os.sched_getaffinity(0)), _MOST_WORKERS)
    try:
        with ProcessPoolExecutor(
            workers, multiprocessing.get_context("fork"), _die_with_parent, (os.getpid(),)
        ) as pool:
            images = list(pool.map(_compile_kernel, names, [element] * len(names)))
    except BrokenExecutor:  # a worker was killed, perhaps for memory
        images = [_compile_kernel(name, element) for name in names]
    return build.to_bytes(dict(zip(names, images, strict=True)))


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The system drops the lock when its holder dies, and forked workers do not inherit it.

    Where there can be none, the work is merely repeated.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.lockf(stack.enter_context(path.open("a")), fcntl.LOCK_EX)
        yield


def main(element: str) -> None:
    """`element` is bf16, f16 or f32."""
    dtype = {name: dtype for dtype, name in build.ELEMENTS.items()}[element]
    path = build.cache_path(dtype)
    with os.fdopen(os.dup(1), "wb") as result:
        os.dup2(2, 1)  # what a library prints must not end up among the kernels
        with _locked(path.with_suffix(".lock")):
            if (content := cache.read(path)) is None:
                cache.write(path, content := _compile_all(build.kernels_for(dtype), element))
        result.write(content)


if __name__ == "__main__":
    main(sys.argv[1])
