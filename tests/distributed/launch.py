"""Runs a module of these tests on several CPU processes over gloo."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.finetuning.helpers import ROOT, user_environment

needs_gloo = pytest.mark.skipif(sys.platform != "linux", reason="needs torchrun and gloo")
TORCHRUN = ["torch.distributed.run", "--master-port", "{port}", "--nproc-per-node"]
WITH_OUR_FSDP2_CONFIG = [
    *["accelerate.commands.launch", "--config_file", str(ROOT / "qwen_gdn" / "finetuning" / "fsdp2.yaml")],
    *["--main_process_port", "{port}", "--num_processes"],
]


def launch(processes, module, folder, *jobs, launcher=TORCHRUN):
    """Each process calls the module's functions `jobs`. They share one launch, which takes longer than most of them."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        options = [str(probe.getsockname()[1]) if word == "{port}" else word for word in launcher]
    command = [sys.executable, "-m", *options, str(processes), "-m", f"tests.distributed.{module}", str(folder), *jobs]
    environment = user_environment() | {"CUDA_VISIBLE_DEVICES": ""}
    environment.pop("QWEN_GDN_BACKEND", None)
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    finished = {path.name for path in folder.glob("*.done")}
    assert finished == {f"{job}-{rank}.done" for job in jobs for rank in range(processes)}


def run_jobs(namespace):
    dist.init_process_group("gloo")
    for job in sys.argv[2:]:
        torch.manual_seed(0)  # the processes draw the same batches
        namespace[job]()
        Path(sys.argv[1], f"{job}-{dist.get_rank()}.done").touch()
    dist.barrier()
    dist.destroy_process_group()
