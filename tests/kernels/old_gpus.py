"""Makes torch report a Volta or Turing GPU."""

import contextlib
import sys
import types
from unittest import mock

import torch

from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.launch import gpu_info
from qwen_gdn.kernels.sm70 import runtime

BUILDS = {"cu126": ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_90"], "cu130": ["sm_75", "sm_80", "compute_120"]}


def forget_the_gpu():
    names = ("kernels.launch", "kernels.dispatch", "kernels.sm70.support", "layers.attention")
    for module in filter(None, (sys.modules.get(f"qwen_gdn.{name}") for name in names)):
        for function in vars(module).values():
            if hasattr(function, "cache_clear"):
                function.cache_clear()


@contextlib.contextmanager
def reported(capability, build="cu126"):
    """On a real GPU, kernels are still built for the GPU that is there."""
    facts = {"name": "An old GPU", "shared_memory_per_block_optin": 65536, "multi_processor_count": 40}
    properties = types.SimpleNamespace(major=capability // 10, minor=capability % 10, **facts)
    real = gpu_info(torch.device("cuda", 0)) if torch.cuda.is_available() else None
    with (
        mock.patch.object(torch.cuda, "get_device_properties", lambda device=None: properties),
        mock.patch.object(torch.cuda, "get_arch_list", lambda: BUILDS[build]),
        mock.patch.object(runtime, "gpu_info", lambda device: real),
        mock.patch.object(dispatch, "_warned", set()),
    ):
        forget_the_gpu()
        try:
            yield
        finally:
            forget_the_gpu()
