"""The decoder layer's fused steps against their formulas in fp64."""

import pytest
import torch
import torch.nn.functional as F

from qwen_gdn import env
from qwen_gdn.kernels import decoder, experts
from tests.kernels.cases import DTYPES, normal
from tests.kernels.harness import TOLERANCE, assert_close, assert_same, evaluate, in_fp64

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(autouse=True)
def preferred(backend, no_preference, monkeypatch):
    monkeypatch.setenv(env.BACKEND, backend)


def norm(x, weight, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * (1 + weight)


def assert_step(function, formula, outputs, inputs, dtype):
    """Three runs: on a GPU the second is recorded, and the third follows its plan."""
    plain = evaluate(function, outputs, inputs)
    cotangents = {name: normal(9 + n)(*x.shape, dtype=x.dtype) for n, (name, x) in enumerate(plain.items())}
    got = evaluate(function, outputs, inputs, cotangents)
    assert_close(got, evaluate(formula, outputs, in_fp64(inputs), in_fp64(cotangents)), TOLERANCE["ordinary"][dtype])
    assert_same({name: got[name] for name in outputs}, plain)
    for _ in range(2 if torch.cuda.is_available() else 0):
        assert_same(evaluate(function, outputs, inputs, cotangents), got)
    return got


def assert_add_norm(shape, dtype, stream, updated=True):
    def formula(x, update, weight, eps, dtype):
        total = x if update is None else x + update
        return total, norm(total, weight, eps)

    draw = normal(0)
    inputs = {"x": 300 * draw(*shape, dtype=stream), "update": 100 * draw(*shape, dtype=dtype) if updated else None}
    inputs |= {"weight": draw(shape[-1], dtype=stream), "eps": 50.0, "dtype": dtype}
    got = assert_step(decoder.add_norm, formula, ["total", "normed"], inputs, dtype)
    assert (got["total"].dtype, got["normed"].dtype) == (stream, dtype)


@every_dtype
@pytest.mark.parametrize("updated", [False, True])
@pytest.mark.parametrize(
    "shape", [(2, 9, 128), pytest.param((1, 3, 2560), marks=pytest.mark.full), (1, 0, 40)], ids=str
)
def test_add_norm(shape, updated, dtype):
    assert_add_norm(shape, dtype, dtype, updated)


@pytest.mark.parametrize("shape", [(3, 7, 40), pytest.param((1, 135, 8192), marks=pytest.mark.full)], ids=str)
def test_add_norm_under_autocast(shape):
    """The larger has more tiles than the backward has programs."""
    assert_add_norm(shape, torch.bfloat16, torch.float32)


@every_dtype
@pytest.mark.parametrize("silu", [False, True])
@pytest.mark.parametrize("shape", [(2, 3, 1100), (2, 3, 4, 64), (0, 8)], ids=str)
def test_gated(shape, silu, dtype):
    def formula(value, gate, silu):
        return value * (F.silu(gate) if silu else gate.sigmoid())

    draw = normal(0)
    gate = 3 * draw(*shape[:-1], 2 * shape[-1], dtype=dtype)
    gate[..., -2], gate[..., -1] = -200, 200
    gate = gate[..., shape[-1] :]
    inputs = {"value": draw(*shape, dtype=dtype), "gate": gate.contiguous() if silu else gate, "silu": silu}
    assert_step(decoder.gated, formula, ["out"], inputs, dtype)


@every_dtype
@pytest.mark.parametrize(
    ("shape", "rotated", "rows"),
    [
        ((2, 5, 3, 256), 64, 1),
        ((2, 3, 2, 80), 20, 2),
        ((1, 4, 1, 64), 64, 1),
        pytest.param((1, 1100, 8, 256), 64, 1, marks=pytest.mark.full),  # more tiles than programs
    ],
    ids=str,
)
def test_norm_rotate(shape, rotated, rows, dtype):
    draw = normal(0)
    cos, sin = (draw(rows, shape[1], 1, rotated, dtype=dtype) for _ in range(2))

    def formula(heads, weight):
        first, second, rest = norm(heads, weight, 0.1).split([rotated // 2] * 2 + [shape[3] - rotated], -1)
        return torch.cat([torch.cat([first, second], -1) * cos + torch.cat([second, first], -1) * sin, rest], -1)

    inputs = {"heads": draw(*shape[:3], 2 * shape[3], dtype=dtype)[..., : shape[3]], "weight": draw(shape[3])}
    assert_step(
        lambda heads, weight: decoder.norm_rotate(heads, weight, cos, sin, 0.1), formula, ["out"], inputs, dtype
    )


@every_dtype
@pytest.mark.parametrize("shape", [(9, 64), (5, 1100)], ids=str)
def test_weighted_swiglu(shape, dtype):
    def formula(gate_up, routing_weights):
        return routing_weights[:, None] * F.silu(gate_up[:, : shape[1]]) * gate_up[:, shape[1] :]

    draw = normal(0)
    gate_up = 3 * draw(shape[0], 2 * shape[1], dtype=dtype)
    gate_up[0, :2] = torch.tensor([-200, 200])
    inputs = {"gate_up": gate_up, "routing_weights": draw(shape[0], dtype=dtype)}
    assert_step(experts.weighted_swiglu, formula, ["out"], inputs, dtype)


@every_dtype
@pytest.mark.parametrize(("tokens", "top", "size"), [(7, 3, 40), (2, 1, 2100)])
def test_rows_go_to_their_experts_and_come_back(tokens, top, size, dtype):
    """Each expert scales by its own factor; the first and the last get no token."""
    draw, count = normal(0), 6
    chosen, factors = draw(tokens, count - 2).topk(top).indices + 1, draw(count, dtype=dtype)

    def routed(x):
        routes = experts.sort_routes(chosen, count)
        sizes = routes.ends.diff(prepend=routes.ends.new_zeros(1))
        return experts.collect(experts.spread(x, routes) * factors.repeat_interleave(sizes)[:, None], routes)

    def formula(x):
        return x * factors[chosen].double().sum(1, keepdim=True)

    assert_step(routed, formula, ["out"], {"x": draw(tokens, size, dtype=dtype)}, dtype)
