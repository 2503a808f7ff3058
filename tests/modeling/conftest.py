"""The stock models must stay plain PyTorch, in full precision, to serve as the standard."""

import importlib
import importlib.util
import sys

import pytest
import torch

# Each modeling file looks for these packages once, as it is imported.
if "fla" in sys.modules and "transformers.models.qwen3_5.modeling_qwen3_5" in sys.modules:
    raise ImportError("The stock model already has FLA's kernels. Import this file before any of qwen_gdn's models.")
_hidden = [name for name in ("fla", "causal_conv1d") if name not in sys.modules]
sys.modules.update(dict.fromkeys(_hidden))
try:
    for _family in ("qwen3_5", "qwen3_5_moe", "qwen3_next"):
        importlib.import_module(f"transformers.models.{_family}.modeling_{_family}")
    for _family in ("olmo_hybrid", "lara_mini", "qwen4", "qwen4_moe", "qwen4_exp"):  # a test may import FLA later
        if importlib.util.find_spec(f"transformers.models.{_family}"):
            importlib.import_module(f"transformers.models.{_family}.modeling_{_family}")
finally:
    for _name in _hidden:
        del sys.modules[_name]


@pytest.fixture(autouse=True)
def exact_and_private(monkeypatch, tmp_path_factory):
    """No TF32, no network, and a cache of remote code that no other test process writes to."""
    modules = str(tmp_path_factory.getbasetemp() / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    # Newer releases give a stock model on a GPU kernels from the Hub. They have none for the CPU.
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_device_type", lambda device: "cpu", raising=False)
    torch.manual_seed(0)
    before = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    yield
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = before


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """`checkpoints(kind, tied)` is an untouched checkpoint folder, shared between tests and not to be changed."""
    from tests.modeling.tiny import write_checkpoint

    made = {}

    def checkpoint(kind="multimodal", tied=True, dtype=torch.float32):
        if (kind, tied, dtype) not in made:
            made[kind, tied, dtype] = write_checkpoint(tmp_path_factory.mktemp(kind), kind, tied, dtype)
        return made[kind, tied, dtype]

    return checkpoint
