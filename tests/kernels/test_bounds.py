"""Boundaries on a GPU are never read back, so malformed ones reach the kernels, which must stay inside their tensors.

The interpreter checks every address here. On a GPU, let the sanitizer do so:

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 python -m pytest tests/kernels/test_bounds.py
"""

import pytest
import torch

from qwen_gdn.kernels.ops import checks
from tests.kernels.calls import CALLS
from tests.kernels.cases import DEVICE, dense, full, varlen
from tests.kernels.harness import assert_same

BATCH = varlen(66, 0, 4)
MALFORMED = {
    "past the end": [0, 60, 80, 5000],
    "negative": [-70, -1, 3, 70],
    "decreasing": [70, 66, 2, 0],
    "overlapping": [0, 70, 0, 70],
    "short": [9, 9, 10, 12],
    "extreme": [2**31 - 1, -(2**31), 2**31 - 1, -(2**31)],
}
IN_CI = ("past the end", "negative", "decreasing")


class StrayAccess(Exception):
    pass


@pytest.fixture
def guarded(triton_backend, monkeypatch):
    """In the interpreter, raises on a load or store outside the tensors that the kernel was given."""
    if DEVICE.type == "cuda":
        return
    import numpy as np
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    stock_run, stock_load = InterpretedFunction.run, InterpreterBuilder.create_masked_load
    stock_store, spans = InterpreterBuilder.create_masked_store, []

    def run(kernel, *args, **kwargs):
        storages = [x.untyped_storage() for x in args if torch.is_tensor(x)]
        spans[:] = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
        return stock_run(kernel, *args, **kwargs)

    def check(pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if addresses.size and not any(start <= addresses.min() and addresses.max() < end for start, end in spans):
            raise StrayAccess

    def load(builder, pointers, mask, *rest, **options):
        check(pointers, mask)
        return stock_load(builder, pointers, mask, *rest, **options)

    def store(builder, pointers, value, mask, *rest, **options):
        check(pointers, mask)
        return stock_store(builder, pointers, value, mask, *rest, **options)

    monkeypatch.setattr(InterpretedFunction, "run", run)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", load)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_store", store)
    monkeypatch.setattr(checks, "_check_boundaries", lambda *arguments: None)  # as if they were on a GPU


@pytest.mark.parametrize("name", [full("rule"), "recurrent", "mixer", "tree", "cumsum"])
@pytest.mark.parametrize("fault", [*IN_CI, *(full(x) for x in MALFORMED if x not in IN_CI)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from NumPy, on tokens that no sequence wrote
def test_malformed_cu_seqlens(guarded, name, fault):
    batch, bounds = BATCH, MALFORMED[fault]
    if name in ("recurrent", "tree"):  # they have no chunks, so a few tokens show as much
        batch, bounds = varlen(6, 0, 1), [bound // 10 if abs(bound) < 2**30 else bound for bound in bounds]
    inputs = CALLS[name].inputs(batch)
    CALLS[name].run(inputs | {"cu_seqlens": inputs["cu_seqlens"].new_tensor(bounds)}, backend="triton")
    tensors = {name: x for name, x in CALLS[name].inputs(batch).items() if torch.is_tensor(x) and name != "state"}
    assert_same({name: inputs[name] for name in tensors}, tensors)


@pytest.mark.parametrize("bounds", [[-70, 5000], [400, 9], full([500, 600])], ids=str)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_malformed_cu_seqlens_of_a_shared_sequence(guarded, bounds):
    """This length is divided among several programs."""
    call = CALLS["rule"]._replace(trainable=False)
    inputs = call.inputs(varlen(520))
    got = call.run(inputs | {"cu_seqlens": inputs["cu_seqlens"].new_tensor(bounds)}, backend="triton")
    assert got["state"].isfinite().all()


@pytest.mark.parametrize("name", [full("rule"), "mixer", full("cumsum")])
@pytest.mark.parametrize("fault", [full(x) for x in MALFORMED if x != "short"] + ["short"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_malformed_cu_seqlens_on_hopper(guarded, tilelang_backend, name, fault):
    """The first sequence is long enough to be split."""
    inputs = CALLS[name].inputs(varlen(560, 0, 70))
    bounds = [bound * 9 if abs(bound) < 2**20 else bound for bound in MALFORMED[fault]]
    given = {key: x.clone() for key, x in inputs.items() if torch.is_tensor(x)}
    CALLS[name].run(inputs | {"cu_seqlens": inputs["cu_seqlens"].new_tensor(bounds)}, backend=tilelang_backend)
    assert_same({key: inputs[key] for key in given}, given)


@pytest.mark.parametrize("call", CALLS.values(), ids=str)
def test_ragged_tails(guarded, call):
    results = call.run(call.inputs(dense(3, 5)), backend="triton")
    assert all(result.isfinite().all() for result in results.values())


def test_slots_outside_the_pool(guarded):
    inputs = CALLS["pool"].inputs(dense(1, 4))
    inputs["state_indices"] = inputs["state_indices"].new_tensor([-1, 4, 2**31 - 1, -(2**31)])
    assert not CALLS["pool"].run(inputs, backend="triton")["out"].any()


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the guard is the interpreter's")
def test_the_guard_notices_a_stray_load(guarded):
    from triton.runtime.errors import InterpreterError

    from qwen_gdn.kernels.triton import norm_forward

    with pytest.raises(InterpreterError, match="StrayAccess"):
        norm_forward(torch.ones(1, 8), None, torch.ones(7), None, False, 1e-6, False)
