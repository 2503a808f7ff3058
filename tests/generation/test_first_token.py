"""What `generate` leaves out or puts off to reach its first token sooner, none of which may show."""

import functools
import inspect
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import GenerationConfig
from transformers.generation import utils as generation

from qwen_gdn.generation import guards, paths, prefill, support
from qwen_gdn.generation.runner import runner_of
from qwen_gdn.layers import decoder
from tests.modeling.tiny import (
    KINDS,
    assert_close,
    cache_of,
    greedy,
    image_prompt,
    make_ours,
    make_pair,
    tokens,
    with_cache,
)

ENDS_IN_ATTENTION = {"layer_types": ["linear_attention", "full_attention", "full_attention"]}


@pytest.fixture(autouse=True)
def widths(monkeypatch):
    """The tokens a row that each decoder layer returns, for the calls that give it several."""
    monkeypatch.setattr(support, "DEVICES", ("cuda", "cpu"))
    monkeypatch.setattr(prefill, "MAX_TOKENS", 1)
    monkeypatch.setattr(prefill, "_BUSY_WIDTH", 1)
    seen, given, plain = [], [], decoder._add_norm

    def add_norm(norm, hidden, update, for_projections):
        """A layer calls it with its input, and again after its mixer."""
        if update is None:
            given.append(hidden.shape[1])
        elif given[-1] > 1:
            seen.append(hidden.shape[1])
        return plain(norm, hidden, update, for_projections)

    monkeypatch.setattr(decoder, "_add_norm", add_norm)
    with torch.no_grad():
        yield seen


def assert_same_call(ours, stock, ids, **options):
    """The logits of the first token, the tokens, and what the cache makes of more."""
    with mock.patch.object(torch.nn.functional, "linear", wraps=torch.nn.functional.linear) as linear:
        got, want = (greedy(model, ids, 3, return_dict_in_generate=True, **options) for model in (ours, stock))
    heads = ours.lm_head, stock.lm_head
    last = [[call.args[0] for call in linear.call_args_list if call.args[1] is head.weight] for head in heads]
    first = 0 if "prefill_chunk_size" not in options else -(-ids.shape[1] // options["prefill_chunk_size"]) - 1
    assert_close(last[0][first][:, -1], last[1][first][:, -1])
    assert torch.equal(got.sequences, want.sequences)
    more = tokens(len(ids), 1)
    assert_close(ours(more, cache=cache_of(got)).logits, stock(more, **with_cache(cache_of(want))).logits)


@pytest.mark.parametrize("layers", [{}, ENDS_IN_ATTENTION], ids=["mixer last", "attention last"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_last_layer_returns_the_last_token_alone(widths, kind, layers):
    ours, stock = make_pair(kind, **layers)
    ids = tokens(2, 9)
    assert_same_call(ours, stock, ids)
    assert widths == [9, 9, 1]
    assert_close(ours(ids).logits, stock(ids).logits)


@pytest.mark.parametrize("layers", [{}, ENDS_IN_ATTENTION], ids=["mixer last", "attention last"])
def test_a_prefill_graph_returns_the_last_real_token_alone(monkeypatch, widths, layers):
    """The two prompts share a graph, which finds their ends on the device."""
    monkeypatch.setattr(prefill, "MAX_TOKENS", 128)
    ours, stock = make_pair(**layers)
    for length in (9, 5):
        assert_same_call(ours, stock, tokens(1, length))
    assert widths[:3] == [128, 128, 1]
    ids = tokens(1, 9)
    assert_close(ours(ids).logits, stock(ids).logits)
    assert list(runner_of(ours.model).prefills[None].graphs) == [(1, 128, True), (1, 128, False)]


def test_a_prefill_graph_finds_the_last_token_behind_a_stock_layer(monkeypatch):
    monkeypatch.setattr(prefill, "MAX_TOKENS", 128)
    ours, stock = make_pair(layer_types=["linear_attention", "full_attention", "full_attention"])
    ours.model.layers[-1].__class__ = type(stock.model.layers[-1])
    assert_same_call(ours, stock, tokens(1, 9))
    assert runner_of(ours.model).prefills


def test_the_buffers_of_prefill_graphs_grow_for_a_long_prompt(monkeypatch):
    monkeypatch.setattr(prefill, "MAX_TOKENS", 128)
    monkeypatch.setattr(prefill, "max_tokens", lambda backbone: 256)
    (ours, stock), sizes = make_pair(**ENDS_IN_ATTENTION), []
    for length in (9, 200, 9, 257):
        assert_same_call(ours, stock, tokens(1, length))
        graphs = runner_of(ours.model).prefills[None]
        sizes.append((graphs.capacity, [size for _, size, _ in graphs.graphs]))
    assert sizes == [(128, [128]), (256, [256]), (256, [256, 128]), (256, [256, 128])]


@pytest.mark.parametrize(
    ("shared_bytes", "config", "most"),
    [
        (227 * 1024, {"hidden_size": 1024}, 8192),
        (227 * 1024, {"hidden_size": 2048}, 4096),
        (227 * 1024, {"hidden_size": 2560}, 2048),
        (227 * 1024, {"hidden_size": 2048, "num_experts": 256}, 2048),
        (99 * 1024, {"hidden_size": 1024}, 2048),
    ],
)
def test_only_a_narrow_model_on_a_fast_gpu_takes_a_graph_for_long_prompts(monkeypatch, shared_bytes, config, most):
    monkeypatch.undo()
    monkeypatch.setattr(prefill, "gpu_info", lambda device: SimpleNamespace(shared_bytes=shared_bytes))
    norm = SimpleNamespace(weight=SimpleNamespace(device=torch.device("cuda")))
    assert prefill.max_tokens(SimpleNamespace(config=SimpleNamespace(**config), norm=norm)) == most


def test_a_prompt_with_an_image(widths):
    (ours, stock), prompt = make_pair("multimodal", **ENDS_IN_ATTENTION), image_prompt()
    assert torch.equal(greedy(ours, **prompt), greedy(stock, **prompt))
    assert widths == [14, 14, 1]


@pytest.mark.parametrize("length", [9, 10, 12])
@pytest.mark.parametrize("chunked", [False, True], ids=["our chunks", "prefill_chunk_size"])
def test_a_prompt_in_chunks(monkeypatch, widths, chunked, length):
    if not chunked:
        monkeypatch.setattr(paths, "PREFILL_CHUNK_TOKENS", 4)
        monkeypatch.setattr(paths, "_SHORTEST_CHUNK", 1)
    options = {"prefill_chunk_size": 4} if chunked else {}
    assert_same_call(*make_pair(**ENDS_IN_ATTENTION), tokens(1, length), **options)
    assert widths[:6] == [4, 4, 1] * 2


@pytest.mark.parametrize("name", ["", "model", "model.norm", "model.layers.2", "model.layers.2.self_attn.q_proj", None])
def test_a_hook_sees_every_token_once(widths, name):
    ours, stock = make_pair(**ENDS_IN_ATTENTION)
    ids, register = tokens(1, 9), torch.nn.modules.module.register_module_forward_hook
    with (register if name is None else ours.get_submodule(name).register_forward_hook)(lambda *_: None):
        assert_same_call(ours, stock, ids)
    assert widths == [9, 9, 9]


def test_a_model_without_graphs_runs_its_prompt_once(widths):
    ours, stock = make_pair(**ENDS_IN_ATTENTION)
    ours.model.layers[0].register_forward_hook(lambda *_: None)
    assert_same_call(ours, stock, tokens(2, 9))
    assert widths == [9, 9, 1]


@pytest.mark.parametrize("options", [{"logits_to_keep": 0}, {"logits_to_keep": 2}, {"output_hidden_states": True}])
def test_a_call_that_reads_more_gets_every_token(widths, options):
    assert_same_call(*make_pair(**ENDS_IN_ATTENTION), tokens(1, 9), **options)
    assert widths == [9, 9, 9]


def test_eager_attention_gets_every_token(widths):
    ours, stock = make_pair(**ENDS_IN_ATTENTION)
    ours.set_attn_implementation("eager")
    assert_same_call(ours, stock, tokens(2, 9))
    assert widths == [9, 9, 9]


def test_the_model_is_checked_once_and_after_the_prompt(widths):
    ours, checks, plain = make_ours(), [], guards.Snapshot.holds
    greedy(ours, tokens(1, 9))
    widths.clear()
    with mock.patch.object(guards.Snapshot, "holds", lambda *args: checks.append(len(widths)) or plain(*args)):
        greedy(ours, tokens(1, 9))
    assert checks == [3]


def test_generation_settings_are_prepared_as_stock_does_without_a_new_config():
    ours, stock = make_pair()
    options = {"max_new_tokens": 3, "top_p": 0.5, "do_sample": True, "unknown": 1}
    for given in (None, GenerationConfig(top_k=7)):
        with mock.patch.object(generation.logger, "warning_once") as warn:
            want = stock._prepare_generation_config(given, **options)
            warnings = warn.call_args_list.copy()
            with mock.patch.object(type(ours.config), "_get_generation_parameters", side_effect=AssertionError):
                got = ours._prepare_generation_config(given, **options)
        assert (got[0].to_dict(), got[1]) == (want[0].to_dict(), want[1])
        assert warn.call_args_list == 2 * warnings


def test_generation_settings_in_the_models_config_are_refused_on_any_call():
    ours, ids = make_ours(), tokens(1, 5)
    want = greedy(ours, ids)
    ours.config.top_k = 0
    with pytest.raises(ValueError, match=r"modified the pretrained model configuration.*top_k"):
        greedy(ours, ids)
    ours.config.top_k = None
    assert torch.equal(greedy(ours, ids), want)


def test_a_wrapper_of_the_forward_has_stocks_signature():
    got, want = (functools.update_wrapper(lambda: None, model.forward) for model in make_pair())
    assert inspect.signature(got) == inspect.signature(want)


def test_the_last_token_alone_on_the_triton_kernels(monkeypatch, widths):
    pytest.importorskip("triton")
    monkeypatch.setenv("QWEN_GDN_BACKEND", "triton")
    assert_same_call(*make_pair(layer_types=["linear_attention", "full_attention"], num_hidden_layers=2), tokens(2, 9))
    assert widths == [9, 1]
