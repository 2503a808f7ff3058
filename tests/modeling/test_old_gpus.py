"""The whole model on the SM70 backend, with nothing that needs a newer GPU."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import qwen_gdn
from qwen_gdn import env
from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.sm70 import runtime
from qwen_gdn.kernels.triton import runtime as triton_runtime
from tests.kernels import emulation, old_gpus
from tests.kernels.harness import relative_error
from tests.modeling import tiny
from tests.modeling.watch import Watch

HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}


@pytest.fixture
def preferred(monkeypatch):
    monkeypatch.setenv(env.BACKEND, "sm70")
    with emulation.where_needed():
        yield


def tokens(rows, length):
    return torch.randint(100, (rows, length), generator=torch.Generator().manual_seed(0)).to(tiny.DEVICE)


def test_generation_equals_stock(preferred):
    (ours, stock), prompt = tiny.make_pair(**HEADS), tokens(1, 35)
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 6, "do_sample": False}
    with Watch() as watch:
        ours(prompt[:, 1:2], **tiny.with_cache(tiny.cache_of(ours(prompt[:, :1]))))
    assert {backend for backend, _ in watch.ours} == {"sm70"}
    assert torch.equal(ours.generate(prompt, **options), stock.generate(prompt, **options))


def test_fp16_gradients_with_loss_scaling_track_fp32(preferred):
    (ours, stock), batch = tiny.make_pair(**HEADS), tokens(1, 40)
    stock.train()(batch, labels=batch, use_cache=False).loss.backward()
    with torch.autocast(tiny.DEVICE, torch.float16):
        loss = ours.train()(batch, labels=batch, use_cache=False).loss
    (4096 * loss).backward()
    got, want = (torch.cat([x.grad.flatten() for x in model.parameters()]) for model in (ours, stock))
    assert relative_error(got / 4096, want) < 1e-2


def test_a_torch_without_code_for_the_gpu_is_named_before_any_launch(monkeypatch, checkpoints):
    model, folder, batch = tiny.make_ours(), checkpoints("text"), tokens(1, 5)
    monkeypatch.setattr(dispatch, "_is_pre_ampere", lambda device: True)
    monkeypatch.setattr(dispatch.load("sm70"), "wrong_torch", lambda device: "install another build")
    model.model.embed_tokens.register_forward_pre_hook(lambda *_: pytest.fail("the embedding ran"))
    monkeypatch.setattr(model, "_prepare_special_tokens", lambda *_, **__: pytest.fail("generate went on"))
    for call in (
        lambda: model(batch),
        lambda: model.generate(batch),
        lambda: qwen_gdn.QwenGDNForCausalLM.from_pretrained(folder, device_map=tiny.DEVICE),
    ):
        with pytest.raises(RuntimeError, match="install another build"):
            call()


@pytest.mark.gpu
@pytest.mark.parametrize("capability", [70, 75])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_nothing_needs_a_newer_gpu(monkeypatch, capability, dtype):
    """SDPA is held to the one fused kernel that those GPUs have, so a call that would need another raises."""
    monkeypatch.delenv(env.BACKEND, raising=False)
    model, batch = tiny.make_ours(**HEADS).to(dtype), tokens(2, 40)
    padded = (torch.arange(40, device="cuda") >= torch.tensor([[0], [9]], device="cuda")).long()
    packed = torch.cat([torch.arange(15), torch.arange(25)]).expand(2, -1).cuda()
    advice = pytest.warns(match="dtype=torch.float16") if dtype == torch.bfloat16 else contextlib.nullcontext()
    with old_gpus.reported(capability), sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION), advice, Watch() as watch:
        for marks in ({}, {"attention_mask": padded}, {"position_ids": packed}):
            model.train()(batch, labels=batch, use_cache=False, **marks).loss.backward()
        with torch.no_grad():
            model.eval()(batch[:, :1], **tiny.with_cache(tiny.cache_of(model(batch, use_cache=True))))
    assert watch.ours == {("sm70", name) for name in ("mixer_forward", "mixer_backward", "mixer_infer", "mixer_step")}
    assert watch.attention
    assert all("efficient" in name and kind != torch.bfloat16 for name, kind in watch.attention), watch.attention


@pytest.mark.gpu
@pytest.mark.parametrize("capability", [70, 75])
def test_decoding_replays_a_graph_without_triton(monkeypatch, capability):
    monkeypatch.delenv(env.BACKEND, raising=False)
    (ours, stock), prompt = tiny.make_pair(**HEADS), tokens(2, 35)
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 24, "do_sample": False}
    options["attention_mask"][1, :9] = 0
    want = stock.generate(prompt, **options)
    no_triton = triton_runtime.tracing(lambda kernel, *_: pytest.fail(f"{kernel} was launched"))
    with old_gpus.reported(capability), no_triton:
        assert torch.equal(ours.generate(prompt, **options), want)
        with mock.patch.object(runtime, "run", wraps=runtime.run) as launches:
            assert torch.equal(ours.generate(prompt, **options), want)
        assert "CUDA graph of the model's modules" in qwen_gdn.describe(ours)
    assert launches.call_count < options["max_new_tokens"]


@pytest.mark.gpu
@pytest.mark.parametrize("capability", [70, 75])
@torch.no_grad()
def test_a_prompt_and_its_steps_replay_in_fp16(monkeypatch, capability):
    """Only a single row's prompt has a graph. The first pass captures it, and the second launches nothing."""
    monkeypatch.delenv(env.BACKEND, raising=False)
    (ours, stock), row = tiny.make_pair(**HEADS), tokens(1, 40)
    ours, want = ours.half(), stock(row).logits

    def logits():
        output = ours(row[:, :35], use_cache=True)
        cache = tiny.cache_of(output)
        steps = [ours(token, **tiny.with_cache(cache)).logits for token in row[:, 35:].split(1, 1)]
        return torch.cat([output.logits, *steps], 1)

    with old_gpus.reported(capability):
        first = logits()
        with mock.patch.object(runtime, "run", wraps=runtime.run) as launches:
            second = logits()
    assert max(relative_error(got, want) for got in (first, second)) < 1e-2
    assert not launches.called
