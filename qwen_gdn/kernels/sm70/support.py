"""Which devices and calls this backend supports."""

import functools
import re

import torch

from qwen_gdn.kernels.launch import gpu_info
from qwen_gdn.kernels.spec import OpSignature, unsupported

HEAD_SIZE = 128
OPS = (
    "chunk_gated_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "gated_delta_mixer",
    "gdn_decode_pool",
    "gdn_decode_tree",
    "dequantize",
)


def _is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


@functools.cache
def is_volta_or_turing(device: torch.device) -> bool:
    """Whether `device` is a Volta or Turing GPU, where no other backend has kernels."""
    return _is_nvidia(device) and 70 <= gpu_info(device).capability < 80


@functools.cache
def wrong_torch(device: torch.device) -> str | None:
    """What to install if this build of torch has no code for the Volta or Turing GPU `device`."""
    capability = gpu_info(device).capability
    builds = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    if not builds or any((70 if kind == "sm" else 0) <= int(number) <= capability for kind, number in builds):
        return None
    return (
        f"torch {torch.__version__} has no code for this SM{capability} GPU; install a CUDA 12.6 build, of which "
        'torch 2.14 has the last: pip install --force-reinstall "torch<2.15" '
        "--index-url https://download.pytorch.org/whl/cu126"
    )


def unusable(device: torch.device) -> str | None:
    """Why no kernel of this backend runs on `device`, or None."""
    if not _is_nvidia(device):
        return "it needs an NVIDIA GPU"
    if (capability := gpu_info(device).capability) < 70:
        return f"it needs SM70 or later, and this GPU is SM{capability}"
    return wrong_torch(device) if is_volta_or_turing(device) else None


def decline(signature: OpSignature) -> str | None:
    """Why this backend cannot run such a call, or None if it can."""
    if reason := unusable(signature.device):
        return reason
    if signature.op not in OPS:
        return "it has kernels only for the gated delta rule, the mixer, the decode ops and quantized weights"
    if reason := unsupported(signature):
        return reason
    if (signature.key_dim, signature.value_dim) not in ((HEAD_SIZE, HEAD_SIZE), (0, 0)):  # an op may have no heads
        return f"it takes heads of {HEAD_SIZE}, not {signature.key_dim} and {signature.value_dim}"
    return None
