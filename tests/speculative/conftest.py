"""The model tests' fixtures, and the two ways in which drafts are verified."""

import pytest
import torch

from tests.modeling.conftest import exact_and_private  # noqa: F401
from tests.speculative.helpers import use_fused_kernels


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def fused(monkeypatch):
    use_fused_kernels(monkeypatch)


@pytest.fixture
def path(request, monkeypatch):
    """ "fused" takes the rounds' kernels, under graphs on a GPU. "forward" calls the model, as a CPU does."""
    if request.param == "fused":
        use_fused_kernels(monkeypatch)
    else:
        monkeypatch.setenv("QWEN_GDN_GRAPHS", "0")
    return request.param
