"""Cache operations, drafts and adapters once a graphed step has moved the states into a pool."""

import copy
from unittest import mock

import pytest
import torch

from qwen_gdn.generation import runner, support
from qwen_gdn.generation.bucket import DecodeBucket
from tests.modeling import tiny
from tests.modeling.tiny import DEVICE, assert_close, cache_of, error, greedy, make_pair, tokens


@pytest.fixture(autouse=True)
def steps(monkeypatch):
    """Counts the graphed steps. Without a GPU they run uncaptured."""
    monkeypatch.setattr(support, "DEVICES", ("cuda", "cpu"))
    with (
        mock.patch.object(DecodeBucket, "step", autospec=True, side_effect=DecodeBucket.step) as step,
        torch.no_grad(),
    ):
        yield step


def stepped(model, ids):
    """The cache after `ids`, of which the last is a step, and that step's logits."""
    output = model(ids[:, -1:], cache=cache_of(model(ids[:, :-1])))
    return cache_of(output), output.logits


@pytest.mark.parametrize(
    ("operation", "argument", "rows"),
    [
        ("batch_repeat_interleave", 2, [0, 0, 1, 1, 2, 2]),
        ("batch_select_indices", [2, 0], [2, 0]),
        ("reorder_cache", [1, 1, 0], [1, 1, 0]),
    ],
)
def test_row_operations_reach_the_pool(steps, operation, argument, rows):
    (ours, stock), ids = make_pair(), tokens(3, 23)
    cache, _ = stepped(ours, ids[:, :6])
    getattr(cache, operation)(torch.tensor(argument, device=DEVICE) if isinstance(argument, list) else argument)
    got = [ours(piece, cache=cache).logits for piece in ids[rows, 6:].split([1, 16], 1)]
    assert_close(torch.cat(got, 1), stock(ids[rows]).logits[:, 6:])
    assert steps.call_count == 2


def test_beam_search_equals_that_without_a_cache(steps):
    (ours, stock), ids = make_pair(), tokens(2, 6)
    options = {"num_beams": 3, "num_return_sequences": 3, "return_dict_in_generate": True, "output_scores": True}
    got, want = greedy(ours, ids, 5, **options), greedy(stock, ids, 5, use_cache=False, **options)
    assert torch.equal(got.sequences, want.sequences)
    assert_close(got.sequences_scores, want.sequences_scores)
    assert steps.call_count == 4


@pytest.mark.parametrize("draft", ["lookup", "assistant"])
def test_rejected_drafts_leave_no_trace(draft):
    (ours, stock), prompt = make_pair(), torch.randperm(tiny.IMAGE - 1)[None].to(DEVICE) + 1
    options = {"prompt_lookup_num_tokens": 4}
    if draft == "assistant":
        options = {"assistant_model": (assistant := copy.deepcopy(ours))}
        for parameter in assistant.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
        assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
    common = {"return_dict_in_generate": True, "output_logits": True}
    greedy(ours, prompt, 2)  # leaves a pool to be used again
    fed = []
    ours.register_forward_pre_hook(lambda _, __, inputs: fed.append(inputs["input_ids"].shape[1]), with_kwargs=True)
    got, want = greedy(ours, prompt, 8, **options, **common), greedy(stock, prompt, 8, **common)
    assert sum(fed) > got.sequences.shape[1]  # some drafts were rejected
    assert torch.equal(got.sequences, want.sequences)
    assert_close(torch.stack(got.logits), torch.stack(want.logits))


def test_an_adapter_on_one_projection_reaches_a_step_that_was_fused(monkeypatch, steps):
    peft = pytest.importorskip("peft")
    pytest.importorskip("triton")
    (ours, stock), ids = make_pair(), tokens(1, 4)
    cache = cache_of(ours(ids[:, :-1]))
    with monkeypatch.context() as patch:
        patch.setenv("QWEN_GDN_BACKEND", "triton")
        base = ours(ids[:, -1:], cache=cache).logits.clone()
        assert runner.runner_of(ours.model).support.fused is None
    for model in (ours, stock):
        torch.manual_seed(3)
        peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["in_proj_qkv"], init_lora_weights=False)).eval()
    cache, want = cache_of(stock(ids[:, :-1])), stock(ids).logits[:, -1:]
    monkeypatch.setenv("QWEN_GDN_BACKEND", "triton")
    assert_close(ours(ids[:, -1:], cache=cache).logits, want)
    assert error(base, want) > 0.01
    assert steps.call_count == 2


def test_of_several_free_pools_a_call_takes_the_one_with_the_last_calls_graphs(steps):
    model, ids = tiny.make_ours(), tokens(1, 4)
    caches = [stepped(model, ids) for _ in range(3)]
    del caches
    steps.reset_mock()
    for _ in range(3):
        stepped(model, ids)
    assert len(runner.runner_of(model.model).buckets) == 3
    assert len({call.args[0] for call in steps.call_args_list}) == 1
