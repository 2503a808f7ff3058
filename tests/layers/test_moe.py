"""The routed experts' fused steps, against Transformers' loop over the experts."""

from unittest import mock

import pytest
import torch
from transformers.integrations import moe

from qwen_gdn.kernels import experts as steps
from tests.modeling import tiny
from tests.modeling.tiny import DEVICE, assert_close


def make(kind):
    ours, stock = tiny.make_pair(kind)
    stock.set_experts_implementation("eager")
    shares, chosen = torch.rand(11, 3, device=DEVICE).topk(2)  # the last expert gets no token
    inputs = torch.randn(11, 64, device=DEVICE, requires_grad=True), chosen, shares.requires_grad_()
    return ours, ours.model.layers[0].mlp.experts, stock.model.layers[0].mlp.experts, inputs


def results(experts, inputs):
    output = experts(*inputs)
    return output, *torch.autograd.grad(output.sin().sum(), [inputs[0], inputs[2], *experts.parameters()])


@pytest.fixture
def sorts():
    with mock.patch.object(steps, "sort_routes", wraps=steps.sort_routes) as spy:
        yield spy


@pytest.mark.parametrize("kind", ["moe_text", "next"])
def test_by_default_they_are_fused_and_match_stock(kind, sorts):
    _, ours, stock, inputs = make(kind)
    for got, want in zip(results(ours, inputs), results(stock, inputs), strict=True):
        assert_close(got, want)
    assert sorts.call_count == 1


@pytest.mark.parametrize("change", ["eager", "batched_mm", "hook", "sharded"])
def test_any_other_case_is_left_to_transformers(change, sorts):
    model, ours, stock, inputs = make("moe_text")
    if change == "hook":
        for experts in (ours, stock):
            experts.act_fn.register_forward_hook(lambda _, __, output: 2 * output)
    elif change == "sharded":
        model.config.num_experts *= 2
    else:
        model.set_experts_implementation(change)
    assert_close(ours(*inputs), stock(*inputs))
    assert not sorts.called


@pytest.mark.parametrize("replaced", ["gate", "forward", "grouped_mm"])
def test_a_replaced_part_of_the_stock_experts_runs(replaced, monkeypatch):
    model, ours, stock, inputs = make("moe_text")
    model.set_experts_implementation("grouped_mm")
    want = 2 * stock(*inputs)
    if replaced == "gate":
        ours._apply_gate = lambda rows: 2 * moe._default_apply_gate(ours, rows)
    elif replaced == "forward":
        monkeypatch.setattr(type(stock), "forward", lambda *_: want)
    else:
        monkeypatch.setitem(moe.ALL_EXPERTS_FUNCTIONS._global_mapping, "grouped_mm", lambda *_: want)
    assert_close(ours(*inputs), want)
