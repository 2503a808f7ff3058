"""The direct entry points of the SM70 backend."""

import pytest
import torch

from qwen_gdn import env
from qwen_gdn.kernels import gdn_decode_pool, gdn_decode_tree, sm70
from qwen_gdn.kernels.sm70 import recurrent
from tests.kernels.calls import CALLS
from tests.kernels.cases import BASIC, DEVICE, FP16, FP32, dense, rule_inputs, varlen
from tests.kernels.harness import RULE, TOLERANCE, assert_close, assert_same, expect

DENSE, VARLEN = sm70.chunk_gated_delta_rule_fwd_sm70, sm70.chunk_gated_delta_rule_fwd_sm70_vlk_varlen
POOL, TREE = sm70.gdn_decode_mixed_qkv_global_state_sm70, sm70.gdn_decode_mixed_qkv_ddtree_state_sm70


def arguments(function, shape=FP16):
    if function is DENSE:
        return {name: x for name, x in rule_inputs(shape, dense(2, 5)).items() if name != "cu_seqlens"}
    if function is VARLEN:
        return rule_inputs(shape, varlen(3, 0, 4))
    inputs = CALLS["pool" if function is POOL else "tree"].inputs(varlen(2, 1))
    return inputs | {"output": inputs["a"].new_zeros(3, 2, 128)}


def assert_rule(got, want, dtype):
    assert (got[0].dtype, got[1].dtype) == (dtype, torch.float32)
    assert_close({"o": got[0]}, {"o": want["o"]}, TOLERANCE["ordinary"][dtype])
    assert_close({"state": got[1]}, {"state": want["state"]}, TOLERANCE["ordinary"][torch.float32])


@pytest.mark.parametrize("shape", BASIC, ids=str)
def test_dense(sm70_backend, shape):
    inputs = arguments(DENSE, shape)
    inputs["initial_state"] = inputs["initial_state"].to(shape.dtype)
    assert_rule(DENSE(**inputs), expect(RULE, inputs), shape.dtype)


def test_dense_without_states(sm70_backend):
    inputs = arguments(DENSE) | {"initial_state": None, "scale": 0.5}
    o, state = DENSE(**inputs, output_final_state=False)
    assert state is None
    assert_close({"o": o}, {"o": expect(RULE, inputs)["o"]}, TOLERANCE["ordinary"][torch.float16])


def test_gate_is_exp_with_a_factor_of_zero(sm70_backend):
    inputs = arguments(DENSE, FP32)
    inputs["g"][:, 2] = -torch.inf
    assert_rule(DENSE(**inputs | {"g": inputs["g"].exp()}, gate_is_exp=True), expect(RULE, inputs), torch.float32)


@pytest.mark.parametrize("gate_is_exp", [False, True])
def test_varlen_states_have_the_value_axis_first(sm70_backend, gate_is_exp):
    inputs = arguments(VARLEN)
    want, output = expect(RULE, inputs), torch.empty_like(inputs["v"])
    inputs |= {
        "initial_state": inputs["initial_state"].mT.contiguous(),
        "g": inputs["g"].exp() if gate_is_exp else inputs["g"],
    }
    o, state = VARLEN(**inputs, gate_is_exp=gate_is_exp, output=output)
    assert o is output
    assert state.is_contiguous()
    assert_rule((o, state.mT), want, torch.float16)


@pytest.mark.parametrize(
    ("bounds", "message"), [([1, 3, 3, 7], "from 1"), ([0, 3, 3, 9], "to 9"), ([0, 4, 3, 7], "falls")]
)
def test_varlen_validates_unless_told_not_to(sm70_backend, bounds, message):
    inputs = arguments(VARLEN) | {"cu_seqlens": torch.tensor(bounds, dtype=torch.int32, device=DEVICE)}
    with pytest.raises(ValueError, match=f"cu_seqlens.*{message}"):
        VARLEN(**inputs)
    assert VARLEN(**inputs, validate_cu_seqlens=False)[1].isfinite().all()


@pytest.mark.parametrize(
    ("function", "public"), [(POOL, gdn_decode_pool), (TREE, gdn_decode_tree)], ids=["pool", "tree"]
)
def test_decoders_equal_the_public_ops_on_spaced_rows_and_slots(sm70_backend, function, public):
    inputs, others = arguments(function), arguments(function)
    for name in ("mixed_qkv", "state"):
        inputs[name] = torch.stack([inputs[name], inputs[name]], 1)[:, 1]
    options = {"scale": 0.25, "use_qk_l2norm_in_kernel": False}
    assert function(**inputs, **options) is inputs["output"]
    assert public(**others, **options, backend=sm70_backend).any()
    assert_same(inputs, others)


@pytest.mark.parametrize("function", [DENSE, VARLEN, POOL, TREE], ids=["dense", "varlen", "pool", "tree"])
def test_every_bad_tensor_is_refused_before_a_launch(sm70_backend, function):
    faults = {
        "has shape": lambda x: x[None],
        "has dtype": lambda x: x.double() if x.is_floating_point() else x.long(),
        "has strides": lambda x: torch.stack([x, x], -1)[..., 0],
        "is a list": lambda x: [0],
        "is on meta": lambda x: x.to("meta"),
    }
    inputs = arguments(function)
    with sm70.tracing(lambda kernel, args: pytest.fail(f"{kernel} was launched")):
        for place, name in enumerate(inputs):
            for message, fault in list(faults.items())[: 5 if place else 4]:
                with pytest.raises(ValueError, match=f"^{name} {message}"):
                    function(**inputs | {name: fault(inputs[name])})


@pytest.mark.parametrize(
    ("function", "changes", "message"),
    [
        (DENSE, {"q": lambda q: q[..., :64].contiguous()}, r"q has shape .* \[B, T, Hq, 128\]"),
        (DENSE, {"q": lambda q: q.repeat(1, 1, 3, 1), "k": lambda k: k.repeat(1, 1, 3, 1)}, "multiple of the 3"),
        (VARLEN, {"q": lambda q: q.repeat(2, 1, 1, 1)}, r"q has shape .* \[1, T"),
        (VARLEN, {"cu_seqlens": lambda bounds: bounds[:1]}, "at least one end"),
        (POOL, {"mixed_qkv": lambda rows: rows[:, 1:]}, "511 columns"),
        (POOL, {"A_log": torch.Tensor.half}, "A_log has dtype"),
        (POOL, {"state": lambda state: state[:1].expand_as(state)}, "state has strides"),
        (TREE, {"state_indices": lambda slots: slots[:, :0]}, "at least one column"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_arguments_that_do_not_fit(sm70_backend, function, changes, message):
    inputs = arguments(function)
    with pytest.raises(ValueError, match=message):
        function(**inputs | {name: change(inputs[name]) for name, change in changes.items()})


def test_host_tensors_are_refused():
    with pytest.raises(ValueError, match=r"q is on cpu.*needs an NVIDIA GPU"):
        DENSE(**{name: x.cpu() for name, x in arguments(DENSE).items()})


def test_column_groups_are_those_of_the_launch(sm70_backend, monkeypatch):
    threads = []
    monkeypatch.setattr(recurrent, "launch", lambda kernel, like, blocks, size, *args: threads.append(size))
    POOL(**arguments(POOL))
    assert threads == [32 * sm70.resolve_column_groups_per_block_sm70(3, 1, 2)]
    with pytest.raises(ValueError, match="multiple of the 3"):
        sm70.resolve_column_groups_per_block_sm70(1, 3, 4)
    monkeypatch.setenv(env.SM70_COLUMN_GROUPS, "3")
    with pytest.raises(ValueError, match="COLUMN_GROUPS is '3'"):
        sm70.resolve_column_groups_per_block_sm70(3, 1, 2)
