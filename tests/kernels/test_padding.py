"""Tokens before the first boundary of `cu_seqlens`, and from its last one on, get zero outputs and gradients.

The padding rows of every input hold NaN here, and so does all freshly allocated memory.
"""

import functools
import math

import pytest
import torch

from qwen_gdn.kernels import chunk_local_cumsum, sm70
from tests.kernels import oracle
from tests.kernels.cases import BF16, DEVICE, FP16, FP32, PER_TOKEN, RELEASED, Shape, full, normal, varlen
from tests.kernels.harness import (
    MIXER,
    RECURRENT,
    RULE,
    assert_close,
    assert_same,
    cotangents_for,
    evaluate,
    expect,
    random_cotangents,
    run,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy warns of the NaNs in Triton's interpreter
trainable = pytest.mark.parametrize("op", [RULE, MIXER], ids=str)


@pytest.fixture(params=["reference", "triton", "tilelang", "sm70"])
def any_backend(request):
    return request.param if request.param == "reference" else request.getfixturevalue(f"{request.param}_backend")


@pytest.fixture(autouse=True)
def poisoned_memory(monkeypatch):
    """Launch plans allocate with `empty_strided`, and make their workspace of bytes. All bits set is a NaN."""

    def poisoning(allocate):
        def poisoned(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            with torch.utils._python_dispatch._disable_current_modes():  # a plan would take it for a computation
                if tensor.is_floating_point() or tensor.dtype == torch.uint8:
                    tensor.fill_(math.nan if tensor.is_floating_point() else 255)
            return tensor

        return poisoned

    for owner, name in [(torch.Tensor, "new_empty"), (torch, "empty_like"), (torch, "empty_strided")]:
        monkeypatch.setattr(owner, name, poisoning(getattr(owner, name)))


def is_per_token(name):
    return name.removeprefix("d_") in PER_TOKEN


def padded(tensors, before, after, value=math.nan):
    def pad(x):
        return torch.nn.functional.pad(x, (0, 0) * (x.ndim - 2) + (before, after), value=value)

    shifted = {"cu_seqlens": tensors["cu_seqlens"] + before} if "cu_seqlens" in tensors else {}
    return {name: pad(x) if is_per_token(name) else x for name, x in tensors.items()} | shifted


def assert_padded(got, want, before, after, tolerance):
    """`got` is `want` between exact zeros."""
    assert_close(got, padded(want, before, after, 0), tolerance)
    for name in filter(is_per_token, got):
        assert not got[name][:, :before].any(), name
        assert not got[name][:, got[name].shape[1] - after :].any(), name


def assert_padding_is_ignored(op, backend, inputs, before, after):
    cotangents = {} if op is RECURRENT else cotangents_for(op, inputs)
    got = run(op, backend, padded(inputs, before, after), padded(cotangents, before, after))
    assert_padded(got, expect(op, inputs, cotangents), before, after, op.tolerance(got[op.outputs[0]].dtype))


@trainable
@pytest.mark.parametrize(("before", "after"), [(70, 67), full(0, 28), full(3, 0)])
@pytest.mark.parametrize("shape", [FP16, full(BF16)], ids=str)
def test_outputs_and_gradients(any_backend, op, shape, before, after):
    inputs = op.inputs(shape, varlen(9, 0, 66)) | ({"use_qk_l2norm_in_kernel": True} if op is RULE else {})
    assert_padding_is_ignored(op, any_backend, inputs, before, after)


@trainable
def test_nothing_but_padding(any_backend, op):
    inputs = op.inputs(FP16, varlen(0))
    cotangents = random_cotangents(op, inputs)
    got = run(op, any_backend, padded(inputs, 2, 3), padded(cotangents, 2, 3))
    assert_same(got, padded(expect(op, inputs, cotangents), 2, 3, 0))


@pytest.mark.parametrize("any_backend", ["reference", "triton", "sm70"], indirect=True)
def test_recurrent_rule(any_backend):
    assert_padding_is_ignored(RECURRENT, any_backend, RECURRENT.inputs(FP16, varlen(3, 0, 2)), 2, 70)


@pytest.mark.parametrize("any_backend", ["reference", "triton", "tilelang"], indirect=True)
@pytest.mark.parametrize("reverse", [False, True])
def test_cumsum(any_backend, reverse):
    inputs = {"g": normal(0)(1, 75, 3), "cu_seqlens": varlen(70, 0, 5).cu_seqlens, "reverse": reverse}
    cotangents = {"o": normal(1)(1, 75, 3)}
    cumsum = functools.partial(chunk_local_cumsum, backend=any_backend)
    got = evaluate(cumsum, ["o"], padded(inputs, 67, 70), padded(cotangents, 67, 70))
    assert_padded(got, evaluate(oracle.cumsum, ["o"], inputs, cotangents), 67, 70, 1e-6)


def test_the_direct_sm70_entry_point_without_validation(sm70_backend):
    inputs = RULE.inputs(FP16, varlen(3, 4), states=False)
    o, state = sm70.chunk_gated_delta_rule_fwd_sm70_vlk_varlen(**padded(inputs, 2, 3), validate_cu_seqlens=False)
    assert_padded({"o": o, "state": state.mT}, expect(RULE, inputs), 2, 3, RULE.tolerance(torch.float16))


@trainable
def test_boundaries_on_the_host(op):
    inputs = op.inputs(FP32, varlen(3, 4))
    inputs["cu_seqlens"] = inputs["cu_seqlens"].cpu()
    assert_padding_is_ignored(op, None, inputs, 2, 3)


def test_a_host_copy_of_the_boundaries():
    inputs = padded(RULE.inputs(FP32, varlen(3, 4)), 2, 3)
    assert_same(run(RULE, None, inputs | {"cu_seqlens_cpu": inputs["cu_seqlens"].cpu()}), run(RULE, None, inputs))


@pytest.mark.parametrize(("length", "after"), [(200, 1400), full(330, 3000), full(130, 900)])
def test_hopper_with_fewer_chunks_than_ranges(tilelang_backend, length, after):
    """The number of ranges follows from T. Nothing decays here, so the state has to cross every split."""
    inputs = RULE.inputs(Shape(torch.bfloat16, 1, 1), varlen(length), "no decay")
    assert_padding_is_ignored(RULE, tilelang_backend, inputs, 0, after)


@pytest.mark.large
@trainable
@pytest.mark.parametrize("heads", [16, 32, 48])
@pytest.mark.parametrize(
    ("lengths", "before", "after"), [((4100,), 0, 28), ((300,), 1000, 7000), ((1500, 0, 63, 700), 129, 2000)], ids=str
)
def test_released_heads(any_backend, op, heads, lengths, before, after):
    """The third call follows a launch plan where there is one. The chunked fp64 reference is the oracle."""
    inputs = op.inputs(RELEASED[heads], varlen(*lengths), "no decay" if op is RULE else "ordinary")
    cotangents = random_cotangents(op, inputs)
    want = expect(op._replace(oracle=op.on("reference")), inputs, cotangents)
    if any_backend in ("triton", "tilelang") and op is RULE and max(lengths) > 4096:
        # These two miss the limit without padding too, which test_hard_numerics.py records.
        unpadded = run(op, any_backend, inputs, cotangents)
        want |= {name: unpadded[name].to(want[name]) for name in ("d_v", "d_beta")}
    for _ in range(3):
        got = run(op, any_backend, padded(inputs, before, after), padded(cotangents, before, after))
        assert_padded(got, want, before, after, op.tolerance(torch.bfloat16))


@pytest.mark.gpu
@trainable
@pytest.mark.parametrize("any_backend", ["triton", "tilelang", "sm70"], indirect=True)
def test_a_cuda_graph_follows_new_boundaries(any_backend, op):
    """Capturing would also fail on a host synchronization."""
    inputs = op.inputs(RELEASED[16], varlen(700, 324))
    cotangents, graph, stream = random_cotangents(op, inputs), torch.cuda.CUDAGraph(), torch.cuda.Stream(DEVICE)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            run(op, any_backend, inputs, cotangents)
    with torch.cuda.graph(graph, stream=stream):
        got = run(op, any_backend, inputs, cotangents)
    inputs["cu_seqlens"].copy_(torch.tensor([5, 300, 900]))
    graph.replay()
    assert_same(got, run(op, any_backend, inputs, cotangents))
    for name in filter(is_per_token, got):
        assert not got[name][:, :5].any() and not got[name][:, 900:].any(), name
