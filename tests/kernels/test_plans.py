"""A call that follows a plan gives the bits of one that runs the backend's Python."""

import ctypes
import gc
from unittest import mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import _disable_current_modes

from tests.kernels.calls import CALLS
from tests.kernels.cases import DEVICE, dense, varlen


@pytest.fixture
def plans(triton_backend, monkeypatch):
    """Counts the plans that are followed. The interpreter is taught to take addresses, as a compiled kernel does."""
    from qwen_gdn.kernels.triton import plans, runtime

    def tensor_at(address, like):
        if not torch.is_tensor(like) or not like.numel():
            return like if torch.is_tensor(like) else address
        extent = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
        return torch.frombuffer((ctypes.c_char * (extent * like.itemsize)).from_address(address), dtype=like.dtype)

    def interpreted(done):
        return lambda programs, values: runtime._through_triton(
            done.kernel, programs, tuple(map(tensor_at, values, done.args)), done.constants
        )

    def unrecorded(*args, interpret=runtime._through_triton):
        with _disable_current_modes():  # the interpreter copies its arguments
            interpret(*args)

    if not torch.cuda.is_available():
        monkeypatch.setattr(runtime, "_through_triton", unrecorded)
        monkeypatch.setattr(runtime, "variant_of", interpreted)
        monkeypatch.setattr(plans, "_may_plan", lambda first: True)
    with mock.patch.object(plans._Plan, "follow", autospec=True, side_effect=plans._Plan.follow) as follow:
        yield follow


def unplanned(call, inputs):
    with mock.patch("qwen_gdn.kernels.triton.plans._may_plan", return_value=False):
        return call.run(inputs, backend="triton")


def assert_same_bits(got, want):
    assert got.keys() == want.keys()
    assert [name for name in want if not torch.equal(got[name], want[name])] == []


@pytest.mark.parametrize(
    ("name", "batch", "functions"),
    [("mixer", varlen(3), 2), ("step", dense(1, 1), 1), pytest.param("rule", dense(2, 3), 2, marks=pytest.mark.full)],
    ids=["mixer", "step", "rule"],
)
def test_a_plan_serves_other_values_at_other_addresses(plans, name, batch, functions):
    call = CALLS[name]
    first, second = call.inputs(batch), call.inputs(batch, seed=1)
    twice = {"k": first["q"]} if name == "rule" else {"b": first["a"]}
    for _ in range(2):
        call.run(first | twice, backend="triton")
    plans.reset_mock()
    got = call.run(second, backend="triton")
    assert plans.call_count == functions
    assert_same_bits(got, unplanned(call, second))


def test_a_call_that_copies_an_input_has_no_plan(plans):
    call = CALLS["step"]
    for seed in range(3):
        inputs = call.inputs(dense(1, 1), seed)
        inputs["initial_state"] = inputs["initial_state"].mT
        got = call.run(inputs, backend="triton")
    assert not plans.called
    assert_same_bits(got, unplanned(call, inputs))


@pytest.mark.gpu
def test_a_plan_is_kept_apart_from_other_layouts(plans):
    call, batch = CALLS["mixer"], varlen(70, 3)
    inputs = call.inputs(batch)
    x = inputs["x"]
    shifted = torch.empty(x.numel() + 1, dtype=x.dtype, device=DEVICE)[1:].view(x.shape).copy_(x)
    sliced = torch.cat([x, x], 2)[..., : x.shape[2]]
    for change in [{}, {"x": shifted}, {"x": sliced}, {"eps": 0.5}, {"a": inputs["a"].float()}] * 3:
        assert_same_bits(call.run(inputs | change, backend="triton"), unplanned(call, inputs | change))
    assert plans.call_count >= 10


@pytest.mark.gpu
def test_a_known_variant_skips_tritons_dispatch(triton_backend):
    call = CALLS["mixer"]
    want = call.run(inputs := call.inputs(varlen(5, 9)), backend="triton")
    with mock.patch("qwen_gdn.kernels.triton.runtime._through_triton", side_effect=AssertionError):
        assert_same_bits(unplanned(call, inputs), want)


def test_making_a_plan_keeps_no_argument_alive(plans):
    from qwen_gdn.kernels.triton.plans import planned

    function = planned(lambda x: [torch.empty_like(x)])
    gc.disable()  # a reference cycle would hold a layer's activations until some later collection
    try:
        for _ in range(3):
            x = torch.zeros(8, device=DEVICE)
            storage = StorageWeakRef(x.untyped_storage())
            function(x)
            del x
            assert storage.expired()
    finally:
        gc.enable()
