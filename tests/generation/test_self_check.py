"""`doctor`'s check of the fused decode kernels."""

import pytest
import torch

from qwen_gdn.cli import decode_check, selfcheck
from qwen_gdn.generation import support
from qwen_gdn.kernels import persistent
from tests.modeling.tiny import DEVICE

pytest.importorskip("triton")
from qwen_gdn.kernels import decode


@pytest.mark.full
@pytest.mark.parametrize("broken", [None, "advance", "attend", "contract", "combine"])
def test_it_passes_the_kernels_and_fails_a_broken_one(monkeypatch, broken):
    monkeypatch.setattr(support, "DEVICES", ("cuda", "cpu"))
    monkeypatch.setenv("QWEN_GDN_BACKEND", "triton")
    if DEVICE == "cpu" and broken not in (None, "advance"):
        pytest.skip("takes minutes in the interpreter")
    if broken:
        monkeypatch.setattr(decode, broken, lambda *args: 0)
    checks = [check for check in selfcheck.checks_for(torch.device(DEVICE), torch.bfloat16) if "decode" in check[1]]
    assert len(checks) == 8
    passed = [measure() < limit for _, _, limit, measure in checks[: 1 if DEVICE == "cpu" else None]]
    assert all(passed) == (broken is None)


@pytest.mark.gpu
def test_it_covers_the_persistent_kernel(monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    _, measure = next(decode_check.decode_checks(torch.device(DEVICE), torch.bfloat16))
    assert measure() < 2.4e-2
    monkeypatch.setattr(persistent.Program, "launch", lambda self: None)
    assert not measure() < 0.1
