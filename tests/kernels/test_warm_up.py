"""A model's first call compiles its kernels side by side, and exactly those that it goes on to launch."""

import contextlib
from unittest import mock

import pytest
import torch

from qwen_gdn import env
from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.autograd import warm_up as op_warm_up
from qwen_gdn.layers import warm_up
from tests.kernels.calls import variant_of
from tests.modeling.tiny import DEVICE, make_ours, tokens

LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}


@pytest.fixture
def compiled(triton_backend, monkeypatch):
    """The variants that are compiled ahead by the model, and not by an op."""
    from qwen_gdn.kernels.triton import runtime

    variants = set()
    monkeypatch.setenv(env.BACKEND, triton_backend)
    monkeypatch.setenv(env.GRAPHS, "0")
    monkeypatch.setattr(warm_up, "DEVICES", (DEVICE,))
    monkeypatch.setattr(warm_up, "_seen", set())
    monkeypatch.setattr(op_warm_up, "is_first", lambda *call: False)
    monkeypatch.setattr(
        dispatch.load("triton"), "compiling_ahead", lambda: runtime.tracing(lambda *x: variants.add(variant_of(*x)))
    )
    return variants


def launched_by(work):
    """The variants that `work` launches. They are only traced."""
    from qwen_gdn.kernels.triton import runtime

    variants = set()
    with runtime.tracing(lambda *x: variants.add(variant_of(*x))), torch.autograd.set_multithreading_enabled(False):
        work()
    return variants


def names(variants):
    return sorted(kernel.fn.__name__ for kernel, _ in variants)


@pytest.mark.parametrize("setup", ["inference", "training", "autocast", "frozen norms", "fp32 scalars"])
def test_a_dense_model_compiles_ahead_what_it_launches(compiled, setup):
    model, ids = make_ours(**LAYERS).train(setup != "inference"), tokens(2, 9)
    model.to(torch.float32 if setup == "autocast" else torch.bfloat16)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(setup != "frozen norms" or "norm" not in name)
        if setup == "fp32 scalars" and name.endswith(("A_log", "linear_attn.norm.weight")):  # as released
            parameter.data = parameter.data.float()

    def work():
        with torch.autocast(DEVICE, torch.bfloat16, setup == "autocast"), torch.set_grad_enabled(model.training):
            output = model(ids, labels=ids if model.training else None)
        if model.training:
            output.loss.backward()

    launched = launched_by(work)
    assert len(launched) >= 10
    assert (names(launched - compiled), names(compiled - launched)) == ([], [])
    compiled.clear()
    launched_by(work)
    assert not compiled


def test_a_frozen_backbone_compiles_no_backward_kernel(compiled):
    backbone = make_ours(**LAYERS).model.requires_grad_(False).train()
    launched = launched_by(lambda: backbone(tokens(2, 9)))
    assert launched and compiled == launched


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("moe_text", {}),
        ("moe_text", {"shared_expert_intermediate_size": 0}),
        ("next", {}),
        ("next", {"num_experts": 0}),
        ("text", {"num_experts": 0}),
        ("text", {"num_experts": 4}),
    ],
)
def test_a_config_may_lack_the_size_of_either_kind_of_mlp(compiled, kind, changes):
    backbone = make_ours(kind, **LAYERS, **changes).model
    hidden = torch.zeros(1, 9, backbone.config.hidden_size, device=DEVICE)
    warm_up.compile_layers(backbone, hidden, hidden[..., :16], training=True)
    assert {"_gated", "_gated_backward", "_conv"} <= set(names(compiled))


def test_nested_blocks_share_one_pool_of_threads(triton_backend, monkeypatch):
    from qwen_gdn.kernels.triton import runtime

    monkeypatch.setattr(runtime, "ThreadPoolExecutor", pools := mock.MagicMock())
    pools.return_value.__exit__.return_value = False
    for count in (1, 2):
        with contextlib.suppress(KeyError), runtime.compiling_ahead():
            with runtime.compiling_ahead():
                assert runtime.is_tracing()
            assert runtime.is_tracing() and pools.return_value.__exit__.call_count == count - 1
            raise KeyError
        assert pools.call_count == count and not runtime.is_tracing()
