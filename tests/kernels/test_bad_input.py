"""A bad argument raises ValueError, by name, before any backend is called."""

import pytest
import torch

from qwen_gdn.kernels import dispatch
from tests.kernels.calls import CALLS
from tests.kernels.cases import DEVICE, dense, varlen

PACKED = varlen(2, 0, 4)


@pytest.fixture(autouse=True)
def no_backend(monkeypatch):
    monkeypatch.setattr(dispatch, "decline", lambda backend, request: None)
    monkeypatch.setattr(dispatch, "load", lambda backend: pytest.fail("a backend was reached"))


def assert_refused(call, changes, message, batch=PACKED):
    inputs = CALLS[call].inputs(batch)
    inputs |= {name: change(inputs[name]) if callable(change) else change for name, change in changes.items()}
    with pytest.raises(ValueError, match=message):
        CALLS[call].function(**inputs)


def zeros(*shape, dtype=torch.float32):
    return lambda _: torch.zeros(shape, dtype=dtype, device=DEVICE)


TENSORS = {
    "rule": ("q", "k", "v", "g", "beta", "initial_state", "cu_seqlens"),
    "recurrent": ("q", "k", "v", "g", "beta", "initial_state", "cu_seqlens"),
    "mixer": ("x", "z", "a", "b", "conv_weight", "A_log", "dt_bias", "norm_weight", "conv_state", "initial_state"),
    "pool": ("mixed_qkv", "a", "b", "A_log", "dt_bias", "state", "state_indices"),
    "tree": ("mixed_qkv", "state", "state_indices", "parent_ids", "num_accepted_tokens", "cu_seqlens"),
    "cumsum": ("g", "cu_seqlens"),
    "group": ("buffer",),
    "norm_add": ("x", "y", "weight", "bias"),
}
FAULTS = {
    "has shape": lambda x: x[None, None, None],
    "has dtype": lambda x: x.to(torch.int16),
    "is a list": lambda x: [0],
}


@pytest.mark.parametrize("call", TENSORS)
@pytest.mark.parametrize("fault", FAULTS)
def test_rank_dtype_and_type_of_every_tensor(call, fault):
    for name in TENSORS[call]:
        assert_refused(call, {name: FAULTS[fault]}, f"^{name} {fault}")


@pytest.mark.parametrize("call", [call for call in TENSORS if len(TENSORS[call]) > 1])
def test_device_of_every_tensor(call):
    for name in TENSORS[call][1:]:
        assert_refused(call, {name: lambda x: x.to("meta")}, f"^{name} is on meta")


@pytest.mark.parametrize(
    ("call", "changes", "message"),
    [
        ("rule", {"k": lambda k: k[..., :64]}, r"k has shape \[1, 6, 1, 64\].*here \[1, 6, 1, 128\]"),
        ("rule", {"v": lambda v: v[:, :5]}, "v has shape"),
        ("rule", {"q": zeros(1, 6, 3, 8), "k": zeros(1, 6, 3, 8), "v": zeros(1, 6, 4, 8)}, "v has 4 heads.*the 3"),
        ("rule", {"q": lambda q: q[:, :, :0], "k": lambda k: k[:, :, :0]}, "q has 0 heads"),
        ("rule", {"g": lambda g: g[..., :1]}, "g has shape"),
        ("rule", {"initial_state": lambda state: state[:1]}, r"initial_state.*N sequences, here \[3,"),
        ("rule", {"v": lambda v: v[..., :64], "initial_state": zeros(3, 2, 64, 128)}, r"\[N, Hv, K, V\]"),
        (
            "rule",
            {"v": lambda v: v[..., :64], "initial_state": zeros(3, 2, 128, 64), "state_v_first": True},
            r"\[N, Hv, V, K\]",
        ),
        ("rule", {"scale": torch.tensor(1.0)}, "scale is a Tensor"),
        ("rule", {"head_first": True}, "does not support head_first"),
        ("rule", {"cp_context": object()}, "does not support cp_context"),
        ("rule", {"return_intermediate_states": True}, "does not support return_intermediate_states"),
        ("recurrent", {"gk": torch.zeros(1)}, "does not support gk"),
        ("recurrent", {"gv": torch.zeros(1)}, "does not support gv"),
        ("rule", {"use_gate_in_kernel": True}, "needs A_log"),
        ("rule", {"use_gate_in_kernel": True, "A_log": torch.zeros(3)}, "A_log has shape"),
        ("rule", {"A_log": torch.zeros(2)}, "only with use_gate_in_kernel"),
        ("rule", {"allow_neg_eigval": True}, "only with use_beta_sigmoid_in_kernel"),
        ("rule", {"cu_seqlens": None, "cu_seqlens_cpu": torch.tensor([0, 6])}, "without cu_seqlens"),
        ("rule", {"cu_seqlens_cpu": torch.tensor([0, 6])}, "cu_seqlens_cpu has shape"),
        ("rule", {"cu_seqlens": lambda bounds: bounds[:1]}, "cu_seqlens has shape"),
        ("mixer", {"x": lambda x: x[..., 1:]}, "x has 511 channels.*pass key_dim"),
        ("mixer", {"x": lambda x: x[..., :256]}, "x has 256 channels"),
        ("mixer", {"key_dim": 32}, "z has 2 heads.*the 4 key heads"),
        ("mixer", {"key_dim": 0}, "key_dim is 0"),
        ("mixer", {"z": torch.Tensor.float}, "z has dtype"),
        ("mixer", {"conv_weight": lambda weight: weight[:, :0]}, "conv_weight has shape"),
        ("mixer", {"conv_weight": lambda weight: weight[1:]}, "conv_weight has shape"),
        ("mixer", {"conv_weight": lambda weight: weight[:, :3]}, r"conv_state has shape.*here \[3, 512, 3\]"),
        ("mixer", {"conv_state": lambda state: state[..., 1:]}, "conv_state has shape"),
        ("mixer", {"conv_state": lambda state: state[:1]}, "conv_state.*N sequences"),
        ("mixer", {"initial_state": lambda state: state[:2]}, "initial_state.*N sequences"),
        ("mixer", {"gate": "relu"}, "gate is 'relu'.*silu, sigmoid"),
        ("mixer", {"beta_scale": 2.5}, "beta_scale is 2.5"),
        ("mixer", {"eps": -1.0}, "eps is -1.0"),
        ("pool", {"state": lambda state: state.mT}, "state has strides"),
        ("pool", {"state": lambda state: state[:1].expand_as(state)}, "state has strides"),
        ("pool", {"mixed_qkv": lambda rows: rows[:, 1:]}, "mixed_qkv has 511 columns"),
        ("pool", {"mixed_qkv": zeros(6, 1024)}, "state has 2 heads.*the 3 key heads"),
        ("pool", {"output": torch.zeros(6, 2, 128, device=DEVICE)}, "output has dtype"),
        ("pool", {"output": torch.zeros(6, 128, 2, device=DEVICE).bfloat16().mT}, "output has strides"),
        ("tree", {"state_indices": lambda slots: slots[:, :0]}, "W above 0"),
        ("tree", {"parent_ids": lambda parents: parents[:, :1]}, "parent_ids has shape"),
        ("tree", {"cu_seqlens": lambda bounds: bounds[1:]}, "cu_seqlens has shape"),
        ("cumsum", {"chunk_size": 0}, "chunk_size is 0"),
        ("group", {"Hg": 3}, "buffer has 4 heads.*Hg, here 3"),
        ("group", {"Hg": 2.0}, "Hg is 2.0"),
        ("norm", {"x": lambda x: x[0, 0, 0]}, "x has shape"),
        ("norm", {"x": lambda x: x[..., :0]}, "must not be empty"),
        ("norm", {"norm_type": "batch"}, "norm_type is 'batch'"),
        ("norm", {"norm_type": "layer"}, "weight is given without bias"),
        ("norm_add", {"weight": None}, "bias is given without weight"),
        ("norm_add", {"y": zeros()}, "y has shape"),
        ("norm_add", {"y": zeros(255)}, "y has shape"),
        ("norm_add", {"y": zeros(6, 256)}, "y has shape"),
        ("norm_add", {"y": zeros(1, 3, 256)}, "y has shape"),
        ("norm_add", {"y": zeros(1, 4, 1, 256)}, "F dividing S"),
        ("norm_add", {"y": zeros(1, 3, 2, 256)}, "y has shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_arguments_that_do_not_fit(call, changes, message):
    assert_refused(call, changes, message)


@pytest.mark.parametrize(
    ("call", "name"),
    [*((call, "cu_seqlens") for call in ("rule", "recurrent", "mixer", "cumsum")), ("rule", "cu_seqlens_cpu")],
)
@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ([-1, 2, 2, 6], "runs from -1"),
        ([0, 2, 2, 7], "runs from 0 to 7"),
        ([0, 4, 2, 6], "falls from 4 to 2 at index 2"),
    ],
)
def test_malformed_boundaries_on_the_host(call, name, bounds, message):
    assert_refused(call, {name: torch.tensor(bounds)}, f"^{name} {message}")


@pytest.mark.parametrize("call", ["rule", "mixer", "cumsum"])
def test_packed_batch_of_several_rows(call):
    assert_refused(call, {"cu_seqlens": torch.tensor([0, 3, 6])}, "B is 2", dense(2, 3))


@pytest.mark.parametrize("call", CALLS)
def test_unknown_backend(call):
    assert_refused(call, {"backend": "cuda"}, "backend is 'cuda'.*triton")


def test_unknown_keyword():
    with pytest.raises(TypeError, match="use_qk_l2norm'"):
        CALLS["rule"].function(**CALLS["rule"].inputs(PACKED), use_qk_l2norm=True)
