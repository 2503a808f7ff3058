"""The arguments that only the two forms of the gated delta rule have."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

from qwen_gdn.kernels import fused_recurrent_gated_delta_rule
from tests.kernels.cases import (
    BASIC,
    BF16,
    DEVICE,
    FP32,
    GEOMETRIES,
    NARROW_VALUES,
    dense,
    full_for_kernels,
    normal,
    varlen,
)
from tests.kernels.harness import (
    MIXER,
    RECURRENT,
    RULE,
    assert_close,
    assert_matches_oracle,
    assert_same,
    expect,
    random_cotangents,
    run,
)

both_forms = pytest.mark.parametrize("op", [RULE, RECURRENT], ids=str)


def test_the_oracle_on_numbers_worked_by_hand():
    def tokens(*rows):
        return torch.tensor(rows, dtype=torch.float64)[None, :, None]

    inputs = {
        "q": tokens([1, 0], [1, 1]), "k": tokens([1, 0], [0.6, 0.8]), "v": tokens([4], [2.6]),
        "g": tokens(0, math.log(0.5)), "beta": tokens(0.5, 0.25), "scale": 1.0,
    }  # fmt: skip
    # S = (2, 0), which decays to (1, 0) and predicts 0.6; u = 0.25 (2.6 - 0.6) = 0.5; S = (1.3, 0.4).
    want = {"o": tokens([2], [1.7]), "state": torch.tensor([[[[1.3], [0.4]]]], dtype=torch.float64)}
    assert_close(expect(RULE, inputs), want, 1e-14)


@pytest.mark.parametrize("shape", BASIC + GEOMETRIES, ids=str)
@pytest.mark.parametrize("batch", [dense(2, 1), varlen(0, 5, 1, 0)], ids=str)
def test_recurrent_rule(backend, shape, batch):
    inputs = RECURRENT.inputs(shape, batch, states=shape.K != 64)
    if batch.packed:
        inputs |= {"q": 3 * inputs["q"], "k": 5 * inputs["k"], "use_qk_l2norm_in_kernel": True}
    assert_matches_oracle(RECURRENT, backend, inputs)


@pytest.mark.parametrize("name", ["q", "g", "initial_state"])
@pytest.mark.parametrize("result", [0, 1], ids=["o", "state"])
def test_recurrent_rule_refuses_a_backward(backend, name, result):
    inputs = RECURRENT.inputs(BF16, dense(1, 2))
    inputs[name].requires_grad_()
    results = RECURRENT.on(backend)(**inputs)
    with pytest.raises(RuntimeError, match="call chunk_gated_delta_rule"):
        results[result].sum().backward()


def test_recurrent_rule_returns_no_state_unasked(backend):
    inputs = RECURRENT.inputs(BF16, dense(1, 2))
    o, state = fused_recurrent_gated_delta_rule(**inputs, backend=backend)
    assert state is None
    assert torch.equal(o, run(RECURRENT, backend, inputs)["o"])


@both_forms
@pytest.mark.parametrize("scale", [full_for_kernels(1), 0.3])
def test_scale(backend, op, scale):
    assert_matches_oracle(op, backend, op.inputs(BF16, dense(1, 20)) | {"scale": scale})


@both_forms
@pytest.mark.parametrize("shape", [FP32, full_for_kernels(NARROW_VALUES)], ids=str)
@pytest.mark.parametrize("states", [False, True], ids=["from zero", "from a state"])
def test_state_v_first(backend, op, shape, states):
    """With K = V a swap passes every shape check."""

    def swapped(tensors):
        return {name: x.mT.contiguous() if "state" in name and x is not None else x for name, x in tensors.items()}

    inputs = op.inputs(shape, varlen(5, 0, 3), states=states) | {"use_qk_l2norm_in_kernel": True}
    cotangents = random_cotangents(op, inputs) if op is RULE else {}
    got = run(op, backend, swapped(inputs) | {"state_v_first": True}, swapped(cotangents))
    assert got["state"].is_contiguous()
    assert_close(got, swapped(expect(op, inputs, cotangents)), op.tolerance(shape.dtype))


@both_forms
@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.float32, torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.float16, torch.float16),
        pytest.param((torch.bfloat16, torch.bfloat16, torch.float32), marks=pytest.mark.full),
    ],
    ids=str,
)
def test_q_k_and_v_in_different_dtypes(backend, op, dtypes):
    """The output has the dtype of v, and each gradient that of its input. Nothing is rounded before the end."""
    inputs = op.inputs(FP32, dense(1, 6))
    inputs |= {name: inputs[name].to(dtype) for name, dtype in zip("qkv", dtypes, strict=True)}
    cotangents = random_cotangents(op, inputs) if op is RULE else None
    got, want = run(op, backend, inputs, cotangents), expect(op, inputs, cotangents)
    assert (got["o"].dtype, got["state"].dtype) == (dtypes[2], torch.float32)
    for name, result in got.items():
        assert_close({name: result}, {name: want[name]}, op.tolerance(result.dtype))


@both_forms
def test_gates_in_other_dtypes(backend, op):
    inputs = op.inputs(BF16, dense(1, 30))
    assert_matches_oracle(op, backend, inputs | {"g": inputs["g"].bfloat16(), "beta": inputs["beta"].double()})


@both_forms
def test_raw_gate_keywords_of_fla(backend, op):
    def from_raw_gates(g, beta, A_log, dt_bias, **rest):
        return op.oracle(g=-A_log.exp() * F.softplus(g + dt_bias), beta=2 * beta.sigmoid(), **rest)

    draw = normal(2)
    inputs = op.inputs(FP32, dense(1, 12)) | {"g": draw(1, 12, 2), "A_log": draw(2) - 2, "dt_bias": draw(2)}
    flags = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True}
    cotangents = random_cotangents(op, inputs) if op is RULE else None
    want = expect(op._replace(oracle=from_raw_gates), inputs, cotangents)
    assert_close(run(op, backend, inputs | flags, cotangents), want, op.tolerance(torch.float32))


def test_keywords_of_fla_that_change_nothing():
    inputs = RULE.inputs(FP32, varlen(4, 3))
    keywords = {
        "head_first": False, "cp_context": None, "gk": None, "return_intermediate_states": False, "auto_cp": False,
        "chunk_size": 32, "disable_recompute": True, "chunk_indices": torch.tensor([[0, 0], [1, 0]], device=DEVICE),
        "cu_seqlens_cpu": inputs["cu_seqlens"].cpu(),
    }  # fmt: skip
    assert_same(run(RULE, "reference", inputs | keywords), run(RULE, "reference", inputs))


def test_transpose_state_layout_is_state_v_first():
    inputs = RULE.inputs(FP32, dense(1, 4))
    names = ("transpose_state_layout", "state_v_first")
    assert_same(*(run(RULE, "reference", inputs | {name: True}) for name in names))


@pytest.mark.parametrize("op", [RULE, RECURRENT, MIXER], ids=str)
def test_forward_mode_is_refused_rather_than_dropped(triton_backend, op):
    inputs, name = op.inputs(BF16, dense(1, 3)), "z" if op is MIXER else "v"

    def tangent(backend):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(inputs[name], torch.ones_like(inputs[name]))
            return forward_ad.unpack_dual(op.on(backend)(**inputs | {name: dual})[0]).tangent

    assert tangent("reference").any()
    with pytest.raises(NotImplementedError, match=r"no forward-mode derivative.*backend='reference'"):
        tangent(triton_backend)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_without_gradients_can_later_give_them(triton_backend):
    inputs = RULE.inputs(FP32, dense(1, 3))

    def outputs(v):
        return RULE.on(triton_backend)(**inputs | {"v": v})[0]

    traced, v = torch.jit.trace(outputs, inputs["v"], check_trace=False), inputs["v"].clone().requires_grad_()
    assert torch.equal(*(torch.autograd.grad(function(v).sum(), v)[0] for function in (traced, outputs)))
