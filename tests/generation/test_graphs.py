"""The graphed step, prompt and loop against stock Transformers.

Without a GPU the same code runs uncaptured: on the model's modules, or where a test asks, on the fused kernels.
"""

import copy
import gc
import pickle
import threading
import weakref
from unittest import mock

import pytest
import torch
import transformers

import qwen_gdn
from qwen_gdn.generation import cuda_graph, loop, runner, support
from qwen_gdn.generation.bucket import DecodeBucket
from tests.modeling.tiny import (
    DEVICE,
    assert_close,
    cache_of,
    error,
    greedy,
    image_prompt,
    make_pair,
    tokens,
    video_prompt,
    with_cache,
)


@pytest.fixture(autouse=True)
def steps(monkeypatch):
    """Counts the graphed steps."""
    monkeypatch.setattr(support, "DEVICES", ("cuda", "cpu"))
    with (
        mock.patch.object(DecodeBucket, "step", autospec=True, side_effect=DecodeBucket.step) as step,
        torch.no_grad(),
    ):
        yield step


@pytest.fixture
def loops():
    with mock.patch.object(loop.Loop, "run", autospec=True, side_effect=loop.Loop.run) as run:
        yield run


def runner_of(model):
    return runner.runner_of(getattr(model.model, "language_model", model.model))


def left_padded(rows, width):
    mask = (torch.arange(width) >= torch.arange(rows)[:, None] % width).long().to(DEVICE)
    return {"input_ids": tokens(rows, width) * mask, "attention_mask": mask}


def stock_rows(stock, batch, count):
    """Stock lets padding into its states, so it gets each row alone."""
    rows = zip(batch["input_ids"], batch["attention_mask"].bool(), strict=True)
    return torch.cat([greedy(stock, ids[real][None], count)[:, -count:] for ids, real in rows])


class Collector:
    def __init__(self, fail_at=None):
        self.seen, self.ended, self.fail_at = [], False, fail_at

    def put(self, value):
        if len(self.seen) == self.fail_at:
            raise KeyboardInterrupt
        self.seen.append(value.tolist())

    def end(self):
        self.ended = True


@pytest.mark.parametrize(
    ("kind", "rows", "dtype"),
    [
        ("text", 1, torch.float32),
        ("text", 3, torch.float32),
        ("moe_text", 1, torch.float32),
        ("next", 3, torch.float32),
        pytest.param("text", 70, torch.bfloat16, marks=pytest.mark.gpu),
        *(
            pytest.param(kind, rows, dtype, marks=pytest.mark.full)
            for kind in ("text", "moe_text", "next")
            for rows, dtype in [(1, torch.bfloat16), (3, torch.bfloat16), (1, torch.float16), (33, torch.float16)]
        ),
    ],
    ids=str,
)
def test_the_fused_step_matches_stock(monkeypatch, steps, kind, rows, dtype):
    pytest.importorskip("triton")
    # In 16 bits a near tie would send a token to another expert, and swamp the error; there it takes all of them.
    ours, stock = make_pair(kind, **{} if kind == "text" or dtype == torch.float32 else {"num_experts_per_tok": 4})
    ours.to(dtype)
    prompt, rest = left_padded(rows, 40), tokens(rows, 3)
    mask = torch.cat([prompt["attention_mask"], torch.ones_like(rest)], 1)
    positions = (mask.cumsum(1) - 1).clamp_min(0)
    if kind != "next":
        positions = positions * torch.tensor([1, 2, 3], device=DEVICE)[:, None, None]
    cache = cache_of(ours(**prompt, position_ids=positions[..., :40]))
    monkeypatch.setenv("QWEN_GDN_BACKEND", "triton")
    got = [ours(rest[:, i : i + 1], mask[:, : 41 + i], positions[..., 40 + i : 41 + i], cache).logits for i in range(3)]
    assert steps.call_count == 3
    assert runner_of(ours).support.fused is None

    def stock_logits(row):
        ids, real = torch.cat([prompt["input_ids"], rest], 1)[row], mask[row].bool()
        return stock(ids[real][None], position_ids=positions[..., row, real].unsqueeze(-2)).logits[:, -3:]

    want = torch.cat([stock_logits(row) for row in range(rows)])
    if dtype == torch.float32:
        assert_close(torch.cat(got, 1), want)
    else:
        stock.to(dtype)
        assert error(torch.cat(got, 1), want) < 1.2 * error(torch.cat([stock_logits(row) for row in range(rows)]), want)


@pytest.mark.parametrize("kind", ["text", "multimodal"])
def test_greedy_tokens_of_a_padded_batch(loops, kind):
    ours, stock = make_pair(kind)
    batch = left_padded(3, 6)
    assert torch.equal(greedy(ours, **{"ids": batch["input_ids"]}, attention_mask=batch["attention_mask"])[:, 6:],
                       stock_rows(stock, batch, 8))  # fmt: skip
    assert loops.call_count == 1


@pytest.mark.parametrize("length", [14, 7], ids=["text last", "image last"])
def test_positions_after_an_image(loops, length):
    ours, stock = make_pair("multimodal")
    prompt = image_prompt()
    prompt |= {name: prompt[name][:, : length + 1] for name in ("input_ids", "mm_token_type_ids")}
    assert torch.equal(greedy(ours, **prompt), greedy(stock, **prompt))
    assert loops.call_count == 1


def test_positions_after_a_video(loops):
    ours, stock = make_pair("multimodal")
    prompt = video_prompt()
    assert torch.equal(greedy(ours, **prompt), greedy(stock, **prompt))
    assert loops.call_count == 1


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 0},
        {"top_k": 5, "temperature": 2.5},
        {"top_k": 0, "top_p": 0.6},
        {"top_k": 20, "top_p": 0.8, "min_p": 0.3, "temperature": 0.7, "repetition_penalty": 1.7},
        {"top_k": 0, "min_p": 0.4},
        {"do_sample": False, "repetition_penalty": 3.0},
        {"top_k": 3, "num_return_sequences": 2, "eos_token_id": list(range(60)), "min_new_tokens": 5},
    ],
    ids=str,
)
def test_one_seed_draws_stocks_tokens(loops, options):
    ours, stock = make_pair()
    ids, drawn = tokens(3, 5), []
    for model in (stock, ours, ours):
        torch.manual_seed(7)
        drawn.append(model.generate(ids, **{"do_sample": True} | options, max_new_tokens=12, pad_token_id=0).tolist())
    assert drawn[0] == drawn[1] == drawn[2]
    assert loops.call_count == 2


def test_rows_end_apart_and_the_cache_stops_with_the_last(loops):
    ours, stock = make_pair()
    ids = tokens(2, 5)
    free = greedy(stock, ids, 12)
    options = {"eos_token_id": [int(free[0, 7]), int(free[1, 10])], "return_dict_in_generate": True}
    streams = Collector(), Collector()
    got, want = (greedy(m, ids, 12, streamer=s, **options) for m, s in zip((ours, stock), streams, strict=True))
    assert got.sequences.tolist() == want.sequences.tolist()
    assert 6 < got.sequences.shape[1] < 17
    assert streams[0].seen == streams[1].seen
    assert streams[0].ended
    assert loops.call_count == 1
    more = tokens(2, 3)
    assert_close(ours(more, cache=cache_of(got)).logits, stock(more, **with_cache(cache_of(want))).logits)


def test_a_cache_outgrows_its_pool(monkeypatch):
    monkeypatch.setattr(loop, "_ROOM", 2)
    ours, stock = make_pair()
    batch = left_padded(2, 250)
    got = greedy(ours, batch["input_ids"], 12, attention_mask=batch["attention_mask"], repetition_penalty=1.0)
    assert torch.equal(got[:, 250:], stock_rows(stock, batch, 12))
    assert sorted(bucket.capacity for bucket in runner_of(ours).buckets) == [256, 512]


def test_caches_that_step_in_turn_keep_their_own_states(steps):
    ours, stock = make_pair()
    texts = tokens(3, 1, 8)
    caches = [cache_of(ours(text[:, :5])) for text in texts[:2]]
    ours(texts[1][:, 5:6], cache=caches[1])
    held = caches[1].layers[1].keys
    before = held.clone()
    texts[2][:, :6] = texts[1][:, :6]
    caches.append(pickle.loads(pickle.dumps(copy.deepcopy(caches[1]))))
    for text, cache in [*zip(texts, caches, strict=True)] * 2:
        place = int(cache.get_seq_length())
        got = ours(text[:, place : place + 1], cache=cache).logits
        assert_close(got, stock(text[:, : place + 1]).logits[:, -1:])
    del caches, cache
    greedy(ours, tokens(1, 5))
    assert torch.equal(held, before)
    assert steps.call_count == 7 + 7


def test_pools_and_graphs_serve_later_calls_and_can_be_released():
    ours, _ = make_pair()
    gc.disable()  # a reference cycle would keep a pool busy
    try:
        for rows, width in [(3, 5), (4, 9), (3, 20)]:
            greedy(ours, tokens(rows, width), 3)
    finally:
        gc.enable()
    (bucket,) = runner_of(ours).buckets
    assert bucket.free
    qwen_gdn.release_memory(ours)
    assert not runner_of(ours).buckets


def test_new_weights_are_never_stale(steps):
    ours, stock = make_pair()
    ids = tokens(1, 5)

    def check():
        steps.reset_mock()
        assert torch.equal(greedy(ours, ids), greedy(stock, ids))
        assert steps.call_count == 7

    check()
    for parameter in stock.parameters():
        parameter.mul_(1.3)
    ours.load_state_dict(stock.state_dict())
    check()
    for model in (ours, stock):
        model.model.layers[0].mlp.down_proj.weight.data = -model.model.layers[0].mlp.down_proj.weight
    check()
    for model in (ours, stock):
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))
    check()
    ours.double().cpu().to(DEVICE, torch.float32)
    check()


def test_adapters_are_graphed_and_never_stale(steps):
    peft = pytest.importorskip("peft")
    ours, stock = make_pair()
    ids, models = tokens(1, 5), []
    greedy(ours, ids)
    for model in (ours, stock):
        torch.manual_seed(3)
        config = peft.LoraConfig(r=4, target_modules=qwen_gdn.lora_targets(ours), init_lora_weights=False)
        models.append(peft.get_peft_model(model, config))
        models[-1].add_adapter("other", config)
        models[-1].eval()
    results = set()
    for change in ["eval", "set_adapter", "disable_adapter_layers", "enable_adapter_layers", "merge_adapter", "unload"]:
        for model in models:
            getattr(model, change)(*["other"] * (change == "set_adapter"))
        steps.reset_mock()
        got, want = (greedy(model, ids).tolist() for model in (ours, stock))
        assert got == want, change
        assert steps.call_count == 7
        results.add(str(got))
    assert len(results) == 3


def test_a_hook_runs_for_every_token_and_describe_says_why(steps):
    ours, _ = make_pair()
    ours(tokens(1, 5), output_hidden_states=True)
    greedy(ours, tokens(1, 5))
    assert steps.call_count == 7
    assert "CUDA graph" in qwen_gdn.describe(ours)
    calls = []
    ours.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: calls.append(1))
    greedy(ours, tokens(1, 5))
    assert (len(calls), steps.call_count) == (8, 7)
    assert "a Linear has a hook" in qwen_gdn.describe(ours)


def test_the_switch(monkeypatch, steps):
    ours, _ = make_pair()
    monkeypatch.setenv("QWEN_GDN_GRAPHS", "0")
    greedy(ours, tokens(1, 5))
    assert not steps.called
    monkeypatch.setenv("QWEN_GDN_GRAPHS", "off")
    with pytest.raises(ValueError, match="QWEN_GDN_GRAPHS is 'off'"):
        greedy(ours, tokens(1, 5))


def test_an_interrupted_call_leaves_the_model_and_the_cache_whole():
    ours, stock = make_pair()
    ids, cache = tokens(1, 5), transformers.DynamicCache(config=ours.config)
    want = greedy(stock, ids, 10)
    with pytest.raises(KeyboardInterrupt):
        greedy(ours, ids, cache=cache, streamer=Collector(fail_at=3))
    assert torch.equal(greedy(ours, ids, 10), want)
    place = int(cache.get_seq_length())
    assert_close(ours(want[:, place:], cache=cache).logits, stock(want).logits[:, place:])


@pytest.mark.parametrize("sampling", [False, True], ids=["greedy", "one samples"])
def test_threads_interleave_token_by_token(sampling):
    ours, stock = make_pair()
    prompts, results, meeting = [tokens(1, 5), tokens(2, 7)], {}, threading.Barrier(2, timeout=200)

    def generate(index):
        streamer = mock.Mock(put=lambda tokens: meeting.wait())
        options = {"do_sample": True, "top_k": 1, "logits_processor": [lambda _, x: x]} if index and sampling else {}
        results[index] = ours.generate(prompts[index], max_new_tokens=8, pad_token_id=0, streamer=streamer, **options)

    threads = [threading.Thread(target=generate, args=(index,)) for index in range(2)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert [results[index].tolist() for index in range(2)] == [greedy(stock, ids).tolist() for ids in prompts]


def test_prompts_of_one_round_length_share_a_graph():
    ours, stock = make_pair()
    for length in (100, 7, 128):
        ids = tokens(1, length + 2)
        output = ours(ids[:, :length])
        rest = ours(ids[:, length:], cache=cache_of(output))
        assert_close(torch.cat([output.logits, rest.logits], 1), stock(ids).logits)
    assert list(runner_of(ours).prefills[None].graphs) == [(1, 128, False)]


def test_an_interrupt_inside_the_first_step_leaves_the_cache_whole():
    ours, stock = make_pair()
    ids = tokens(1, 7)
    cache, plain = cache_of(ours(ids[:, :5])), cuda_graph.CapturedGraph.run

    def interrupted(self, work):
        plain(self, work)
        raise KeyboardInterrupt

    with mock.patch.object(cuda_graph.CapturedGraph, "run", interrupted), pytest.raises(KeyboardInterrupt):
        ours(ids[:, 5:6], cache=cache)
    got = [ours(token, cache=cache).logits for token in ids[:, 5:].split(1, 1)]
    assert_close(torch.cat(got, 1), stock(ids).logits[:, 5:])


def test_inference_mode_and_a_model_that_was_set_up_for_checkpointing(loops):
    ours, stock = make_pair()
    ours.enable_input_require_grads()
    ids = tokens(1, 5)
    with torch.inference_mode():
        assert torch.equal(greedy(ours, ids), greedy(stock, ids))
    assert torch.equal(greedy(ours, ids), greedy(stock, ids))
    assert loops.call_count == 2


def test_a_pad_outside_the_vocabulary_is_never_embedded(loops):
    ours, stock = make_pair()
    ids = tokens(1, 5)
    options = {"max_new_tokens": 8, "eos_token_id": int(greedy(stock, ids)[0, 7]), "pad_token_id": 10**6}
    assert torch.equal(ours.generate(ids, **options), stock.generate(ids, **options))
    assert loops.call_count == 1


def test_a_pickled_cache_holds_only_its_own_part_of_the_pool():
    ours, _ = make_pair()
    cache = cache_of(greedy(ours, tokens(3, 5), return_dict_in_generate=True))
    assert len(pickle.dumps(cache)) < runner_of(ours).buckets[0].nbytes


def test_the_graphs_are_not_copied_and_end_with_their_model(steps):
    ours, _ = make_pair()
    want = greedy(ours, ids := tokens(1, 5))
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert not runner_of(twin).buckets
        assert torch.equal(greedy(twin, ids), want)
    ours.model.norm.register_forward_hook(lambda *_, owner=ours: None)
    gone = weakref.ref(runner_of(ours))
    del ours
    steps.reset_mock()  # it holds the arguments
    gc.collect()
    assert gone() is None


def test_describe_names_what_keeps_generate_from_its_loop(steps, loops):
    ours, _ = make_pair()
    assert "slower loop" not in qwen_gdn.describe(ours)
    ours.register_forward_hook(lambda *_: None)
    greedy(ours, tokens(1, 5))
    assert (loops.call_count, steps.call_count) == (0, 7)
    assert "slower loop: a Qwen3_5ForCausalLM has a hook" in qwen_gdn.describe(ours)


@pytest.mark.gpu
def test_a_models_graphs_outlive_those_of_another():
    first, second, ids = make_pair()[0], make_pair()[0], tokens(1, 9)
    want = greedy(first, ids)
    assert torch.equal(greedy(second, ids), want)
    qwen_gdn.release_memory(first)
    torch.cuda.empty_cache()
    assert torch.equal(greedy(second, ids), want)


@pytest.mark.gpu
def test_releasing_the_graphs_leaves_no_memory_behind(steps):
    ours, ids, held = make_pair()[0].bfloat16(), tokens(1, 9), []
    for _ in range(40):
        greedy(ours, ids, 3)
        steps.reset_mock()  # it holds the buckets
        gc.collect()
        qwen_gdn.release_memory(ours)
        torch.cuda.empty_cache()
        held.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert held[-1] <= held[1]


@pytest.mark.gpu
def test_later_calls_only_replay():
    ours, _ = make_pair()
    ids = tokens(1, 9)
    want = greedy(ours, ids)
    with (
        mock.patch.object(cuda_graph.CapturedGraph, "_capture", side_effect=AssertionError),
        torch.cuda.stream(torch.cuda.Stream()),
    ):
        torch.cuda.synchronize()
        with mock.patch.object(type(ours.model), "run_layers", side_effect=AssertionError), torch.inference_mode():
            assert torch.equal(greedy(ours, ids), want)
    assert all(bucket.stages[0].graph.graph is not None for bucket in runner_of(ours).buckets)


def test_a_long_prompt_passes_in_chunks(monkeypatch):
    monkeypatch.setattr("qwen_gdn.generation.paths.PREFILL_CHUNK_TOKENS", 16)
    monkeypatch.setattr("qwen_gdn.generation.prefill.MAX_TOKENS", 4)
    monkeypatch.setattr("qwen_gdn.generation.paths._SHORTEST_CHUNK", 1)
    ours, stock = make_pair()
    ids, layers = tokens(2, 21), type(ours.model)
    with mock.patch.object(layers, "run_layers", autospec=True, side_effect=layers.run_layers) as run:
        assert_close(ours(ids).logits, stock(ids).logits)
    assert [call.args[1].shape[1] for call in run.call_args_list] == [8, 8, 5]
    assert torch.equal(greedy(ours, ids), greedy(stock, ids))
