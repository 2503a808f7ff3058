"""MoE models and Qwen3-Next on the graphed step. Without a GPU its kernels are interpreted, uncaptured."""

import functools
from unittest import mock

import pytest
import torch

import qwen_gdn
from qwen_gdn.generation import decode, runner
from qwen_gdn.layers import moe
from tests.generation.test_graphs import left_padded, loops, runner_of, steps, stock_rows  # noqa: F401
from tests.modeling.tiny import assert_close, cache_of, error, greedy, image_prompt, make_pair, tokens

pytest.importorskip("triton")
# ruff: noqa: F811


@pytest.fixture
def triton(monkeypatch):
    monkeypatch.setenv("QWEN_GDN_BACKEND", "triton")


def check_a_step(ours, stock, monkeypatch):
    """The logits of the sixth token, which alone runs on Triton."""
    ids = torch.arange(3, 9, device=ours.device)[None]
    with monkeypatch.context() as patch:
        patch.setenv("QWEN_GDN_BACKEND", "reference")
        cache = cache_of(stock(ids[:, :5]))
        patch.setenv("QWEN_GDN_BACKEND", "triton")
        got = ours(ids[:, 5:], cache=cache).logits
    assert_close(got, stock(ids).logits[:, 5:])
    return got


def test_odd_sizes_a_dense_layer_and_a_changed_router(steps, monkeypatch):
    sizes = {"num_experts": 7, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 40}
    ours, stock = make_pair("next", mlp_only_layers=[1], linear_num_key_heads=2, linear_num_value_heads=4, **sizes)
    results = [check_a_step(ours, stock, monkeypatch)]
    for name, value in [("top_k", 5), ("norm_topk_prob", False)]:
        for model in (ours, stock):
            setattr(model.model.layers[2].mlp.gate, name, value)
        results.append(check_a_step(ours, stock, monkeypatch))
        assert not torch.allclose(results[-1], results[-2], atol=1e-3)
    assert steps.call_count == 3


@pytest.mark.parametrize("backend", ["reference", pytest.param("triton", marks=pytest.mark.full)])
def test_qwen3_next_without_experts(monkeypatch, backend):
    monkeypatch.setenv("QWEN_GDN_BACKEND", backend)
    ours, stock = make_pair("next", mlp_only_layers=[0, 1, 2])
    ids = tokens(1, 5)
    assert torch.equal(greedy(ours, ids, 4), greedy(stock, ids, 4))


@pytest.mark.full
@pytest.mark.parametrize("kind", ["moe_text", "next"])
def test_greedy_tokens_of_a_padded_batch(triton, loops, kind):
    ours, stock = make_pair(kind)
    batch = left_padded(3, 6)
    got = greedy(ours, batch["input_ids"], 4, attention_mask=batch["attention_mask"])
    assert torch.equal(got[:, 6:], stock_rows(stock, batch, 4))
    assert loops.call_count == 1


@pytest.mark.full
def test_decoding_after_an_image(triton, loops):
    ours, stock = make_pair("moe_multimodal")
    prompt = image_prompt()
    assert torch.equal(greedy(ours, count=4, **prompt), greedy(stock, count=4, **prompt))
    assert loops.call_count == 1
    assert not runner_of(ours).prefills


@pytest.mark.parametrize("kind", ["moe_text", "next"])
@pytest.mark.parametrize("change", [None, "eager", "block", "router", "no kernel"])
def test_only_experts_that_never_wait_take_the_prompts_graph(triton, monkeypatch, kind, change):
    ours = make_pair(kind)[0]
    block = ours.model.layers[0].mlp
    monkeypatch.setattr(moe, "_has_grouped_kernel", lambda weight: change != "no kernel")
    if change == "eager":
        ours.set_experts_implementation(change)
    elif change in ("block", "router"):
        owner = type(block if change == "block" else block.gate)
        monkeypatch.setattr(owner, "forward", functools.wraps(stock := owner.forward)(lambda *args: stock(*args)))
    with mock.patch.object(runner.GraphRunner, "prefill", side_effect=lambda _, hidden, *rest: hidden) as run:
        ours(tokens(1, 3), use_cache=True)
    assert run.called == (change is None)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["moe_text", "next"])
def test_a_prompt_in_bf16_on_hopper_replays_with_new_routes(triton, kind):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    ours = make_pair(kind)[0].bfloat16()
    for length in (100, 37, 128):
        ids = tokens(1, length)
        got, want = (ours(ids, use_cache=graphed).logits[0] for graphed in (True, False))
        assert torch.tensor(list(map(error, got, want))).median() < 2e-2  # a near tie may flip a token's route
    assert runner_of(ours).prefills[None].graphs[1, 128, False].graph is not None
    ours.set_experts_implementation("eager")
    assert ours(tokens(1, 200), use_cache=True).logits.isfinite().all()
    assert all(size < 256 for prefill in runner_of(ours).prefills.values() for _, size, _ in prefill.graphs)


def test_what_the_fused_step_cannot_serve_runs_layer_by_layer(steps, monkeypatch):
    monkeypatch.setenv("QWEN_GDN_BACKEND", "triton")
    ours, stock = make_pair("moe_text")
    for model in (ours, stock):
        model.model.layers[0].mlp.experts.act_fn = torch.nn.ReLU()
    check_a_step(ours, stock, monkeypatch)
    assert "without a CUDA graph: only the fused step can route" in qwen_gdn.describe(ours)
    assert not steps.called


@pytest.mark.parametrize("rows", [3, pytest.param(70, marks=pytest.mark.full)])
def test_a_large_batch_takes_grouped_gemms(steps, monkeypatch, rows):
    monkeypatch.setattr(decode, "GROUPED_ROWS", 2)
    ours, stock = make_pair("moe_text", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    ids = tokens(rows, 4)
    cache = cache_of(stock(ids[:, :3]))
    monkeypatch.setenv("QWEN_GDN_BACKEND", "triton")
    assert_close(ours(ids[:, 3:], cache=cache).logits, stock(ids).logits[:, 3:])
    assert steps.call_count == 1


def test_a_callers_router_is_called(steps, monkeypatch):
    class OwnRouter(torch.nn.Sequential):
        pass

    ours, stock = make_pair("moe_text")
    ours.model.layers[0].mlp.gate = OwnRouter(ours.model.layers[0].mlp.gate)
    check_a_step(ours, stock, monkeypatch)
    assert "OwnRouter" in qwen_gdn.describe(ours)
    assert not steps.called
