"""The ops under torch.compile, and the shape functions that it relies on."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.kernels.calls import CALLS
from tests.kernels.cases import dense, full, full_for_kernels, varlen
from tests.kernels.harness import TOLERANCE, assert_close, assert_same

every_call = pytest.mark.parametrize("call", CALLS.values(), ids=str)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def eager_and_compiled(call, compiled, batch, backend):
    """Each side has inputs of its own, and a pool counts among the results."""
    sides = []
    for function in (None, compiled):
        inputs = call.inputs(batch)
        results = call.run(inputs, function, backend=backend)
        sides.append(results | {"pool": inputs["state"]} if "state" in inputs else results)
    return sides


@pytest.mark.parametrize(
    "call", [call if name in ("mixer", "cumsum") else full_for_kernels(call) for name, call in CALLS.items()], ids=str
)
def test_one_graph_forward_and_backward(backend, call):
    compiled = torch.compile(call.function, fullgraph=True, backend="aot_eager")
    want, got = eager_and_compiled(call, compiled, dense(2, 3), backend)
    assert_close(got, want, TOLERANCE["ordinary"][torch.float32])


# The mixer has the chunked rule's kernels, and test_hopper.py compiles that op's autograd function.
@pytest.mark.parametrize("call", [full(call) if name == "rule" else call for name, call in CALLS.items()], ids=str)
def test_one_graph_serves_every_length(triton_backend, call):
    compiled = torch.compile(call.function, fullgraph=True, dynamic=True, backend="aot_eager")
    # The first sizes equal no other size of the inputs, or the compiler would take them for one symbol.
    first, second = (varlen(5, 0, 6, 1, 1), varlen(17, 2, 1)) if call.takes_cu_seqlens else (dense(3, 7), dense(5, 3))
    assert_same(*eager_and_compiled(call, compiled, first, triton_backend))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(*eager_and_compiled(call, compiled, second, triton_backend))


@pytest.mark.full
@pytest.mark.parametrize("name", ["rule", "recurrent", "mixer", "pool", "norm_add"])
def test_inductor(triton_backend, name):
    compiled = torch.compile(CALLS[name].function, fullgraph=True, options={"compile_threads": 1})
    want, got = eager_and_compiled(CALLS[name], compiled, varlen(5, 0, 6), triton_backend)
    assert_same(got, want)


@every_call
@pytest.mark.parametrize("packed", [pytest.param(False, marks=pytest.mark.full), True], ids=["dense", "packed"])
def test_custom_ops_match_their_schemas_and_shape_functions(triton_backend, call, packed):
    recorded = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "qwen_gdn":
                recorded.append((function, [x.detach() if torch.is_tensor(x) else x for x in args]))
            return function(*args, **kwargs or {})

    inputs = call.inputs(varlen(3, 2) if packed else dense(2, 2))
    with Recorder():
        call.run(inputs, backend=triton_backend)
    assert recorded
    for function, args in recorded:
        torch.library.opcheck(function, tuple(args), test_utils=("test_schema", "test_faketensor"))
