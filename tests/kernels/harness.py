"""Runs an op forward and backward, and compares named results. A gradient's name is its input's, after `d_`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from qwen_gdn import kernels
from tests.kernels import oracle
from tests.kernels.cases import mixer_inputs, normal, rule_inputs

# Relative L2 error against the fp64 token recurrence. The mixer, which chains several steps, gets twice as much.
TOLERANCE = {
    "ordinary": {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 6e-3},
    "repeated keys": {torch.float32: 1e-4, torch.float16: 6e-3, torch.bfloat16: 3e-2},
}
NEGLIGIBLE = 1e-6  # the error allowed in each element of a result that is itself negligible


class Op(NamedTuple):
    name: str
    function: Callable
    oracle: Callable
    inputs: Callable
    outputs: tuple[str, ...]
    steps: int = 1

    def __str__(self):
        return self.name

    def on(self, backend):
        return functools.partial(self.function, backend=backend, output_final_state=True)

    def tolerance(self, dtype, regime="ordinary"):
        return self.steps * TOLERANCE["repeated keys" if regime == "repeated keys" else "ordinary"][dtype]


RULE = Op("rule", kernels.chunk_gated_delta_rule, oracle.rule, rule_inputs, ("o", "state"))
RECURRENT = Op("recurrent", kernels.fused_recurrent_gated_delta_rule, oracle.rule, rule_inputs, ("o", "state"))
MIXER = Op("mixer", kernels.gated_delta_mixer, oracle.mixer, mixer_inputs, ("y", "new_conv_state", "state"), 2)


def is_floating(value):
    return torch.is_tensor(value) and value.is_floating_point()


def in_fp64(tensors):
    return {name: value.double() if is_floating(value) else value for name, value in tensors.items()}


def evaluate(function, outputs, inputs, cotangents=None):
    """The results by name and, given the gradients of some of them, the gradient of every floating input."""
    leaves = {name: x.detach().requires_grad_(bool(cotangents)) for name, x in inputs.items() if is_floating(x)}
    returned = function(**inputs | leaves)
    results = dict(zip(outputs, returned if isinstance(returned, tuple) else (returned,), strict=True))
    used = [name for name in cotangents or () if results[name].requires_grad]
    if cotangents:
        grads = torch.autograd.grad(
            [results[name] for name in used], list(leaves.values()), [cotangents[name] for name in used],
            materialize_grads=True,
        )  # fmt: skip
        results |= {f"d_{name}": grad for name, grad in zip(leaves, grads, strict=True)}
    return {name: result.detach() for name, result in results.items() if result is not None}


def run(op, backend, inputs, cotangents=None):
    return evaluate(op.on(backend), op.outputs, inputs, cotangents)


def expect(op, inputs, cotangents=None):
    return evaluate(op.oracle, op.outputs, in_fp64(inputs), cotangents and in_fp64(cotangents))


def random_cotangents(op, inputs, states=True, seed=1):
    """Normal gradients for the results, in the shapes and dtypes that the op must return."""
    draw, values, cu_seqlens = normal(seed), inputs["z" if op is MIXER else "v"], inputs["cu_seqlens"]
    N, (Hv, V) = len(values) if cu_seqlens is None else len(cu_seqlens) - 1, values.shape[2:]
    cotangents = {op.outputs[0]: draw(*values.shape, dtype=values.dtype)}
    if states:
        cotangents["state"] = draw(N, Hv, inputs["key_dim"] if op is MIXER else inputs["k"].shape[3], V)
    if states and op is MIXER:
        cotangents["new_conv_state"] = draw(N, *inputs["conv_weight"].shape, dtype=values.dtype)
    return cotangents


def cotangents_for(op, inputs):
    """Random cotangents that, where heads are few, keep the gradient of each head's decay away from zero.

    That gradient is one random number for a head. By chance it may be far smaller than the terms that it sums, and its
    relative error then says nothing. So the cotangents' one component along that head's derivative is moved by four
    standard deviations; all the others stay as drawn. From 16 heads up, chance evens out and nothing is moved.
    """
    cotangents, out = random_cotangents(op, inputs), op.outputs[0]
    if op is RULE:  # o carries K ** -0.5; the paths to the state would otherwise swamp those to o
        cotangents["state"] *= inputs["k"].shape[3] ** -0.5
    if cotangents[out].shape[2] < 16:
        name, step = ("dt_bias", 0.01) if op is MIXER else ("g", -1e-4)
        before, after = expect(op, inputs), expect(op, inputs | {name: inputs[name].double() + step})
        weight = 1.0 if op is MIXER else 1 / inputs["k"].shape[3]  # the variance of the state's cotangent
        dout, dstate = after[out] - before[out], after["state"] - before["state"]
        size = (dout.square().sum((0, 1, 3)) + weight * dstate.square().sum((0, 2, 3))).sqrt().clamp_min(1e-300)
        cotangents[out] += (4 * dout / size[:, None]).to(cotangents[out].dtype)
        cotangents["state"] += (4 * weight * dstate / size[:, None, None]).float()
    return cotangents


def relative_error(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm()).item()


def assert_close(got, want, tolerance, negligible=()):
    """Only a result that is zero, or is named in `negligible`, may pass on its absolute error. A NaN never passes."""
    assert got.keys() == want.keys()
    failures = {}
    for name, expected in want.items():
        assert got[name].shape == expected.shape, name
        if (name in negligible or not expected.any()) and ((got[name].double() - expected).abs() <= NEGLIGIBLE).all():
            continue
        if not (error := relative_error(got[name], expected)) <= tolerance:
            failures[name] = f"{error:.2e}"
    assert not failures, f"relative errors over {tolerance}: {failures}"


def assert_same(got, want):
    assert got.keys() == want.keys()
    different = [name for name in want if not torch.equal(got[name], want[name])]
    assert not different, f"not the same bits: {different}"


def assert_matches_oracle(op, backend, inputs, regime="ordinary", cotangents=None, negligible=()):
    """Checks the results, their dtypes, every gradient, and that no input changed. Returns (got, want)."""
    dtype = inputs["z" if op is MIXER else "v"].dtype
    if cotangents is None and op is not RECURRENT:
        cotangents = cotangents_for(op, inputs)
    given = {name: x for name, x in (inputs | (cotangents or {})).items() if torch.is_tensor(x)}
    copies = {name: x.clone() for name, x in given.items()}
    got, want = run(op, backend, inputs, cotangents), expect(op, inputs, cotangents)
    assert_same(given, copies)
    assert [got[name].dtype for name in op.outputs] == [dtype] * (len(op.outputs) - 1) + [torch.float32]
    assert_close(got, want, op.tolerance(dtype, regime), negligible)
    return got, want
