"""Runs the TileLang backend on CPU tensors: its lowered kernels are compiled by g++ under `hopper_on_cpu.h`.

It takes the driver's place, so parameters and tensor maps are made as on a GPU. Copies and 16-byte accesses are checked
against the storages of the kernel's own arguments.
"""

import contextlib
import ctypes
import functools
import importlib.util
import json
import shutil
import struct
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from qwen_gdn.kernels import dispatch, tilelang
from qwen_gdn.kernels.native import driver
from qwen_gdn.kernels.tilelang import build
from tests.kernels.emulation import Fault, cached_file, compile_for_cpu

HEADER = Path(__file__).with_name("hopper_on_cpu.h")
FAULTS = [None, "stray access", "misaligned access", "deadlock", "store never awaited"]
ENTRY = ctypes.CFUNCTYPE(*[ctypes.c_int] * 4, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)
LOWER = """
import json, pathlib, sys
from qwen_gdn.kernels.tilelang.programs.lowering import lower
pathlib.Path(sys.argv[1]).write_text(json.dumps({name: lower(name, sys.argv[2]) for name in sys.argv[3:]}))
"""


@functools.cache
def lowered(dtype):
    """(text, parameters, threads, shared bytes) of each kernel. TileLang stays out of this process."""
    if importlib.util.find_spec("tilelang") is None:
        pytest.skip("TileLang is not installed")
    arguments = ["f32" if dtype == torch.float32 else "bf16", *build.kernels_for(dtype)]  # fp16 has the same text

    def make(path):
        subprocess.run([sys.executable, "-c", LOWER, path, *arguments], cwd=Path(__file__).parents[3], check=True)

    return json.loads(cached_file((build._sources(), arguments), ".json", make).read_text())


@functools.cache
def images(dtype):
    """In place of a cubin, each holds what g++ needs."""
    return {name: build.Image(*launch, (text, dtype)) for name, (text, *launch) in lowered(dtype).items()}


def load(index, image, kernels, shared_bytes):
    (text, dtype), (kernel,) = image, kernels
    files = {"main.cpp": f"{HEADER.read_text()}\n{text}\nEXPORT({kernel})\n"}
    library = compile_for_cpu(files, [f"-DHALF={int(dtype == torch.float16)}", "-std=c++17"])
    return {kernel: (kernel, ENTRY(ctypes.c_void_p.in_dll(library, "entry").value))}


def tensor_map(index, element, address, sizes, strides, box):
    assert box == (64, 64, 2, 1, 1)
    assert all(number % 16 == 0 for number in (address, *strides))
    return struct.pack("10Q48x", address, *sizes, *strides)


def _on_the_cpu():
    from qwen_gdn.kernels.tilelang import runtime

    storages, launch_native = [], runtime.runtime.launch_native

    def note_storages(variant, programs, *args):
        storages[:] = [arg.untyped_storage() for arg in args if torch.is_tensor(arg)]
        launch_native(variant, programs, *args)
        storages.clear()

    def launch_clusters(index, function, blocks, cluster, threads, shared_bytes, stream, addresses):
        edges = [edge for storage in storages for edge in (storage.data_ptr(), storage.data_ptr() + storage.nbytes())]
        assert blocks % cluster == 0
        spans = (ctypes.c_size_t * len(edges))(*edges)
        if status := function[1](blocks, threads, shared_bytes, addresses, spans, len(storages)):
            raise Fault(f"{FAULTS[status]} in {function[0]}")

    return [
        mock.patch.object(tilelang, "is_hopper", lambda device: True),
        mock.patch.multiple(build, images=images, unavailable_reason=lambda dtype: None),
        mock.patch.multiple(driver, load=load, tensor_map=tensor_map, launch_clusters=launch_clusters),
        mock.patch.object(runtime, "current_stream", lambda index: 0),
        mock.patch.object(runtime.runtime, "launch_native", note_storages),
    ]


@contextlib.contextmanager
def where_needed():
    """Lets the backend run here: on the GPU if there is one, and otherwise emulated."""
    with contextlib.ExitStack() as stack:
        if torch.cuda.is_available():
            if torch.cuda.get_device_capability() != (9, 0):
                pytest.skip("the TileLang backend needs SM90")
        else:
            if not shutil.which("g++"):
                pytest.skip("emulating the TileLang kernels needs g++")
            lowered(torch.bfloat16)
            for patch in _on_the_cpu():
                stack.enter_context(patch)
        dispatch.decline.cache_clear()
        stack.callback(dispatch.decline.cache_clear)
        yield
