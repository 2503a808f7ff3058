import functools

import pytest
import torch

from qwen_gdn.kernels import norm, norm_add
from tests.kernels import oracle
from tests.kernels.cases import DTYPES, as_slices, normal, transposed
from tests.kernels.harness import TOLERANCE, assert_close, assert_same, evaluate, in_fp64

B, S, D = 3, 6, 40
both_types = pytest.mark.parametrize("norm_type", ["rms", "layer"])


def norm_inputs(shape, norm_type="rms", dtype=torch.float32):
    draw = normal(0)
    return {
        "x": 1 + draw(*shape, dtype=dtype),
        "weight": draw(shape[-1], dtype=dtype),
        "bias": draw(shape[-1]) if norm_type == "layer" else None,
        "norm_type": norm_type,
    }


def assert_norm(backend, inputs, layout=lambda cotangents: cotangents):
    x = inputs["x"]
    cotangents = layout({"out": normal(1)(*x.shape, dtype=x.dtype)})
    function = functools.partial(norm_add if "y" in inputs else norm, backend=backend)
    got = evaluate(function, ["out"], inputs, cotangents)
    assert got["out"].dtype == x.dtype
    want = evaluate(oracle.norm, ["out"], in_fp64(inputs), in_fp64(cotangents))
    assert_close(got, want, TOLERANCE["ordinary"][x.dtype])
    assert_same(evaluate(function, ["out"], inputs), {"out": got["out"]})
    assert_same(evaluate(function, ["out"], inputs, cotangents), got)


@both_types
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [3, 256, 1000, 8192, 8200])  # the last is wider than a tile
def test_sizes(backend, norm_type, dtype, size):
    assert_norm(backend, norm_inputs((1, 19 if size < 8192 else 3, size), norm_type, dtype))


@pytest.mark.parametrize(("rows", "size"), [(140, 5120), pytest.param(9011, 256, marks=pytest.mark.full)])
def test_more_tiles_than_the_backward_has_programs(backend, rows, size):
    assert_norm(backend, norm_inputs((rows, size), "layer", torch.bfloat16))


@pytest.mark.parametrize("shape", [(D,), (5, D), (2, 3, 4, D), (0, S, D), (B, 0, D)], ids=str)
def test_any_leading_axes(backend, shape):
    assert_norm(backend, norm_inputs(shape))


@both_types
@pytest.mark.parametrize("size", [D, 8200])
@pytest.mark.parametrize(
    "options",
    [{"zero_centered": True}, {"weight": None, "bias": None}, {"eps": 0.5}, {"eps": 0}],
    ids=["zero centered", "no weight", "large eps", "no eps"],
)
def test_options(backend, norm_type, size, options):
    assert_norm(backend, norm_inputs((1, 3, size), norm_type) | options)


def test_rms_ignores_a_bias(backend):
    inputs = norm_inputs((B, S, D), "layer") | {"norm_type": "rms"}
    assert torch.equal(norm(**inputs, backend=backend), norm(**inputs | {"bias": None}, backend=backend))


def test_layer_norm_far_from_zero(backend):
    """The mean of the squares less the square of the mean would have few digits left."""
    inputs = norm_inputs((B, S, 256), "layer")
    assert_norm(backend, inputs | {"x": inputs["x"] + 200})


def test_squares_that_overflow_fp16(backend):
    inputs = norm_inputs((B, S, 256), dtype=torch.float16)
    assert_norm(backend, inputs | {"x": inputs["x"] * 500})


@pytest.mark.parametrize("before", [16, 3])
def test_slices(backend, before):
    inputs = norm_inputs((B, S, D), "layer") | {"y": normal(2)(B, S, D)}
    inputs["weight"] = inputs["weight"].repeat_interleave(2)[::2]
    assert_norm(backend, as_slices(inputs, ("x", "y"), before), lambda grads: as_slices(grads, ("out",), before))


def test_transposed(backend):
    assert_norm(backend, transposed(norm_inputs((B, S, D), "layer") | {"y": normal(2)(B, S, D)}), transposed)


ADDENDS = [
    (1,), (D,), (1, D), (1, 1, D), (B, D), (B, 1, D), (B, S, D), (1, S, D), (B, S, 1), (B, 1, 1), (1, 1, 1),
    (B, 1, 1, D), (B, 2, 1, D), (B, 3, 1, D), (B, S, 1, D), (1, 2, 1, D),
]  # fmt: skip


@pytest.mark.parametrize("addend", ADDENDS, ids=str)
@pytest.mark.parametrize(("norm_type", "dtype"), [("rms", torch.bfloat16), ("layer", torch.float32)], ids=str)
def test_every_broadcast(backend, addend, norm_type, dtype):
    assert_norm(backend, norm_inputs((B, S, D), norm_type, dtype) | {"y": normal(2)(*addend)})


def test_two_axes_mean_batch_even_when_positions_would_fit(backend):
    x, y = normal(0)(4, 4, D), normal(2)(4, D)
    torch.testing.assert_close(norm_add(x, y, backend=backend), norm(x, backend=backend) + y[:, None])


@pytest.mark.parametrize("source", [(1, 1, D), (B, 1, D), (1, S, 1)], ids=str)
def test_expanded_addend(backend, source):
    assert_norm(backend, norm_inputs((B, S, D)) | {"y": normal(2)(*source).expand(B, S, D)})


@pytest.mark.parametrize("shape", [(0, S, D), (B, 0, D), (1, 2, 8200)], ids=str)
def test_add_to_empty_and_wide_rows(backend, shape):
    for addend in (shape, shape[-1:]):
        assert_norm(backend, norm_inputs(shape) | {"y": normal(2)(*addend)})


@pytest.mark.parametrize("y", [None, 2, 0.25])
def test_addend_that_is_no_tensor(backend, y):
    x = normal(0)(B, S, D)
    torch.testing.assert_close(norm_add(x, y, backend=backend), norm(x, backend=backend) + (y or 0))
