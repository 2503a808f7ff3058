"""DDP and FSDP2 on two processes over gloo, against one process."""

import socket
import subprocess
import sys

import pytest
import torch

from qwen_gdn.modeling.carried import GATES
from tests.finetuning.helpers import ROOT, assert_same_change, pairs, read_log, user_environment, write_jsonl
from tests.modeling import tiny
from tests.modeling.tiny import assert_same_tensors, stored_tensors

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs torchrun and gloo")


def launch(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "accelerate.commands.launch", "--main_process_port", port, *arguments]
    environment = user_environment() | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    return result


def test_two_processes_train_and_save_as_one_does(models, tmp_path):
    """One test, so that the launch is paid for once however the tests are shared out."""
    pytest.importorskip("peft")
    (tmp_path / "fp32").symlink_to(models())
    (tmp_path / "bf16").symlink_to(models(dtype=torch.bfloat16))
    write_jsonl(tmp_path / "data.jsonl", pairs(10))  # its last step has one sample, so one process has none
    config = ROOT / "qwen_gdn" / "finetuning" / "fsdp2.yaml"
    launch("--config_file", config, ROOT / "tests" / "finetuning" / "two_processes.py", tmp_path)

    def saved(name):
        return stored_tensors(tmp_path / name)

    for name in ("trainer-ddp", "trainer-fsdp"):
        assert_same_change(saved(name), saved("trainer-alone"), saved("fp32"))
    want = read_log(tmp_path / "command-alone")
    for name in ("command-ddp", "command-fsdp"):
        assert_same_change(saved(name), saved("command-alone"), saved("fp32"))
        got = read_log(tmp_path / name)
        assert got["loss"] == pytest.approx(want["loss"], rel=tiny.TOLERANCE)
        assert got["held_out_loss"][-1] == pytest.approx(want["held_out_loss"][-1], rel=tiny.TOLERANCE)

    # bf16 weights among which some gates are in fp32.
    source = saved("bf16")
    assert_same_tensors(saved("hand-fsdp-untrained"), source)
    assert_same_change(saved("hand-fsdp"), saved("hand-alone"), source, limit=0.05)
    got, want = (read_log(tmp_path / name)["held_out_loss"] for name in ("lora-fsdp", "lora-alone"))
    assert got[1]["loss"] - got[0]["loss"] == pytest.approx(want[1]["loss"] - want[0]["loss"], rel=0.05)
    assert all(torch.equal(t, source[name]) for name, t in saved("lora-fsdp").items() if "_proj" not in name)
    for name in ("hand-fsdp", "halves-no", "halves-bf16"):
        trained = saved(name)
        assert trained.keys() == source.keys()
        for gate in (gate for gate in source if gate.endswith(GATES) and source[gate].dtype == torch.float32):
            assert trained[gate].dtype == torch.float32
            assert gate.endswith("A_log") or not torch.equal(trained[gate], source[gate]), (name, gate)
    for name in ("halves-no", "halves-bf16"):
        assert_same_tensors(saved(f"{name}-resumed"), saved(name))


@pytest.mark.full
def test_the_command_runs_under_the_launcher_and_speaks_once(models, tmp_path):
    data, out = write_jsonl(tmp_path / "data.jsonl", pairs(10)), tmp_path / "out"
    result = launch("--multi_gpu", "--num_processes", 2, "-m", "qwen_gdn", "finetune", models(), data, out)
    assert result.stderr.count("on 2 x cpu") == result.stdout.count("Saved the model") == 1
    assert stored_tensors(out).keys() == stored_tensors(models()).keys()
