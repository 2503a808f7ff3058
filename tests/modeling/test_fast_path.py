"""With no preference set, a training step on Hopper takes every fused kernel."""

import pytest
import torch

from qwen_gdn import env
from tests.modeling import tiny
from tests.modeling.watch import Watch


@pytest.mark.gpu
def test_an_moe_step_on_hopper(monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    pytest.importorskip("tilelang")
    monkeypatch.delenv(env.BACKEND, raising=False)
    model = tiny.make_ours("moe_text", linear_key_head_dim=128, linear_value_head_dim=128).bfloat16().train()
    ids = tiny.tokens(2, 1024)
    with Watch() as watch:
        model(ids, labels=ids).loss.backward()
    steps = ("add_norm", "gated", "norm_rotate", "weighted_swiglu")
    expected = {("triton", name) for name in ("sum_routes", "linear_cross_entropy", "scaled")}
    for way in ("forward", "backward"):
        expected |= {("tilelang", f"mixer_{way}"), *(("triton", f"{step}_{way}") for step in steps)}
    assert expected <= watch.ours
    assert not {name for backend, name in watch.ours if backend != "tilelang" and name.startswith("mixer")}
