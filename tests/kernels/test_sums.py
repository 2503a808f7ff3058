import functools

import pytest
import torch

from qwen_gdn.kernels import chunk_local_cumsum, group_reduce_vector
from tests.kernels import oracle
from tests.kernels.cases import DEVICE, DTYPES, as_slices, dense, full_for_kernels, normal, transposed, varlen
from tests.kernels.harness import assert_close, evaluate, in_fp64

both_directions = pytest.mark.parametrize("reverse", [False, True], ids=["forward", "reverse"])


def assert_sums(function, expected, backend, inputs, dtype):
    """Sums in fp32 that are rounded once: closer than the gated delta rule has to be."""
    shape = expected(**in_fp64(inputs)).shape
    cotangents = {"out": normal(1)(*shape, dtype=dtype)}
    got = evaluate(functools.partial(function, backend=backend), ["out"], inputs, cotangents)
    assert got["out"].dtype == dtype
    want = evaluate(expected, ["out"], in_fp64(inputs), in_fp64(cotangents))
    assert_close(got, want, max(torch.finfo(dtype).eps / 2, 1e-6))


def assert_cumsum(backend, inputs):
    assert_sums(chunk_local_cumsum, oracle.cumsum, backend, inputs, inputs["g"].dtype)


def assert_group_sum(backend, inputs):
    def expected(buffer, Hg):
        return torch.stack([group.sum(2) for group in buffer.chunk(Hg, 2)], 2)

    assert_sums(group_reduce_vector, expected, backend, inputs, inputs["buffer"].dtype)


@both_directions
@pytest.mark.parametrize("dtype", [torch.bfloat16, full_for_kernels(torch.float16), torch.float32], ids=str)
@pytest.mark.parametrize(
    "batch", [dense(2, 1), dense(1, 64), dense(3, 130), varlen(0, 63, 65, 0, 1, 0), dense(0, 4), dense(2, 0)], ids=str
)
def test_cumsum(backend, dtype, batch, reverse):
    g = normal(0)(*batch.axes, 3, dtype=dtype)
    assert_cumsum(backend, {"g": g, "cu_seqlens": batch.cu_seqlens, "reverse": reverse})


@both_directions
@pytest.mark.parametrize(("chunk_size", "heads"), [(1, 1), (7, 32), (64, 70), (150, 2), (2**40, 2)])
def test_cumsum_of_any_chunk_size_and_head_count(backend, chunk_size, heads, reverse):
    batch = varlen(3, 0, 9) if chunk_size == 1 else varlen(170, 0, 9)
    inputs = {"g": normal(0)(*batch.axes, heads), "cu_seqlens": batch.cu_seqlens.long()}
    assert_cumsum(backend, inputs | {"chunk_size": chunk_size, "reverse": reverse})


@both_directions
def test_cumsum_past_minus_infinity(backend, reverse):
    g = torch.tensor([-1, -torch.inf, -2, -3, -4], device=DEVICE).view(1, 5, 1)
    want = [-torch.inf, -torch.inf, -2, -7, -4] if reverse else [-1, -torch.inf, -torch.inf, -3, -7]
    assert chunk_local_cumsum(g, 3, reverse=reverse, backend=backend).flatten().tolist() == want


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "groups"),
    [((2, 19, 6, 128), 2), ((1, 5, 4, 7), 4), ((1, 3, 64, 96), 1), ((1, 2, 4, 2100), 2), ((2, 0, 4, 8), 2)],
    ids=str,
)
def test_group_sum(backend, dtype, shape, groups):
    assert_group_sum(backend, {"buffer": normal(0)(*shape, dtype=dtype), "Hg": groups})


@pytest.mark.parametrize("layout", ["slice", "transposed"])
def test_layouts(backend, layout):
    def arranged(name, *shape):
        inputs = {name: normal(0)(*shape)}
        return as_slices(inputs, (name,), 3) if layout == "slice" else transposed(inputs)

    assert_cumsum(backend, arranged("g", 2, 70, 3))
    assert_group_sum(backend, arranged("buffer", 2, 5, 6, 8) | {"Hg": 3})
