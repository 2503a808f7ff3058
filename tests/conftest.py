"""Without a GPU, Triton kernels run in its interpreter. That is decided before anything imports Triton."""

import importlib.util
import os

import torch

# Some tests read ptxas's log, which NVRTC leaves empty when it finds the kernel in the driver's cache.
os.environ.setdefault("CUDA_CACHE_DISABLE", "1")
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def teach_the_interpreter_bfloat16():
    """The interpreter multiplies the raw bits of bfloat16 and truncates on casts. Widen first, and round."""
    import numpy as np
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    stock_cast, stock_dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def widen(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def cast(builder, handle, to):
        if to.scalar != tl.bfloat16:
            return stock_cast(builder, widen(handle), to)
        rounded = torch.tensor(widen(handle).data).to(torch.bfloat16)
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def dot(builder, left, right, *rest):
        return stock_dot(builder, widen(left), widen(right), *rest)

    InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot = cast, dot


def speed_up_the_interpreter():
    """Each call of a device function patches all of `triton.language` again, though its launch already has."""
    from triton.language import core
    from triton.runtime import interpreter

    stock_call = interpreter.InterpretedFunction.__call__

    def call(function, *args, **kwargs):
        # Triton's own device functions reach the language through another module, which the first of them patches.
        if hasattr(core.full, "__triton_builtin__"):
            return stock_call(function, *args, **kwargs)
        return function.rewrite()(*args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call


if os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton"):
    teach_the_interpreter_bfloat16()
    speed_up_the_interpreter()


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked `full`")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    config.addinivalue_line("markers", "large: needs most of an 80 GB GPU to itself")
    config.addinivalue_line("markers", "full: too slow for CI; runs with --full, and always on a GPU")
    config.addinivalue_line("markers", "full_for_kernels: like `full`, unless `backend` is the reference")


def pytest_runtest_setup(item):
    import pytest

    if torch.cuda.is_available():
        if item.get_closest_marker("large") and torch.cuda.get_device_properties(0).total_memory < 70 * 2**30:
            pytest.skip("needs an 80 GB GPU")
    elif item.get_closest_marker("gpu") or item.get_closest_marker("large"):
        pytest.skip("needs a GPU")
    elif item.get_closest_marker("full") and not item.config.getoption("--full"):
        pytest.skip("runs with --full")
