"""The Triton backend, for SM80 and later. Importing this package does not import Triton; its functions do."""

import importlib
import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import Any

import torch

from qwen_gdn.kernels.launch import gpu_info
from qwen_gdn.kernels.spec import OpSignature, unsupported

HEAD_SIZES = range(64, 257)

_MODULES = {
    "tracing": "runtime",
    "compiling_ahead": "runtime",
    "rule_forward": "rule",
    "rule_infer": "rule",
    "rule_backward": "rule",
    "mixer_forward": "mixer",
    "mixer_infer": "mixer",
    "mixer_backward": "mixer",
    "mixer_step": "mixer",
    "recurrent_rule": "recurrent",
    "decode_pool": "recurrent",
    "decode_tree": "recurrent",
    "norm_forward": "norm",
    "norm_backward": "norm",
    "add_norm_forward": "residual",
    "add_norm_backward": "residual",
    "gated_forward": "gating",
    "gated_backward": "gating",
    "swiglu_gemm": "mlp",
    "norm_rotate_forward": "rotary",
    "norm_rotate_backward": "rotary",
    "sum_routes": "experts",
    "weighted_swiglu_forward": "experts",
    "weighted_swiglu_backward": "experts",
    "softmax_loss": "loss",
    "scaled": "loss",
    "chunk_cumsum": "cumsum",
    "group_reduce": "group_sum",
    "dequantize": "quantized",
    "quantized_linear": "quantized",
    "quantized_grouped_linear": "quantized",
}


def decline(signature: OpSignature) -> str | None:
    """Why this backend cannot run such a call, or None if it can."""
    interpreted = signature.device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    reason = (
        (None if interpreted else _wrong_device(signature.device))
        or _missing_triton()
        or (None if interpreted else _missing_build_tools())
        or unsupported(signature)
    )
    if not reason and signature.key_dim and not (signature.key_dim in HEAD_SIZES and signature.value_dim in HEAD_SIZES):
        return f"it takes head sizes from 64 to 256, not {signature.key_dim} and {signature.value_dim}"
    return reason


def _wrong_device(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        if sys.platform == "win32" and not torch.version.cuda:
            return (
                "it needs an NVIDIA GPU, a CUDA build of torch (PyPI's has no CUDA on Windows; see pytorch.org) "
                "and triton-windows (untested)"
            )
        return "it needs an NVIDIA GPU"
    if (capability := gpu_info(device).capability) < 80:
        return f"it needs SM80 or later, and this GPU is SM{capability}"
    return None


def _missing_triton() -> str | None:
    if importlib.util.find_spec("triton") is not None:
        return None
    if sys.platform == "win32":
        return "Triton is not installed; run pip install triton-windows, with a CUDA build of torch (untested)"
    return "Triton is not installed; torch's CUDA builds for Linux include it, or run pip install triton"


def _missing_build_tools() -> str | None:
    if sys.platform == "win32":  # triton-windows finds its own compiler and headers
        return None
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton builds its launcher with a C compiler; install gcc, or name one in CC"
    if not _has_python_headers():
        return "Triton builds its launcher against Python.h; install Python's headers (python3-dev)"
    return None


def _has_python_headers() -> bool:
    folders = [sysconfig.get_path("include", "posix_prefix"), sysconfig.get_path("include")]
    folders += [folder for name in ("CPATH", "C_INCLUDE_PATH") for folder in os.environ.get(name, "").split(os.pathsep)]
    return any(Path(folder, "Python.h").is_file() for folder in folders)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    function = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    return function
