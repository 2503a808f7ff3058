"""Compiling the TileLang kernels without a GPU, their cache, and who waits for them."""

import importlib.util
import json
import os
import re
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from unittest import mock

import pytest
import torch

from qwen_gdn import env, report
from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.native import cache
from qwen_gdn.kernels.tilelang import build
from tests.kernels import old_gpus
from tests.kernels.emulation.hopper import LOWER, lowered

pytestmark = pytest.mark.skipif(importlib.util.find_spec("tilelang") is None, reason="TileLang is not installed")
ROOT = Path(__file__).resolve().parents[2]
GPU = torch.device("cuda", 0)
MOST_SPILLED = {"backward": 16}  # bytes

# The real compiler with its slow part replaced: it notes the attempt, waits for a file, and obeys what that holds.
STAND_IN = """
import os, pathlib, sys, time
from qwen_gdn.kernels.tilelang import build, compiler

def compile_all(names, element):
    folder = pathlib.Path(__file__).parent
    (folder / f"attempt-{os.getpid()}").touch()
    while not (folder / "go").exists():
        time.sleep(0.02)
    if error := (folder / "go").read_text():
        raise ImportError(error)
    return build.to_bytes({name: build.Image({"n": "int"}, 32, 0, name.encode()) for name in names})

compiler._compile_all = compile_all
compiler.main(sys.argv[1])
"""


@pytest.mark.parametrize(
    "dtype",
    [torch.bfloat16, *(pytest.param(x, marks=pytest.mark.full) for x in (torch.float16, torch.float32))],
    ids=str,
)
def test_every_kernel_compiles_for_hopper_within_its_budget(dtype):
    from qwen_gdn.kernels.tilelang.compiler import compile_text

    def check(name):
        text, _, _, shared_bytes = lowered(dtype)[name]
        log = compile_text(text, build.ELEMENTS[dtype]).log
        assert shared_bytes <= 227 * 1024, name
        assert int(re.search(r"(\d+) bytes spill stores", log)[1]) <= MOST_SPILLED.get(name, 0), name
        assert "Performance Loss" not in log, log  # matmuls serialized, or a change of registers ignored
        if name in build.RULE and name != "chain":
            state, *others = map(int, re.findall(r"set_registers<(\d+)>", text))  # the last two may share a role
            assert 2 * state + others[0] + others[-1] <= 512, name

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(check, build.kernels_for(dtype)))


@pytest.mark.full
def test_the_triton_stage_compiles_for_hopper():
    command = [sys.executable, "-m", "tests.kernels.compile_targets", "90", "bfloat16", "128", "128", "hopper"]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    kernels = list(map(json.loads, subprocess.check_output(command, cwd=ROOT, env=environment).splitlines()))
    assert [kernel["kernel"] for kernel in kernels] == ["_schedule"] * 2
    assert all(kernel["stack"] == 0 and kernel["shared"] <= 227 * 1024 for kernel in kernels)


@pytest.fixture
def new_process(monkeypatch, tmp_path):
    """An empty cache. Each call forgets what this process knows of it."""

    def forget():
        monkeypatch.setattr(build, "_loaded", {})
        monkeypatch.setattr(build, "_started", started := {})
        monkeypatch.setattr(build, "_unstarted", {})
        monkeypatch.setattr(dispatch, "_warned", set())
        dispatch.decline.cache_clear()
        runs.append(started)

    runs = []
    monkeypatch.setenv(env.CACHE_DIR, str(tmp_path / "cache"))
    forget()
    yield forget
    for run in (run for started in runs for run in started.values()):
        run.process.kill()
        run.process.wait()
    dispatch.decline.cache_clear()


@pytest.fixture
def compiler(new_process, monkeypatch, tmp_path):
    """The stand-in's folder, on what looks like a Hopper GPU."""
    (tmp_path / "stand_in.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(build, "_COMPILER", "stand_in")
    with old_gpus.reported(90):
        yield tmp_path


def choose(training, dtype=torch.bfloat16, size=128, op="gated_delta_mixer"):
    return dispatch.choose(None, op, GPU, dtype, size, size, training)


def attempts(folder):
    return len(list(folder.glob("attempt-*")))


def test_the_real_compiler_fills_the_cache(new_process):
    images = build.images(torch.float32)
    assert [(name, image.cubin[:4]) for name, image in images.items()] == [(name, b"\x7fELF") for name in build.SUMS]
    new_process()
    assert build.is_ready(torch.float32)
    assert build.images(torch.float32) == images
    assert "tilelang" not in sys.modules


@pytest.mark.filterwarnings("error::UserWarning")
def test_inference_never_waits_and_the_next_process_gains(compiler, new_process, monkeypatch):
    monkeypatch.chdir(compiler)
    monkeypatch.setenv(env.CACHE_DIR, "relative")
    monkeypatch.setattr(sys, "path", [compiler, *sys.path])  # scripts put a Path there
    assert "not compiled yet" in report._backends(("gated_delta_mixer",), GPU, torch.bfloat16, 128, 128)[-1]
    assert choose(False) == "triton"
    (compiler / "go").touch()
    build._started[torch.bfloat16].wait()
    assert build.cache_path(torch.bfloat16).exists()
    assert choose(False) == "triton"  # so that one process gives the same bits throughout
    assert (choose(True), choose(False)) == ("tilelang", "tilelang")
    new_process()
    assert choose(False) == choose(False, op="chunk_gated_delta_rule") == "tilelang"
    assert choose(True, torch.float32) == choose(True, size=64) == choose(True, size=0, op="norm") == "triton"
    assert attempts(compiler) == 1


@pytest.mark.parametrize("training", [False, True])
def test_a_failed_compile_warns_once_and_triton_runs(compiler, training):
    (compiler / "go").write_text("libz3.so is missing")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        first = choose(training)
        build._started[torch.bfloat16].wait()
        assert {first, choose(training), choose(training)} == {"triton"}
    (message,) = [str(warning.message) for warning in caught if warning.category is UserWarning]
    assert re.search(r"ImportError: libz3.so is missing.*pip install tilelang", message)
    with pytest.raises(ValueError, match=r"backend='tilelang' cannot run.*libz3"):
        dispatch.choose("tilelang", "gated_delta_mixer", GPU, torch.bfloat16, 128, 128)
    assert attempts(compiler) == 1


def test_after_a_worker_dies_the_compiler_does_the_work_itself(monkeypatch):
    from qwen_gdn.kernels.tilelang import compiler

    images = {name: build.Image({}, 32, 0, name.encode()) for name in build.SUMS}
    monkeypatch.setattr(compiler, "ProcessPoolExecutor", mock.Mock(side_effect=BrokenProcessPool))
    monkeypatch.setattr(compiler, "_compile_kernel", lambda name, element: images[name])
    assert compiler._compile_all(build.SUMS, "f32") == build.to_bytes(images)


def test_a_compiler_that_cannot_start_or_ends_silently_is_a_failure(compiler, new_process, monkeypatch):
    for program, cause in [("/no/such/python", "did not start"), ("true", "could not compile")]:
        monkeypatch.setattr(sys, "executable", program)
        new_process()
        with pytest.warns(UserWarning, match=cause):
            assert choose(True) == "triton"
        assert not build.cache_path(torch.bfloat16).exists()


def test_without_tilelang_a_filled_cache_still_serves(compiler, new_process, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "tilelang" else find_spec(name))
    with pytest.warns(UserWarning, match="TileLang is not installed; run pip install tilelang"):
        assert choose(True) == "triton"
    cache.write(build.cache_path(torch.bfloat16), build.to_bytes({}))
    new_process()
    assert choose(False) == "tilelang"


@pytest.mark.parametrize("count", [2, pytest.param(8, marks=pytest.mark.full)])
def test_processes_that_start_together_compile_once_and_survive_a_kill(compiler, count):
    victim = build._Compile(torch.bfloat16)
    while not attempts(compiler) and victim.process.poll() is None:
        time.sleep(0.02)
    others = [build._Compile(torch.bfloat16) for _ in range(count)]
    victim.process.kill()
    victim.wait()
    assert not build.is_ready(torch.bfloat16)
    (compiler / "go").touch()
    for run in others:
        run.wait()
    assert [run.failure() for run in others] == [None] * count
    assert attempts(compiler) == 2
    assert build.images(torch.bfloat16)["scan"].cubin == b"scan"


@pytest.mark.full
def test_a_damaged_or_unwritable_cache_costs_only_time(compiler, new_process, monkeypatch):
    (compiler / "go").touch()
    images, path = build.images(torch.bfloat16), build.cache_path(torch.bfloat16)
    path.write_bytes(path.read_bytes()[:-1])
    new_process()
    assert (build.images(torch.bfloat16), attempts(compiler)) == (images, 2)
    monkeypatch.setenv(env.CACHE_DIR, str(compiler / "go" / "cache"))
    new_process()
    with pytest.warns(UserWarning, match="cannot write to"):
        assert build.images(torch.bfloat16) == images


@pytest.mark.full
def test_the_idle_passes_would_change_no_kernel(tmp_path):
    without = lowered(torch.bfloat16)
    restore = "from qwen_gdn.kernels.tilelang.programs import lowering\nassert lowering._IDLE\nlowering._IDLE = ()\n"
    command = [sys.executable, "-c", restore + LOWER, tmp_path / "lowered.json", "bf16", *without]
    subprocess.run(command, cwd=ROOT, check=True)
    assert json.loads((tmp_path / "lowered.json").read_text()) == without


ORPHAN = """
import os, sys, time
from pathlib import Path
from qwen_gdn.kernels.tilelang import compiler
parent = os.getpid()
with compiler._locked(Path(sys.argv[1])):
    if os.fork():
        os._exit(0)
    while os.getppid() == parent:
        time.sleep(0.01)
    print("orphaned", flush=True)
    sys.stdin.read()
    compiler._die_with_parent(parent)
    print("still alive", flush=True)
"""


def test_a_worker_that_outlives_the_compiler_holds_no_lock_and_ends(tmp_path):
    import fcntl

    command, pipe = [sys.executable, "-c", ORPHAN, tmp_path / "lock"], subprocess.PIPE
    with subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe, text=True) as process:
        assert process.stdout.readline() == "orphaned\n"
        for lock in (fcntl.flock, fcntl.lockf):
            with (tmp_path / "lock").open("a") as file:
                lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert process.communicate()[0] == ""
