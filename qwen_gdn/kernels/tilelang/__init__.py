"""The TileLang backend, for Hopper. Its small stages are Triton kernels. Importing it imports neither compiler."""

import importlib
import sys
from typing import Any

import torch

from qwen_gdn.kernels import triton
from qwen_gdn.kernels.launch import gpu_info
from qwen_gdn.kernels.spec import OpSignature, unsupported
from qwen_gdn.kernels.tilelang import build
from qwen_gdn.kernels.tilelang.formats import HEAD_SIZE

OPS = ("chunk_gated_delta_rule", "gated_delta_mixer", "chunk_local_cumsum", "group_reduce_vector")

_MODULES = {
    "tracing": "triton.runtime",
    "compiling_ahead": "triton.runtime",
    "rule_forward": "tilelang.rule",
    "rule_infer": "tilelang.rule",
    "rule_backward": "tilelang.rule",
    "mixer_forward": "tilelang.mixer",
    "mixer_infer": "tilelang.mixer",
    "mixer_backward": "tilelang.mixer",
    "mixer_step": "triton.mixer",
    "chunk_cumsum": "tilelang.sums",
    "group_reduce": "tilelang.sums",
}


def is_hopper(device: torch.device) -> bool:
    """Whether the device is a Hopper GPU."""
    return device.type == "cuda" and not torch.version.hip and gpu_info(device).capability == 90


def out_of_scope(signature: OpSignature) -> str | None:
    """Why this backend is not meant for such a call, or None if it is."""
    if signature.op not in OPS:
        return f"it has only {', '.join(OPS)}"
    if not is_hopper(signature.device):
        return "it needs a Hopper GPU (SM90)"
    if sys.platform != "linux":
        return "its compiler runs only on Linux"
    is_fp32_sum = signature.dtype == torch.float32 and not signature.key_dim
    if signature.dtype not in (torch.bfloat16, torch.float16) and not is_fp32_sum:
        return f"it takes bfloat16 and float16, not {signature.dtype}"
    if signature.key_dim and not signature.key_dim == signature.value_dim == HEAD_SIZE:
        return f"it takes heads of size {HEAD_SIZE}, not {signature.key_dim} and {signature.value_dim}"
    return unsupported(signature)


def decline(signature: OpSignature) -> str | None:
    """Why this backend cannot run such a call, or None if it can."""
    return out_of_scope(signature) or triton.decline(signature) or build.unavailable_reason(signature.dtype)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    function = globals()[name] = getattr(importlib.import_module(f"qwen_gdn.kernels.{_MODULES[name]}"), name)
    return function
