"""Calls one step away from the plain one stay on the graphs, and give the stock model's results."""

import copy
import warnings
from unittest import mock

import peft
import pytest
import torch
import transformers
from accelerate import Accelerator, dispatch_model
from accelerate.state import AcceleratorState
from tokenizers import Tokenizer, decoders, models

import qwen_gdn
from qwen_gdn.generation import decode, fallback, runner, sampler, stop_strings, support
from qwen_gdn.generation.bucket import StageGraph
from qwen_gdn.generation.cuda_graph import CapturedGraph, GraphMemory
from qwen_gdn.generation.plan import SamplingParams
from qwen_gdn.generation.stages import Stage
from tests.generation.test_graphs import Collector, left_padded, loops, runner_of, steps, stock_rows  # noqa: F401
from tests.modeling import tiny
from tests.modeling.tiny import DEVICE, VOCABULARY, assert_close, cache_of, error, greedy, make_pair, tokens

# ruff: noqa: F811
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}


def fused_step(ours, ids, cache, monkeypatch):
    """The logits of one token, which alone runs on Triton."""
    pytest.importorskip("triton")
    with monkeypatch.context() as patch:
        patch.setenv("QWEN_GDN_BACKEND", "triton")
        logits = ours(ids, cache=cache).logits
        assert runner_of(ours).support.fused is None
    return logits


def add_adapters(pair, **options):
    wrapped = []
    for model in pair:
        torch.manual_seed(3)
        settings = {
            "r": 4,
            "lora_alpha": 6,
            "target_modules": qwen_gdn.lora_targets(pair[0]),
            "init_lora_weights": False,
        }
        wrapped.append(peft.get_peft_model(model, peft.LoraConfig(**settings | options)).eval())
    return wrapped


def check_a_step(ours, stock, ids, monkeypatch):
    got = fused_step(ours, ids[:, -1:], cache_of(stock(ids[:, :-1], use_cache=True)), monkeypatch)
    assert_close(got, stock(ids).logits[:, -1:])
    return got


EXPERT_PARAMETERS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj", "mlp.gate.weight"]


@pytest.mark.parametrize(
    ("kind", "rows", "options"),
    [
        ("text", 1, {"rank_pattern": {"in_proj_z": 3, "up_proj": 20}, "alpha_pattern": {"k_proj": 1}}),
        ("text", 3, {"target_modules": ["in_proj_a", "v_proj", "up_proj", "out_proj"], "use_rslora": True}),
        ("moe_text", 1, {"target_parameters": EXPERT_PARAMETERS}),
        ("moe_text", 2, {"target_parameters": EXPERT_PARAMETERS}),
        pytest.param("next", 1, {}, marks=pytest.mark.full),
        pytest.param("text", 35, {"r": 40}, marks=pytest.mark.full),
    ],
    ids=["mixed ranks", "some targets", "routed experts", "grouped experts", "next", "many rows"],
)
def test_the_fused_step_applies_lora(steps, monkeypatch, kind, rows, options):
    monkeypatch.setattr(decode, "GROUPED_ROWS", 2)
    (ours, stock), ids = make_pair(kind, **TWO_LAYERS), tokens(rows, 4)
    base = stock(ids).logits[:, -1:]
    add_adapters((ours, stock), **options)
    assert error(check_a_step(ours, stock, ids, monkeypatch), base) > 0.01
    assert steps.call_count == 1


def test_the_projections_of_qwen3_next_are_fused_as_describe_says():
    ours, stock = add_adapters(make_pair("next", **TWO_LAYERS), target_modules=["in_proj_qkvz", "in_proj_ba"])
    ids, adapter = tokens(1, 4), ours.model.model.layers[0].linear_attn.in_proj_qkvz
    assert "Projections are fused" in qwen_gdn.describe(ours)
    with mock.patch.object(type(adapter), "__call__", side_effect=AssertionError):
        got = ours(ids, use_cache=False).logits
    assert_close(got, stock(ids).logits)


def test_lora_is_read_in_place_and_can_be_disabled(monkeypatch):
    monkeypatch.setenv("QWEN_GDN_BACKEND", "triton")
    pair, ids = make_pair(**TWO_LAYERS), tokens(1, 4)
    ours, stock = add_adapters(pair, target_modules=["in_proj_qkv", "down_proj"])
    before, graphs = check_a_step(*pair, ids, monkeypatch), runner_of(pair[0])
    for model in (ours, stock):
        with torch.enable_grad():
            model.train()
            sum(x.square().sum() for x in model.parameters() if x.requires_grad).backward()
        torch.optim.SGD(model.parameters(), lr=0.2).step()
    after = check_a_step(*pair, ids, monkeypatch)
    assert runner_of(pair[0]) is graphs
    with ours.disable_adapter(), stock.disable_adapter():
        base = check_a_step(*pair, ids, monkeypatch)
    assert min(error(before, after), error(after, base)) > 0.01


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("case", ["fp32 adapters", "autocast"])
def test_the_fused_step_in_mixed_precision(steps, monkeypatch, case, rows):
    (ours, stock), ids = make_pair(**TWO_LAYERS), tokens(rows, 6)
    if case == "fp32 adapters":
        add_adapters((ours.bfloat16(), stock.bfloat16()))
        assert ours.model.layers[0].mlp.up_proj.lora_A.default.weight.dtype == torch.float32
    want = copy.deepcopy(stock).float()(ids).logits[:, -1:]
    with torch.autocast(DEVICE, torch.bfloat16, enabled=case == "autocast"):
        got = fused_step(ours, ids[:, -1:], cache_of(ours(ids[:, :-1])), monkeypatch)
        assert error(got, want) < 1.2 * error(stock(ids).logits[:, -1:], want)
    assert steps.call_count == 1


def test_autocast_never_keeps_converted_weights(loops):
    ours, ids = make_pair()[0], tokens(2, 5)
    for _ in range(2):
        with torch.autocast(DEVICE, torch.bfloat16):
            assert torch.equal(greedy(ours, ids), greedy(copy.deepcopy(ours), ids))
        ours.model.layers[0].mlp.down_proj.weight.neg_()
    assert loops.call_count == 4


@pytest.fixture
def accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield Accelerator(mixed_precision="bf16")
    AcceleratorState._reset_state(reset_partial_state=True)


def test_a_model_that_accelerate_prepared(accelerator, loops):
    ours, ids = make_pair()[0], tokens(2, 5)
    plain = greedy(ours, ids)
    with torch.autocast(DEVICE, torch.bfloat16):
        want = greedy(ours, ids)
    assert torch.equal(greedy(accelerator.prepare(ours), ids), want)
    assert not any(words in qwen_gdn.describe(ours) for words in ("slower loop", "was replaced"))
    assert torch.equal(greedy(accelerator.unwrap_model(ours, keep_fp32_wrapper=False), ids), plain)
    assert loops.call_count == 4


def test_describe_reports_on_the_autocast_of_accelerates_wrapper(accelerator):
    ours = make_pair()[0]
    with torch.autocast(DEVICE, torch.bfloat16):
        want = qwen_gdn.describe(ours)
    assert want not in qwen_gdn.describe(ours)
    assert want in qwen_gdn.describe(accelerator.prepare(ours))


@pytest.mark.parametrize(
    ("setting", "graphed"),
    [
        ({"use_cache": False}, False),
        ({"cache_implementation": "static"}, False),
        ({"cache_implementation": "dynamic"}, True),
    ],
    ids=str,
)
def test_describe_reads_the_generation_config(steps, setting, graphed):
    ours = make_pair()[0]
    ours.generation_config.update(**setting)
    greedy(ours, tokens(1, 5), 2, disable_compile=True)
    assert steps.called == graphed == ("generate() takes no CUDA graph" not in qwen_gdn.describe(ours))


def test_training_mode_takes_the_graphs_unless_dropout_is_on(steps):
    pair, ids = make_pair(), tokens(1, 5)
    ours, stock = add_adapters(pair, lora_dropout=0.5)
    greedy(ours.train(), ids)
    assert not steps.called
    assert "dropout is on. Call model.eval()" in qwen_gdn.describe(ours)
    for module in ours.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    assert torch.equal(greedy(ours, ids), greedy(stock, ids))
    assert steps.call_count == 7


def test_the_graphs_hold_no_gradient_checkpointing(loops):
    (ours, stock), ids = make_pair(), tokens(1, 5)
    tiny.enable_checkpointing(ours)
    with mock.patch("torch.get_rng_state", side_effect=AssertionError):  # a checkpoint reads it
        got = greedy(ours.train(), ids)
    assert torch.equal(got, greedy(stock, ids))
    assert loops.call_count == 1


@pytest.mark.parametrize("sample", [False, True])
def test_processors_and_criteria_see_what_they_see_in_stock(loops, sample):
    ids, results = tokens(3, 5), []
    for model in make_pair():
        seen = []

        def processor(ids, scores, seen=seen):
            seen.append(("processor", ids.tolist()))
            return scores.roll(1, 1)

        def criterion(ids, scores, seen=seen):
            seen.append(("criterion", ids.tolist(), scores))
            return torch.tensor([8, 10, 7], device=ids.device) <= ids.shape[1]

        torch.manual_seed(2)
        options = {"do_sample": True, "top_k": 9, "top_p": 0.9} if sample else {}
        streamer = Collector()
        output = model.generate(
            ids, max_new_tokens=9, logits_processor=[processor], stopping_criteria=[criterion], streamer=streamer,
            eos_token_id=1000, pad_token_id=0, repetition_penalty=1.5, return_dict_in_generate=True, **options,
        )  # fmt: skip
        results.append((output.sequences.tolist(), seen, streamer.seen, int(cache_of(output).get_seq_length())))
    assert results[0] == results[1]
    assert results[0][3] == 9
    assert loops.call_count == 1


def test_a_criterion_may_answer_with_a_numpy_array(loops):
    ours, ids, ends = make_pair()[0], tokens(2, 5), torch.tensor([7, 9])
    criteria = [lambda ids, _: (ends <= ids.shape[1]).numpy()]
    want = greedy(ours, ids, 4)
    want[0, 7:] = 0
    assert torch.equal(greedy(ours, ids, stopping_criteria=criteria, eos_token_id=1000), want)
    assert loops.call_count == 2


@pytest.mark.parametrize("wanted", [("scores",), ("logits",), ("scores", "logits")], ids=str)
def test_scores_and_logits(loops, wanted):
    ids, outputs = tokens(2, 5), []
    for model in make_pair():
        torch.manual_seed(2)
        options = {f"output_{name}": True for name in wanted} | {"do_sample": True, "top_k": 5, "temperature": 0.7}
        outputs.append(model.generate(ids, max_new_tokens=5, pad_token_id=0, return_dict_in_generate=True, **options))
    got, want = outputs
    assert got.keys() == want.keys()
    assert torch.equal(got.sequences, want.sequences)
    for name in wanted:
        assert_close(*(torch.stack(output[name]).nan_to_num(neginf=0.0) for output in outputs))
    assert loops.call_count == 1


def letters():
    """A tokenizer with one letter a token."""
    backend = Tokenizer(models.BPE({chr(0x100 + index): index for index in range(VOCABULARY - 6)} | {
        letter: VOCABULARY - 6 + index for index, letter in enumerate("abcdef")
    }, []))  # fmt: skip
    backend.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("eos", [None, 1000], ids=["no padding", "padding"])
def test_stop_strings_end_rows_as_in_stock(loops, eos):
    (ours, stock), ids, tokenizer = make_pair(), tokens(2, 2), letters()
    free = greedy(stock, ids, 14)
    strings = [tokenizer.decode(free[0, 1:6]), tokenizer.decode(free[1, 7:9])]  # the first starts in the prompt
    options = {"stop_strings": strings, "tokenizer": tokenizer, "eos_token_id": eos, "return_dict_in_generate": True}
    want = greedy(stock, ids, 14, **options)
    with mock.patch.object(stop_strings, "StopStringCriteria", wraps=transformers.StopStringCriteria) as built:
        for _ in range(2):
            got = greedy(ours, ids, 14, **options)
            assert torch.equal(got.sequences, want.sequences)
            assert cache_of(got).get_seq_length() == got.sequences.shape[1] - 1 < 15
        assert built.call_count == 1
        tokenizer.add_tokens(["new"])
        greedy(ours, ids, 1, **options)
        assert built.call_count == 2
    assert loops.call_count == 3


def test_a_head_that_no_graph_can_hold_is_called_for_each_token(loops):
    pair, ids = make_pair(), tokens(2, 5)
    ours, stock = add_adapters(pair, modules_to_save=["lm_head", "embed_tokens"])
    shapes = []
    pair[0].lm_head.register_forward_hook(lambda _, inputs, __: shapes.append(inputs[0].shape))
    assert torch.equal(greedy(ours, ids), greedy(stock, ids))
    assert (shapes, loops.call_count) == ([(2, 1, 64)] * 8, 1)


def test_each_row_has_its_own_sampling_settings():
    rows = [
        SamplingParams(True, top_k=1, eos_ids=(3,), pad_id=7),
        SamplingParams(True, top_k=3, temperature=100.0, eos_ids=(50,), pad_id=8),
        SamplingParams(True, top_k=3, top_p=1e-6, penalty=50.0, eos_ids=(50,), pad_id=9),
    ]
    kind = sampler.SamplerKind(sample=True, penalty=True, candidates=4, top_k=True, top_p=True, eos_count=1, pads=True)
    chooser = sampler.Sampler(kind, 3, 4, CapturedGraph(torch.device(DEVICE), GraphMemory(), None))
    scores, drawn = torch.tensor([[1.0, 2, 3, 4]] * 3, device=DEVICE), [set(), set(), set()]
    for _ in range(40):
        chooser.start(rows, torch.full((3, 1), 3), torch.ones(3, dtype=torch.bool))
        chooser.choose(scores)
        for seen, token in zip(drawn, chooser.tokens[:, 0].tolist(), strict=True):
            seen.add(token)
    assert drawn == [{3}, {1, 2, 3}, {2}]
    chooser.choose(scores)
    assert (chooser.running[:, 0].tolist(), int(chooser.tokens[0])) == ([False, True, True], 7)


def test_new_sampling_settings_need_no_new_graph():
    ours, ids = make_pair()[0], tokens(1, 5)
    for temperature, top_k in [(0.5, 5), (0.9, 20)]:
        ours.generate(ids, max_new_tokens=3, do_sample=True, temperature=temperature, top_k=top_k, pad_token_id=0)
    assert [len(bucket.samplers) for bucket in runner_of(ours).buckets] == [1]


@pytest.mark.parametrize("kind", ["text", "multimodal"])
def test_padded_prompts_share_a_prefill_graph(kind):
    ours, stock = make_pair(kind)
    dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32  # the GPU's graph needs FlashAttention
    ours.to(dtype)
    for rows, width in [(3, 9), (2, 5), (4, 20), (3, 2)]:
        ids, mask = tokens(rows, width + 1), left_padded(rows, width + 1)["attention_mask"]
        mask[0, 1] = 0  # padding inside a row too
        output = ours(ids[:, :-1], attention_mask=mask[:, :-1])
        got = torch.cat([output.logits, ours(ids[:, -1:], attention_mask=mask, cache=cache_of(output)).logits], 1)
        alone = [row[real][None] for row, real in zip(ids, mask.bool(), strict=True)]
        want = torch.cat([stock(row).logits[0] for row in alone])
        if dtype == torch.float32:
            assert_close(got[mask.bool()], want)
        else:
            rounded = copy.deepcopy(stock).to(dtype)
            assert error(got[mask.bool()], want) < 1.2 * error(torch.cat([rounded(x).logits[0] for x in alone]), want)
    assert list(runner_of(ours).prefills[None].graphs) == [(4, 128, False), (2, 128, False)]


@pytest.fixture
def split(monkeypatch):
    """One device stands in for three: one for each kind of layer, and one for the final norm."""

    def stages(backbone):
        device, count = backbone.norm.weight.device, len(backbone.layers)
        return [Stage(device, range(1), False), Stage(device, range(1, count), False), Stage(device, range(0), True)]

    monkeypatch.setattr(support, "find_stages", stages)


def test_a_split_model_takes_a_graph_for_each_device(split, loops):
    ours, stock = make_pair()
    parts = ["model.embed_tokens", *(f"model.layers.{index}" for index in range(3)), "model.norm", "model.rotary_emb"]
    dispatch_model(ours, dict.fromkeys([*parts, "lm_head"], 0 if DEVICE == "cuda" else "cpu"), force_hooks=True)
    batch = left_padded(2, 5)
    free = stock_rows(stock, batch, 8)
    options = {"eos_token_id": free[:, 5].tolist(), "return_dict_in_generate": True}
    got = greedy(ours, batch["input_ids"], attention_mask=batch["attention_mask"], **options)
    want = greedy(stock, batch["input_ids"], attention_mask=batch["attention_mask"], **options)
    assert torch.equal(got.sequences, want.sequences)
    assert_close(cache_of(got).layers[2].recurrent_states[0][0], cache_of(want).layers[2].recurrent_states[0][0])
    assert (loops.call_count, len(runner_of(ours).buckets[0].stages)) == (1, 3)
    assert "3 CUDA graphs, one for each device" in qwen_gdn.describe(ours)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_on_two_gpus_samples_from_one_generator(loops):
    (ours, stock), ids, outputs = make_pair(), tokens(4, 5), []
    first = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.1"]
    dispatch_model(ours, dict.fromkeys(first, 0) | dict.fromkeys(["model.layers.2", "model.norm", "lm_head"], 1))
    for model in (ours, stock):
        torch.manual_seed(2)
        outputs.append(model.generate(ids, max_new_tokens=6, do_sample=True, top_k=0, pad_token_id=0))
    assert torch.equal(*outputs)
    assert loops.call_count == 1


def test_a_split_model_on_the_fused_kernels(split, monkeypatch):
    check_a_step(*make_pair(**TWO_LAYERS), tokens(1, 4), monkeypatch)


def test_an_interrupt_between_two_devices_leaves_the_cache_whole(split):
    (ours, stock), ids = make_pair(), tokens(1, 7)
    cache, plain, calls = cache_of(ours(ids[:, :5])), StageGraph.run, []

    def run(stage):
        calls.append(stage)
        if len(calls) == 2:
            raise KeyboardInterrupt
        plain(stage)

    with mock.patch.object(StageGraph, "run", run), pytest.raises(KeyboardInterrupt):
        ours(ids[:, 5:6], cache=cache)
    assert_close(ours(ids[:, 6:], cache=cache).logits, stock(ids).logits[:, 6:])


def test_rows_have_their_own_lengths_slots_and_pages(monkeypatch):
    pytest.importorskip("triton")
    (ours, stock), lengths = make_pair(**TWO_LAYERS), [257, 3]
    texts = [tokens(1, length + 1) for length in lengths]
    monkeypatch.setenv("QWEN_GDN_BACKEND", "triton")
    bucket = runner.runner_of(ours.model)._new_bucket(ours.model, 2, 512, None)
    (conv, states, kv), rows = bucket.pools[0].stores, bucket.pools[0].metadata
    rows.slots.copy_(torch.tensor([1, 0]))
    rows.pages.copy_(torch.tensor([[5, 0], [1, 4]]))  # each block is 2 heads of 2 pages
    rows.lengths.copy_(torch.tensor(lengths))
    rows.positions.copy_(torch.tensor(lengths))
    rows.active.fill_(True)
    for row, text in enumerate(texts):
        state, attention = cache_of(stock(text[:, :-1])).layers
        conv[0, 1 - row], states[0, 1 - row] = state.conv_states[0][0], state.recurrent_states[0][0]
        for page, part in zip(
            rows.pages[row].tolist(), torch.cat([attention.keys, attention.values]).split(256, 2), strict=False
        ):
            kv[:, page // 4, :, page % 4 * 256 :][:, :, : part.shape[2]] = part
        bucket.inputs[row] = ours.model.embed_tokens(text[0, -1])
    bucket.step()
    assert_close(bucket.outputs, torch.cat([stock.model(text).last_hidden_state[:, -1] for text in texts]))
    assert rows.lengths.tolist() == [258, 4]


def test_a_fallback_warns_once_and_only_with_a_remedy(monkeypatch):
    monkeypatch.setattr(fallback, "_reported", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for reason in [("it rains", "Wait"), ("it rains", "Wait"), ("it is night",)]:
            fallback.Fallback(*reason).warn_once("Decoding is slow")
    assert [str(warning.message) for warning in caught] == ["Decoding is slow, because it rains. Wait."]


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["plain", "hook", "wrapper", "activation", "no cache"])
def test_a_call_that_leaves_the_fast_path_warns_once(monkeypatch, case):
    monkeypatch.setattr(fallback, "_reported", set())
    ours = make_pair()[0]
    if case == "hook":
        ours.model.layers[0].register_forward_hook(lambda *_: None)
    elif case == "wrapper":
        ours.register_forward_hook(lambda *_: None)
    elif case == "activation":
        ours.model.layers[0].mlp.act_fn = torch.nn.ReLU()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            greedy(ours, tokens(1, 5), use_cache=case != "no cache")
    assert sum(warning.category is fallback.SlowPathWarning for warning in caught) == (case != "plain")
