"""The model tests' fixtures, and the decode steps that the engine can run over."""

import pytest

from tests.modeling.conftest import checkpoints, exact_and_private  # noqa: F401


@pytest.fixture
def step(request, monkeypatch):
    """ "layers" runs from the host; "modules" is the graph of a V100 or T4; "fused" is that of later GPUs."""
    if request.param == "layers":
        monkeypatch.setenv("QWEN_GDN_GRAPHS", "0")
        return request.param
    monkeypatch.setattr("qwen_gdn.generation.support.DEVICES", ("cuda", "cpu"))
    if request.param == "modules":
        monkeypatch.setattr("qwen_gdn.generation.support._WITH_TRITON", set())
    else:
        pytest.importorskip("triton")
        monkeypatch.setenv("QWEN_GDN_BACKEND", "triton")
    return request.param
