"""What only a GPU can show of the SM70 backend. Set QWEN_GDN_SM70_TARGET to run an older GPU's code."""

import gc
import threading

import pytest
import torch
from filelock import FileLock

from qwen_gdn import env
from qwen_gdn.kernels import gdn_decode_pool
from tests.kernels import oracle, test_sm70_direct, test_streams
from tests.kernels.calls import CALLS, ON_SM70
from tests.kernels.cases import BASIC, FP16, Shape, as_slices, dense, pool_inputs, varlen
from tests.kernels.harness import (
    MIXER,
    RECURRENT,
    RULE,
    TOLERANCE,
    assert_close,
    assert_same,
    expect,
    in_fp64,
    random_cotangents,
    run,
)

pytestmark = pytest.mark.gpu
every_call = pytest.mark.parametrize("call", [CALLS[name] for name in ON_SM70], ids=str)
trainable = pytest.mark.parametrize("op", [RULE, MIXER], ids=str)
LIMIT = 2**31


@pytest.fixture(autouse=True)
def preferred(no_preference, sm70_backend, monkeypatch):
    monkeypatch.setenv(env.BACKEND, sm70_backend)


@pytest.fixture
def the_whole_gpu(tmp_path_factory):
    with FileLock(tmp_path_factory.getbasetemp().parent / "large.lock"):
        yield
        gc.collect()
        torch.cuda.empty_cache()


@every_call
def test_no_host_synchronisation(call):
    test_streams.test_no_host_synchronisation("sm70", call)


@every_call
def test_graph_replays_on_new_inputs_and_boundaries(call):
    test_streams.test_graph_replays_on_new_inputs_and_boundaries("sm70", call)


@every_call
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one(call):
    test_streams.test_a_gpu_that_is_not_the_current_one("sm70", call)


@pytest.mark.parametrize("name", ["DENSE", "VARLEN", "POOL", "TREE"], ids=str.lower)
def test_direct_entry_points_replay_in_a_graph(name):
    function = getattr(test_sm70_direct, name)
    options = {"validate_cu_seqlens": False} if name == "VARLEN" else {}
    eager, static = (test_sm70_direct.arguments(function) for _ in range(2))
    want, graph = function(**eager, **options), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = function(**static, **options)
    graph.replay()
    assert_same(dict(enumerate(got)), dict(enumerate(want)))
    assert_same(static, eager)  # a pool has taken one step, not two


def test_a_thread_that_has_not_used_the_gpu():
    inputs, results = RECURRENT.inputs(FP16, dense(1, 3)), []
    run(RECURRENT, "sm70", inputs)  # frees blocks that the thread then takes, with no call of CUDA's own
    thread = threading.Thread(target=lambda: results.append(run(RECURRENT, "sm70", inputs)))
    thread.start()
    thread.join()
    assert_same(results[0], run(RECURRENT, "sm70", inputs))


@trainable
@pytest.mark.parametrize("regime", ["ordinary", "no decay"])
@pytest.mark.parametrize("shape", [x._replace(Hk=16, Hv=16 * n) for n, x in enumerate(BASIC, 1)], ids=str)
def test_a_full_gpu(op, regime, shape):
    """Enough blocks to contend for every SM, over many chunks; the chunked fp64 reference stands in as oracle."""
    inputs = op.inputs(shape, varlen(700, 63, 0, 300, 64, 1), regime)
    cotangents = random_cotangents(op, inputs)
    got = run(op, "sm70", inputs, cotangents)
    for _ in range(10):
        assert_same(run(op, "sm70", inputs, cotangents), got)
    assert_close(got, expect(op._replace(oracle=op.on("reference")), inputs, cotangents), op.tolerance(shape.dtype))


def test_a_gradient_that_grows_with_the_length():
    """Nothing decays or is erased, and every token asks the same: the state's gradient is 8,192 times that of o."""
    inputs = RULE.inputs(FP16, dense(1, 8192), "no decay", states=False) | {"scale": 1.0}
    inputs["q"], inputs["beta"] = torch.zeros_like(inputs["q"]), torch.full_like(inputs["g"], 1e-4)
    inputs["q"][..., 0] = 1
    cotangents, chunked = {"o": torch.full_like(inputs["v"], 2**-6)}, RULE._replace(oracle=RULE.on("reference"))
    assert_close(run(RULE, "sm70", inputs, cotangents), expect(chunked, inputs, cotangents), RULE.tolerance(FP16.dtype))


def assert_the_last_equal_their_run_alone(op, shape, batch, first, backward):
    inputs, stop = op.inputs(shape, batch, states=False), len(batch.lengths)
    cotangents = random_cotangents(op, inputs, states=False) if backward else {}
    got = run(op, "sm70", inputs, cotangents)
    part = batch.select(inputs, first, stop) | {"cu_seqlens": varlen(*batch.lengths[first:]).cu_seqlens}
    alone = run(op, "sm70", inputs | part, batch.select(cotangents, first, stop))
    assert_same(batch.select(got, first, stop), {name: alone[name] for name in batch.select(got, first, stop)})
    return got


@pytest.mark.large
def test_records_past_32_bit_offsets(the_whole_gpu):
    """875 chunks of 64 heads, with 45,056 elements each."""
    assert_the_last_equal_their_run_alone(MIXER, Shape(torch.float16, 16, 64), varlen(*[2000] * 14), 13, True)


@pytest.mark.large
def test_rows_past_32_bit_offsets(the_whole_gpu):
    got = assert_the_last_equal_their_run_alone(MIXER, Shape(torch.float16, 16, 64), varlen(*[16500] * 16), 15, False)
    assert got["y"].numel() > LIMIT


@pytest.mark.large
@pytest.mark.parametrize("op", [MIXER, RECURRENT], ids=str)
def test_states_past_32_bit_offsets(the_whole_gpu, op):
    assert assert_the_last_equal_their_run_alone(op, FP16, varlen(*[2] * 66000), 65500, False)["state"].numel() > LIMIT


@pytest.mark.large
def test_slices_with_a_long_row_stride(the_whole_gpu):
    inputs = MIXER.inputs(FP16, dense(1, 60000))
    cotangents, sliced = random_cotangents(MIXER, inputs), as_slices(inputs, ("x", "z", "a", "b"), 16, 36864)
    assert sliced["x"].stride(1) * 59999 > LIMIT
    assert_same(run(MIXER, "sm70", sliced, cotangents), run(MIXER, "sm70", inputs, cotangents))


@pytest.mark.large
def test_pool_past_32_bit_offsets(the_whole_gpu):
    slots = [2099, 0, 2048]
    inputs = pool_inputs(Shape(torch.float16, 16, 64), slots, 2100)
    want, after = oracle.pool(**in_fp64(inputs | {"state": inputs["state"][slots], "state_indices": torch.arange(3)}))
    assert_close({"output": gdn_decode_pool(**inputs)}, {"output": want}, TOLERANCE["ordinary"][torch.float16])
    assert_close({"pool": inputs["state"][slots]}, {"pool": after}, TOLERANCE["ordinary"][torch.float32])
