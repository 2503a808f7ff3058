"""Code that another library has put in the place of a stock class runs as written, or the model is refused by name."""

import copy
import functools
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers.models.qwen3_5 import modeling_qwen3_5 as dense
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as moe

import qwen_gdn
from qwen_gdn.modeling import foreign_modules
from tests.modeling import tiny
from tests.modeling.tiny import DEVICE, assert_close, make_pair, make_stock, tokens

MAY_BE_THEIRS = [
    ("text", dense, "Qwen3_5MLP"),
    ("text", dense, "Qwen3_5RMSNorm"),
    ("text", dense, "Qwen3_5DecoderLayer"),
    ("moe_text", moe, "Qwen3_5MoeExperts"),
]
MUST_BE_OURS = ["Qwen3_5Attention", "Qwen3_5GatedDeltaNet", "Qwen3_5TextModel"]


def shifted(forward):
    """Imitates a library's forward, closely enough to pass for the stock one by its name."""

    @functools.wraps(forward)
    def theirs(*args, **kwargs):
        output = forward(*args, **kwargs)
        return output + 0.1 if isinstance(output, torch.Tensor) else output

    return theirs


def replace(monkeypatch, module, name, how):
    stock = getattr(module, name)
    if how == "forward":
        monkeypatch.setattr(stock, "forward", shifted(stock.forward))
        return
    theirs = type(f"Their{name}", (stock,), {"forward": shifted(stock.forward)})
    for package in (sys.modules[module.__package__], transformers):
        getattr(package, name, None)  # a lazy module keeps what it first finds, which would outlive the test
    monkeypatch.setattr(module, name, theirs if how == "subclass" else lambda *args, **kwargs: theirs(*args, **kwargs))


def assert_acts_as(ours, stock):
    """On a packed batch, which the stock model can take only in parts, and through the cache."""
    ids = tokens(1, 10)
    got = ours(ids, position_ids=torch.arange(10, device=DEVICE)[None] % 5).logits
    assert_close(got, torch.cat([stock(half).logits for half in ids.split(5, dim=1)], dim=1))
    assert torch.equal(tiny.greedy(ours, ids, 3), tiny.greedy(stock, ids, 3))


@pytest.mark.parametrize(
    ("kind", "module", "name", "how"),
    [(*case, how) for case in MAY_BE_THEIRS for how in ("subclass", "forward")] + [(*MAY_BE_THEIRS[0], "function")],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_class_that_was_changed_before_the_load_runs(kind, module, name, how, monkeypatch):
    replace(monkeypatch, module, name, how)
    ours, stock = make_pair(kind)
    assert_acts_as(ours, stock)
    (sentence,) = foreign_modules(ours)
    assert name in sentence and "runs as written" in sentence
    assert foreign_modules(qwen_gdn.patch(stock)) == [sentence]


@pytest.mark.parametrize(("kind", "module", "name"), MAY_BE_THEIRS, ids=[name for *_, name in MAY_BE_THEIRS])
def test_a_forward_that_is_replaced_after_the_load_runs_until_it_is_put_back(kind, module, name, monkeypatch):
    (ours, stock), ids = make_pair(kind), tokens(1, 6)
    before = ours(ids).logits
    with monkeypatch.context() as changes:
        replace(changes, module, name, "forward")
        assert_close(ours(ids).logits, stock(ids).logits)
        assert tiny.error(ours(ids).logits, before) > 10 * tiny.TOLERANCE
    assert torch.equal(ours(ids).logits, before) and foreign_modules(ours) == []


def test_a_replaced_helper_method_runs(monkeypatch):
    (ours, stock), ids = make_pair(), tokens(1, 6)
    monkeypatch.setattr(dense.Qwen3_5RMSNorm, "_norm", lambda self, x: x.tanh())
    assert_close(ours(ids).logits, stock(ids).logits)


@pytest.mark.parametrize("how", ["subclass", "forward"])
@pytest.mark.parametrize("name", MUST_BE_OURS)
def test_a_changed_class_that_we_cannot_do_without_is_refused(name, how, monkeypatch):
    earlier = tiny.make_ours()
    replace(monkeypatch, dense, name, how)
    stock = make_stock()
    for attempt in (tiny.make_ours, lambda: qwen_gdn.patch(stock)):
        with pytest.raises(ValueError, match=name):
            attempt()
    assert not any(type(module).__module__.startswith("qwen_gdn") for module in stock.modules())
    if how == "forward":
        with pytest.raises(ValueError, match=rf"{name}\.forward was replaced by .*test_foreign\.theirs"):
            earlier(tokens(1, 4))
        assert foreign_modules(earlier)[0].endswith("so calls are refused.")


def test_an_unrelated_class_in_the_place_of_attention_is_refused(monkeypatch):
    monkeypatch.setattr(dense, "Qwen3_5Attention", type("Sparse", (nn.Identity,), {}))
    with pytest.raises(ValueError, match="Cannot patch a Sparse"):
        tiny.make_ours()


def test_a_replaced_model_class_is_refused_and_can_be_patched(monkeypatch):
    replace(monkeypatch, dense, "Qwen3_5ForCausalLM", "subclass")
    with pytest.raises(ValueError, match=r"Qwen3_5ForCausalLM was replaced by .*TheirQwen3_5ForCausalLM.*patch"):
        tiny.make_ours()
    theirs = dense.Qwen3_5ForCausalLM(tiny.make_config()).to(DEVICE).eval()
    assert_acts_as(qwen_gdn.patch(copy.deepcopy(theirs)), theirs)


def test_a_replaced_forward_of_the_head_computes_the_loss(monkeypatch):
    ours, ids = tiny.make_ours().train(), tokens(1, 6)
    monkeypatch.setattr(dense.Qwen3_5ForCausalLM, "forward", lambda self, ids, labels: self.model(ids)[0].sum())
    assert torch.equal(ours.forward(ids, labels=ids), ours.model(ids)[0].sum())
    assert "Qwen3_5ForCausalLM.forward was replaced" in foreign_modules(ours)[0]


def test_patch_leaves_a_forward_on_an_instance_or_refuses():
    stock, patched = make_stock(), make_stock()
    for model in (stock, patched):
        for module in (model.model.norm, model.model.layers[0].mlp, model.model.layers[1]):
            module.forward = shifted(module.forward)
    assert_acts_as(qwen_gdn.patch(patched), stock)
    assert len(foreign_modules(patched)) == 3
    layer = stock.model.layers[0].linear_attn
    layer.forward = shifted(layer.forward)
    with pytest.raises(ValueError, match="Qwen3_5GatedDeltaNet whose forward was replaced"):
        qwen_gdn.patch(stock)


def test_wrappers_that_pass_their_arguments_on_stay_exact():
    ours, stock = make_pair()
    for model in (ours, stock):
        first, second, _ = model.model.layers
        first.linear_attn.forward = shifted(first.linear_attn.forward)
        second.self_attn = checkpoint_wrapper(second.self_attn)
        model.model.layers[2] = checkpoint_wrapper(model.model.layers[2])
    assert_acts_as(ours, stock)
    assert not ours.model.layers[0].linear_attn._forward_hooks


def test_code_that_would_lose_the_cache_and_the_boundaries_is_refused():
    ours, ids = tiny.make_ours(), tokens(1, 6)
    layer = ours.model.layers[0]
    layer.linear_attn.forward = types.MethodType(shifted(dense.Qwen3_5GatedDeltaNet.forward), layer.linear_attn)
    with pytest.raises(ValueError, match=r"forward of Qwen3_5GatedDeltaNet was replaced.*does not call"):
        ours(ids)
    del layer.linear_attn.forward
    layer.forward = lambda hidden, **kwargs: hidden + layer.linear_attn(layer.input_layernorm(hidden))
    with pytest.raises(ValueError, match=r"forward of Qwen3_5DecoderLayer was replaced.*keyword arguments"):
        ours(ids)


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_an_untouched_model_has_no_foreign_modules(kind):
    assert [foreign_modules(model) for model in make_pair(kind)] == [[], []]


BEFORE_OUR_IMPORT = """
import gc, sys, torch
from torch import nn
from transformers.models.qwen3_5 import modeling_qwen3_5 as dense
from tests.modeling import tiny

class TheirNorm(nn.Module):  # as Liger's: no subclass, and no `eps`
    def __init__(self, size, eps):
        super().__init__()
        self.weight, self.variance_epsilon = nn.Parameter(torch.zeros(size)), eps

    def forward(self, x):
        return nn.functional.layer_norm(x, x.shape[-1:], 1 + self.weight, eps=self.variance_epsilon)

class TheirMLP(nn.Linear):
    pass

def their_forward(self, *args, **kwargs):
    output = stock_forward(self, *args, **kwargs)
    output.loss = 2 * output.loss
    return output

stock_norm, stock_forward = dense.Qwen3_5RMSNorm, dense.Qwen3_5ForCausalLM.forward
dense.Qwen3_5RMSNorm, dense.Qwen3_5ForCausalLM.forward = TheirNorm, their_forward
dense.Qwen3_5MLP = lambda config, size: TheirMLP(config.hidden_size, config.hidden_size)  # as Axolotl's
gc.collect()
assert "qwen_gdn.modeling" not in sys.modules
(ours, stock), ids = tiny.make_pair(), tiny.tokens(1, 6)
tiny.assert_close(ours.train()(ids, labels=ids).loss, stock(ids, labels=ids).loss)
print(*sys.modules["qwen_gdn.modeling"].foreign_modules(ours))

dense.Qwen3_5RMSNorm, dense.Qwen3_5ForCausalLM.forward = stock_norm, stock_forward
ours, stock = tiny.make_pair()
output = ours.train()(ids, labels=ids, return_logits=False)
tiny.assert_close(output.loss, stock(ids, labels=ids).loss)
assert output.logits is None and type(ours.model.norm).__module__.startswith("qwen_gdn")
"""


def test_changes_that_were_made_before_our_import_run_and_can_be_undone():
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-c", BEFORE_OUR_IMPORT], cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert all(name in result.stdout for name in ("TheirNorm", "TheirMLP", "their_forward"))
