"""Projections that share a backward pass, against the same layers called one by one."""

from unittest import mock

import pytest
import torch
from torch import nn

from qwen_gdn.layers import linear
from qwen_gdn.layers.linear import project
from tests.modeling import tiny
from tests.modeling.tiny import DEVICE, assert_close


def make():
    layers = [nn.Linear(6, size, bias=False, device=DEVICE) for size in (5, 1, 3)]
    return torch.randn(2, 4, 6, device=DEVICE, requires_grad=True), layers


def is_shared(outputs):
    return len({output.grad_fn for output in outputs}) == 1


@pytest.mark.parametrize("frozen", [(), (1,), (0, 1, 2)], ids=str)
@pytest.mark.parametrize("autocast_backward", [False, True])
def test_first_and_second_derivatives(frozen, autocast_backward):
    x, layers = make()
    for index in frozen:
        layers[index].requires_grad_(False)
    leaves = [x, *(layer.weight for layer in layers if layer.weight.requires_grad)]

    def derivatives(outputs, autocast):
        loss = sum(output.sin().sum() for output in outputs)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            first = torch.autograd.grad(loss, leaves, create_graph=True)
        return *first, *torch.autograd.grad(sum(grad.square().sum() for grad in first), leaves)

    outputs = project(x, *layers)
    assert is_shared(outputs)
    assert (outputs[0].grad_fn.saved_tensors[0] is None) == (len(frozen) == 3)
    want = derivatives([layer(x) for layer in layers], False)
    for got, exact in zip(derivatives(outputs, autocast_backward), want, strict=True):
        assert_close(got, exact)


@pytest.mark.parametrize("change", ["hook", "bias", "wrapper", "autocast"])
def test_anything_but_plain_products_is_called_as_modules(change):
    x, layers = make()
    if change == "hook":
        layers[1].register_forward_hook(lambda _, __, output: 2 * output)
    elif change == "bias":
        layers[1] = nn.Linear(6, 1, device=DEVICE)
    elif change == "wrapper":
        layers[1] = nn.Sequential(layers[1], nn.Tanh())
    with torch.autocast(DEVICE, torch.bfloat16, enabled=change == "autocast"):
        outputs = project(x, *layers)
        assert all(torch.equal(output, layer(x)) for output, layer in zip(outputs, layers, strict=True))
    assert not is_shared(outputs)


def test_a_models_layers_share_their_projections_backward():
    ids = tiny.tokens(1, 5)
    with mock.patch.object(linear._Projections, "apply", wraps=linear._Projections.apply) as shared:
        tiny.make_ours().train()(ids, labels=ids)
    assert [len(call.args[1]) for call in shared.call_args_list] == [4, 2, 3, 2, 4, 2]  # each mixer, then its MLP
