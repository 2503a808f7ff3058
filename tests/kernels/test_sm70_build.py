"""The SM70 sources compile for the real GPUs, and their cache survives crashes and company. No GPU is needed."""

import importlib.metadata
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from qwen_gdn import env
from qwen_gdn.kernels.launch import GpuInfo
from qwen_gdn.kernels.native import driver, nvrtc
from qwen_gdn.kernels.sm70 import build, runtime
from tests.kernels.emulation import WITH_MATMULS

INSTRUCTIONS = {70: b"mma.sync.aligned.m8n8k4", 75: b"mma.sync.aligned.m16n8k8"}
SMALL = ("peaks.cu", torch.float16, "compute_75")


@pytest.fixture
def nvrtc_12(monkeypatch):
    try:
        importlib.metadata.version("nvidia-cuda-nvrtc-cu12")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs nvidia-cuda-nvrtc-cu12, from the test extra")
    monkeypatch.setattr(torch.version, "cuda", "12.6")


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """A private cache, and a list of what has been compiled into it. An image is its file's name, many times."""
    names = []

    def compile_source(name, *rest):
        names.append(name)
        return nvrtc.Compiled(name.encode() * 50000, "")

    monkeypatch.setenv(env.CACHE_DIR, str(tmp_path / "cache"))
    monkeypatch.setattr(nvrtc, "compile_source", compile_source)
    return names


def targets():
    """Without tensor cores the two GPUs' code is the same, so CI compiles each such dtype for one of them."""
    for capability in INSTRUCTIONS:
        for dtype in build.ELEMENTS:
            in_ci = (capability, dtype) not in ((70, torch.float32), (75, torch.bfloat16))
            yield pytest.param(capability, dtype, marks=() if in_ci else pytest.mark.full)


@pytest.mark.parametrize(("capability", "dtype"), list(targets()), ids=str)
def test_every_kernel_fits_the_gpu(nvrtc_12, capability, dtype):
    for name, file in build.FILES.items():
        options = [*build.options(name, dtype), "--ptxas-options=-v"]
        log = nvrtc.compile_source(name, build.sources(name), f"sm_{capability}", options).log
        assert sorted(re.findall(r"entry function '(\w+)'", log)) == sorted(file.kernels)
        assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", log)) == {"0"}, log
        assert "bytes smem" not in log  # all is dynamic, and the sources assert that their share is enough
        assert build.shared_bytes(name, dtype) <= 64 * 1024


@pytest.mark.parametrize("capability", INSTRUCTIONS)
def test_fp16_matmuls_use_the_gpu_s_tensor_cores(nvrtc_12, capability):
    for name in WITH_MATMULS:
        options = build.options(name, torch.float16)
        ptx = nvrtc.compile_source(name, build.sources(name), f"compute_{capability}", options).image
        assert set(re.findall(rb"mma\.sync\.aligned\.\w+", ptx)) == {INSTRUCTIONS[capability]}


def test_too_little_shared_memory_does_not_compile(nvrtc_12):
    options = [*build.options("scan.cu", torch.float32)[:-1], "-DSHARED_BYTES=49152"]
    with pytest.raises(RuntimeError, match=r"(?s)could not compile scan\.cu.*too little shared memory"):
        nvrtc.compile_source("scan.cu", build.sources("scan.cu"), "compute_75", options)


def test_every_file_is_built_in_one_pass():
    assert (
        sorted(path.name for path in build.FOLDER.glob("*.cu")) == sorted(build.FILES) == sorted(sum(build.PASSES, ()))
    )


def test_a_missing_compiler_names_its_package(monkeypatch):
    monkeypatch.setattr(nvrtc, "_candidates", lambda major: [])
    with pytest.raises(RuntimeError, match="pip install nvidia-cuda-nvrtc-cu12"):
        nvrtc._library.__wrapped__(12)


def test_a_second_use_compiles_nothing(compiled):
    first = build.build_pass(build.PASSES[1], *SMALL[1:])
    assert build.build_pass(build.PASSES[1], *SMALL[1:]) == first
    assert sorted(compiled) == sorted(build.PASSES[1])


def test_an_image_is_named_after_all_that_it_is_built_from(compiled, monkeypatch):
    name, dtype, target = SMALL
    paths = {build.cache_path(*key) for key in (SMALL, (name, torch.float32, target), (name, dtype, "sm_75"))}
    edited = build.sources(name) | {"numbers.cuh": "// edited"}
    monkeypatch.setattr(build, "sources", lambda name: edited)
    assert len(paths | {build.cache_path(*SMALL)}) == 4


@pytest.mark.parametrize("damage", [lambda content: content[:-1], lambda content: b""], ids=["truncated", "empty"])
def test_a_damaged_image_is_built_again(compiled, damage):
    image, path = build.build(*SMALL), build.cache_path(*SMALL)
    path.write_bytes(damage(path.read_bytes()))
    assert build.build_pass(SMALL[:1], *SMALL[1:]) == {"peaks.cu": image}
    assert (len(compiled), build.cached(*SMALL)) == (2, image)


def test_an_interrupted_write_leaves_nothing(compiled, monkeypatch):
    def write_half(path, content):
        with path.open("wb") as file:
            file.write(content[: len(content) // 2])
        raise KeyboardInterrupt

    monkeypatch.setattr(build.Path, "write_bytes", write_half)
    with pytest.raises(KeyboardInterrupt):
        build.build(*SMALL)
    assert not list(build.cache_path(*SMALL).parent.iterdir())


def test_readers_always_find_a_whole_image_while_others_write(compiled):
    image = build.build(*SMALL)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda turn: (build.cached if turn % 2 else build.build)(*SMALL), range(80))) == {image}


def test_an_unwritable_cache_warns_and_goes_on(compiled, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.warns(UserWarning, match="QWEN_GDN_CACHE_DIR"):
        assert build.build(*SMALL)


def test_an_image_that_the_driver_refuses_is_built_again(compiled, monkeypatch):
    def load(index, image, kernels, shared_bytes):
        if image == b"too new":
            raise driver.DriverError
        return dict.fromkeys(kernels, image)

    monkeypatch.setattr(driver, "load", load)
    monkeypatch.setattr(runtime, "gpu_info", lambda device: GpuInfo(75, 65536, 40))
    monkeypatch.setattr(runtime, "_images", lambda names, dtype, target: dict.fromkeys(names, b"too new"))
    monkeypatch.delenv(env.SM70_TARGET, raising=False)
    functions, _ = runtime._loaded.__wrapped__("peaks.cu", torch.float16, 0)
    assert functions == {"find_peaks": build.cached("peaks.cu", torch.float16, "sm_75")}


@pytest.mark.parametrize("target", ["compute_80", "compute_61", "sm_70", "volta"])
def test_a_target_that_the_gpu_cannot_run(monkeypatch, target):
    monkeypatch.setenv(env.SM70_TARGET, target)
    with pytest.raises(ValueError, match=f"QWEN_GDN_SM70_TARGET is '{target}'.*compute_75"):
        build.target_for(75)
