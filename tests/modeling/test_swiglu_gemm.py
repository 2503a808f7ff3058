"""The GEMMs with SwiGLU and with the residual in their epilogues, and which calls of an MLP take them."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, inject_adapter_in_model
from torch.utils.flop_counter import FlopCounterMode

import qwen_gdn
from qwen_gdn.kernels import decoder
from qwen_gdn.kernels import triton as backend
from tests.modeling.tiny import DEVICE, error, make_ours

pytest.importorskip("triton")
if DEVICE != "cpu" and torch.cuda.get_device_capability() != (9, 0):
    pytest.skip("needs Hopper", allow_module_level=True)
TOKENS = 5 if DEVICE == "cpu" else 2048


@pytest.fixture
def gemm(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(decoder, "suits_swiglu_gemm", lambda x: True)
    with mock.patch.object(backend, "swiglu_gemm", side_effect=backend.swiglu_gemm) as spy:
        yield spy


@pytest.fixture
def mlp():
    return make_ours().half().model.layers[0].mlp


def inputs_of(mlp):
    return torch.randn(1, TOKENS, mlp.up_proj.in_features, device=DEVICE, dtype=torch.float16)


@pytest.mark.parametrize(
    ("tokens", "width", "outputs", "dtype", "limit"),
    [
        (1, 8, 8, torch.float16, 1e-3),
        (130, 72, 136, torch.float16, 1e-3),
        pytest.param(2049, 1024, 3584, torch.float16, 1e-3, marks=pytest.mark.gpu),
        pytest.param(8191, 1024, 3584, torch.bfloat16, 5e-3, marks=pytest.mark.gpu),
    ],
)
def test_it_equals_the_formula(tokens, width, outputs, dtype, limit):
    torch.manual_seed(0)
    x = torch.randn(1, tokens, width, device=DEVICE).to(dtype)
    gate, up = (torch.randn(2, outputs, width, device=DEVICE) / width**0.5).to(dtype)
    got = decoder.swiglu_gemm(x, gate, up)
    want = F.silu(x.double() @ gate.double().T) * (x.double() @ up.double().T)
    assert error(got, want) < limit
    assert torch.equal(decoder.swiglu_gemm(x, gate, up), got)
    earlier_up, later_gate = torch.stack([up, gate])
    assert error(decoder.swiglu_gemm(x, later_gate, earlier_up), want) < limit


def test_inference_takes_it_and_agrees_with_training(gemm, mlp):
    x = inputs_of(mlp)
    want = mlp(x)
    assert not gemm.called
    with torch.no_grad():
        assert error(mlp(x), want) < 1e-3
    assert gemm.call_count == 1


def misalign(mlp):
    weight = mlp.up_proj.weight
    weight.data = torch.cat([weight.flatten()[:1], weight.flatten()])[1:].view_as(weight)


def narrow(mlp):
    for layer, axis in ((mlp.gate_proj, 0), (mlp.up_proj, 0), (mlp.down_proj, 1)):
        layer.weight.data = layer.weight.data.narrow(axis, 0, 20).contiguous()


CHANGES = {
    "training": lambda mlp: mlp.train(),
    "a hook": lambda mlp: mlp.gate_proj.register_forward_hook(lambda module, args, output: -output),
    "an adapter": lambda mlp: inject_adapter_in_model(LoraConfig(target_modules=["up_proj"]), mlp).eval(),
    "a misaligned weight": misalign,
    "one weight for both": lambda mlp: setattr(mlp.up_proj, "weight", mlp.gate_proj.weight),
    "rows of an odd size": narrow,
    "a dispatch mode": lambda mlp: None,
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_other_calls_take_separate_gemms(gemm, mlp, change):
    x = inputs_of(mlp)
    CHANGES[change](mlp)
    with FlopCounterMode(display=False) if change == "a dispatch mode" else contextlib.nullcontext():
        got = mlp(x)
    assert not gemm.called
    assert error(got, mlp.down_proj(F.silu(mlp.gate_proj(x)) * mlp.up_proj(x))) < 2e-3


def sums_in_place(model, embeddings):
    """The model's hidden states, and how many GEMMs added to their output."""
    addmm = mock.Mock(side_effect=torch.Tensor.addmm_)
    with mock.patch.object(torch.Tensor, "addmm_", lambda *args: addmm(*args)):
        output = model(inputs_embeds=embeddings, use_cache=False, output_hidden_states=True)
    return output.hidden_states, addmm.call_count


@pytest.mark.parametrize("hooked", [None, "mlp", "mlp.down_proj", "post_attention_layernorm"])
def test_the_down_projection_adds_the_residual_unless_a_hook_would_notice(gemm, hooked):
    model, seen = make_ours().half().model, []
    model.requires_grad_(False)
    embeddings = inputs_of(model.layers[0].mlp)
    before = embeddings.clone()
    want, count = sums_in_place(model, embeddings)
    assert count == 0
    if hooked:
        module = model.layers[0].get_submodule(hooked)
        module.register_forward_hook(lambda module, args, output: seen.append((args[0], args[0].clone())))
    with torch.no_grad():
        got, count = sums_in_place(model, embeddings)
    assert (count, len(seen)) == (len(model.layers) - bool(hooked), bool(hooked))
    assert all(torch.equal(*pair) for pair in [(embeddings, before), *seen])
    assert all(error(*pair) < 5e-3 for pair in zip(got, want, strict=True))


@torch.no_grad()
def test_under_autocast_a_hooked_activation_may_return_fp32(gemm):
    model = make_ours().half().model
    embeddings = inputs_of(model.layers[0].mlp)
    want, _ = sums_in_place(model, embeddings)
    model.layers[0].mlp.act_fn.register_forward_hook(lambda module, args, output: output.float())
    with torch.autocast(DEVICE, torch.float16):
        assert error(sums_in_place(model, embeddings)[0][-1], want[-1]) < 5e-3


@pytest.mark.parametrize(
    ("change", "reason"),
    [("an adapter", "a weight has an adapter"), ("one weight for both", "TMA cannot"), ("a hook", "")],
)
def test_describe_names_the_mlps_that_take_separate_kernels(gemm, change, reason):
    model, start = make_ours().half(), "MLPs in a prefill of 2,048 tokens or more"
    assert f"{start} are two GEMMs." in qwen_gdn.describe(model)
    CHANGES[change](model.model.layers[0].mlp)
    count = len(model.model.layers)
    assert f"{start}: 1 of {count} are separate kernels: {reason}" in qwen_gdn.describe(model)
