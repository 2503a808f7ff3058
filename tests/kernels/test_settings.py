"""The Triton backend's launch settings on Blackwell."""

import pytest
import torch

from qwen_gdn.kernels.launch import GpuInfo
from tests.kernels.cases import BF16, DTYPES, varlen
from tests.kernels.harness import RULE, assert_matches_oracle

triton = pytest.importorskip("triton")


@pytest.fixture
def settings_with(monkeypatch):
    from qwen_gdn.kernels.triton.settings import settings_for

    def settings(version, capability, dtype=torch.bfloat16):
        with monkeypatch.context() as patch:
            patch.setattr(triton, "__version__", version)
            return settings_for.__wrapped__(GpuInfo(capability, 227 * 1024, 148), dtype, 128, 128)

    return settings


@pytest.mark.parametrize(
    ("version", "capability", "warps"),
    [
        ("3.6.0", 100, 2),
        ("3.7.1+git0a1", 103, 2),
        ("3.6.0", 120, 2),
        ("3.8.0", 100, 4),
        ("3.10.0", 100, 4),
        ("3.6.0", 90, 4),
    ],
)
def test_matmul_kernels_have_two_warps_on_blackwell_before_triton_3_8(settings_with, version, capability, warps):
    for dtype in DTYPES:
        settings = settings_with(version, capability, dtype)
        kernels = settings.prepare, settings.scan, settings.within_chunk, settings.through_states
        assert {options["num_warps"] for options in kernels} == {warps}


def test_the_smaller_tiles_of_two_warps_give_right_answers(triton_backend, settings_with, monkeypatch):
    from qwen_gdn.kernels.triton import operands, plans

    monkeypatch.setattr(operands, "settings_for", lambda *_: settings_with("3.6.0", 100))
    monkeypatch.setattr(plans, "_may_plan", lambda first: False)
    assert_matches_oracle(RULE, triton_backend, RULE.inputs(BF16, varlen(70, 3)))
