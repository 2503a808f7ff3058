"""The package as a user installs it, in a fresh environment outside the checkout."""

import re
import shutil
import subprocess

import pytest
import torch

from tests.modeling import tiny
from tests.shipping.environment import ROOT, Environment, files_of_package

# The environment already has the dependencies and the build backend, so nothing is downloaded.
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")
JOB = """
import sys, torch, qwen_gdn
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained(qwen_gdn.convert(sys.argv[1], "converted"), trust_remote_code=True)
assert isinstance(model, qwen_gdn.QwenGDNForCausalLM)
ids = torch.arange(1, 9, device=sys.argv[2])[None]
print(qwen_gdn.__file__)
print(model.to(ids.device).generate(ids, max_new_tokens=4, do_sample=False, pad_token_id=0).tolist())
"""


@pytest.fixture
def project(tmp_path):
    """A copy to build from, as a build writes beside its sources."""
    copy = tmp_path / "project"
    for name in ("qwen_gdn", "scripts", "tests"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copyfile(ROOT / name, copy / name)
    return copy


def check_installation(environment, source):
    installed = environment.packages / "qwen_gdn"
    files = files_of_package(installed)
    assert files == files_of_package(ROOT / "qwen_gdn")
    assert {"kernels/sm70/cuda/scan.cu", "kernels/sm70/cuda/tiles.cuh", "finetuning/fsdp2.yaml"} <= files.keys()
    (record,) = environment.packages.glob("*.dist-info")
    assert (record / "top_level.txt").read_text().split() == ["qwen_gdn"]
    assert "Apache License" in (record / "licenses" / "LICENSE").read_text()
    assert re.fullmatch(r"qwen-gdn \d\S+\n", environment.run("qwen-gdn", "--version"))

    want = tiny.greedy(tiny.make_stock("multimodal"), torch.arange(1, 9, device=tiny.DEVICE)[None], 4)
    printed = environment.run("python", "-c", JOB, source, tiny.DEVICE)
    assert printed.splitlines() == [str(installed / "__init__.py"), str(want.tolist())]


def test_from_a_wheel(project, checkpoints, tmp_path):
    # A CPU build of torch brings no Triton, and neither does this package.
    environment = Environment(tmp_path, without=() if torch.cuda.is_available() else ("triton",))
    environment.run("python", "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", "wheels", project)
    shutil.rmtree(project)
    (wheel,) = (tmp_path / "wheels").glob("*-py3-none-any.whl")
    environment.run("python", "-m", "pip", "install", *OFFLINE, "--no-compile", wheel)
    check_installation(environment, checkpoints(tied=False))


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_from_a_git_url(project, checkpoints, tmp_path):
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "--message", "The project"]):
        subprocess.run([*git, *step], cwd=project, capture_output=True, check=True)
    environment = Environment(tmp_path)
    environment.run("python", "-m", "pip", "install", *OFFLINE, f"git+{project.as_uri()}")
    shutil.rmtree(project)
    check_installation(environment, checkpoints(tied=False))
    assert "Wrote portable" in environment.run("qwen-gdn", "convert", "converted", "portable", "--standalone")
    assert (tmp_path / "portable" / "modeling_qwen_gdn.py").read_text().count("'kernels/sm70/cuda/scan.cu': (") == 1
