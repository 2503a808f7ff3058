"""Runs the persistent decode kernel on CPU tensors: its source is compiled by g++ under `persistent_on_cpu.h`.

It takes the driver's place. Global accesses are checked against the storages of the launch's own tensors.
"""

import contextlib
import ctypes
import functools
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

from qwen_gdn.generation import decode_persistent
from qwen_gdn.kernels.launch import GpuInfo
from qwen_gdn.kernels.native import driver
from qwen_gdn.kernels.persistent import build, program
from tests.kernels.emulation import Fault, compile_for_cpu
from tests.kernels.emulation.hopper import ENTRY, FAULTS, HEADER


@functools.cache
def function(sizes, blocks, index):
    files = build.sources() | {
        HEADER.name: HEADER.read_text(),
        "instructions.cuh": Path(__file__).with_name("persistent_on_cpu.h").read_text(),
        "main.cpp": f'#include "layers.cu"\nEXPORT_TOGETHER({build.KERNEL})\n',
    }
    library = compile_for_cpu(files, ["-DHALF=0", *build.options(sizes, blocks)])
    return ENTRY(ctypes.c_void_p.in_dll(library, "entry").value)


def _on_the_cpu(processors):
    storages, launch = [], program.Program.launch

    def note_storages(self):
        tensors = filter(torch.is_tensor, tree_leaves([self._phases, self._results, self._residual, self._metadata]))
        storages[:] = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}.values()
        launch(self)

    def launch_cooperative(index, entry, blocks, threads, shared_bytes, stream, parameter):
        edges = [edge for storage in storages for edge in (storage.data_ptr(), storage.data_ptr() + storage.nbytes())]
        spans, addresses = (ctypes.c_size_t * len(edges))(*edges), (ctypes.c_char_p * 1)(parameter)
        if status := entry(blocks, threads, shared_bytes, addresses, spans, len(storages)):
            raise Fault(f"{FAULTS[status]} in {build.KERNEL}")

    def gpu_info(device):
        return GpuInfo(90, 227 * 1024, processors)

    return [
        mock.patch.multiple(decode_persistent, gpu_info=gpu_info, mixer_backend=lambda backbone, device: "tilelang"),
        mock.patch.multiple(program, gpu_info=gpu_info, current_stream=lambda index: 0),
        mock.patch.object(program.Program, "launch", note_storages),
        mock.patch.object(build, "function", function),
        mock.patch.object(driver, "launch_cooperative", launch_cooperative),
    ]


@contextlib.contextmanager
def where_needed(processors):
    """Lets the kernel run here: on the GPU if there is one, and otherwise emulated with so many SMs."""
    with contextlib.ExitStack() as stack:
        if torch.cuda.is_available():
            if torch.cuda.get_device_capability() != (9, 0):
                pytest.skip("the persistent kernel needs SM90")
        elif not shutil.which("g++"):
            pytest.skip("emulating the persistent kernel needs g++")
        else:
            for patch in _on_the_cpu(processors):
                stack.enter_context(patch)
        yield
