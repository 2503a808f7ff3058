import dataclasses
import importlib.util
import re

import pytest
import torch

from qwen_gdn import env
from tests.kernels import emulation
from tests.kernels.calls import ON_SM70
from tests.kernels.cases import Shape
from tests.kernels.emulation import hopper

WITH_SM70 = {
    "test_decode_pool", "test_decode_tree", "test_hard_numerics", "test_mixer", "test_rule", "test_sequences",
    "test_torch_compile",
}  # fmt: skip
WITH_TILELANG = {"test_hard_numerics", "test_mixer", "test_rule", "test_sequences", "test_sums", "test_torch_compile"}


@pytest.fixture
def triton_backend(monkeypatch):
    """Skips only where Triton cannot exist; if it declines for any other reason, the test fails."""
    if importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    if torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the Triton backend needs SM80")
    if not torch.cuda.is_available():
        from triton.runtime.interpreter import interpreter_builder as builder

        # A third of the interpreter's time goes into overflow checks, whose verdicts it drops outside debug mode.
        monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    return "triton"


@pytest.fixture
def sm70_backend(request):
    """Without a GPU the kernels are emulated: Turing's, or with a parameter of 70 Volta's."""
    with emulation.where_needed(getattr(request, "param", 75)):
        yield "sm70"


@pytest.fixture
def tilelang_backend(triton_backend):
    """Without a GPU the kernels are emulated."""
    with hopper.where_needed():
        yield "tilelang"


@pytest.fixture(params=["triton", "tilelang"])
def gpu_backend(request):
    return request.getfixturevalue(f"{request.param}_backend")


@pytest.fixture
def backend(request):
    return request.param if request.param == "reference" else request.getfixturevalue(f"{request.param}_backend")


def pytest_generate_tests(metafunc):
    """`backend` is each backend that has the test's op. test_sm70.py holds the emulated cases that CI can afford."""
    if "backend" in metafunc.fixturenames:
        names = ["reference", "triton"]
        if metafunc.module.__name__.rpartition(".")[2] in WITH_SM70:
            names.append(pytest.param("sm70", marks=pytest.mark.full))
        if metafunc.module.__name__.rpartition(".")[2] in WITH_TILELANG:
            names.append(pytest.param("tilelang", marks=pytest.mark.full))
        metafunc.parametrize("backend", names, indirect=True)


def pytest_collection_modifyitems(config, items):
    """Leaves out the cases of sm70 with other head sizes or other ops, and resolves `full_for_kernels`."""

    def applies(item):
        values = getattr(item, "callspec", None) and item.callspec.params
        if not values or values.get("backend") != "sm70":
            return True
        shapes = [value for value in values.values() if isinstance(value, Shape)]
        return all(shape.K == shape.V == 128 for shape in shapes) and str(values.get("call", "rule")) in ON_SM70

    items[:] = filter(applies, items)
    for item in items:
        if item.get_closest_marker("full_for_kernels") and item.callspec.params["backend"] != "reference":
            item.add_marker(pytest.mark.full)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """Skips the shared cases that TileLang is not meant for: other ops, fp32 and other head sizes."""
    try:
        return (yield)
    except ValueError as error:
        outside = re.match(r"backend='tilelang' cannot run .*?: (it (?:takes|has only) .*?)\. Leave", str(error))
        if outside and {"backend", "gpu_backend"} & set(pyfuncitem.fixturenames):
            pytest.skip(outside[1])
        raise


@pytest.fixture(autouse=True)
def no_preference(monkeypatch):
    monkeypatch.delenv(env.BACKEND, raising=False)
