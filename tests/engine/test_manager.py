"""The manager's thread, its prefix cache, and what happens around a failure."""

import asyncio
import copy
import queue
import threading
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers.generation import ContinuousBatchingManager

from qwen_gdn.engine.executor import Executor
from qwen_gdn.engine.manager import Manager
from tests.engine.helpers import alone, answers, ask, assert_all_returned, prompts, small
from tests.modeling.tiny import make_ours, make_pair


def running(model, **changes):
    return model.continuous_batching_context_manager(continuous_batching_config=small(**changes), warmup=False)


def test_requests_from_several_threads_get_their_own_results():
    (ours, stock), inputs, got = make_pair(), prompts(3, 40, 9, 270, 5, 1), {}
    with ours.continuous_batching_context_manager(continuous_batching_config=small()) as manager:
        assert isinstance(manager, ContinuousBatchingManager) and manager.is_running()
        threads = [
            threading.Thread(target=lambda i=i: got.update({i: ask(manager, inputs[i], 3 + i).generated_tokens}))
            for i in range(6)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert got == {i: alone(stock, inputs[i], 3 + i) for i in range(6)}
    assert not manager.is_running() and manager.engine.loaded is None
    with pytest.raises(RuntimeError, match="was stopped"):
        manager.add_request([1])


def test_no_public_method_is_left_to_the_base_class_which_was_never_initialized():
    public = {name for name in vars(ContinuousBatchingManager) if not name.startswith("_")}
    assert public - vars(Manager).keys() == {"switch_to_cb_friendly_attn"}  # a step of its own __init__


def test_stop_finishes_what_was_added():
    (ours, stock), inputs = make_pair(), prompts(*range(1, 8))
    manager = ours.init_continuous_batching(continuous_batching_config=small())
    names = manager.add_requests(inputs, max_new_tokens=3)
    manager.start()
    manager.stop()
    results = {result.request_id: result.generated_tokens for result in manager}
    assert [results[name] for name in names] == [alone(stock, prompt, 3) for prompt in inputs]
    assert manager.get_result() is None


def test_a_hard_stop_fails_what_is_left():
    manager = make_ours().init_continuous_batching(continuous_batching_config=small())
    manager.start()
    names = manager.add_requests(prompts(*[3] * 6), max_new_tokens=5000)
    manager.stop(hard_stop=True)
    assert sorted((result.request_id, "was stopped" in result.error) for result in manager) == [
        (x, True) for x in names
    ]


def test_a_stream_grows_by_one_token_at_a_time():
    (ours, stock), (prompt,) = make_pair(), prompts(6)
    with running(ours) as manager:
        results = list(manager.request_id_iter(manager.add_request(prompt, "mine", 5, streaming=True)))
    want = alone(stock, prompt, 5)
    assert [result.generated_tokens for result in results] == [want[:count] for count in range(1, 6)]
    assert [result.is_finished() for result in results] == [False] * 4 + [True]


def test_a_handler_gets_the_results_from_before_it_was_registered():
    async def collect(manager, name):
        results = asyncio.Queue()
        manager.register_result_handler(name, results.put_nowait)
        return [len((await results.get()).generated_tokens) for _ in range(3)]

    with running(make_ours()) as manager:
        name = manager.add_request([1, 2], max_new_tokens=3, streaming=True)
        ask(manager, [3], 8)
        assert asyncio.run(asyncio.wait_for(collect(manager, name), 60)) == [1, 2, 3]


def test_a_cancelled_request_gives_nothing_more_and_returns_its_memory():
    (ours, stock), inputs = make_pair(), prompts(300, 7)
    with running(ours) as manager:
        name = manager.add_request(
            inputs[0], max_new_tokens=5000, streaming=True, temperature=1, num_return_sequences=2
        )
        assert not manager.get_result(name).is_finished()
        manager.cancel_request(name)
        manager.cancel_request("unknown")
        assert list(manager.request_id_iter(name)) == []
        assert ask(manager, inputs[1]).generated_tokens == alone(stock, inputs[1], 4)
        assert manager.get_result(timeout=0) is None
        with manager.pause():
            assert_all_returned(manager.engine)


def test_each_request_has_its_own_sampling():
    (ours, stock), (prompt,) = make_pair(), prompts(9)
    options = [{"seed": 1, "temperature": 1.2}, {"seed": 2, "temperature": 1.2}, {"temperature": 2.0, "top_k": 1}, {}]
    options += [{"temperature": 2.0, "top_p": 0.0}, {"temperature": 0.5, "min_p": 1.0}, {"temperature": 0}]
    with running(ours) as manager:
        singly = [ask(manager, prompt, 8, **option).generated_tokens for option in options]
        names = [manager.add_request(prompt, max_new_tokens=8, **option) for option in options]
        assert [manager.get_result(name).generated_tokens for name in names] == singly
        assert len(set(ask(manager, prompt, 40, presence_penalty=100).generated_tokens)) == 40
    assert singly[0] != singly[1] != singly[2]
    assert singly[2:] == [alone(stock, prompt, 8)] * 5


def test_refusals_are_immediate_and_leave_the_others_alone():
    manager = make_ours().init_continuous_batching(
        None, small(num_blocks=2, max_requests_per_batch=1, max_queue_size=1)
    )
    assert manager.max_request_tokens == 512
    manager.add_request([1], "first", 2)
    with pytest.raises(ValueError, match="500 prompt tokens and asks for up to 13 more"):
        manager.add_request([1] * 500, max_new_tokens=13)
    with pytest.raises(ValueError, match="'first' is still running"):
        manager.add_request([1], "first")
    with pytest.raises(ValueError, match="no option 'typical_p'"):
        manager.add_request([1], typical_p=0.5)
    with pytest.raises(queue.Full):
        manager.add_requests([[1], [2]])
    manager.add_request([1] * 500, "second", 12)
    manager.start()
    manager.stop()
    assert [(result.request_id, len(result.generated_tokens)) for result in manager] == [("first", 2), ("second", 12)]


@pytest.mark.parametrize("step", ["layers", "modules", pytest.param("fused", marks=pytest.mark.full)], indirect=True)
def test_a_request_with_nan_fails_alone(step):
    (ours, stock), good = make_pair(), [1, 2, 3]
    want = alone(stock, good, 3)
    bad = next(token for token in range(4, 100) if token not in want)
    ours.model.embed_tokens.weight.data[bad] = torch.nan
    manager = ours.init_continuous_batching(None, small(max_requests_per_batch=2))
    names = manager.add_requests([[bad] * 9, good, good], max_new_tokens=3)
    manager.start()
    manager.stop()
    results = [manager.get_result(name) for name in names]
    assert "NaN" in results[0].error and results[0].is_finished()
    assert [result.generated_tokens for result in results] == [[], want, want]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_crash_reaches_every_request():
    manager = make_ours().init_continuous_batching(None, small())
    names = manager.add_requests(prompts(*[2] * 6))
    with mock.patch.object(Executor, "decode", side_effect=torch.OutOfMemoryError("no room")):
        manager.start()
        assert [manager.get_result(name).error for name in names] == ["OutOfMemoryError: no room"] * 6
        manager.join()
    with pytest.raises(RuntimeError, match="stopped after an error: no room"):
        manager.add_request([1])


def test_the_next_turn_of_a_chat_starts_from_the_cache():
    (ours, stock), (first, question, other) = make_pair(), prompts(400, 20, 6)
    with running(ours) as manager:
        reply = ask(manager, first, 6)
        kept, rewritten = first + reply.generated_tokens + question, first[:-4] + other + question
        results = [ask(manager, prompt) for prompt in (kept, rewritten)]
    assert [result.cached_tokens for result in (reply, *results)] == [0, 405, 368]
    assert [result.generated_tokens for result in results] == [alone(stock, x, 4) for x in (kept, rewritten)]


def test_a_system_prompt_is_saved_where_two_prompts_part():
    (ours, stock), (system, *questions) = make_pair(), prompts(260, 50, 60, 40)
    with running(ours) as manager:
        results = [ask(manager, system + question) for question in questions]
    assert [result.cached_tokens for result in results] == [0, 0, 260]
    assert results[2].generated_tokens == alone(stock, system + questions[2], 4)


def fused_optimizer_step(model):
    weight = model.get_parameter("base_model.model.model.layers.0.linear_attn.in_proj_qkv.lora_B.default.weight")
    weight.grad = torch.ones_like(weight)
    torch.optim.AdamW([weight], lr=0.5, fused=True).step()


CHANGES = {
    "in place": lambda model: model.model.model.layers[0].mlp.up_proj.weight.neg_(),
    "through .data": lambda model: model.model.model.layers[0].mlp.up_proj.weight.data.neg_(),
    "embedding": lambda model: model.model.model.embed_tokens.weight.data.neg_(),
    "fused optimizer": fused_optimizer_step,
    "adapter off": lambda model: model.base_model.disable_adapter_layers(),
    "hook": lambda model: model.model.model.layers[0].mlp.register_forward_hook(lambda module, args, out: -out),
    "dtype": lambda model: model.double() if model.device.type == "cpu" else model.half(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_cache_is_never_stale(change):
    ours = get_peft_model(make_ours(), LoraConfig(target_modules=["in_proj_qkv"], init_lora_weights=False)).eval()
    (prompt,) = prompts(300)
    with running(ours, return_logprobs=True) as manager, torch.no_grad():
        before = ask(manager, prompt, 1)
        assert ask(manager, prompt, 1).cached_tokens
        CHANGES[change](ours)
        after = ask(manager, prompt, 1)
    assert after.cached_tokens == 0 and after.logprobs != before.logprobs
    assert after.generated_tokens == alone(ours, prompt, 1)


@pytest.mark.parametrize("release", [False, True])
def test_a_pause_keeps_the_running_requests_and_caches_none_of_them(release):
    (ours, stock), (prompt,) = make_pair(), prompts(300)
    with running(ours) as manager:
        with manager.pause():
            name = manager.add_request(prompt, max_new_tokens=30, streaming=True)
            manager._hand_over()
            for _ in range(5):
                manager.engine.step()
        with manager.pause(release_memory=release) as freed:
            assert (manager.engine.loaded is None, bool(freed)) == (release, release)
            with pytest.raises(RuntimeError, match="Leave the pause"):
                manager.stop()
            was_running = name in manager._unfinished
        *_, result = manager.request_id_iter(name)
        follower = ask(manager, prompt + result.generated_tokens + [1])
    assert result.generated_tokens == alone(stock, prompt, 30)
    assert bool(follower.cached_tokens) == (release and was_running)  # then it was computed again after the pause


def test_a_persistent_manager_keeps_its_cache_between_calls():
    (ours, stock), inputs = make_pair(), prompts(300)
    first, second = (
        ours.generate_batch(inputs, None, small(), persistent_manager=True, max_new_tokens=n) for n in (2, 3)
    )
    assert (first["req_0"].cached_tokens, second["req_0"].cached_tokens) == (0, 268)
    assert answers(second) == [alone(stock, inputs[0], 3)]
    assert answers(copy.deepcopy(ours).generate_batch(inputs, max_new_tokens=3)) == answers(second)
    with running(ours) as manager:
        assert ask(manager, inputs[0]).cached_tokens
    ours.destroy_cached_continuous_batching_manager()
    assert manager.engine.loaded is None
