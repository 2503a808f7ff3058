"""`generate` with drafts gives the tokens and the cache of plain decoding, in fp32."""

import copy
import gc
import weakref
from unittest import mock

import accelerate
import peft
import pytest
import torch
import transformers

import qwen_gdn
from qwen_gdn.cache.pool import CacheLayers
from qwen_gdn.generation.speculative import session
from qwen_gdn.generation.speculative.acceptance import Acceptance
from qwen_gdn.generation.speculative.rounds import Rounds
from tests.generation.test_graphs import Collector
from tests.modeling.mtp_heads import load_with_head, write_with_head
from tests.modeling.tiny import (
    DEVICE,
    IMAGE,
    assert_close,
    cache_of,
    error,
    greedy,
    image_prompt,
    make_ours,
    tokens,
    with_cache,
)
from tests.speculative.helpers import (
    LOOKUP,
    MTP,
    Oracle,
    fixed_drafts,
    full,
    layer_by_layer,
    left_padded,
    plain,
    wrong_at_each_depth,
)

WITH_CACHE = {"return_dict_in_generate": True}


@pytest.fixture
def whole_rounds():
    """Counts the rounds that run on the device from their drafts to their rollback."""
    with mock.patch.object(Rounds, "run", autospec=True, side_effect=Rounds.run) as run:
        yield run


def assert_same_result(got, want):
    assert torch.equal(got.sequences, want.sequences)
    tensors = (CacheLayers.of(cache_of(output)).tensors() for output in (got, want))
    for index, (ours, theirs) in enumerate(zip(*tensors, strict=True)):
        assert_close(ours, theirs, f"tensor {index} of the cache")
    assert cache_of(got).get_seq_length() == cache_of(want).get_seq_length()


@pytest.mark.parametrize(
    ("path", "kind", "drafter"),
    [
        ("fused", "text", LOOKUP), full("fused", "text", MTP), full("fused", "next", LOOKUP),
        full("fused", "moe_text", MTP), full("fused", "next", MTP),
        ("forward", "text", LOOKUP), ("forward", "moe_text", MTP), ("forward", "next", MTP),
    ],
    indirect=["path"],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else value,
)  # fmt: skip
def test_a_rejection_at_each_depth_across_a_page_end(tmp_path, whole_rounds, path, kind, drafter):
    model, prompt = load_with_head(tmp_path, kind), tokens(1, 251)
    want = plain(model, prompt, 13, **WITH_CACHE)
    with Oracle(want.sequences, [wrong_at_each_depth(251)]).drafting(), fixed_drafts(3):
        got = greedy(model, prompt, 13, **drafter, **WITH_CACHE)
    assert_same_result(got, want)
    assert model.last_acceptance == Acceptance(5, 4 * 3 + 1, 0 + 1 + 2 + 3 + 1)  # the length limit cuts the last round
    assert (whole_rounds.call_count >= 5) == (path == "fused")


@pytest.mark.parametrize("path", [full("fused"), "forward"], indirect=True)
@pytest.mark.parametrize("drafter", [LOOKUP, full(MTP)], ids=["lookup", "mtp"])
def test_rows_go_at_their_own_pace_and_end_at_eos(tmp_path, path, drafter):
    model, streamers = load_with_head(tmp_path), (Collector(), Collector())
    batch = left_padded(tokens(3, 6) // 2 + 1)
    free = plain(model, count=9, **batch)
    eos = [int(free[row, 6 + index]) for row, index in enumerate((2, 7, 0))]  # the first in the middle of a round
    want = plain(model, count=9, eos_token_id=eos, streamer=streamers[0], **batch, **WITH_CACHE)
    assert len({int((row[6:] != 0).sum()) for row in want.sequences}) == 3
    with Oracle(free, [[], [8, 9], []]).drafting(), fixed_drafts(3):
        got = greedy(model, count=9, eos_token_id=eos, streamer=streamers[1], **batch, **drafter, **WITH_CACHE)
    assert torch.equal(got.sequences, want.sequences)
    assert (streamers[1].seen, streamers[1].ended) == (streamers[0].seen, True)
    assert model.last_acceptance.accepted > 0
    mask = torch.cat([batch["attention_mask"], torch.ones_like(got.sequences[:, 6:])], 1)
    with layer_by_layer():
        logits = [model(x.sequences[:, -1:], mask, **with_cache(cache_of(x))).logits for x in (got, want)]
    assert_close(*logits)


@pytest.mark.parametrize("path", [full("fused"), "forward"], indirect=True)
def test_steps_without_drafts_and_a_cache_that_continues(tmp_path, path):
    model, prompt, more = load_with_head(tmp_path), tokens(1, 5), tokens(1, 3)
    first = plain(model, prompt, 5)
    want = plain(model, torch.cat([first, more], 1), 4, **WITH_CACHE)
    with Oracle(want.sequences, [[]]).drafting(), fixed_drafts(0, 2):
        got = greedy(model, prompt, 5, **MTP, **WITH_CACHE)
        assert torch.equal(got.sequences, first)
        got = greedy(model, torch.cat([first, more], 1), 4, **with_cache(cache_of(got)), **MTP, **WITH_CACHE)
    assert_same_result(got, want)
    assert model.last_acceptance.accepted > 0


@pytest.mark.full
@pytest.mark.parametrize("on_host", [False, True])
def test_the_cache_moves_to_a_larger_pool(tmp_path, fused, monkeypatch, on_host):
    monkeypatch.setattr(session, "_ROOM", 2)
    model, prompt = load_with_head(tmp_path), tokens(2, 253)
    options = {"repetition_penalty": 1.5, "output_scores": on_host, **WITH_CACHE}
    want = plain(model, prompt, 8, **options)
    with (
        Oracle(want.sequences, [[], [254]]).drafting(),
        fixed_drafts(3),
        mock.patch.object(session.Session, "grow", autospec=True, side_effect=session.Session.grow) as grow,
    ):
        assert_same_result(greedy(model, prompt, 8, **MTP, **options), want)
    assert grow.call_count == 1


def test_a_round_that_is_wider_than_its_records_is_refused(fused):
    with fixed_drafts(2), pytest.raises(ValueError, match="2 x 3 tokens has more than the 4"):
        greedy(make_ours(), tokens(2, 4), prompt_lookup_num_tokens=1)


@pytest.mark.parametrize("path", [full("fused"), "forward"], indirect=True)
def test_the_callers_processors_and_criteria_see_each_token_once(path):
    model, prompt = make_ours(), tokens(2, 5)

    def run(generate, **options):
        seen = []

        def processor(ids, scores):
            seen.append(ids.tolist())
            return scores.roll(1, 1)

        options |= {"logits_processor": [processor], "stopping_criteria": [lambda ids, _, **__: ids.shape[1] == 11]}
        return generate(model, prompt, 9, output_scores=True, output_logits=True, **WITH_CACHE, **options), seen

    want, want_seen = run(plain)
    with Oracle(want.sequences, [[], [8]]).drafting(), fixed_drafts(3):
        got, got_seen = run(greedy, **LOOKUP)
    assert_same_result(got, want)
    assert got_seen == want_seen
    assert model.last_acceptance == Acceptance(4, 12, 6)
    assert_close(torch.stack(got.scores), torch.stack(want.scores))
    assert_close(torch.stack(got.logits), torch.stack(want.logits))


@pytest.mark.full
def test_penalties_and_the_minimum_length_count_the_drafts(fused, whole_rounds):
    model, prompt = make_ours(), tokens(1, 5)
    options = {"repetition_penalty": 0.5, "min_new_tokens": 4}  # such a penalty favors the tokens just drafted
    options["eos_token_id"] = int(plain(model, prompt, 2, repetition_penalty=0.5)[0, -1])
    want = plain(model, prompt, 9, **options)
    assert not torch.equal(want, plain(model, prompt, 9, min_new_tokens=4, eos_token_id=options["eos_token_id"]))
    with Oracle(want, [[]]).drafting(), fixed_drafts(3):
        assert torch.equal(greedy(model, prompt, 9, **options, **LOOKUP), want)
    assert whole_rounds.called


@pytest.mark.parametrize("path", [full("fused"), "forward"], indirect=True)
def test_prompt_lookup_finds_a_repetition_and_takes_more_drafts(path):
    model = make_ours(num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    for layer in model.model.layers:  # each token then follows from the one before it alone: t + 1, in a cycle of 8
        for name in ("linear_attn.out_proj", "self_attn.o_proj", "mlp.down_proj"):
            if name in dict(layer.named_modules()):
                layer.get_submodule(name).weight.mul_(1e-3)
    model.lm_head.weight.zero_()[:8] = model.model.embed_tokens.weight[:8].roll(1, 0)
    prompt = torch.arange(11, device=DEVICE)[None] % 8
    got = greedy(model, prompt, 30, prompt_lookup_num_tokens=10)
    assert got[0].tolist() == [index % 8 for index in range(41)]
    assert model.last_acceptance.rate == 1
    assert model.last_acceptance.tokens_per_round > 4


@pytest.mark.parametrize("sample", [full(False), True], ids=["greedy", "sampled"])
def test_an_assistant_model_verifies_through_the_fused_step(fused, sample):
    model, prompt = make_ours(), tokens(1, 7)
    assistant = copy.deepcopy(model)
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    for parameter in () if sample else assistant.parameters():
        parameter += 0.01 * torch.randn_like(parameter)
    want = plain(model, prompt, 9, **WITH_CACHE)
    options = {"do_sample": True, "temperature": 0.5, "top_p": 0.8} if sample else {}
    with mock.patch.object(Rounds, "verify", autospec=True, side_effect=Rounds.verify) as verify:
        got = model.generate(prompt, max_new_tokens=9, assistant_model=assistant, **options, **WITH_CACHE)
    assert verify.call_count >= model.last_acceptance.rounds > 0
    if sample:  # the drafts have the model's own distribution, so speculative sampling keeps them all
        assert model.last_acceptance == Acceptance(2, 6, 6)
    else:
        assert_same_result(got, want)
        assert 0 < model.last_acceptance.rate < 1


@pytest.mark.full
@pytest.mark.parametrize("change", ["lora", "fp8", "int4"])
def test_adapters_and_quantized_weights(tmp_path, fused, whole_rounds, change):
    sizes = {} if change == "lora" else {"hidden_size": 128, "intermediate_size": 128}
    options = {} if change == "lora" else {"quantization_config": qwen_gdn.QuantizationConfig(change)}
    folder = write_with_head(tmp_path, **sizes)
    model, prompt = qwen_gdn.QwenGDNForCausalLM.from_pretrained(folder, **options).to(DEVICE), tokens(1, 5)
    if change == "lora":
        config = peft.LoraConfig(r=4, target_modules=qwen_gdn.lora_targets(model), init_lora_weights=False)
        model = peft.get_peft_model(model, config).eval()
    want = plain(model, input_ids=prompt, count=6, **WITH_CACHE)
    with Oracle(want.sequences, [[7]]).drafting(), fixed_drafts(3):
        assert_same_result(greedy(model, input_ids=prompt, count=6, **MTP, **WITH_CACHE), want)
    assert whole_rounds.called


@pytest.mark.parametrize("path", [full("fused"), "forward"], indirect=True)
def test_an_image_prompt_and_several_return_sequences(tmp_path, path):
    model, prompt = load_with_head(tmp_path, "multimodal"), image_prompt()
    want = plain(model, count=6, suppress_tokens=list(range(IMAGE, IMAGE + 4)), **prompt)
    options = {
        "do_sample": True,
        "top_k": 1,
        "num_return_sequences": 2,
        "suppress_tokens": list(range(IMAGE, IMAGE + 4)),
    }
    with Oracle(want.expand(2, -1), [[], []]).drafting(), fixed_drafts(3):
        assert torch.equal(model.generate(**prompt, max_new_tokens=6, **options, **MTP), want.expand(2, -1))
    assert model.last_acceptance.rate == 1


@pytest.mark.full
def test_a_round_of_sixteen_tokens_takes_the_grouped_experts(tmp_path, fused):
    model, prompt = load_with_head(tmp_path, "moe_text"), tokens(3, 4)
    want = plain(model, prompt, 6, **WITH_CACHE)
    decode = pytest.importorskip("qwen_gdn.kernels.decode")
    with (
        Oracle(want.sequences, [[], [5], [7]]).drafting(),
        fixed_drafts(3),
        mock.patch.object(decode, "combine", wraps=decode.combine) as combine,
    ):
        assert_same_result(greedy(model, prompt, 6, **LOOKUP, **WITH_CACHE), want)
    assert combine.called


@pytest.mark.parametrize("path", [full("fused"), "forward"], indirect=True)
@pytest.mark.parametrize("drafter", [LOOKUP, MTP], ids=["lookup", "mtp"])
def test_a_prompt_of_embeddings_or_in_chunks_in_inference_mode(tmp_path, path, drafter):
    model, prompt = load_with_head(tmp_path), tokens(1, 7)
    options = {"min_new_tokens": 3, "eos_token_id": int(plain(model, prompt, 2)[0, -1])}
    want = plain(model, prompt, 4, **options)
    with fixed_drafts(1):
        with torch.inference_mode():
            assert torch.equal(greedy(model, prompt, 4, prefill_chunk_size=3, **options, **drafter), want)
        embeddings = model.model.embed_tokens(prompt)
        assert torch.equal(greedy(model, count=4, inputs_embeds=embeddings, **options, **drafter), want[:, 7:])
    assert model.last_acceptance.rounds


@pytest.mark.parametrize("path", [full("fused"), "forward"], indirect=True)
def test_under_accelerates_autocast_the_cache_is_that_of_the_tokens(tmp_path, path):
    model, prompt = load_with_head(tmp_path), tokens(1, 5)
    model.forward = accelerate.utils.convert_outputs_to_fp32(torch.autocast(DEVICE, torch.bfloat16)(model.forward))
    with fixed_drafts(2):
        got = greedy(model, prompt, 5, **MTP, **WITH_CACHE)
    assert model.last_acceptance.rounds
    with layer_by_layer():
        rounded, exact = (cache_of(forward(got.sequences[:, :-1])) for forward in (model, model.model))
    states = [torch.stack(CacheLayers.of(x).tensors()[2:4]) for x in (cache_of(got), rounded, exact)]
    assert CacheLayers.of(cache_of(got)).first_keys.dtype == torch.bfloat16
    assert error(states[0], states[2]) < 1.5 * error(states[1], states[2])


def test_a_model_without_its_lm_head_and_a_patched_one_draft_too(tmp_path):
    folder, prompt = write_with_head(tmp_path), tokens(1, 5)
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder).to(DEVICE)
    want = greedy(stock, prompt)
    for model in (qwen_gdn.QwenGDNModel.from_pretrained(folder).to(DEVICE), qwen_gdn.patch(stock)):
        with fixed_drafts(2):  # on a GPU, drafts never pay for so small a model
            assert torch.equal(greedy(model, prompt, **MTP), want)
        assert model.last_acceptance.rounds


@pytest.mark.full
@pytest.mark.parametrize("rows", [1, 2])
def test_an_interrupt_leaves_a_whole_cache_or_an_empty_one(fused, rows):
    model, prompt = make_ours(), tokens(rows, 5)
    want, cache = plain(model, prompt, 14), transformers.DynamicCache(config=model.config)
    with Oracle(want, [[], [6, 7]][:rows]).drafting(), fixed_drafts(3), pytest.raises(KeyboardInterrupt):
        greedy(model, prompt, 14, streamer=Collector(fail_at=2), **with_cache(cache), **LOOKUP)
    assert cache.get_seq_length() == (13 if rows == 1 else 0)
    assert torch.equal(plain(model, want[:, :14], 5, **with_cache(cache)), want)


@pytest.mark.full
def test_a_model_that_has_drafted_is_freed_without_a_collection(tmp_path, fused):
    model = load_with_head(tmp_path)
    gc.collect()
    with fixed_drafts(1):
        greedy(model, tokens(1, 4), 3, **MTP)
    gc.disable()
    try:
        references = weakref.ref(model.model), weakref.ref(model.lm_head.weight)
        del model
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
