"""Interruptions, restarts, and a persistent manager between calls."""

import copy
import threading
import weakref
from unittest import mock

import pytest
import torch
from accelerate import cpu_offload
from peft import LoraConfig, get_peft_model

import qwen_gdn
from qwen_gdn.engine.decode import Decoder
from qwen_gdn.engine.manager import Manager
from tests.engine.helpers import alone, answers, ask, prompts, small
from tests.modeling.tiny import DEVICE, VOCABULARY, make_ours, make_pair


@pytest.fixture
def interrupted(monkeypatch):
    """Ctrl-C comes in the first decode step. Gives weak references to the memory of the engines that it hit."""
    memory = []

    def run(self, *args):
        memory.append(weakref.ref(self._context.storage))
        raise KeyboardInterrupt

    monkeypatch.setattr(Decoder, "run", run)
    return memory


@pytest.mark.parametrize("persistent", [False, True])
def test_ctrl_c_frees_the_memory_though_a_notebook_keeps_the_traceback(interrupted, persistent):
    ours = make_ours().train()
    with pytest.raises(KeyboardInterrupt) as kept:
        ours.generate_batch(prompts(5, 9), None, small(), persistent_manager=persistent)
    assert kept.traceback and [storage() for storage in interrupted] == [None]
    assert ours.training


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_managers_fatal_error_holds_no_memory(interrupted):
    manager = make_ours().init_continuous_batching(None, small())
    manager.add_request([1])
    manager.start()
    manager.join()
    assert manager.fatal_error and [storage() for storage in interrupted] == [None]


def test_ctrl_c_while_a_manager_finishes_its_requests_ends_them():
    manager = make_ours().init_continuous_batching(None, small())
    manager.start()
    name = manager.add_request([1], max_new_tokens=300)
    with mock.patch.object(Manager, "join", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        manager.stop()
    assert manager.get_result(name).finish_reason == "error"


@pytest.mark.parametrize("hard", [False, True])
def test_stop_loses_no_request_of_a_manager_that_was_never_started(hard):
    manager = make_ours().init_continuous_batching(None, small())
    manager.add_request([1], max_new_tokens=2)
    manager.stop(hard_stop=hard)
    assert [result.finish_reason for result in manager] == ["error" if hard else "length"]


def test_calls_that_a_pause_would_block_for_ever_say_so():
    manager = make_ours().init_continuous_batching(None, small())
    manager.start()
    with manager.pause():
        name = manager.add_request([1], max_new_tokens=2)
        assert manager.get_result(name, timeout=0) is None
        stopper = threading.Thread(target=manager.stop, args=(False,))
        stopper.start()
        stopper.join()
        with pytest.raises(RuntimeError, match="still stopping"):
            manager.start()
        with pytest.raises(RuntimeError, match="Leave the pause"):
            manager.get_result(name)
    assert manager.get_result(name).finish_reason == "length"
    manager.join()


def test_cancelling_drops_the_sequences_that_have_finished_too():
    manager = make_ours().init_continuous_batching(None, small())
    name = manager.add_request([1], max_new_tokens=1, num_return_sequences=3)
    manager.start()
    manager.stop()
    manager.cancel_request(name)
    assert list(manager) == []


def test_dropout_stays_off_after_a_training_step_in_a_pause():
    config = LoraConfig(target_modules=["up_proj", "in_proj_qkv"], lora_dropout=0.9, init_lora_weights=False)
    ours, (prompt,) = get_peft_model(make_ours(), config).eval(), prompts(9)
    want = alone(ours, prompt, 8)
    with ours.continuous_batching_context_manager(None, True, None, small(), warmup=False) as manager:
        ask(manager, prompt, 1)
        with manager.pause():
            ours.train()
        assert ask(manager, prompt, 8).generated_tokens == want
    assert all(module.training for module in ours.modules())


def test_a_refused_call_leaves_no_request_in_the_persistent_manager():
    ours, options = make_ours(), small(num_blocks=1)
    ours.generate_batch([[1]], None, options, persistent_manager=True, max_new_tokens=1)
    with pytest.raises(ValueError, match="the KV cache holds"):
        ours.generate_batch([[1], [1] * 300], None, options, persistent_manager=True)
    assert not ours.init_continuous_batching(None, options).engine.busy


def test_a_persistent_manager_serves_one_caller_at_a_time():
    ours = make_ours()
    kept = ours.init_continuous_batching(None, small())
    kept.stop(keep_for_next_session=True)
    assert [ours.init_continuous_batching(None, small()) is kept for _ in range(2)] == [True, False]


def test_a_persistent_manager_gives_way_to_a_call_that_it_does_not_suit():
    (ours, stock), inputs = make_pair(), prompts(5)

    def keep():
        manager = ours.init_continuous_batching(None, small())
        manager.engine.warm_up()
        manager.stop(keep_for_next_session=True)
        return manager.engine

    engine = keep()
    assert answers(ours.generate_batch(inputs, max_new_tokens=2)) == [alone(stock, inputs[0], 2)]
    assert engine.loaded is None
    engine = keep()
    with torch.autocast(DEVICE, torch.bfloat16):
        assert keep().loaded.executor.storage.dtype == torch.bfloat16
    assert engine.loaded is None


@pytest.mark.parametrize("change", ["replaced", "resized"])
def test_a_manager_follows_the_head(change):
    ours, (prompt,) = make_ours(), prompts(9)
    with ours.continuous_batching_context_manager(None, True, None, small(), warmup=False) as manager:
        before = ask(manager, prompt).generated_tokens
        with manager.pause(), torch.no_grad():
            if change == "resized":
                ours.resize_token_embeddings(VOCABULARY + 8, mean_resizing=False)
            ours.lm_head = copy.deepcopy(ours.lm_head)
            ours.lm_head.weight.neg_()
        after = ask(manager, prompt).generated_tokens
    assert after == alone(ours, prompt, 4) != before


@pytest.mark.parametrize("step", [pytest.param("fused", marks=pytest.mark.full)], indirect=True)
def test_a_small_batch_samples_in_the_steps_graph_until_the_head_gets_a_hook(step):
    (ours, stock), (prompt,), calls = make_pair(), prompts(3), []
    with (
        mock.patch.object(Decoder, "_replay_whole", autospec=True, side_effect=Decoder._replay_whole) as whole,
        ours.continuous_batching_context_manager(None, True, None, small(), warmup=False) as manager,
    ):
        assert ask(manager, prompt, 3).generated_tokens == alone(stock, prompt, 3)
        for model in (ours, stock):
            model.lm_head.register_forward_hook(lambda module, args, logits: calls.append(module) or -logits)
        assert ask(manager, prompt, 3).generated_tokens == alone(stock, prompt, 3)
    assert (whole.call_count, calls.count(ours.lm_head)) == (2, 3)


def test_an_offloaded_head_leaves_the_prefix_cache_in_use():
    (ours, stock), (prompt,) = make_pair(), prompts(300)
    cpu_offload(ours.lm_head, torch.device(DEVICE))  # it gets a new parameter at each call
    with ours.continuous_batching_context_manager(None, True, None, small(), warmup=False) as manager:
        results = [ask(manager, prompt, 2) for _ in range(2)]
    assert results[1].cached_tokens and results[1].generated_tokens == alone(stock, prompt, 2)


@pytest.mark.parametrize("step", ["fused"], indirect=True)
def test_describe_says_why_the_head_and_the_sampler_are_outside_the_graph(step):
    ours = make_pair()[0]
    assert "has its head and sampler in the decode graph, for up to 64 rows" in qwen_gdn.describe(ours)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert "from the host: under autocast" in qwen_gdn.describe(ours)
    ours.lm_head.register_forward_hook(lambda *_: None)
    assert "from the host: a Linear has a hook" in qwen_gdn.describe(ours)
