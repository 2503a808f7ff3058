"""Runs the SM70 backend's CUDA sources on CPU tensors, compiled by g++ under `cuda_on_cpu.h`.

Every access is checked against the storages of the kernel's own arguments, and for its alignment.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from filelock import FileLock

from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.sm70 import build, runtime, support

HEADER = Path(__file__).with_name("cuda_on_cpu.h")
FLAGS = [
    "-O1",
    "-march=native",
    "-shared",
    "-fPIC",
    "-fno-gnu-unique",
    "-fno-strict-aliasing",
    "-U_FORTIFY_SOURCE",
    "-w",
]
FAULTS = [None, "stray access", "misaligned access", "divergent barrier", "wrong parameters", "shared overrun"]
WITH_MATMULS = {"prepare.cu", "scan.cu", "scan_backward.cu", "chunk_grads.cu"}
ENTRY = ctypes.CFUNCTYPE(
    ctypes.c_int, *[ctypes.c_int] * 3, ctypes.c_char_p, ctypes.c_int, ctypes.c_void_p, ctypes.c_int
)


class Fault(Exception):
    pass


def cached_file(inputs, suffix, make):
    """A file that is kept between runs and workers, under the hash of all that it is made from."""
    folder = Path(tempfile.gettempdir(), f"qwen-gdn-emulation-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    path = folder / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()[:24]}{suffix}"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=folder) as work:
                make(Path(work, "made"))
                Path(work, "made").replace(path)
    return path


def compile_for_cpu(files, options):
    """The library of `main.cpp`."""

    def make(path):
        for file, text in files.items():
            path.with_name(file).write_text(text)
        subprocess.run(["g++", *FLAGS, *options, "main.cpp", "-o", path], cwd=path.parent, check=True)

    return ctypes.CDLL(str(cached_file((files, FLAGS, options), ".so", make)))


def compile_file(files, name, options):
    exports = "".join(f"EXPORT({kernel})\n" for kernel in build.FILES[name].kernels)
    return compile_for_cpu(files | {"main.cpp": f'{HEADER.read_text()}\n#include "{name}"\n{exports}'}, options)


@functools.cache
def library(name, dtype, architecture):
    options = [*build.options(name, dtype), f"-D__CUDA_ARCH__={10 * architecture}"]
    return compile_file(build.sources(name), name, options)


def run(architecture, kernel, like, blocks, threads, args):
    """Takes the place of `runtime.run`, given an architecture of 70 or 75."""
    name = build.FILE_OF[kernel]
    if like.dtype != torch.float16 or name not in WITH_MATMULS:
        architecture = 75  # the code is the same
    entry = ENTRY(ctypes.c_void_p.in_dll(library(name, like.dtype, architecture), f"entry_{kernel}").value)
    storages = [arg.untyped_storage() for arg in args if torch.is_tensor(arg)]
    edges = [edge for storage in storages for edge in (storage.data_ptr(), storage.data_ptr() + storage.nbytes())]
    spans, parameters = (ctypes.c_size_t * len(edges))(*edges), runtime.packed(args)
    shared_bytes = build.shared_bytes(name, like.dtype)
    if status := entry(blocks, threads, shared_bytes, parameters, len(parameters), spans, len(storages)):
        raise Fault(f"{FAULTS[status]} in {kernel}")


@contextlib.contextmanager
def where_needed(architecture=75):
    """Lets the backend run here: on the GPU if there is one, and otherwise emulated."""
    with contextlib.ExitStack() as stack:
        if not torch.cuda.is_available():
            if not shutil.which("g++"):
                pytest.skip("emulating the CUDA sources needs g++")
            stack.enter_context(mock.patch.object(support, "unusable", lambda device: None))
            stack.enter_context(mock.patch.object(runtime, "run", functools.partial(run, architecture)))
        dispatch.decline.cache_clear()
        stack.callback(dispatch.decline.cache_clear)
        yield
