import dataclasses
import importlib.util

import pytest
import torch

from qwen_gdn.kernels import dispatch


@pytest.fixture
def triton_backend(monkeypatch):
    """Skips only where Triton cannot exist; if it declines for any other reason, the test fails."""
    if importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    if torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the Triton back end needs SM80")
    if not torch.cuda.is_available():
        from triton.runtime.interpreter import interpreter_builder as builder

        # A third of the interpreter's time goes into overflow checks, whose verdicts it drops outside debug mode.
        monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    return "triton"


@pytest.fixture(params=["reference", "triton"])
def backend(request):
    return request.getfixturevalue("triton_backend") if request.param == "triton" else request.param


@pytest.fixture(autouse=True)
def no_preference(monkeypatch):
    monkeypatch.delenv(dispatch.ENVIRONMENT, raising=False)
