"""Logits, losses and gradients against the stock model."""

import pytest
import torch
from transformers import CompileConfig

import qwen_gdn
from qwen_gdn.kernels import dispatch
from tests.modeling import tiny
from tests.modeling.tiny import DEVICE, assert_close, assert_close_gradients, error, gradients, make_pair, tokens


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_logits_gradients_and_tokens_match_stock(kind):
    ours, stock = make_pair(kind)
    ids = tokens(2, 70)  # past the edge of a chunk
    got, want = (model.train()(ids, labels=ids) for model in (ours, stock))
    assert_close(got.logits, want.logits)
    assert_close(got.loss, want.loss)
    assert_close_gradients(gradients(ours, got.loss), gradients(stock, want.loss))
    assert torch.equal(tiny.greedy(ours.eval(), ids[:, :9]), tiny.greedy(stock.eval(), ids[:, :9]))


@pytest.mark.parametrize("kind", ["multimodal", "moe_multimodal"])
@pytest.mark.parametrize("make_prompt", [tiny.image_prompt, tiny.video_prompt])
def test_an_image_or_a_video_prompt_matches_stock(kind, make_prompt):
    ours, stock = make_pair(kind)
    prompt = make_prompt()
    got, want = (model(**prompt, labels=prompt["input_ids"]) for model in (ours, stock))
    assert_close(got.logits, want.logits)
    assert_close_gradients(gradients(ours, got.loss), gradients(stock, want.loss))
    assert torch.equal(tiny.greedy(ours, **prompt), tiny.greedy(stock, **prompt))


@pytest.mark.parametrize("kind", ["moe_text", "moe_multimodal", "next"])
def test_experts_keep_their_kernels_and_their_router_loss(kind):
    ours, stock = make_pair(kind)
    ids = tokens(2, 9)
    got, want = (model(ids, labels=ids, output_router_logits=True) for model in (ours, stock))
    assert_close(got.aux_loss, want.aux_loss)
    assert_close(got.loss, want.loss)
    implementations = [model.config.get_text_config()._experts_implementation for model in (ours, stock)]
    assert implementations[0] == implementations[1] != "eager"


def test_optional_outputs_match_stock():
    ours, stock = make_pair()
    ids = tokens(2, 9)
    for model in (ours, stock):
        model.set_attn_implementation("eager")
    got, want = (model(ids, output_hidden_states=True, output_attentions=True) for model in (ours, stock))
    assert (len(got.hidden_states), len(got.attentions)) == (4, 1)
    for mine, theirs in zip(got.hidden_states + got.attentions, want.hidden_states + want.attentions, strict=True):
        assert_close(mine, theirs)
    embeds = ours.get_input_embeddings()(ids)
    assert_close(ours(inputs_embeds=embeds, logits_to_keep=1, return_dict=False)[0], want.logits[:, -1:])


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_the_loss_honours_num_items_in_batch_and_shift_labels(kind):
    ours, ids, targets = tiny.make_ours(kind), tokens(2, 9), tokens(2, 9)
    output = ours(ids, labels=ids, shift_labels=targets, num_items_in_batch=50)
    total = torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), targets.flatten(), reduction="sum")
    assert_close(output.loss, total / 50)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_over_fp32_weights_is_as_accurate_as_stock(dtype):
    ours, stock = make_pair()
    ids = tokens(2, 70)

    def run(model, enabled):
        with torch.autocast(DEVICE, dtype, enabled=enabled):
            output = model.train()(ids, labels=ids)
        grads = gradients(model, output.loss * 256).values()
        return output.logits, torch.cat([grad.flatten() for grad in grads])

    for got, rival, want in zip(run(ours, True), run(stock, True), run(stock, False), strict=True):
        assert error(got, want) < 1.2 * error(rival, want)


def test_bf16_weights_are_as_accurate_as_stock():
    ours, stock = make_pair()
    ids = tokens(2, 70)
    want = stock(ids).logits
    assert error(ours.bfloat16()(ids).logits, want) < 1.2 * error(stock.bfloat16()(ids).logits, want)


def test_lone_layers_take_upstream_arguments():
    ours, stock = make_pair()
    hidden = torch.randn(2, 9, 64, device=DEVICE)
    tables = stock.model.rotary_emb(hidden, torch.arange(9, device=DEVICE).expand(3, 2, 9))
    for mine, theirs in zip(ours.model.layers, stock.model.layers, strict=True):
        assert_close(mine(hidden, tables), theirs(hidden, tables))


def test_every_layer_runs_the_triton_kernels(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("QWEN_GDN_BACKEND", "triton")
    steps = {"mixer": 2, "norm": 1, "add_norm": 6, "gated": 4, "norm_rotate": 2}
    wanted = {f"{step}_{way}": count for step, count in steps.items() for way in ("forward", "backward")}
    wanted |= {"softmax_loss": 1, "mixer_infer": 0, "mixer_step": 0}
    calls = dict.fromkeys(wanted, 0)
    monkeypatch.setenv("QWEN_GDN_GRAPHS", "0")  # a replay calls nothing

    def counting(name, function):
        def counted(*args, **kwargs):
            calls[name] += 1
            return function(*args, **kwargs)

        return counted

    backend = dispatch.load("triton")
    for name in calls:
        monkeypatch.setattr(backend, name, counting(name, getattr(backend, name)))
    ours, stock = make_pair()
    assert "gated_delta_mixer triton" in " ".join(qwen_gdn.describe(ours).split())

    ids = tokens(1, 12)
    got, want = (model.train()(ids, labels=ids) for model in (ours, stock))
    assert_close(got.logits, want.logits)
    assert_close_gradients(gradients(ours, got.loss), gradients(stock, want.loss))
    assert calls == wanted
    assert torch.equal(tiny.greedy(ours.eval(), ids, 3), tiny.greedy(stock.eval(), ids, 3))
    assert (calls["mixer_infer"], calls["mixer_step"]) == (2, 4)


def test_hooks_on_the_fused_modules_take_effect():
    pair, ids = make_pair(), tokens(2, 9)
    for model in pair:
        for name, module in model.named_modules():
            if name.endswith(("layernorm", "q_norm", "k_norm", "act_fn")):
                module.register_forward_hook(lambda _, args, output: output.tanh())
    assert_close(*(model(ids).logits for model in pair))


def test_training_computes_no_final_states(monkeypatch):
    wanted, mixer = [], qwen_gdn.kernels.gated_delta_mixer

    def spy(*args, **kwargs):
        wanted.append(kwargs.get("output_final_state", False))
        return mixer(*args, **kwargs)

    monkeypatch.setattr(qwen_gdn.kernels, "gated_delta_mixer", spy)
    ours, ids = tiny.make_ours(), tokens(1, 5)
    ours.train()(ids)
    ours.eval()(ids, use_cache=False)
    ours(ids)
    assert wanted == [False] * 4 + [True] * 2


@pytest.fixture
def compiling(monkeypatch):
    """Trace what a GPU runs: the kernels' custom ops and the choice among SDPA's kernels."""
    pytest.importorskip("triton")
    monkeypatch.setenv("QWEN_GDN_BACKEND", "triton")
    if DEVICE == "cpu":
        monkeypatch.setattr("qwen_gdn.layers.attention._may_use_cudnn", lambda _: True)
    torch.compiler.reset()


@pytest.mark.full
def test_a_plain_forward_is_one_graph(compiling):
    ours = tiny.make_ours()
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    for ids in (tokens(2, 9), tokens(2, 11)):  # the second length is traced as a symbol
        assert_close(compiled(ids, use_cache=False).logits, ours(ids).logits)


@pytest.mark.full
@pytest.mark.parametrize("return_logits", [None, False])
def test_a_training_step_is_one_graph(return_logits, compiling):
    ours, ids = tiny.make_ours().train(), tokens(2, 9)
    ours.set_return_logits(return_logits)
    got, want = torch.compile(ours, fullgraph=True, backend="aot_eager")(ids, labels=ids), ours(ids, labels=ids)
    assert_close_gradients(gradients(ours, got.loss), gradients(ours, want.loss))
    if return_logits is None:
        assert_close(got.logits, want.logits)
    else:
        assert got.logits is None


@pytest.mark.full
def test_a_compiled_model_packs_and_decodes(compiling):
    ours, ids = tiny.make_ours(), tokens(2, 9)
    batch = {"input_ids": ids, "position_ids": torch.arange(9, device=DEVICE)[None] % 5}
    assert_close(torch.compile(ours, backend="eager")(**batch).logits, ours(**batch).logits)
    batch = {"input_ids": ids, "attention_mask": (torch.arange(18, device=DEVICE) % 7 > 0).view(2, 9)}
    assert_close(torch.compile(ours, backend="eager")(**batch).logits, ours(**batch).logits)
    step = CompileConfig(fullgraph=True, backend="eager", mode=None)
    step._compile_all_devices = True
    got = tiny.greedy(ours, ids, 4, cache_implementation="static", compile_config=step)
    assert torch.equal(got, tiny.greedy(ours, ids, 4))


@pytest.mark.gpu
def test_a_plain_forward_and_a_decode_step_never_wait_for_the_device():
    ours, ids = tiny.make_ours().bfloat16(), tokens(2, 9)

    @torch.no_grad()
    def run():
        return ours(ids[:, -1:], **tiny.with_cache(tiny.cache_of(ours(ids[:, :-1])))).logits

    want = run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(got, want)
