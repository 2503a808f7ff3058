"""What a new length costs: no compilation, and for a short sample no more than for a whole chunk."""

from unittest import mock

import pytest
import torch

from qwen_gdn import env, kernels
from qwen_gdn.kernels.sm70 import build
from qwen_gdn.kernels.sm70 import runtime as sm70_runtime
from qwen_gdn.kernels.triton import runtime as triton_runtime
from tests.kernels.calls import CALLS, Call, launches_of, variant_of
from tests.kernels.cases import dense, normal, varlen

LATER = (dense(1, 1025), dense(1, 512), dense(3, 7), dense(1, 1), varlen(64), varlen(1, 0, 300), varlen(*[63] * 16))
chunked = pytest.mark.parametrize("call", [CALLS["rule"], CALLS["mixer"]], ids=str)


def _rows(batch, *sizes):
    return normal(0)(*batch.axes, *sizes, dtype=torch.bfloat16)


def _add_norm(batch):
    return {"x": _rows(batch, 256), "y": _rows(batch, 256), "weight": normal(1)(256)}


def _rotation(batch):
    return {"x": _rows(batch, 2, 64), "weight": normal(1)(64)}


def _rotate(x, weight):
    table = x.detach()[:, :, :1, :16].contiguous()
    return kernels.decoder.norm_rotate(x, weight, table, table, 1e-6)


def _loss(x, weight):
    return kernels.fused_linear_cross_entropy(x, weight, x.new_zeros(len(x), dtype=torch.long))


DECODER = [
    Call("add_norm", lambda x, y, weight: kernels.decoder.add_norm(x, y, weight, 1e-6, x.dtype), _add_norm, ("x", "y")),
    Call("gated", lambda x: kernels.decoder.gated(x, x, True), lambda batch: {"x": _rows(batch, 256)}),
    Call("norm_rotate", _rotate, _rotation),
    Call("loss", _loss, lambda batch: {"x": _rows(batch, 8).flatten(0, 1), "weight": _rows(dense(1, 128), 8)[0]}),
]


@pytest.mark.parametrize("call", [*CALLS.values(), *DECODER], ids=str)
def test_no_length_or_packed_batch_needs_another_triton_variant(triton_backend, monkeypatch, call):
    def variants(batch):
        launches = launches_of(call, call.inputs(batch))
        return {variant_of(*launch) for launch in launches}

    monkeypatch.setenv(env.BACKEND, triton_backend)
    first = variants(dense(1, 1024))
    assert first
    for batch in LATER:
        assert variants(batch) == first, batch


def launches_on(backend, call, batch):
    """(kernel, variant, programs) of each launch, forward and backward. None of them runs."""
    launches = []

    def on_sm70(kernel, like, blocks, threads, args):
        launches.append((kernel, like.dtype, blocks))

    def on_triton(kernel, programs, *args):
        launches.append((kernel, args[-1], programs))

    with (
        mock.patch.object(sm70_runtime, "run", on_sm70),
        mock.patch.object(triton_runtime, "_through_triton", on_triton),
        mock.patch.object(triton_runtime, "_launch_compiled", on_triton),
        mock.patch("qwen_gdn.kernels.triton.plans._may_plan", return_value=False),
    ):
        call.run(call.inputs(batch), backend=backend)
    assert launches
    return launches


@chunked
def test_no_length_or_packed_batch_needs_another_sm70_kernel(sm70_backend, call):
    def compiled(batch):
        """The first launch of a kernel compiles all the files of its pass."""
        launches = launches_on(sm70_backend, call, batch)
        return {(files, x[1]) for x in launches for files in build.PASSES if build.FILE_OF[x[0]] in files}

    first, *later = map(compiled, (dense(1, 1024), *LATER))
    assert all(variants <= first for variants in later)


@chunked
@pytest.mark.parametrize("name", ["triton", "sm70"])
def test_short_samples_take_no_more_launches_or_programs_than_whole_chunks(request, name, call):
    backend = request.getfixturevalue(f"{name}_backend")
    short, whole, few = (launches_on(backend, call, varlen(*lengths)) for lengths in ([63] * 32, [64] * 32, [64] * 2))
    assert [launch[:2] for launch in short] == [launch[:2] for launch in whole] == [launch[:2] for launch in few]
    assert all(mine[2] <= theirs[2] for mine, theirs in zip(short, whole, strict=True))


@pytest.mark.large
@chunked
def test_short_samples_are_no_slower_than_whole_chunks(call):
    def milliseconds(inputs):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        call.run(inputs)
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    batches = [call.inputs(varlen(*[length] * 4096)) for length in (63, 64)]
    batches = [
        inputs | {name: None for name in inputs if name in ("initial_state", "conv_state")} for inputs in batches
    ]
    short, whole = map(min, zip(*([milliseconds(inputs) for inputs in batches] for _ in range(10)), strict=True))
    assert short < 1.1 * whole
