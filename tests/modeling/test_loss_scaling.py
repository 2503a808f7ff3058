"""Training in fp16 under a `GradScaler`, against the stock model in fp32."""

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from qwen_gdn import env
from tests.kernels import emulation
from tests.modeling import tiny
from tests.modeling.tiny import DEVICE

ONE_MIXER = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
STEPS = 3


@pytest.fixture(params=["reference", pytest.param("triton", marks=pytest.mark.full), "sm70", "sm75"])
def backend(request, monkeypatch):
    if request.param == "triton":
        pytest.importorskip("triton")
    monkeypatch.setenv(env.BACKEND, request.param.replace("sm75", "sm70"))
    if request.param.startswith("sm"):
        with emulation.where_needed(int(request.param[2:])):
            yield
    else:
        yield


@pytest.mark.filterwarnings("error:qwen_gdn runs")
def test_steps_with_large_activations_follow_fp32(backend):
    """The squares of the mixer's inputs overflow fp16, and the scaler may skip no step."""
    (ours, stock), ids = tiny.make_pair(**ONE_MIXER), tiny.tokens(1, 20)
    for model in (ours, stock):
        model.train().model.layers[0].linear_attn.in_proj_qkv.weight.data *= 300
    peaks, start = [], parameters_to_vector(stock.parameters()).detach()
    stock.model.layers[0].linear_attn.in_proj_qkv.register_forward_hook(lambda _, __, x: peaks.append(x.abs().max()))

    def train(model, half):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.02), []
        scaler = torch.amp.GradScaler(DEVICE, init_scale=4096, enabled=half)
        for _ in range(STEPS):
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.float16, enabled=half):
                loss = model(ids, labels=ids, use_cache=False).loss
            scaler.scale(loss).backward()
            assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
            scaler.step(optimizer)
            scaler.update()
            losses.append(loss.item())
        return losses, parameters_to_vector(model.parameters()).detach() - start

    (losses, got), (exact, want) = train(ours, True), train(stock, False)
    assert min(peaks) > 512
    assert losses[-1] < losses[0]
    assert losses == pytest.approx(exact, rel=2e-3)
    assert tiny.error(got, want) < 1e-2
