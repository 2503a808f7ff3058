"""`generate_batch` gives each request the tokens that stock Transformers gives it alone."""

import copy
import gc
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import GenerationConfig
from transformers.generation.continuous_batching.requests import GenerationOutput

import qwen_gdn
from qwen_gdn.engine import budget, decode, storage
from qwen_gdn.engine.prefill import Prefiller
from qwen_gdn.engine.stop_strings import StopStrings
from qwen_gdn.generation import support
from qwen_gdn.generation.decode import FusedStep
from qwen_gdn.generation.decode_modules import ModuleStep
from qwen_gdn.generation.stages import Stage
from tests.engine.helpers import alone, answers, prompts, small
from tests.generation.test_ordinary_calls import letters
from tests.modeling.tiny import DEVICE, KINDS, VOCABULARY, make_ours, make_pair, make_stock

full = pytest.mark.full


@pytest.fixture(autouse=True)
def dirty_memory(monkeypatch):
    """The engine's memory starts out as NaN, so a read of anything that was not written shows."""
    empty = storage.Stores.empty
    monkeypatch.setattr(
        storage.Stores, "empty", lambda *args: storage.Stores(*(part.fill_(torch.nan) for part in empty(*args)))
    )


@torch.no_grad()
def logprobs_by(model, results):
    """Of each result's tokens, from one forward over all of them."""
    rows = []
    for result in results:
        ids, start = torch.tensor([result.prompt_ids + result.generated_tokens], device=DEVICE), len(result.prompt_ids)
        rows.append(model(ids).logits[0, start - 1 : -1].float().log_softmax(1).gather(1, ids[0, start:, None])[:, 0])
    return torch.stack(rows).cpu()


@pytest.mark.parametrize("kind", KINDS)
def test_it_gives_stocks_tokens_in_order(kind):
    (ours, stock), inputs = make_pair(kind), prompts(5, 300, 1, 254, 70, 2)
    results = ours.generate_batch(inputs, continuous_batching_config=small(max_batch_tokens=200), max_new_tokens=5)
    assert list(results) == [f"req_{index}" for index in range(6)]
    assert answers(results) == [alone(stock, prompt, 5) for prompt in inputs]
    for result, prompt in zip(results.values(), inputs, strict=True):
        assert isinstance(result, GenerationOutput) and result.is_finished()
        assert (result.prompt_ids, result.finish_reason, result.error) == (prompt, "length", None)


@pytest.mark.parametrize(
    ("step", "kind"),
    [
        pytest.param("fused", "text", marks=full),
        ("modules", "text"),
        ("layers", "next"),
        pytest.param("fused", "moe_text", marks=full),
        pytest.param("fused", "next", marks=full),
    ],
    indirect=["step"],
)
def test_each_kind_of_step_crosses_pages(step, kind):
    (ours, stock), inputs = make_pair(kind), prompts(255, 3, 20)
    with (
        mock.patch.object(FusedStep, "run", autospec=True, side_effect=FusedStep.run) as fused,
        mock.patch.object(ModuleStep, "run", autospec=True, side_effect=ModuleStep.run) as modules,
    ):
        results = ours.generate_batch(inputs, continuous_batching_config=small(max_batch_tokens=120), max_new_tokens=3)
    assert (fused.called, modules.called) == (step == "fused", step == "modules")
    assert answers(results) == [alone(stock, prompt, 3) for prompt in inputs]


@pytest.mark.parametrize("step", ["modules", "fused"], indirect=True)
def test_a_model_in_two_stages(step, monkeypatch):
    monkeypatch.setattr("qwen_gdn.generation.decode.CONVOLVED_ROWS", 1)  # so the convolution takes a launch of its own
    (ours, stock), inputs = make_pair(), prompts(9, 4)
    device = ours.model.norm.weight.device
    monkeypatch.setattr(
        support, "find_stages", lambda _: [Stage(device, range(1), False), Stage(device, range(1, 3), True)]
    )
    assert answers(ours.generate_batch(inputs, max_new_tokens=3)) == [alone(stock, prompt, 3) for prompt in inputs]


@pytest.mark.parametrize("step", ["modules"], indirect=True)
def test_the_modules_step_gathers_few_pages_at_a_time(step, monkeypatch):
    monkeypatch.setattr(decode, "_GATHERED_PAGES", 2)
    (ours, stock), inputs = make_pair(), prompts(9, 300, 4, 6)
    with mock.patch.object(decode.Decoder, "run", autospec=True, side_effect=decode.Decoder.run) as run:
        assert answers(ours.generate_batch(inputs, max_new_tokens=4)) == [alone(stock, x, 4) for x in inputs]
    assert [len(call.args[1]) for call in run.call_args_list] == [1, 2, 1] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["text", "moe_text", "next"])
def test_hundreds_of_rows_in_bfloat16_follow_stock(kind):
    ours, stock = make_pair(kind, **{} if kind == "text" else {"num_experts_per_tok": 4})
    inputs = prompts(*range(1, 301))
    options = transformers.ContinuousBatchingConfig(return_logprobs=True)
    results = ours.bfloat16().generate_batch(inputs, continuous_batching_config=options, max_new_tokens=24)
    some = list(results.values())[::23]
    exact, got = logprobs_by(stock, some), torch.tensor([result.logprobs for result in some])
    assert (got - exact).norm() < 1.5 * (logprobs_by(stock.bfloat16(), some) - exact).norm()


def test_the_settings_of_generate_apply():
    (ours, stock), inputs = make_pair(), prompts(6, 11, 3)
    free = [alone(stock, prompt, 12) for prompt in inputs]
    eos = [free[0][2], free[1][7]]
    for options in (
        {"eos_token_id": eos},
        {"eos_token_id": eos, "min_new_tokens": 5},
        {"eos_token_id": eos[0], "min_length": 9},
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.6},
        {"suppress_tokens": [free[0][0], free[2][3]]},
    ):
        want = [alone(stock, prompt, 12, **options) for prompt in inputs]
        assert want != free
        assert answers(ours.generate_batch(inputs, GenerationConfig(max_new_tokens=12, **options))) == want, options


def test_lengths_default_as_in_generate():
    ours, inputs = make_ours(), prompts(6, 25)
    assert list(map(len, answers(ours.generate_batch(inputs)))) == [20, 20]
    assert list(map(len, answers(ours.generate_batch(inputs, GenerationConfig(max_length=27))))) == [21, 2]
    ours.generation_config.max_new_tokens = 1
    assert list(map(len, answers(ours.generate_batch(inputs, GenerationConfig(top_k=3))))) == [1, 1]
    assert list(map(len, answers(ours.generate_batch(inputs, max_new_tokens=[3, 5])))) == [3, 5]
    assert ours.generate_batch([]) == {}


def test_stop_strings_end_requests_as_in_stock():
    (ours, stock), inputs, tokenizer = make_pair(), prompts(2, 2), letters()
    free = [prompt + alone(stock, prompt, 14) for prompt in inputs]
    options = {"stop_strings": [tokenizer.decode(free[0][1:6]), tokenizer.decode(free[1][7:9])], "tokenizer": tokenizer}
    want = [alone(stock, prompt, 14, **options) for prompt in inputs]
    results = ours.generate_batch(inputs, max_new_tokens=14, **options)
    assert answers(results) == want and len(want[0]) == 4
    assert [result.finish_reason for result in results.values()] == ["stop", "stop"]
    only_answers = ours.generate_batch(inputs, max_new_tokens=14, stop=options["stop_strings"], tokenizer=tokenizer)
    assert answers(only_answers) == [free[0][2:], want[1]]


@pytest.mark.parametrize(
    ("string", "like_generate", "ends"), [("|", True, True), ("|", False, False), ("a<|end|>", False, True)]
)
def test_an_openai_stop_string_is_not_found_inside_a_special_token(string, like_generate, ends):
    tokenizer = letters()
    tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    assert StopStrings([string], tokenizer, like_generate).ends(tokenizer("ba<|end|>").input_ids, 1) == ends


def test_log_probabilities_follow_the_processors():
    (ours, stock), inputs = make_pair(), prompts(7)
    settings = {"do_sample": True, "temperature": 0.7, "top_k": 9, "top_p": 0.9, "max_new_tokens": 6}
    (result,) = ours.generate_batch(inputs, None, small(return_logprobs=True), True, **settings).values()
    ids = torch.tensor([inputs[0] + result.generated_tokens], device=DEVICE)
    scores = stock(ids).logits[0, 6:-1].detach() / 0.7
    scores = transformers.TopPLogitsWarper(0.9)(None, transformers.TopKLogitsWarper(9)(None, scores))
    want = scores.log_softmax(1).gather(1, ids[0, 7:, None])[:, 0]
    torch.testing.assert_close(torch.tensor(result.logprobs), want.cpu(), atol=2e-4, rtol=0)
    assert len(result.timestamps) == 6


def test_samples_of_one_prompt_share_its_prefill_and_differ():
    ours, (prompt,) = make_ours(), prompts(300)
    settings = GenerationConfig(do_sample=True, max_new_tokens=6, num_return_sequences=3)
    with mock.patch.object(Prefiller, "run", autospec=True, side_effect=Prefiller.run) as run:
        results = ours.generate_batch([prompt, prompt], settings, seed=5)
    assert sum(chunk.stop - chunk.start for call in run.call_args_list for chunk in call.args[1]) == 299 + 6
    assert list(results)[:3] == ["req_0__child#0", "req_0__child#1", "req_0"]
    assert len(set(map(tuple, answers(results)))) == 6
    unshared = ours.generate_batch([prompt, prompt], settings, small(allow_block_sharing=False, seed=5))
    assert answers(unshared) == answers(results)


def test_torchs_seed_repeats_a_call():
    ours, inputs = make_ours(), prompts(4, 4)

    def sample(seed):
        torch.manual_seed(seed)
        return answers(ours.generate_batch(inputs, do_sample=True, max_new_tokens=8))

    assert sample(1) == sample(1) != sample(2)


@pytest.mark.parametrize("step", ["layers", pytest.param("fused", marks=full)], indirect=True)
def test_an_adapter_applies_with_dropout_off(step):
    pair, inputs = make_pair(), prompts(5, 8)
    base = [alone(pair[1], prompt, 4) for prompt in inputs]
    config = LoraConfig(target_modules=qwen_gdn.lora_targets(pair[0]), lora_dropout=0.5, init_lora_weights=False)
    ours, stock = (get_peft_model(model, copy.deepcopy(config)) for model in pair)
    stock.load_state_dict(ours.state_dict())
    want = [alone(stock.eval(), prompt, 4) for prompt in inputs]
    assert answers(ours.train().generate_batch(inputs, max_new_tokens=4)) == want != base
    assert all(module.training for module in ours.modules())
    with ours.disable_adapter():
        assert answers(ours.generate_batch(inputs, max_new_tokens=4)) == base


def test_patched_headless_and_offloaded_models(checkpoints, tmp_path):
    folder, inputs = checkpoints("text"), prompts(5, 40)
    want = [alone(make_stock("text", True), prompt, 4) for prompt in inputs]
    places = {"model.embed_tokens": DEVICE, "lm_head": DEVICE, "model.norm": DEVICE, "model.rotary_emb": DEVICE}
    places |= {"model.layers.0": "disk", "model.layers.1": "disk", "model.layers.2": DEVICE}
    for model in (
        qwen_gdn.patch(make_stock("text", True)),
        qwen_gdn.QwenGDNModel.from_pretrained(folder).to(DEVICE),
        qwen_gdn.QwenGDNForCausalLM.from_pretrained(folder, device_map=places, offload_folder=tmp_path),
    ):
        assert answers(model.generate_batch(inputs, None, small(max_batch_tokens=16), max_new_tokens=4)) == want


def test_autocast_and_inference_mode():
    (ours, stock), inputs = make_pair(), prompts(5, 9, 30, 2)
    with torch.inference_mode(), torch.autocast(DEVICE, torch.bfloat16):
        results = ours.generate_batch(inputs, None, small(return_logprobs=True), max_new_tokens=24).values()
        rounded = logprobs_by(stock, results)
    exact, got = logprobs_by(stock, results), torch.tensor([result.logprobs for result in results])
    assert 1e-3 < (got - exact).norm() < 1.5 * (rounded - exact).norm()


def test_the_memory_is_free_afterwards_without_the_garbage_collector(monkeypatch):
    made, initialize = [], storage.Storage.__init__

    def note(self, *args):
        initialize(self, *args)
        made.extend(weakref.ref(store) for store in self.stores[0])

    monkeypatch.setattr(storage.Storage, "__init__", note)
    ours = make_ours()
    ours.generate_batch(prompts(5, 9), max_new_tokens=3)  # the first call also compiles
    gc.collect()
    gc.disable()
    try:
        ours.generate_batch(prompts(5, 9), max_new_tokens=3)
        assert [store() is None for store in made] == [True] * 6
    finally:
        gc.enable()


def test_little_memory_runs_fewer_requests_at_once_or_says_so(monkeypatch):
    (ours, stock), inputs = make_pair(), prompts(*[250] * 6)
    options, plans = transformers.ContinuousBatchingConfig(max_batch_tokens=64, max_memory_percent=1.0), []
    monkeypatch.setattr(budget, "free_memory", lambda device: 4 * 2**20)
    monkeypatch.setattr(
        "qwen_gdn.engine.engine.plan_capacity", lambda *x: plans.append(budget.plan_capacity(*x)) or plans[-1]
    )
    assert answers(ours.generate_batch(inputs, None, options, max_new_tokens=9)) == [alone(stock, x, 9) for x in inputs]
    assert plans[0].rows < 6 and plans[0].pages < 12
    monkeypatch.setattr(budget, "free_memory", lambda device: 2**20)
    with pytest.raises(MemoryError, match="one request of 512 tokens needs"):
        ours.generate_batch(inputs, None, options, max_new_tokens=9)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([[1], []], {}, r"inputs\[1\]: A prompt is empty"),
        ([[1, VOCABULARY]], {}, "token id 128"),
        ([[-100, 1]], {}, "token id -100"),
        (["text"], {}, "list of token ids"),
        ([1, 2], {}, "list of token ids"),
        ([[1]], {"max_new_tokens": 10**6}, "the model's context is"),
        ([[1]], {"max_new_tokens": 0}, "max_new_tokens is 0"),
        ([[1] * 300], {"continuous_batching_config": small(num_blocks=1)}, "the KV cache holds 256 tokens"),
        ([[1]], {"continuous_batching_config": small(max_batch_tokens=0)}, "max_batch_tokens is 0"),
        ([[1]], {"num_beams": 2}, "cannot apply num_beams=2"),
        ([[1]], {"generation_config": GenerationConfig(no_repeat_ngram_size=3)}, "cannot apply no_repeat_ngram_size"),
        ([[1]], {"top_p": float("nan")}, "top_p is nan"),
        ([[1]], {"temprature": 1}, "no argument 'temprature'"),
        ([[1]], {"stop_strings": "a"}, "needs the model's tokenizer"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(inputs, options, message):
    with mock.patch.object(Prefiller, "run") as run, pytest.raises((ValueError, TypeError), match=message):
        make_ours().generate_batch(inputs, **options)
    assert not run.called


def test_a_hook_in_a_layer_runs_and_one_on_the_model_is_refused():
    (ours, stock), inputs = make_pair(), prompts(5, 8)
    for model in (ours, stock):
        model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: 3 * output)
    assert answers(ours.generate_batch(inputs, max_new_tokens=4)) == [alone(stock, x, 4) for x in inputs]
    ours.register_forward_hook(lambda *args: None)
    with pytest.raises(ValueError, match=r"has a hook\. Remove the hook"):
        ours.generate_batch(inputs)
    assert "generate_batch() refuses this model" in qwen_gdn.describe(ours)


def test_nan_is_raised():
    ours = make_ours()
    ours.model.embed_tokens.weight.data[7] = torch.nan
    with pytest.raises(RuntimeError, match=r"req_1 failed\. The logits are NaN"):
        ours.generate_batch([[1, 2], [3, 7]], max_new_tokens=3)


def test_the_progress_bar_counts_requests(capsys):
    make_ours().generate_batch(prompts(2, 3, 4), progress_bar=True, max_new_tokens=2)
    assert "3/3" in capsys.readouterr().err


def test_stop_and_stop_strings_both_apply():
    (ours, stock), inputs, tokenizer = make_pair(), prompts(2), letters()
    free = alone(stock, inputs[0], 9)
    early, late = tokenizer.decode(free[:3]), tokenizer.decode(free[:7])
    for options in ({"stop": early, "stop_strings": late}, {"stop": late, "stop_strings": early}):
        assert answers(ours.generate_batch(inputs, max_new_tokens=9, tokenizer=tokenizer, **options)) == [free[:3]]


def test_a_seed_is_any_integer_and_greedy_search_leaves_torchs_generator_alone():
    ours, inputs, state = make_ours(), prompts(4), torch.get_rng_state()
    ours.generate_batch(inputs, max_new_tokens=1)
    assert torch.equal(torch.get_rng_state(), state)
    seeds = [{"seed": 3}, {"seed": np.int64(3)}, {"seed": None, "continuous_batching_config": small(seed=3)}]
    first, *others = (answers(ours.generate_batch(inputs, do_sample=True, max_new_tokens=6, **x)) for x in seeds)
    assert others == [first, first]
    with pytest.raises(ValueError, match="seed is 'a'"):
        ours.generate_batch(inputs, seed="a")


def test_the_generation_config_may_hold_the_batching_config_as_in_transformers():
    ours, settings = make_ours(), GenerationConfig(max_new_tokens=2)
    settings.continuous_batching_config = small(return_logprobs=True)
    assert len(ours.generate_batch([[1]], settings)["req_0"].logprobs) == 2
    assert ours.init_continuous_batching(settings).engine.capacity.pages == 24
