"""Offsets past 2^31 elements and grids past 65,535 programs. A wrapped offset often gives finite garbage."""

import gc

import pytest
import torch
from filelock import FileLock

from qwen_gdn.kernels import chunk_local_cumsum, gdn_decode_pool, group_reduce_vector, norm_add
from tests.kernels import oracle
from tests.kernels.cases import BF16, RELEASED, as_slices, dense, normal, pool_inputs, varlen
from tests.kernels.harness import (
    MIXER,
    RECURRENT,
    RULE,
    TOLERANCE,
    assert_close,
    assert_same,
    evaluate,
    in_fp64,
    random_cotangents,
    run,
)

pytestmark = pytest.mark.large
LIMIT = 2**31


@pytest.fixture(autouse=True)
def the_whole_gpu(triton_backend, tmp_path_factory):
    """One of these tests at a time, also among the workers of pytest-xdist."""
    with FileLock(tmp_path_factory.getbasetemp().parent / "large.lock"):
        yield
        gc.collect()
        torch.cuda.empty_cache()


def assert_parts_equal_their_runs_alone(backend, op, shape, batch, parts, backward=True, states=True):
    """Each part is a range of sequences. Returns the results of the whole."""
    inputs = op.inputs(shape, batch, states=states)
    cotangents = random_cotangents(op, inputs, states) if backward else {}
    got = run(op, backend, inputs, cotangents)
    for first, stop in parts:
        bounds = varlen(*batch.lengths[first:stop]).cu_seqlens if batch.packed else None
        part = {name: x.clone() for name, x in batch.select(inputs, first, stop).items()} | {"cu_seqlens": bounds}
        alone = run(op, backend, inputs | part, batch.select(cotangents, first, stop))
        for name, whole in batch.select(got, first, stop).items():
            assert_close({name: whole}, {name: alone[name]}, op.tolerance(shape.dtype))
    return got


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_rule_past_32_bit_offsets(gpu_backend, packed):
    batch = varlen(*[18431] * 16) if packed else dense(16, 18432)
    got = assert_parts_equal_their_runs_alone(gpu_backend, RULE, RELEASED[64], batch, [(0, 1), (14, 15), (15, 16)])
    assert got["o"].numel() > LIMIT


def test_mixer_forward_past_32_bit_offsets(gpu_backend):
    got = assert_parts_equal_their_runs_alone(
        gpu_backend, MIXER, RELEASED[64], dense(16, 18432), [(0, 1), (15, 16)], False
    )
    assert got["y"].numel() > LIMIT


def test_mixer_backward_past_32_bit_offsets(gpu_backend):
    got = assert_parts_equal_their_runs_alone(
        gpu_backend, MIXER, RELEASED[64], varlen(*[16383] * 11), [(0, 1), (10, 11)]
    )
    assert got["d_x"].numel() > LIMIT


@pytest.mark.parametrize(("op", "names"), [(RULE, ("q", "k", "v", "beta")), (MIXER, ("x", "z", "a", "b"))], ids=str)
def test_slices_with_a_long_row_stride(gpu_backend, op, names):
    inputs = op.inputs(BF16, dense(1, 60000))
    cotangents = random_cotangents(op, inputs)
    sliced = as_slices(inputs, names, 16, 36864)
    assert sliced[names[0]].stride(1) * 59999 > LIMIT
    got, want = run(op, gpu_backend, sliced, cotangents), run(op, gpu_backend, inputs, cotangents)
    assert_close(got, want, op.tolerance(torch.bfloat16))


@pytest.mark.parametrize("op", [RULE, MIXER, RECURRENT], ids=str)
def test_more_sequences_and_heads_than_a_grid_axis_holds(gpu_backend, op):
    batch, parts = varlen(*[3, 5] * 1025), [(0, 300), (1025, 1325), (1750, 2050)]
    assert_parts_equal_their_runs_alone(gpu_backend, op, RELEASED[32], batch, parts, op is not RECURRENT)


@pytest.mark.parametrize("op", [RULE, MIXER], ids=str)
def test_more_sequences_than_a_grid_axis_holds(gpu_backend, op):
    """Their final states also pass 2^31 elements."""
    got = assert_parts_equal_their_runs_alone(
        gpu_backend, op, BF16, varlen(*[2] * 66000), [(0, 9), (65500, 66000)], states=False
    )
    assert got["state"].numel() > LIMIT


def test_step_past_32_bit_offsets():
    got = assert_parts_equal_their_runs_alone(
        "triton", MIXER, RELEASED[64], dense(2100, 1), [(0, 2), (2040, 2100)], False
    )
    assert got["state"].numel() > LIMIT


def test_pool_past_32_bit_offsets():
    slots = [2099, 0, 2048]
    inputs = pool_inputs(RELEASED[64], slots, 2100)
    pool = inputs["state"]
    assert pool[:2048].numel() >= LIMIT
    want, after = oracle.pool(**in_fp64(inputs | {"state": pool[slots], "state_indices": torch.arange(3)}))
    got = gdn_decode_pool(**inputs, backend="triton")
    assert_close({"output": got}, {"output": want}, TOLERANCE["ordinary"][torch.bfloat16])
    assert_close({"pool": pool[slots]}, {"pool": after}, TOLERANCE["ordinary"][torch.float32])


def test_small_ops_past_32_bit_offsets(gpu_backend):
    draw = normal(0)
    x = draw(65, 8192, 4096, dtype=torch.bfloat16)
    assert x[:-1].numel() >= LIMIT
    weight = draw(4096)
    functions = [
        lambda x: norm_add(x, x, weight, backend="triton"),
        lambda x: chunk_local_cumsum(x, backend=gpu_backend),
        lambda x: group_reduce_vector(x.unflatten(2, (32, 128)), 32, backend=gpu_backend).flatten(2),
    ]
    for function in functions:
        got = evaluate(function, ["out"], {"x": x}, {"out": x})
        alone = evaluate(function, ["out"], {"x": x[-1:]}, {"out": x[-1:]})
        assert_same({name: result[-1:] for name, result in got.items()}, alone)
