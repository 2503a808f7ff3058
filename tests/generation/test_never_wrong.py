"""Calls that would give wrong tokens in silence give the right ones, or are refused."""

import copy
import functools

import pytest
import torch
from transformers import DynamicCache, StaticCache

import qwen_gdn
from tests.generation.test_graphs import left_padded, loops, runner_of, steps, stock_rows  # noqa: F401
from tests.modeling import tiny
from tests.modeling.tiny import assert_close, cache_of, greedy, make_ours, make_pair, tokens

# ruff: noqa: F811


@pytest.mark.parametrize(
    "options", [{}, {"use_cache": False}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 2}], ids=str
)
def test_a_prompt_that_ends_in_padding_is_refused(options):
    ids = tokens(1 if "prompt_lookup_num_tokens" in options else 2, 6)
    mask = torch.ones_like(ids)
    mask[-1, 4:] = 0
    with pytest.raises(ValueError, match=r"ends in padding.*padding_side='left'"):
        greedy(make_ours(), ids, attention_mask=mask, **options)


@pytest.mark.parametrize("kind", ["text", "multimodal"])
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
def test_a_prompt_must_extend_its_cache(kind, static):
    ours = make_ours(kind)
    cache = StaticCache(config=ours.config, max_cache_len=40) if static else DynamicCache(config=ours.config)
    run, chat = functools.partial(greedy, ours, count=4, disable_compile=True), tokens(1, 0)
    for _ in range(2):
        prompt = torch.cat([chat, tokens(1, 3)], 1)
        chat = run(prompt, cache=cache)
        assert torch.equal(chat, run(prompt))
    for place in (0, 5, 12):
        changed = torch.cat([chat, tokens(1, 3)], 1)
        changed[0, place] += 1
        with pytest.raises(ValueError, match=f"row 0 differs at token {place}"):
            run(changed, cache=cache)
    with pytest.raises(ValueError, match="holds 13 tokens, but the prompt has only 13"):
        run(chat[:, :-1], cache=cache)
    assert torch.equal(run(chat, cache=cache), run(chat))  # a refusal changed nothing


def test_embeddings_must_cover_their_cache_and_add_a_token():
    ours, ids = make_ours(), tokens(2, 6)
    cache, embeddings = cache_of(ours(ids[:, :2])), ours.model.embed_tokens(ids)
    for part, mask in ((embeddings[:, :2], None), (embeddings[:, 2:], torch.ones_like(ids))):
        with pytest.raises(ValueError, match="embeddings of the whole prompt"):
            greedy(ours, inputs_embeds=part, attention_mask=mask, cache=cache)
    assert torch.equal(greedy(ours, inputs_embeds=embeddings, cache=cache), greedy(ours, ids)[:, 6:])


def test_masking_the_pad_tokens_of_a_finished_row_is_refused_with_that_cause():
    ours, ids = make_ours(), tokens(2, 5)
    output = greedy(ours, ids, eos_token_id=int(greedy(ours, ids)[0, 6]), return_dict_in_generate=True)
    chat = torch.cat([output.sequences, tokens(2, 3)], 1)
    with pytest.raises(ValueError, match="finishes before the others"):
        greedy(ours, chat, attention_mask=chat != 0, cache=cache_of(output))


@pytest.mark.parametrize("kind", ["text", "multimodal"])
def test_a_cache_remembers_its_tokens_through_forwards_and_row_operations(kind):
    ours, ids = make_ours(kind), tokens(2, 9)
    cache = cache_of(ours(ids[:, :4]))
    ours(ids[:, 4:5], cache=cache)
    cache.reorder_cache(torch.tensor([1, 0], device=ids.device))
    with pytest.raises(ValueError, match="does not extend"):
        greedy(ours, ids, cache=cache)
    want = greedy(ours, ids.flip(0))
    assert torch.equal(greedy(ours, ids.flip(0), cache=copy.deepcopy(cache)), want)
    only_new = greedy(ours, ids.flip(0)[:, 5:], cache=cache, attention_mask=torch.ones_like(ids))
    assert torch.equal(only_new, want[:, 5:])
    assert torch.equal(greedy(ours, want, cache=cache), greedy(ours, want))


def test_an_assistant_model_with_a_filled_cache_is_refused():
    ours, ids = make_ours(), tokens(1, 9)
    with pytest.raises(ValueError, match="cannot continue from a filled cache"):
        greedy(ours, ids, cache=cache_of(ours(ids[:, :5])), assistant_model=make_ours())


@pytest.mark.parametrize("options", [{"top_k": 0}, {"top_k": 5, "top_p": 0.9, "eos_token_id": 1000}], ids=str)
@pytest.mark.parametrize("first", [False, True], ids=["later token", "first token"])
def test_sampling_from_nan_logits_raises(loops, options, first):
    ours, ids = make_ours(), torch.zeros(2, 3, dtype=torch.int64, device=tiny.DEVICE)
    ours.model.embed_tokens.weight[0 if first else 1 :] = torch.nan
    with pytest.raises(RuntimeError, match="probabilities contain nan"):
        ours.generate(ids, max_new_tokens=9, do_sample=True, pad_token_id=1, **options)
    assert loops.call_count == 1


def test_router_logits_in_the_config_do_not_reach_generate():
    ours, stock = make_pair("moe_text")
    ours.config.output_router_logits = True
    batch = left_padded(2, 5)
    got = greedy(ours, batch["input_ids"], 3, attention_mask=batch["attention_mask"])
    assert torch.equal(got[:, 5:], stock_rows(stock, batch, 3))


def test_another_activation_takes_the_graph_of_modules(monkeypatch, steps):
    pytest.importorskip("triton")
    (ours, stock), ids = make_pair(), tokens(1, 4)
    for model in (ours, stock):
        for layer in model.model.layers:
            layer.mlp.act_fn = torch.nn.ReLU()
    cache = cache_of(stock(ids[:, :3]))
    monkeypatch.setenv("QWEN_GDN_BACKEND", "triton")
    assert_close(ours(ids[:, 3:], cache=cache).logits, stock(ids).logits[:, 3:])
    assert steps.call_count == 1
    assert "not the fused step: an MLP's activation is ReLU" in qwen_gdn.describe(ours)


class GatedLayerNorm(torch.nn.LayerNorm):
    def forward(self, x, gate):
        return super().forward(x) * gate.tanh()


@pytest.mark.parametrize("change", ["hook", "module", "activation"])
def test_a_changed_gated_norm_acts(change):
    ours, stock = make_pair()
    for model in (ours, stock):
        mixer = model.model.layers[0].linear_attn
        if change == "hook":
            mixer.norm.register_forward_hook(lambda _, inputs, output: output + inputs[1].flip(-1))
        elif change == "module":
            mixer.norm = GatedLayerNorm(tiny.HEAD_SIZE, device=tiny.DEVICE)
        else:
            mixer.norm.activation = "relu"
    batch = left_padded(3, 6)
    got = greedy(ours, batch["input_ids"], 4, attention_mask=batch["attention_mask"])
    assert torch.equal(got[:, 6:], stock_rows(stock, batch, 4))
    ids = tokens(2, 7)
    with torch.enable_grad():
        tiny.assert_close_gradients(*(tiny.gradients(model, model(ids, labels=ids).loss) for model in (ours, stock)))
    assert "Gated norms: 1 of 2 are called as modules" in qwen_gdn.describe(ours)


def test_a_global_hook_sees_the_padded_batch():
    ours, batch, shapes = make_ours(), left_padded(3, 6), set()

    def note(module, inputs, output):
        if module in ours.model.layers:
            shapes.add(output.shape)

    with torch.nn.modules.module.register_module_forward_hook(note):
        ours(**batch)
    assert shapes == {(3, 6, 64)}


def test_describe_names_the_stock_loss_projections_and_experts():
    ours = make_ours("moe_text")
    report = qwen_gdn.describe(ours)
    assert all(x in report for x in ("The loss is fused", "Projections are fused", "Routed experts are fused"))
    ours.loss_function = lambda **_: None
    ours.model.layers[1].self_attn.q_proj.register_forward_hook(lambda *_: None)
    ours.set_experts_implementation("eager")
    report = qwen_gdn.describe(ours)
    assert "The loss is Transformers' own, on whole logits: the model has a loss_function of its own" in report
    assert "Projections: 1 of 23 are called as modules: a Linear has a hook" in report
    assert "Routed experts: 3 of 3 are on Transformers' code: experts_implementation is 'eager'" in report


def test_describe_flags_an_untested_version(monkeypatch):
    monkeypatch.setattr("qwen_gdn.report.NEWEST_TESTED", {"torch": (2, 0), "transformers": (99, 0), "absent": (1, 0)})
    assert [line for line in qwen_gdn.describe().splitlines() if "newer" in line] == [
        "torch is newer than 2.0, the last tested. Run `qwen-gdn doctor`."
    ]
