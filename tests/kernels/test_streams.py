"""On a GPU the ops only enqueue work: they never wait for it, and no new length compiles anything."""

import contextlib

import pytest
import torch

from qwen_gdn.kernels import varlen as index_tables
from tests.kernels.calls import CALLS, launches_of
from tests.kernels.cases import dense, varlen
from tests.kernels.harness import assert_same

pytestmark = pytest.mark.gpu
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=str)


@contextlib.contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@every_call
def test_no_host_synchronisation(gpu_backend, call):
    call.run(call.inputs(varlen(5, 6)), backend=gpu_backend)
    for batch in (varlen(70, 0, 131, 1), dense(2, 65), dense(1, 800)):
        inputs = call.inputs(batch)
        with no_synchronisation():
            got = call.run(inputs, backend=gpu_backend)
        assert_same(got, call.run(call.inputs(batch), backend=gpu_backend))


def test_boundaries_from_the_host_need_no_synchronisation(triton_backend):
    call = CALLS["rule"]
    inputs = call.inputs(varlen(70, 0, 9))
    want, on_host = call.run(inputs), inputs["cu_seqlens"].cpu()
    with no_synchronisation():
        moved, copied = call.run(inputs | {"cu_seqlens": on_host}), call.run(inputs, cu_seqlens_cpu=on_host)
        table = index_tables.prepare_chunk_indices(inputs["cu_seqlens"], 64, on_host)
    assert_same(moved, want)
    assert_same(copied, want)
    assert table.tolist() == [[0, 0], [0, 1], [2, 0]]


@every_call
def test_graph_replays_on_new_inputs_and_boundaries(gpu_backend, call):
    static = call.inputs(varlen(70, 0, 931, 1))
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call.run(static, backend=gpu_backend)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        got = call.run(static, backend=gpu_backend)
    for seed, batch in enumerate([varlen(1, 1, 1, 999), varlen(0, 365, 365, 272)], 1):
        inputs = call.inputs(batch, seed)
        tensors = {name: x for name, x in inputs.items() if torch.is_tensor(x)}
        for name, tensor in tensors.items():
            static[name].copy_(tensor)
        graph.replay()
        assert_same(got, call.run(inputs, backend=gpu_backend))
        assert_same({name: static[name] for name in tensors}, tensors)  # a pool has changed alike


@every_call
def test_every_length_and_packed_batch_takes_the_same_compiled_kernels(triton_backend, call):
    """Compares what each launch would run, so that variants which earlier tests compiled hide nothing."""

    def variants(batch):
        launches = launches_of(call, call.inputs(batch), backend=triton_backend)
        return {kernel.run(*args, grid=(1,), warmup=True, **constants).hash for kernel, args, constants in launches}

    first = variants(dense(1, 1024))
    assert first
    for batch in (
        dense(1, 1025),
        dense(1, 512),
        dense(3, 7),
        dense(1, 1),
        varlen(64),
        varlen(1, 0, 300),
        varlen(*[63] * 16),
    ):
        assert variants(batch) == first, batch


@every_call
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one(triton_backend, call):
    inputs = call.inputs(varlen(70, 3))
    got = call.run({name: x.to("cuda:1") if torch.is_tensor(x) else x for name, x in inputs.items()})
    assert_same({name: x.to("cuda:0") for name, x in got.items()}, call.run(inputs))
