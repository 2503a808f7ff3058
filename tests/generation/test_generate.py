"""`generate` and the cache."""

import copy
import pickle

import pytest
import torch
from transformers import DynamicCache, StaticCache

from tests.modeling import tiny
from tests.modeling.tiny import DEVICE, assert_close, cache_of, greedy, make_ours, make_pair, tokens, with_cache


def left_padded():
    ids = tokens(3, 8)
    mask = (torch.arange(8) >= torch.tensor([[0], [5], [2]])).long().to(DEVICE)
    return ids * mask, mask


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 20, "temperature": 0.8, "num_return_sequences": 2},
        {"num_beams": 3, "num_return_sequences": 2},
        {"use_cache": False},
        {"prefill_chunk_size": 3},
        {"cache_implementation": "static", "disable_compile": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_every_search_gives_the_tokens_of_stock(options):
    ids, mask = left_padded()
    outputs = []
    for model in make_pair():
        torch.manual_seed(5)
        outputs.append(model.generate(ids, attention_mask=mask, max_new_tokens=6, pad_token_id=0, **options))
    assert torch.equal(*outputs)


@pytest.mark.parametrize("kind", ["text", "multimodal", "next"])
def test_left_padded_rows_equal_their_runs_alone(kind):
    ours, stock = make_pair(kind)
    ids, mask = left_padded()
    batch = greedy(ours, ids, attention_mask=mask)
    for row, prompt, keep in zip(batch, ids, mask.bool(), strict=True):
        assert torch.equal(row[8:], greedy(stock, prompt[keep][None])[0, -8:])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_padding_in_a_chunk_of_one_token_is_skipped(cache):
    ours = make_ours()
    ids, mask = left_padded()
    mask[0, 3:5] = 0
    options = {"attention_mask": mask, "return_dict_in_generate": True, "output_logits": True, "disable_compile": True}
    got = greedy(ours, ids, 2, prefill_chunk_size=1, cache_implementation=cache, **options)
    assert_close(torch.stack(got.logits), torch.stack(greedy(ours, ids, 2, **options).logits))


def test_a_prompt_may_be_embeddings():
    ours, ids = make_ours(), tokens(2, 5)
    assert torch.equal(greedy(ours, inputs_embeds=ours.get_input_embeddings()(ids)), greedy(ours, ids)[:, 5:])


@torch.no_grad()
def test_the_multimodal_class_steps_by_hand_after_generating():
    """`generate` leaves an offset behind, with which upstream numbers every column of the mask."""
    ours = make_ours("multimodal")
    ids, mask = left_padded()
    first = greedy(ours, ids, 2, attention_mask=mask, return_dict_in_generate=True)
    mask = torch.nn.functional.pad(mask, (0, 2), value=1)
    got = ours(first.sequences[:, -1:], attention_mask=mask, cache=cache_of(first)).logits
    assert_close(got, ours(first.sequences, attention_mask=mask).logits[:, -1:])


def test_unpadded_steps_get_no_mask():
    ours, ids, masks = make_ours(), tokens(2, 5), []
    ours.model.register_forward_pre_hook(lambda _, a, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True)
    greedy(ours, ids, 3, attention_mask=torch.ones_like(ids))
    assert masks[1:] == [None, None]


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("keyword", ["past_key_values", "cache"])
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@torch.no_grad()
def test_chunks_through_a_cache_equal_one_pass(keyword, static):
    ours, stock = make_pair()
    ids = tokens(2, 90)
    cache = StaticCache(config=ours.config, max_cache_len=100) if static else DynamicCache()
    logits = [ours(chunk, **{keyword: cache}).logits for chunk in ids.split([2, 1, 70, 16, 1], dim=1)]
    assert_close(torch.cat(logits, dim=1), stock(ids).logits)
    assert cache.get_seq_length() == 90


@torch.no_grad()
def test_caches_pass_between_ours_and_stock():
    ours, stock = make_pair()
    ids = tokens(2, 12)
    mine, theirs = (cache_of(model(ids[:, :6])) for model in (ours, stock))
    assert_close(mine.layers[0].recurrent_states[0], theirs.layers[0].recurrent_states[0])
    assert_close(mine.layers[0].conv_states[0], theirs.layers[0].conv_states[0])
    for first, second, cache in ((stock, ours, mine), (ours, stock, theirs)):
        steps = [first(ids[:, 6:7], **with_cache(cache)), second(ids[:, 7:], **with_cache(cache))]
        assert_close(torch.cat([step.logits for step in steps], dim=1), stock(ids).logits[:, 6:])


@pytest.mark.parametrize("kind", ["text", "multimodal"])
def test_a_chat_continues_from_a_returned_cache(kind):
    ours = make_ours(kind)
    first = greedy(ours, tokens(1, 6), 4, return_dict_in_generate=True)
    chat = torch.cat([first.sequences, tokens(1, 5)], dim=1)
    options = {"attention_mask": torch.ones_like(chat)}
    assert torch.equal(greedy(ours, chat, cache=cache_of(first), **options), greedy(ours, chat, **options))


@pytest.mark.parametrize(
    ("operation", "argument", "rows"),
    [
        ("batch_repeat_interleave", 2, [0, 0, 1, 1, 2, 2]),
        ("batch_select_indices", [2, 0], [2, 0]),
        ("reorder_cache", [1, 1, 0], [1, 1, 0]),
    ],
)
@torch.no_grad()
def test_row_operations_reach_the_states(operation, argument, rows):
    ours, ids = make_ours(), tokens(3, 9)
    cache = cache_of(ours(ids[:, :6]))
    getattr(cache, operation)(torch.tensor(argument, device=DEVICE) if isinstance(argument, list) else argument)
    assert_close(ours(ids[rows, 6:], cache=cache).logits, ours(ids[rows]).logits[:, 6:])


@torch.no_grad()
def test_copies_of_a_cache_are_independent():
    ours, prompt = make_ours(), tokens(1, 6)
    cache = cache_of(ours(prompt))
    for twin in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), cache):
        rest = tokens(1, 3)
        assert_close(ours(rest, cache=twin).logits, ours(torch.cat([prompt, rest], dim=1)).logits[:, 6:])


@torch.no_grad()
def test_a_reset_static_cache_starts_afresh():
    ours, ids = make_ours(), tokens(2, 6)
    cache = StaticCache(config=ours.config, max_cache_len=16)
    ours(tokens(2, 9), cache=cache)
    cache.reset()
    assert_close(ours(ids, cache=cache).logits, ours(ids).logits)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("dropped", [0, 2, 4, 5, 9])
@torch.no_grad()
def test_crop_gives_back_recorded_tokens(dropped, padded):
    ours, ids, cache = make_ours(), tokens(2, 12), DynamicCache(config=tiny.make_config())
    mask = torch.ones_like(ids)
    mask[1, 2:7:2] = int(not padded)
    cache.activate_past_recording()
    for start, end in ((0, 5), (5, 9)):
        ours(ids[:, start:end], attention_mask=mask[:, :end], cache=cache)
    cache.crop(-dropped)
    kept, real = 9 - dropped, mask[:, 9 - dropped :].bool()
    got = ours(ids[:, kept:], attention_mask=mask, cache=cache).logits
    assert_close(got[real], ours(ids, attention_mask=mask).logits[:, kept:][real])


def test_crop_refuses_tokens_that_were_not_recorded():
    cache = cache_of(make_ours()(tokens(1, 6)))
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        cache.crop(-2)
    assert cache.get_seq_length() == 6


@pytest.mark.parametrize("draft", ["lookup", "wrong", "nearly right"])
def test_drafts_never_change_the_tokens(draft):
    ours, prompt = make_ours(), torch.randperm(tiny.IMAGE - 1)[None].to(DEVICE) + 1  # any token has a match to look up
    options = {"prompt_lookup_num_tokens": 4}
    if draft != "lookup":
        assistant = copy.deepcopy(ours)
        for parameter in assistant.parameters():
            parameter.data += (0.1 if draft == "wrong" else 0.01) * torch.randn_like(parameter)
        assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
        options = {"assistant_model": assistant}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    got, want = (
        greedy(ours, prompt, 12, **options),
        greedy(ours, prompt, 12, return_dict_in_generate=True, output_logits=True),
    )
    assert torch.equal(got.sequences, want.sequences)
    assert_close(torch.stack(got.logits), torch.stack(want.logits))
    assert not cache_of(got).layers[0].record_past


def test_backward_runs_through_a_cache():
    ours, stock = make_pair()
    ids, cache = tokens(2, 12), DynamicCache()
    logits = torch.cat([ours(chunk, cache=cache).logits for chunk in ids.split([5, 1, 6], dim=1)], dim=1)
    got, want = tiny.gradients(ours, logits.square().sum()), tiny.gradients(stock, stock(ids).logits.square().sum())
    tiny.assert_close_gradients(got, want)


def test_generating_in_the_middle_of_checkpointed_training():
    ours, ids = make_ours(), tokens(1, 6)
    want = greedy(ours, ids)
    tiny.enable_checkpointing(ours.train())
    assert torch.equal(greedy(ours, ids), want)


def test_a_cache_with_other_rows_is_refused():
    ours = tiny.make_ours()
    cache = tiny.cache_of(ours(tokens(1, 3), use_cache=True))
    with pytest.raises(ValueError, match="cache holds 1 rows, but the input has 2"):
        ours(tokens(2, 1), cache=cache)


def test_the_cache_of_another_model_is_refused():
    config = tiny.make_config(layer_types=["full_attention", "linear_attention", "linear_attention"])
    with pytest.raises(ValueError, match="does not have this model's layers"):
        make_ours()(tokens(1, 4), cache=DynamicCache(config=config))


@pytest.mark.gpu
@pytest.mark.parametrize("padded", [False, True])
@torch.no_grad()
def test_bf16_decoding_is_as_accurate_as_stock(padded):
    ours, stock = make_pair(head_dim=256)
    ids = tokens(3, 40)
    mask = torch.ones_like(ids)
    mask[1, :5] = int(not padded)

    def decode(model):
        cache, ends = DynamicCache(config=model.config), [8, *range(9, 33), 40]
        steps = zip([0, *ends], ends, strict=False)
        logits = [model(ids[:, a:b], attention_mask=mask[:, :b], **with_cache(cache)).logits for a, b in steps]
        return torch.cat(logits, dim=1)[mask.bool()]

    want = decode(stock)
    assert tiny.error(decode(ours.bfloat16()), want) < 1.2 * tiny.error(decode(stock.bfloat16()), want)
