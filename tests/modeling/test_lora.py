"""LoRA inside the projections' matmuls, against PEFT's own forward."""

import copy
import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import qwen_gdn
from qwen_gdn.layers.linear import project
from tests.modeling import tiny
from tests.modeling.tiny import DEVICE, assert_close

peft = pytest.importorskip("peft")
NAMES = ["a", "b", "c"]


def randomise(model):
    torch.manual_seed(2)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, 0.2)
    return model


def make(dtype=torch.float32, bias=False, **options):
    """Three layers with adapters of different ranks and scales, all in fp32."""
    layers = nn.ModuleDict({name: nn.Linear(24, size, bias) for name, size in zip(NAMES, (40, 2, 16), strict=True)})
    options = {"target_modules": NAMES, "r": 8, "rank_pattern": {"b": 3}, "alpha_pattern": {"c": 20}} | options
    model = randomise(peft.get_peft_model(layers.to(DEVICE, dtype), peft.LoraConfig(lora_alpha=4, **options)))
    return torch.randn(2, 9, 24, device=DEVICE, dtype=dtype, requires_grad=True), list(layers.values()), model


def is_fused(outputs):
    return all(type(output.grad_fn).__name__ == "_ProjectionsBackward" for output in outputs)


def results(outputs, x, model, second=False):
    leaves = [leaf for leaf in (x, *model.parameters()) if leaf.requires_grad]
    grads = torch.autograd.grad(sum(output.float().sin().sum() for output in outputs), leaves, create_graph=second)
    return *outputs, *grads, *(torch.autograd.grad(sum(g.square().sum() for g in grads), leaves) if second else ())


@pytest.mark.parametrize("case", ["plain", "constant input", "trained base", "frozen A", "some", "rslora", "dropout"])
def test_outputs_and_two_derivatives_are_pefts(case):
    options = {"some": {"target_modules": NAMES[1:]}, "rslora": {"use_rslora": True}, "dropout": {"lora_dropout": 0.3}}
    x, layers, model = make(**options.get(case, {}))
    x.requires_grad_(case != "constant input")
    if case == "trained base":
        layers[0].base_layer.requires_grad_()
    elif case == "frozen A":
        layers[0].lora_A.requires_grad_(False)
    torch.manual_seed(3)
    outputs = project(x, *layers)
    assert is_fused(outputs)
    torch.manual_seed(3)
    want = results([layer(x) for layer in layers], x, model, second=True)
    for got, exact in zip(results(outputs, x, model, second=True), want, strict=True):
        assert_close(got, exact)


def test_selective_checkpointing_may_keep_the_matmuls():
    x, layers, model = make()
    policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])

    def squares(x):
        return [output.square() for output in project(x, *layers)]

    got = results(checkpoint(squares, x, use_reentrant=False, context_fn=policy), x, model)
    for mine, want in zip(got, results([layer(x).square() for layer in layers], x, model), strict=True):
        assert_close(mine, want)


def test_batched_gradients():
    x, layers, _ = make()
    cotangents = [torch.randn(3, 2, 9, layer.out_features, device=DEVICE) for layer in layers]
    got, want = (
        torch.autograd.grad(outputs, x, cotangents, is_grads_batched=True)[0]
        for outputs in (project(x, *layers), [layer(x) for layer in layers])
    )
    assert_close(got, want)


def test_dropout_is_off_in_evaluation():
    x, layers, model = make(lora_dropout=0.5)
    model.eval()
    for got, layer in zip(project(x, *layers), layers, strict=True):
        assert_close(got, layer(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_under_autocast_it_is_as_accurate_as_peft(dtype):
    x, layers, model = make(dtype)
    with torch.autocast(DEVICE, dtype):
        outputs, stock = project(x, *layers), [layer(x) for layer in layers]
    assert is_fused(outputs)
    got, own = results(outputs, x, model), results(stock, x, model)
    assert [part.dtype for part in got] == [part.dtype for part in own]
    x, _ = x.detach().double().requires_grad_(), model.double()
    want = results([layer(x) for layer in layers], x, model)

    def error(parts):
        return sum((part - exact).norm() / exact.norm() for part, exact in zip(parts, want, strict=True))

    assert error(got) <= 1.2 * error(own)


@pytest.mark.parametrize("case", ["dora", "bias", "adapter bias", "wider", "two", "hook", "inner hook"])
def test_any_other_adapter_is_called_as_a_module(case):
    options = {"dora": {"use_dora": True}, "bias": {"bias": True}, "wider": {"dtype": torch.bfloat16}}
    x, layers, model = make(**(options | {"adapter bias": {"lora_bias": True, "bias": True}}).get(case, {}))
    if case == "two":
        model.add_adapter("second", peft.LoraConfig(target_modules=["a"], init_lora_weights=False))
        model.base_model.set_adapter(["default", "second"])
    elif "hook" in case:
        (layers[1] if case == "hook" else layers[1].lora_A.default).register_forward_hook(lambda _, __, out: 2 * out)
    outputs = project(x, *layers)
    assert not is_fused(outputs)
    assert all(torch.equal(output, layer(x)) for output, layer in zip(outputs, layers, strict=True))


@pytest.mark.parametrize("case", ["merged", "disabled", "other active"])
def test_an_adapter_that_is_not_in_effect_is_left_out(case):
    x, layers, model = make()
    if case == "merged":
        model.merge_adapter()
    elif case == "disabled":
        model.disable_adapter_layers()
    else:
        model.add_adapter("second", peft.LoraConfig(target_modules=["a"], init_lora_weights=False))
        model.base_model.set_adapter("second")
    outputs = project(x, *layers)
    assert is_fused(outputs)
    for output, layer in zip(outputs, layers, strict=True):
        assert_close(output, layer(x))


def test_a_model_fuses_every_adapter_and_gets_stocks_gradients():
    ours, stock = tiny.make_pair()
    config, ids = peft.LoraConfig(r=4, target_modules=qwen_gdn.lora_targets(ours)), tiny.tokens(2, 9)
    ours, stock = (randomise(peft.get_peft_model(model, copy.copy(config))).train() for model in (ours, stock))
    stock(ids, labels=ids).loss.backward()
    with mock.patch.object(peft.tuners.lora.Linear, "_check_forward_args", side_effect=AssertionError("unfused")):
        ours(ids, labels=ids).loss.backward()
    for got, want in zip(ours.parameters(), stock.parameters(), strict=True):
        if want.requires_grad:
            assert_close(got.grad, want.grad)
