"""Training on a document in segments, through a cache."""

import gc
import weakref

import pytest
import torch
from transformers import DynamicCache, StaticCache

from tests.modeling import tiny
from tests.modeling.tiny import (
    DEVICE,
    assert_close,
    assert_close_gradients,
    enable_checkpointing,
    gradients,
    make_pair,
    tokens,
)


@pytest.mark.parametrize("padded", [False, True])
def test_checkpointed_segments_give_the_gradients_of_one_pass(padded):
    ours, stock = make_pair()
    enable_checkpointing(ours.train(), {"use_reentrant": False})
    ids, cache, calls = tokens(1, 12), DynamicCache(), []
    real = torch.arange(12, device=DEVICE)[None] % 4 > (0 if padded else -1)
    ours.model.layers[1].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    ends = [(0, 5), (5, 6), (6, 12)]
    logits = torch.cat([ours(ids[:, a:b], real[:, :b], cache=cache).logits for a, b in ends], 1)[real]
    want = stock(ids[real][None]).logits[0]
    assert_close_gradients(gradients(ours, logits.square().sum()), gradients(stock, want.square().sum()))
    assert len(calls) == 6 and cache.get_seq_length() == 12


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_detached_cache_gives_each_segment_its_own_backward(checkpointing):
    ours, ids, cache, frozen = tiny.make_ours().train(), tokens(2, 12), DynamicCache(), DynamicCache()
    with torch.no_grad():
        ours(ids[:, :7], cache=frozen)
    want = gradients(ours, ours(ids[:, 7:], labels=ids[:, 7:], cache=frozen).loss)
    if checkpointing:
        enable_checkpointing(ours, {"use_reentrant": False})
    for segment in ids.split(7, 1):
        got = gradients(ours, ours(segment, labels=segment, cache=cache).loss)
        ours.detach_cache(cache)
    assert_close_gradients(got, want)
    assert cache.get_seq_length() == 12


def test_a_checkpointed_forward_without_a_backward_is_freed():
    ours, cache = tiny.make_ours().train(), DynamicCache()
    enable_checkpointing(ours, {"use_reentrant": False})
    ours(tokens(1, 5), cache=cache)
    ours(tokens(1, 5), cache=cache)
    keys = weakref.ref(cache.layers[1].keys.untyped_storage())
    del cache
    gc.collect()
    assert keys() is None


def test_what_checkpointing_cannot_repeat_is_refused():
    ours, ids, cache = tiny.make_ours().train(), tokens(1, 5), DynamicCache()
    enable_checkpointing(ours, {"use_reentrant": True})
    with pytest.raises(ValueError, match="use_reentrant"):
        ours(ids, cache=cache)
    assert cache.get_seq_length() == 0
    with pytest.raises(ValueError, match="Pass a DynamicCache"):
        ours(ids, cache=StaticCache(ours.config, 9))
    with pytest.raises(TypeError, match="takes a DynamicCache"):
        ours.detach_cache(None)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["flash", "memory-efficient"])
def test_a_segment_on_a_filled_cache_builds_no_mask(dtype, monkeypatch):
    ours, stock = make_pair(head_dim=256)
    ids, cache, weights = tokens(2, 300), DynamicCache(), torch.randn(2, 170, tiny.VOCABULARY, device=DEVICE)

    def results(model, logits):
        return logits, torch.cat([grad.flatten() for grad in gradients(model, (logits * weights).sum()).values()])

    want = results(stock, stock(ids).logits[:, 130:])
    rival = results(stock.to(dtype), stock(ids).logits[:, 130:])
    ours.to(dtype)(ids[:, :130], cache=cache)
    monkeypatch.delattr(torch.nn.functional, "scaled_dot_product_attention")
    for mine, theirs, exact in zip(results(ours, ours(ids[:, 130:], cache=cache).logits), rival, want, strict=True):
        if dtype == torch.float32:
            assert_close(mine, exact)
        else:
            assert tiny.error(mine, exact) < 1.2 * tiny.error(theirs, exact)
