"""Continuous batching with drafts gives each request the tokens that it gets without them."""

import pytest
import transformers

from qwen_gdn.generation import fallback
from qwen_gdn.generation.speculative.acceptance import Acceptance
from qwen_gdn.layers.mtp import KEPT_HEAD
from tests.engine.helpers import answers, ask, assert_all_returned, prompts, small
from tests.finetuning.helpers import make_tokenizer
from tests.modeling.mtp_heads import load_with_head
from tests.modeling.tiny import make_ours
from tests.speculative.helpers import LOOKUP, MTP, Oracle, fixed_drafts, layer_by_layer


def without_drafts(model, inputs, **options):
    with layer_by_layer():
        return model.generate_batch(inputs, continuous_batching_config=small(return_logprobs=True), **options)


def oracle_of(results, wrong):
    """Requests take the slots from 1 on."""
    return Oracle([[], *(x.prompt_ids + x.generated_tokens for x in results.values())], [[], *wrong])


@pytest.mark.full
@pytest.mark.parametrize(
    ("drafter", "options"),
    [
        (MTP, {"repetition_penalty": 5.0}),
        (LOOKUP, {"do_sample": True, "top_k": 9, "seed": 1, "frequency_penalty": -2.0, "repetition_penalty": 1.2}),
    ],
    ids=["mtp-greedy", "lookup-sampled"],
)
def test_each_request_goes_at_its_own_pace_over_a_page_end_to_eos_or_its_limit(tmp_path, fused, drafter, options):
    model, inputs = load_with_head(tmp_path), prompts(253, 5)
    free = without_drafts(model, inputs, max_new_tokens=[7, 9], **options)
    options = options | {"max_new_tokens": [7, 9], "eos_token_id": answers(free)[1][4]}
    want = without_drafts(model, inputs, **options)
    assert [x.finish_reason for x in want.values()] == ["length", "stop"]
    with oracle_of(free, [[254], [7]]).drafting(), fixed_drafts(3):
        got = model.generate_batch(inputs, continuous_batching_config=small(return_logprobs=True), **options, **drafter)
    assert answers(got) == answers(want)
    for ours, theirs in zip(got.values(), want.values(), strict=True):
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=2e-4)
    assert [x.acceptance for x in got.values()] == [Acceptance(2, 6, 3), Acceptance(2, 6, 2)]
    assert model.last_acceptance == Acceptance(4, 12, 5)


@pytest.mark.full
def test_a_reply_that_ends_within_a_round_is_cached_for_the_next_turn(fused):
    model, (prompt, more) = make_ours(), prompts(40, 3)
    free = without_drafts(model, [prompt], max_new_tokens=8)
    reply = answers(free)[0][:3]
    (want,) = answers(without_drafts(model, [prompt + reply + more], max_new_tokens=2))
    settings = transformers.GenerationConfig(**LOOKUP)
    with (
        oracle_of(free, [[]]).drafting(),
        fixed_drafts(3),
        model.continuous_batching_context_manager(
            settings, continuous_batching_config=small(), warmup=False
        ) as manager,
    ):
        assert ask(manager, prompt, 20, eos_token_id=reply[-1]).generated_tokens == reply
        result = ask(manager, prompt + reply + more, 2)
        assert (result.generated_tokens, result.cached_tokens) == (want, 42)
        # The device knows only the first eight EOS ids, and so runs past this one. Such a state is not cached.
        assert ask(manager, [7, *prompt], 1).cached_tokens == 0
        with manager.pause():
            assert_all_returned(manager.engine)
        assert ask(manager, prompt, 20, eos_token_id=[*range(-8, 0), reply[-1]]).generated_tokens == reply
        result = ask(manager, prompt + reply + more, 2)
        assert (result.generated_tokens, result.cached_tokens) == (want, 0)


@pytest.mark.full
def test_a_preempted_request_continues_rightly(tmp_path, fused):
    model, inputs = load_with_head(tmp_path), prompts(250, 251)
    want = without_drafts(model, inputs, max_new_tokens=9)
    settings, options = transformers.GenerationConfig(max_new_tokens=9, **MTP), small(num_blocks=3, block_size=256)
    with oracle_of(want, [[], []]).drafting(), fixed_drafts(2):
        manager = model.init_continuous_batching(settings, options)
        names = manager.add_requests(inputs)
        manager.start()
        assert [manager.get_result(name).generated_tokens for name in names] == answers(want)
        assert manager.engine.loaded.scheduler.preemptions == 1
        assert_all_returned(manager.engine)
        manager.stop()


@pytest.mark.full
def test_a_stop_string_or_invalid_logits_end_a_request_within_a_round(fused):
    model, inputs, tokenizer = make_ours(), prompts(6), make_tokenizer()
    free = without_drafts(model, inputs, max_new_tokens=6)
    (reply,), options = answers(free), {"continuous_batching_config": small(), "max_new_tokens": 6, **LOOKUP}
    with oracle_of(free, [[]]).drafting(), fixed_drafts(3):
        got = model.generate_batch(inputs, stop_strings=[tokenizer.decode(reply[2])], tokenizer=tokenizer, **options)
        assert answers(got) == [reply[:3]]
        model.model.embed_tokens.weight[reply[1]] = float("nan")
        with pytest.raises(RuntimeError, match="logits are NaN"):
            model.generate_batch(inputs, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("drafter", [LOOKUP, MTP], ids=["lookup", "mtp"])
def test_a_warm_engine_serves_many_requests_with_any_number_of_drafts(tmp_path, fused, drafter):
    model, inputs = load_with_head(tmp_path), prompts(*range(3, 300, 23))
    want = answers(without_drafts(model, inputs, max_new_tokens=40))
    settings = transformers.GenerationConfig(max_new_tokens=40, **drafter)
    with (
        model.continuous_batching_context_manager(settings, continuous_batching_config=small()) as manager,
        fixed_drafts(3, 0, 1, 3),
    ):
        assert [manager.get_result(name).generated_tokens for name in manager.add_requests(inputs)] == want
        graphs = [
            x
            for _, rounds in manager.engine.loaded.executor.speculator.buckets.values()
            for x in rounds.graphs.values()
        ]
        assert graphs and all(graph.graph is not None for graph in graphs)


def test_without_the_fused_step_the_engine_warns_and_drafts_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(fallback, "_reported", set())
    model, inputs = load_with_head(tmp_path), prompts(5, 9)
    with pytest.warns(fallback.SlowPathWarning, match="decodes without drafts, because QWEN_GDN_GRAPHS is 0"):
        got = without_drafts(model, inputs, max_new_tokens=4, **MTP)
    assert answers(got) == answers(without_drafts(model, inputs, max_new_tokens=4))
    assert getattr(model.model, KEPT_HEAD, None) is None
    assert model.last_acceptance == Acceptance()
