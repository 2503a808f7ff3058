"""The warm-up that a GPU gets, run on any device."""

from unittest import mock

import pytest
import torch

from qwen_gdn.kernels.descriptors import PAGE_TOKENS
from tests.engine.helpers import alone, prompts, small
from tests.modeling.tiny import make_pair


def warm_up(executor):
    with executor.queueing(), mock.patch.object(executor, "_device", torch.device("cuda")):
        executor.warm_up()


@pytest.mark.parametrize("step", ["layers", "modules", pytest.param("fused", marks=pytest.mark.gpu)], indirect=True)
def test_no_batch_has_more_logits_than_the_warm_up(step):
    (ours, stock), inputs = make_pair(), prompts(3, 4, 5, 6)
    manager = ours.init_continuous_batching(None, small(max_requests_per_batch=3))
    executor = manager.engine._refresh().executor
    with mock.patch.object(executor._sampler, "choose", wraps=executor._sampler.choose) as choose:
        warm_up(executor)
        warmed = choose.call_args.args[0]
        choose.reset_mock()
        names = manager.add_requests(inputs, 4)
        manager.start()
        tokens = [manager.get_result(name, timeout=120).generated_tokens for name in names]
        manager.stop()
    assert max(call.args[0].nbytes for call in choose.call_args_list) == warmed.nbytes
    assert tokens == [alone(stock, prompt, 4) for prompt in inputs]


@pytest.mark.parametrize("step", ["layers", "modules"], indirect=True)
def test_the_warm_up_writes_only_the_slot_and_the_page_of_padding(step):
    executor = make_pair()[0].init_continuous_batching(None, small()).engine._refresh().executor
    ((conv, states, kv),) = executor.storage.stores
    others = [conv[:, 1:], states[:, 1:], kv[:, :, :, PAGE_TOKENS:], *(table[1:] for table in executor._sampler.tables)]
    for tensor in others:
        tensor.fill_(7)
    warm_up(executor)
    assert all((tensor == 7).all() for tensor in others)
