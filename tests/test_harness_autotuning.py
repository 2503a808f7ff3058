"""Autotuned kernels are compiled ahead for an H100, which needs no GPU. Run as a script, this is the check itself."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@pytest.mark.full
def test_the_configs_that_the_autotuner_would_try_are_compiled_and_not_launched(tmp_path):
    settings = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    paths = [settings.get("PYTHONPATH"), str(Path(__file__).resolve().parents[1] / "scripts")]
    settings |= {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, __file__], env=settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def fill(x, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), 1.0)


def main():
    from triton.backends.compiler import GPUTarget

    from harness.autotuning import compiling_ahead

    driver = mock.Mock(get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=lambda: 0)
    triton.runtime.driver.set_active(driver)
    configs = [triton.Config({"BLOCK": size}) for size in (16, 32, 48, 64)]  # a range of 48 does not compile
    pruning = {"early_config_prune": lambda configs, arguments, **options: configs[1:]}
    kernels = [triton.autotune(some, [], pruning)(triton.jit(fill)) for some in (configs, configs[:1])]
    with compiling_ahead():
        for kernel in kernels:
            kernel[(1,)](torch.zeros(64))
    assert not driver.launcher_cls.called and not any(kernel.cache for kernel in kernels)
    with mock.patch.object(triton.compiler.compiler.ASTSource, "make_ir", side_effect=AssertionError):
        for kernel, size in zip((kernels[0], *kernels), (32, 64, 16), strict=True):
            kernel.fn.warmup(torch.zeros(64), grid=(1,), **triton.Config({"BLOCK": size}).all_kwargs())
    assert len(list(Path(os.environ["TRITON_CACHE_DIR"]).glob("*/*.cubin"))) == 3


if __name__ == "__main__":
    main()
