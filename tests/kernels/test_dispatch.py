import importlib.util
import inspect
import re
import subprocess
import sys
import warnings
from pathlib import Path
from typing import get_args

import pytest
import torch

from qwen_gdn import env
from qwen_gdn.kernels import chunk_gated_delta_rule, dispatch, sm70
from qwen_gdn.kernels.launch import GpuInfo
from qwen_gdn.kernels.spec import KERNELS_OF, MixerArgs, Op, OpSignature, RuleArgs
from tests.kernels import old_gpus
from tests.kernels.calls import CALLS, launches_of
from tests.kernels.cases import DEVICE, Shape, as_slices, dense, rule_inputs

every_call = pytest.mark.parametrize("call", CALLS.values(), ids=str)
TINY_HEADS = Shape(torch.float32, K=8, V=8)


@pytest.fixture(autouse=True)
def nothing_warned_yet(monkeypatch):
    monkeypatch.setattr(dispatch, "_warned", set())


@every_call
def test_which_calls_launch_triton_kernels(triton_backend, monkeypatch, call):
    def count(**options):
        return len(launches_of(call, call.inputs(dense(2, 3)), **options))

    named = count(backend="triton")
    assert named > 0
    assert count(backend="reference") == 0
    assert bool(count()) == (DEVICE.type == "cuda")
    monkeypatch.setenv(env.BACKEND, "triton")
    assert (count(), count(backend="reference")) == (named, 0)
    monkeypatch.setenv(env.BACKEND, "reference")
    assert (count(), count(backend="triton")) == (0, named)


@pytest.mark.parametrize("name", ["rule", "mixer", "cumsum", "norm", "norm_add"])
def test_the_backward_launches_kernels_too(triton_backend, name):
    inputs = CALLS[name].inputs(dense(2, 3))
    forward = launches_of(CALLS[name]._replace(trainable=False), inputs, backend="triton")
    assert len(launches_of(CALLS[name], inputs, backend="triton")) > len(forward)


@pytest.mark.parametrize(
    ("name", "sliced"),
    [("rule", ("q", "k", "v", "beta")), ("mixer", ("x", "z", "a", "b")), ("norm", ("x",)), ("group", ("buffer",))],
)
def test_slices_are_read_in_place(triton_backend, name, sliced):
    inputs = as_slices(CALLS[name].inputs(dense(2, 3)), sliced)
    launches = launches_of(CALLS[name]._replace(trainable=False), inputs, backend="triton")
    read = {argument.data_ptr() for _, arguments, _ in launches for argument in arguments if torch.is_tensor(argument)}
    assert {inputs[name].data_ptr() for name in sliced} <= read


@pytest.mark.parametrize(
    ("shape", "reason"), [(TINY_HEADS, "head sizes from 64 to 256"), (Shape(torch.float64), "not torch.float64")]
)
def test_a_named_backend_runs_or_raises(triton_backend, shape, reason):
    with pytest.raises(ValueError, match=f"backend='triton' cannot run.*{reason}.*'reference'"):
        chunk_gated_delta_rule(**rule_inputs(shape, dense(1, 2)), backend="triton")


def test_falling_back_warns_once(triton_backend, monkeypatch):
    if DEVICE.type == "cpu":
        monkeypatch.setenv(env.BACKEND, "triton")
    inputs = rule_inputs(TINY_HEADS, dense(1, 2))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outputs = [chunk_gated_delta_rule(**inputs)[0] for _ in range(3)]
    (message,) = [str(warning.message) for warning in caught if "qwen_gdn" in str(warning.message)]
    assert "'reference'" in message
    assert "head sizes from 64 to 256" in message
    assert torch.equal(outputs[0], chunk_gated_delta_rule(**inputs, backend="reference")[0])


@pytest.mark.filterwarnings("error")
def test_the_cpu_takes_the_reference_without_a_warning():
    assert dispatch.choose(None, "gated_delta_mixer", torch.device("cpu"), torch.bfloat16, 128, 128) == "reference"


@pytest.mark.parametrize("missing", ["C compiler", "Python.h"])
def test_triton_declines_without_the_tools_for_its_launcher(monkeypatch, tmp_path, missing):
    backend_module = dispatch.load("triton")
    monkeypatch.setattr(backend_module, "gpu_info", lambda device: GpuInfo(90, 227 * 1024, 132))
    monkeypatch.setattr(backend_module.sysconfig, "get_path", lambda *_: str(tmp_path))
    for name in ("PATH", "CPATH", "C_INCLUDE_PATH"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("CC", "cc" if missing == "Python.h" else "")
    assert missing in backend_module.decline(OpSignature("norm", torch.device("cuda"), torch.bfloat16))


@pytest.mark.parametrize(
    ("platform", "device", "advice"),
    [
        ("win32", "cuda", "pip install triton-windows, with a CUDA build of torch.*untested"),
        ("win32", "cpu", "a CUDA build of torch.*triton-windows.*untested"),
        ("linux", "cuda", "Triton is not installed.*pip install triton$"),
    ],
)
def test_a_missing_triton_is_named_before_its_build_tools(monkeypatch, tmp_path, platform, device, advice):
    backend_module = dispatch.load("triton")
    with monkeypatch.context() as patch:
        patch.setattr(backend_module, "gpu_info", lambda device: GpuInfo(90, 227 * 1024, 132))
        patch.setattr(importlib.util, "find_spec", lambda name: None)
        patch.setattr(torch.version, "cuda", "13.0" if device == "cuda" else None)
        patch.setattr(sys, "platform", platform)
        patch.setenv("PATH", str(tmp_path))
        for name in ("CC", "TRITON_INTERPRET"):
            patch.delenv(name, raising=False)
        reason = backend_module.decline(OpSignature("norm", torch.device(device), torch.bfloat16))
    assert re.search(advice, reason)


def test_windows_needs_no_gcc_and_is_not_offered_tilelang(triton_backend, monkeypatch, tmp_path):
    signature = OpSignature("gated_delta_mixer", torch.device("cuda", 0), torch.bfloat16, 128, 128)
    with old_gpus.reported(90), monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setenv("PATH", str(tmp_path))
        choice = dispatch.explain(signature)
    assert choice == ("triton", {})


@pytest.mark.parametrize("capability", [75, 90])
def test_another_convolution_width_takes_the_reference_with_a_warning(triton_backend, capability):
    with old_gpus.reported(capability), pytest.warns(UserWarning, match="convolution of width 4, not 3"):
        chosen = dispatch.choose(None, "gated_delta_mixer", torch.device("cuda", 0), torch.float16, 128, 128, True, 3)
    assert chosen == "reference"


@pytest.mark.parametrize("name", ["triton", "tilelang", "sm70"])
def test_a_backend_follows_the_protocol_of_each_of_its_ops(triton_backend, name):
    backend_module = dispatch.load(name)
    for protocol in {KERNELS_OF[op] for op in getattr(backend_module, "OPS", get_args(Op))}:
        for member, declared in inspect.getmembers(protocol, inspect.isfunction):
            if not member.startswith("_"):
                parameters = inspect.signature(getattr(backend_module, member)).parameters
                required = [key for key, parameter in parameters.items() if parameter.default is parameter.empty]
                assert ["self", *required] == list(inspect.signature(declared).parameters), member


@pytest.mark.parametrize(("op", "record"), [("rule_backward", RuleArgs), ("mixer_backward", MixerArgs)])
def test_a_schema_ends_with_the_fields_of_its_named_tuple(op, record):
    names = tuple(argument.name for argument in getattr(torch.ops.qwen_gdn, op).default._schema.arguments)
    assert names[-len(record._fields) :] == record._fields


def test_unknown_preference(monkeypatch):
    monkeypatch.setenv(env.BACKEND, "fastest")
    with pytest.raises(ValueError, match="QWEN_GDN_BACKEND is 'fastest'"):
        chunk_gated_delta_rule(**rule_inputs(TINY_HEADS, dense(1, 2)))


def test_importing_and_using_the_reference_loads_no_compiler():
    program = """
import sys, torch
import qwen_gdn.kernels, qwen_gdn.kernels.varlen
qwen_gdn.kernels.norm(torch.ones(2, 4))
print([name for name in ("transformers", "triton", "tilelang", "torch._dynamo") if name in sys.modules])
print(torch.cuda.is_initialized())
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[2], text=True)
    assert printed.split() == ["[]", "False"]


def choose_on_the_gpu(op, dtype=torch.float16, size=128, backend=None):
    return dispatch.choose(backend, op, torch.device("cuda", 0), dtype, *[size if op in sm70.OPS else 0] * 2)


@pytest.mark.parametrize("capability", [70, 75])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.filterwarnings("error")
def test_an_old_gpu_takes_sm70_or_pytorch_without_a_warning(capability, dtype):
    with old_gpus.reported(capability):
        chosen = {op: choose_on_the_gpu(op, dtype) for op in get_args(Op)}
        with pytest.raises(ValueError, match=f"needs SM80 or later, and this GPU is SM{capability}.*'sm70'"):
            choose_on_the_gpu("gated_delta_mixer", backend="triton")
    assert chosen == dict.fromkeys(chosen, "reference") | dict.fromkeys(sm70.OPS, "sm70")


def test_an_old_gpu_warns_once_of_bf16_and_once_of_other_heads():
    with old_gpus.reported(75), pytest.warns(UserWarning) as caught:
        assert {choose_on_the_gpu(op, torch.bfloat16) for op in sm70.OPS * 2} == {"sm70"}
        assert {choose_on_the_gpu(op, size=64) for op in sm70.OPS} == {"reference"}
    advice, fallback = (str(warning.message) for warning in caught)
    assert "dtype=torch.float16" in advice
    assert "heads of 128, not 64" in fallback


@pytest.mark.parametrize("op", ["gated_delta_mixer", "norm"])
def test_a_torch_without_code_for_the_gpu_names_the_build_to_install(op):
    with (
        old_gpus.reported(70, "cu130"),
        pytest.raises(RuntimeError, match=r"no code for this SM70.*CUDA 12\.6.*torch<2\.15"),
    ):
        choose_on_the_gpu(op)
    with old_gpus.reported(75, "cu130"):
        assert choose_on_the_gpu("gated_delta_mixer") == "sm70"


def test_a_gpu_before_volta_takes_pytorch():
    with old_gpus.reported(61), pytest.warns(UserWarning, match="needs SM70 or later"):
        assert choose_on_the_gpu("gated_delta_mixer") == "reference"


@pytest.mark.filterwarnings("error")
def test_a_preference_for_sm70_leaves_triton_out(monkeypatch):
    monkeypatch.setenv(env.BACKEND, "sm70")
    with old_gpus.reported(90):
        assert [choose_on_the_gpu(op, torch.bfloat16) for op in ("gated_delta_mixer", "norm")] == ["sm70", "reference"]
        with pytest.raises(ValueError, match="backend='sm70' cannot run norm"):
            choose_on_the_gpu("norm", backend="sm70")
