"""The arguments that only the mixer has, and its one-token step."""

import pytest
import torch

from qwen_gdn.kernels import gated_delta_mixer
from tests.kernels.cases import BASIC, BF16, FP32, GEOMETRIES, ODD_HEADS, SMALL_HEADS, as_slices, dense, normal, varlen
from tests.kernels.harness import MIXER, assert_close, assert_matches_oracle, assert_same, expect, run


@pytest.mark.parametrize("shape", BASIC + GEOMETRIES, ids=str)
def test_one_token_step(backend, shape):
    inputs = MIXER.inputs(shape, dense(3, 1))
    if shape in (SMALL_HEADS, ODD_HEADS):
        inputs |= {"gate": "sigmoid", "beta_scale": 2.0}
    states = {name: inputs[name].clone() for name in ("conv_state", "initial_state")}
    assert_close(run(MIXER, backend, inputs), expect(MIXER, inputs), MIXER.tolerance(shape.dtype))
    assert_same({name: inputs[name] for name in states}, states)


@pytest.mark.parametrize("missing", ["conv_state", "initial_state"])
@pytest.mark.parametrize("tokens", [1, 6])
def test_either_state_alone(backend, missing, tokens):
    inputs = as_slices(MIXER.inputs(BF16, dense(2, tokens)), ("x", "z", "a", "b"), 16) | {missing: None}
    want = expect(MIXER, inputs)
    assert_close(run(MIXER, backend, inputs), want, MIXER.tolerance(torch.bfloat16))
    y, *states = gated_delta_mixer(**inputs, backend=backend)
    assert states == [None, None]
    assert_close({"y": y}, {"y": want["y"]}, MIXER.tolerance(torch.bfloat16))


def test_conv_state_holds_the_raw_inputs_newest_last(backend):
    inputs = MIXER.inputs(BF16, varlen(2, 0, 9))
    x, before = inputs["x"][0].mT, inputs["conv_state"]
    after = run(MIXER, backend, inputs)["new_conv_state"]
    assert torch.equal(after, torch.stack([torch.cat([before[0, :, 2:], x[:, :2]], 1), before[1], x[:, -4:]]))
    assert after.untyped_storage().nbytes() == after.nbytes


@pytest.mark.parametrize("options", [{"gate": "sigmoid"}, {"beta_scale": 2}, {"eps": 0.01}], ids=str)
def test_options(backend, options):
    assert_matches_oracle(MIXER, backend, MIXER.inputs(FP32, dense(1, 40)) | options)


@pytest.mark.parametrize("width", [1, 2, 3, 7])
@pytest.mark.parametrize("batch", [dense(2, 9), dense(2, 1), varlen(2, 0, 9)], ids=str)
@pytest.mark.parametrize("states", [False, True], ids=["from zero", "from a state"])
@pytest.mark.filterwarnings("ignore:qwen_gdn runs")
def test_other_convolution_widths(width, batch, states):
    inputs, draw = MIXER.inputs(FP32, batch, states=states), normal(2)
    inputs["conv_weight"] = 0.5 * draw(FP32.channels, width)
    if states:
        inputs["conv_state"] = draw(len(batch.lengths), FP32.channels, width)
    assert_matches_oracle(MIXER, None, inputs)


def test_a_named_kernel_backend_refuses_another_convolution_width(triton_backend):
    inputs = MIXER.inputs(BF16, dense(1, 2), states=False)
    with pytest.raises(ValueError, match=r"convolution of width 4, not 3.*'reference'"):
        gated_delta_mixer(**inputs | {"conv_weight": inputs["conv_weight"][:, :3]}, backend=triton_backend)


def test_key_dim_defaults_to_the_value_size(backend):
    inputs = MIXER.inputs(BF16, dense(1, 5))
    assert_same(run(MIXER, backend, inputs | {"key_dim": None}), run(MIXER, backend, inputs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_parameters_and_gates_in_one_dtype(backend, dtype):
    """A model cast whole to bf16, and fp32 master weights under autocast."""
    inputs = MIXER.inputs(BF16, dense(2, 30))
    names = ("a", "b", "conv_weight", "A_log", "dt_bias", "norm_weight", "conv_state")
    assert_matches_oracle(MIXER, backend, inputs | {name: inputs[name].to(dtype) for name in names})


def test_gate_inputs_far_from_zero(backend):
    """softplus is the identity above 20, and must keep a slow head's decay where 1 + exp(a) rounds to 1."""
    inputs = MIXER.inputs(FP32, dense(1, 40))
    inputs["dt_bias"], inputs["A_log"] = inputs["a"].new_tensor([100, -18]), inputs["a"].new_tensor([-7, 15])
    inputs["b"][:, ::3], inputs["b"][:, 1::7] = 60, -60
    assert_matches_oracle(MIXER, backend, inputs)


def test_rows_of_zeros(backend):
    """What a padding mask makes. Every norm then divides by its eps alone."""
    inputs = MIXER.inputs(FP32, dense(1, 30), states=False)
    for name in "xzab":
        inputs[name][:, :6] = inputs[name][:, 15:22] = 0
    assert_matches_oracle(MIXER, backend, inputs)
