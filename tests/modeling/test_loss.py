"""The fused loss in the classes with a head, and the logits that a training step may still read."""

import copy
import inspect
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from accelerate import cpu_offload
from accelerate.utils import convert_to_fp32

import qwen_gdn
from tests.modeling import tiny
from tests.modeling.tiny import DEVICE, assert_close, assert_close_gradients, gradients, make_pair, tokens


@pytest.fixture
def fused(monkeypatch):
    """Has an entry for each call of the fused loss."""
    calls, loss = [], qwen_gdn.kernels.fused_linear_cross_entropy
    monkeypatch.setattr(
        qwen_gdn.kernels, "fused_linear_cross_entropy", lambda *args, **kwargs: calls.append(1) or loss(*args, **kwargs)
    )
    return calls


def training_pair(kind="text", tied=False):
    return [model.train() for model in make_pair(kind, tied)]


def assert_same_step(ours, stock, *args, **batch):
    got, want = ours(*args, **batch), stock(*args, **batch)
    assert type(got) is type(want) and list(got) == [name for name in want if name not in ("cache", "past_key_values")]
    assert_close(got.loss, want.loss)
    assert_close_gradients(gradients(ours, got.loss), gradients(stock, want.loss))
    assert_close(got.logits, want.logits)


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_every_family_with_a_tied_head(kind, fused):
    ours, stock = training_pair(kind, tied=True)
    batch = tiny.image_prompt() if "multimodal" in kind else {"input_ids": tokens(2, 9)}
    batch["labels"] = batch["input_ids"].masked_fill(batch["input_ids"] % 3 == 0, -100)
    routed = {} if kind in ("text", "multimodal") else {"output_router_logits": True}
    assert_same_step(ours, stock, **batch, **routed)
    assert len(fused) == 1
    assert inspect.signature(ours.forward) == inspect.signature(stock.forward)


def test_the_options_of_the_stock_loss(fused):
    ours, stock = training_pair()
    ids, targets = tokens(2, 9), tokens(2, 9)
    assert_same_step(ours, stock, ids, labels=ids, shift_labels=targets, num_items_in_batch=torch.tensor(50))
    assert_same_step(ours, stock, ids, labels=ids[:, -4:], logits_to_keep=4, ignore_index=int(ids[0, -1]))
    assert_same_step(ours, stock, ids, None, None, None, None, ids, num_items_in_batch=7)
    loss, logits = ours(ids, labels=ids, return_dict=False)
    assert_close(loss, F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()))
    assert len(fused) == 4
    with pytest.raises(ValueError, match="one label for each"):
        ours(ids, labels=ids[:, 1:])


def test_the_label_that_follows_a_pad_has_no_gradient():
    (ours, stock), ids = training_pair(tied=True), tokens(1, 9)
    mask = (torch.arange(9, device=DEVICE) >= 3)[None]
    got = ours(ids, attention_mask=mask, labels=ids.masked_fill(~mask, -100), num_items_in_batch=1).loss
    want = stock(ids[:, 3:], labels=ids[:, 3:], num_items_in_batch=1).loss
    assert_close(got, want + math.log(tiny.VOCABULARY))
    assert_close_gradients(gradients(ours, got), gradients(stock, want))


def test_logits_are_not_computed_unless_they_are_read():
    ours, ids = tiny.make_ours().bfloat16().train(), tokens(2, 9)
    output = convert_to_fp32(ours(ids, labels=ids))
    logits = output.logits.clone()
    output.loss.backward()
    assert (logits.shape, logits.dtype, logits.requires_grad) == ((2, 9, tiny.VOCABULARY), torch.float32, True)
    assert logits._compute is not None and output.logits._compute is not None
    assert torch.equal(logits, ours(ids).logits.float())


def test_detached_logits_stay_lazy_and_share_their_values():
    ours, ids = tiny.make_ours().train(), tokens(2, 9)
    with torch.no_grad():
        logits, want = ours(ids, labels=ids).logits, ours(ids).logits
    detached = logits.detach()
    copied = detached.clone()
    assert logits._compute is not None
    logits.mul_(2)
    assert torch.equal(detached.clone(), 2 * want) and torch.equal(copied, want)
    detached.mul_(2)
    assert torch.equal(logits, 4 * want)


def test_logits_read_after_the_step_are_those_of_the_forward():
    ours, ids = tiny.make_ours().train(), tokens(2, 9)
    want, output = ours(ids).logits, ours(ids, labels=ids)
    output.loss.backward()
    torch.optim.SGD(ours.parameters(), 1.0).step()
    assert torch.equal(output.logits, want)

    ours.lm_head.requires_grad_(False)
    output = ours(ids, labels=ids)
    ours.lm_head.weight.mul_(2)
    with pytest.raises(RuntimeError, match="lm_head was changed"):
        output.logits.sum()


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().mean()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return 2 * grad * x / x.numel()


def in_place(logits):
    logits /= 2
    logits[:, :, 0] = 0
    return logits.logsumexp(-1).mean()


@pytest.mark.parametrize("extra", [Squared.apply, in_place, lambda x: x[..., :-1, :].contiguous().view(-1).std()])
def test_a_loss_of_the_callers_own_gets_its_gradients(extra):
    ids, results = tokens(2, 9), []
    for model in training_pair():
        output = model(ids, labels=ids)
        results.append(gradients(model, output.loss + extra(output.logits)))
    assert_close_gradients(*results)


@pytest.mark.full
def test_lazy_logits_enter_a_compiled_loss():
    ours, ids = tiny.make_ours().train(), tokens(2, 9)
    loss = torch.compile(lambda logits: logits.float().logsumexp(-1).mean(), fullgraph=True, backend="aot_eager")
    want = gradients(ours, ours(ids).logits.logsumexp(-1).mean())
    assert_close_gradients(gradients(ours, loss(ours(ids, labels=ids).logits)), want)


def test_lazy_logits_leave_torch_as_any_tensor_does():
    ours, ids = tiny.make_ours().train(), tokens(1, 3)
    with torch.no_grad():
        want = ours(ids).logits
        reads = [lambda x: x.cpu().numpy(), torch.Tensor.cpu, lambda x: x.tolist(), copy.deepcopy, lambda x: x.data]
        reads += [lambda x: torch.from_dlpack(x)]
        for read in [*reads, lambda x: pickle.loads(pickle.dumps(x)), lambda x: torch.cat([x])]:
            assert torch.equal(torch.as_tensor(read(ours(ids, labels=ids).logits), device=DEVICE), want)
        assert repr(ours(ids, labels=ids).logits) == repr(want)


def test_lazy_logits_change_in_place_as_any_tensor_does():
    ours, ids = tiny.make_ours().train(), tokens(1, 3)
    changes = [lambda x: x.squeeze_(0), lambda x: x.transpose_(1, 2), lambda x: setattr(x, "data", 2 * x.data)]
    with torch.no_grad():
        for change in changes:
            got, want = ours(ids, labels=ids).logits, ours(ids).logits
            change(got)
            change(want)
            assert got.shape == want.shape and torch.equal(got, want)


def test_a_watcher_of_the_logits_gradient_is_told_of_the_switch():
    ours, ids = tiny.make_ours().train(), tokens(1, 3)
    for watch in (lambda x: x.retain_grad(), lambda x: x.register_hook(torch.clone)):
        with pytest.warns(UserWarning, match="set_return_logits"):
            watch(ours(ids, labels=ids).logits)


def by_functorch(model, ids):
    def loss(weights):
        return torch.func.functional_call(model, weights, (ids,), {"labels": ids}).loss

    return torch.func.grad(loss)(dict(model.named_parameters()))


def of_second_order(model, ids):
    (first,) = torch.autograd.grad(model(ids, labels=ids).loss, model.lm_head.weight, create_graph=True)
    return gradients(model, first.square().sum())


@pytest.mark.parametrize("differentiate", [by_functorch, of_second_order])
def test_the_reference_backend_takes_transforms_and_second_derivatives(differentiate):
    pair, ids = training_pair(tied=True), tokens(1, 5).cpu()
    for model in pair:
        model.cpu().set_attn_implementation("eager")
    assert_close_gradients(*(differentiate(model, ids) for model in pair))


def test_the_switch(fused):
    ours, ids = tiny.make_ours(), tokens(1, 5)
    want = ours(ids, labels=ids)
    assert type(want.logits) is torch.Tensor and not fused
    got = ours(ids, labels=ids, return_logits=False)
    assert_close(got.loss, want.loss)
    ours.train().set_return_logits(False)
    assert got.logits is None and ours(ids, labels=ids).logits is None and len(fused) == 2
    assert type(ours(ids).logits) is type(ours.eval()(ids, labels=ids).logits) is torch.Tensor
    ours.train().set_return_logits(True)
    assert type(ours(ids, labels=ids).logits) is torch.Tensor and len(fused) == 2
    with pytest.raises(ValueError, match="return_logits is 'no'"):
        ours.set_return_logits("no")


def adapt(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    peft.inject_adapter_in_model(peft.LoraConfig(r=4, target_modules=["lm_head"], init_lora_weights=False), model)


@pytest.mark.parametrize(
    "change",
    [
        adapt,
        lambda model: model.lm_head.register_forward_hook(lambda _, args, logits: logits.tanh()),
        lambda model: setattr(model.lm_head, "forward", lambda x: 2 * F.linear(x, model.lm_head.weight)),
        lambda model: setattr(model.lm_head, "bias", torch.nn.Parameter(torch.linspace(0, 1, 128, device=DEVICE))),
        lambda model: setattr(model, "loss_function", lambda logits, **_: logits.square().mean()),
    ],
    ids=["LoRA", "hook", "forward", "bias", "loss_function"],
)
def test_a_changed_head_or_loss_takes_effect(change, fused):
    pair, ids = training_pair(), tokens(2, 9)
    for model in pair:
        change(model)
    assert_same_step(*pair, ids, labels=ids)
    assert not fused


def test_an_offloaded_head_stays_fused(fused):
    stock, ids = tiny.make_stock().train(), tokens(2, 9)
    ours = qwen_gdn.patch(cpu_offload(tiny.make_stock().cpu(), execution_device=torch.device(DEVICE))).train()
    got, want = ours(ids, labels=ids), stock(ids, labels=ids)
    assert_close(got.loss, want.loss)
    assert_close(got.logits, want.logits)
    assert_close(ours(ids).logits, want.logits)
    assert len(fused) == 1 and ours.lm_head.weight.is_meta


def test_patch_keeps_the_forwards_that_a_trainer_gave_the_model_and_its_mlp():
    model, calls = tiny.make_stock(), []
    for module in (model, model.model.layers[0].mlp):
        module.forward = lambda *args, inner=module.forward: calls.append(1) or inner(*args)
    qwen_gdn.patch(model)(tokens(1, 3))
    assert len(calls) == 2
