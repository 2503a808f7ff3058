"""Inputs on which a wrong algorithm fails although it passes on random ones."""

import pytest
import torch

from tests.kernels.cases import BASIC, BF16, FP16, FP32, RELEASED, dense, full_for_kernels
from tests.kernels.harness import (
    MIXER,
    RECURRENT,
    RULE,
    assert_close,
    assert_matches_oracle,
    cotangents_for,
    expect,
    random_cotangents,
    run,
)

trainable = pytest.mark.parametrize("op", [RULE, MIXER], ids=str)
every_dtype = pytest.mark.parametrize(
    "shape", [shape if shape is BF16 else pytest.param(shape, marks=pytest.mark.full) for shape in BASIC], ids=str
)


@trainable
@every_dtype
def test_gate_gradients_survive_strong_decay(backend, op, shape):
    """At g near -20 they are about 1e-9: a form in which terms of ordinary size cancel leaves only noise."""
    inputs = op.inputs(shape, dense(1, 128), "strong decay")
    if op is MIXER and shape is FP16:  # fp16 cannot hold these gradients
        inputs |= {"a": inputs["a"].float(), "dt_bias": inputs["dt_bias"].float()}
    got, want = assert_matches_oracle(op, backend, inputs, negligible=["d_initial_state"])
    names = ["d_g"] if op is RULE else ["d_a", "d_A_log", "d_dt_bias"]
    for head in range(shape.Hv):
        heads = [{name: results[name][..., head] for name in names} for results in (got, want)]
        assert_close(*heads, op.tolerance(shape.dtype))


@pytest.mark.parametrize("op", [RULE, full_for_kernels(MIXER)], ids=str)
@every_dtype
def test_state_is_propagated_when_nothing_decays(backend, op, shape):
    inputs = op.inputs(shape, dense(1, 260), "no decay")
    _, want = assert_matches_oracle(op, backend, inputs)
    assert torch.cosine_similarity(want["state"].flatten(), inputs["initial_state"].flatten(), 0) > 0.5


@pytest.mark.full
@trainable
def test_plain_random_cotangents(triton_backend, op):
    """With a released model's heads, chance evens out and the cotangents can be used as they are drawn."""
    inputs = op.inputs(RELEASED[16], dense(1, 70))
    assert_matches_oracle(op, triton_backend, inputs, cotangents=random_cotangents(op, inputs, states=False))


def test_mixer_on_a_state_that_outweighs_its_writes(triton_backend):
    """The decay then only rescales o, which the gated norm undoes: its gradient is what cancelling terms leave."""
    inputs = MIXER.inputs(BF16, dense(1, 130), "no decay")
    cotangents, tolerance = random_cotangents(MIXER, inputs, states=False), MIXER.tolerance(torch.bfloat16)
    got, want = run(MIXER, triton_backend, inputs, cotangents), expect(MIXER, inputs, cotangents)
    decay = {name: (got.pop(name), want.pop(name)) for name in ("d_a", "d_A_log", "d_dt_bias")}
    assert_close(got, want, tolerance)
    with pytest.raises(AssertionError, match="relative errors"):  # once this passes, take the limit out of the docs
        assert_close(*({name: pair[side] for name, pair in decay.items()} for side in (0, 1)), tolerance)
    pytest.xfail("in bf16 the decay's gradients miss the limit here; see Accuracy in docs/kernels.md")


@pytest.mark.large
def test_thousands_of_tokens_with_no_decay_at_all(triton_backend):
    """The keys span 8 of 128 dimensions, so in the others nothing limits the state's gradient."""
    inputs = RULE.inputs(RELEASED[16], dense(1, 4100), "no decay")
    cotangents, tolerance = random_cotangents(RULE, inputs), RULE.tolerance(torch.bfloat16)
    got = run(RULE, triton_backend, inputs, cotangents)
    want = expect(RULE._replace(oracle=RULE.on("reference")), inputs, cotangents)
    written = {name: (got.pop(name), want.pop(name)) for name in ("d_v", "d_beta")}
    assert_close(got, want, tolerance)
    with pytest.raises(AssertionError, match="relative errors"):  # once this passes, take the limit out of the docs
        assert_close(*({name: pair[side] for name, pair in written.items()} for side in (0, 1)), tolerance)
    pytest.xfail("in bf16 the gradients of v and beta miss the limit here; see Accuracy in docs/kernels.md")


@pytest.mark.parametrize("op", [RULE, full_for_kernels(MIXER)], ids=str)
@every_dtype
def test_repeated_keys(backend, op, shape):
    assert_matches_oracle(op, backend, op.inputs(shape, dense(1, 140), "repeated keys"), "repeated keys")


@pytest.mark.parametrize("result", RULE.outputs)
def test_repeated_keys_with_a_loss_on_one_result(backend, result):
    """From a zero state. An initial state, or the other result's gradient, would hide errors where terms cancel."""
    inputs = RULE.inputs(BF16, dense(1, 140), "repeated keys", states=False, seed=2)
    cotangents = {result: random_cotangents(RULE, inputs, seed=3)[result]}
    assert_matches_oracle(RULE, backend, inputs, "repeated keys", cotangents)


@every_dtype
@pytest.mark.parametrize("regime", ["mixed decay", "resets", "beta up to 2"])
def test_extreme_gates(backend, shape, regime):
    """g of -100 beside -0.01; g of -inf; beta of exactly 0 and 2."""
    assert_matches_oracle(RULE, backend, RULE.inputs(shape, dense(1, 100), regime))


@pytest.mark.parametrize("regime", ["strong decay", "resets", "no decay", "repeated keys", "beta up to 2"])
def test_recurrent_rule_on_hard_inputs(backend, regime):
    assert_matches_oracle(RECURRENT, backend, RECURRENT.inputs(FP16, dense(1, 24), regime), regime)


@pytest.mark.parametrize(
    ("op", "gains", "loss_scale"),
    [
        full_for_kernels(RULE, {"v": 64}, 16),
        (RULE, {"v": 2048}, 0.5),
        full_for_kernels(MIXER, {"x": 32, "z": 4}, 64),
        (MIXER, {"x": 1000}, 256),
    ],
    ids=["rule-scaled loss", "rule-large values", "mixer-scaled loss", "mixer-large activations"],
)
def test_fp16_with_loss_scaling_and_large_activations(backend, op, gains, loss_scale):
    inputs = op.inputs(FP16, dense(1, 130), states=False)
    inputs |= {name: gain * inputs[name] for name, gain in gains.items()}
    cotangents = {op.outputs[0]: loss_scale * cotangents_for(op, inputs)[op.outputs[0]]}
    got, want = assert_matches_oracle(op, backend, inputs, cotangents=cotangents)
    assert max(want[name].abs().max() for name in got if got[name].dtype == torch.float16) > 1000


@pytest.mark.parametrize("shape", [BF16, FP16, full_for_kernels(FP32)], ids=str)
@pytest.mark.parametrize("length", [1e-3, 300], ids=["short", "long"])
def test_l2norm_of_very_short_and_very_long_vectors(backend, shape, length):
    """The squares of the long ones overflow fp16; for the short ones the 1e-6 under the root matters."""
    inputs = RULE.inputs(shape, dense(1, 40)) | {"use_qk_l2norm_in_kernel": True}
    assert_matches_oracle(RULE, backend, inputs | {"q": length * inputs["q"], "k": length * inputs["k"]})
