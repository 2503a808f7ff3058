"""Repeated launches bypass Triton's dispatch, and must hand its launcher just what Triton would. No GPU is needed."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.kernels.calls import CALLS, launches_of
from tests.kernels.cases import varlen


@pytest.mark.parametrize("call", CALLS.values(), ids=str)
def test_every_argument_is_given_by_position_or_as_a_constant(triton_backend, call):
    launches = launches_of(call, call.inputs(varlen(3, 2)), backend=triton_backend)
    assert launches
    for kernel, args, constants in launches:
        assert set(kernel.arg_names[len(args) :]) <= constants.keys()
        assert all(torch.is_tensor(arg) or type(arg) in (int, float, type(None)) for arg in args)


def test_a_repeated_launch_equals_tritons_own():
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    root = Path(__file__).resolve().parents[2]
    result = subprocess.run([sys.executable, "-m", __name__], cwd=root, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]


def compare_launches():
    """Real compiled kernels, with a driver that only records. It needs a process without the interpreter."""
    import triton
    from triton.backends.compiler import GPUTarget

    from qwen_gdn.kernels.triton import group_reduce, runtime

    calls = []

    def record(*args):
        before, after = args[:6], args[9:]  # between them stand the hooks and their metadata
        calls.append([*before, *(arg.data_ptr() if torch.is_tensor(arg) else arg for arg in after)])

    driver = mock.Mock(get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=lambda: 0)
    driver.get_current_stream = lambda device: 7
    driver.launcher_cls = lambda source, metadata: record
    driver.utils.get_device_properties = lambda device: {"max_shared_mem": 2**16}
    driver.utils.load_binary = lambda *_: (object(), object(), 0, 0, 1024)
    triton.runtime.driver.set_active(driver)
    runtime.current_stream = driver.get_current_stream

    flat, launches = torch.zeros(4096), []
    buffers = [
        flat[:256].view(1, 4, 4, 16),
        flat[:320].view(1, 5, 4, 16),  # another length: the same variant
        flat[1:257].view(1, 4, 4, 16),  # unaligned
        flat[:260].view(1, 4, 65)[..., :64].unflatten(2, (4, 16)),  # an odd stride
        flat[:256].view(1, 4, 4, 16).half(),
        flat[:256].view(1, 2, 4, 32),
    ]
    with runtime.tracing(lambda *launch: launches.append(launch)):
        for buffer in buffers:
            group_reduce(buffer, 2)
    for kernel, args, constants in launches:
        runtime._launch_compiled(kernel, 3, 0, args, constants)
        with mock.patch.object(runtime, "_through_triton", side_effect=AssertionError("the variant was not kept")):
            runtime._launch_compiled(kernel, 3, 0, args, constants)
        runtime._through_triton(kernel, 3, args, constants)
        assert calls[-3] == calls[-2] == calls[-1], calls[-3:]
    assert len({call[4] for call in calls}) == len(buffers) - 1


if __name__ == "__main__":
    compare_launches()


@pytest.mark.gpu
def test_kernels_that_compile_ahead_do_not_run_and_are_ready_afterwards(monkeypatch):
    import threading

    import triton

    from qwen_gdn.kernels import decode

    def normalize(size):
        out = torch.zeros(2, size, device="cuda")
        decode.normalize(torch.ones_like(out), decode.Norm(out.new_zeros(size), 0.0, out), first=True)
        return out

    threads, sizes = [], (1237, 1239)  # that no other test has
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **details: threads.append(threading.get_ident())
    )
    with decode.compiling_ahead():
        assert not any(normalize(size).any() for size in (*sizes, *sizes))
    for size in sizes:
        torch.testing.assert_close(normalize(size), torch.ones(2, size, device="cuda"))
    assert len(threads) == 2 and threading.get_ident() not in threads


def test_a_compile_thread_builds_a_launcher_but_leaves_the_kernel_without_one(triton_backend, monkeypatch):
    """Reading a kernel's `run` would attach the launcher, which may be the one that another thread has just loaded."""
    from qwen_gdn.kernels.triton import runtime

    compiled = mock.Mock(spec=["src", "metadata"])
    monkeypatch.setattr(runtime, "driver", driver := mock.Mock())
    runtime._compile(mock.Mock(**{"run.return_value": compiled}), -1, (), {})
    driver.active.launcher_cls.assert_called_once_with(compiled.src, compiled.metadata)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_only_a_plain_first_call_warms_up(monkeypatch):
    from qwen_gdn.kernels.autograd import warm_up
    from qwen_gdn.kernels.spec import RuleArgs

    def call(q):
        answers.append(
            warm_up.is_first("compile", RuleArgs(q, q, q, *[q[..., 0]] * 2, None, None, 1.0, False, False), False)
        )
        return q.sum()

    monkeypatch.setattr(warm_up, "_seen", set())
    answers, q = [], torch.ones(1, 2, 1, 4)
    torch.func.grad(call)(q)
    torch.jit.trace(call, q, check_trace=False)
    call(q), call(q)
    assert answers == [False, False, True, False]


@pytest.mark.parametrize(("training", "traced"), [(False, {"_scan"}), (True, {"_schedule", "_scan", "_scan_backward"})])
def test_a_first_call_compiles_ahead_while_tilelang_is_not_ready(monkeypatch, training, traced):
    pytest.importorskip("triton")
    from qwen_gdn.kernels import dispatch
    from qwen_gdn.kernels.autograd import warm_up
    from qwen_gdn.kernels.spec import OpSignature, RuleArgs
    from qwen_gdn.kernels.triton import runtime

    names, tracing = set(), runtime.tracing
    monkeypatch.setattr(runtime, "tracing", lambda start: tracing(lambda kernel, *_: names.add(kernel.fn.__name__)))
    monkeypatch.setattr(warm_up, "_seen", set())
    monkeypatch.setattr(dispatch, "choose", lambda *request: "triton")
    monkeypatch.setattr(dispatch, "explain", lambda signature: dispatch.Choice("tilelang", {}))
    q, g = torch.ones(1, 2, 1, 128, dtype=torch.bfloat16), torch.zeros(1, 2, 1)
    signature = OpSignature("chunk_gated_delta_rule", torch.device("cuda"), q.dtype, 128, 128)
    warm_up.compile_kernels(signature, RuleArgs(q, q, q, g, g, None, None, 1.0, False, False), training)
    assert names & {"_schedule", "_scan", "_scan_backward"} == traced
