"""DDP and FSDP2 on two processes over gloo, against one process."""

import socket
import subprocess
import sys

import pytest
import torch

from qwen_gdn.checkpoint.extra import GATES
from tests.finetuning.helpers import (
    ROOT,
    assert_same_change,
    make_tokenizer,
    pairs,
    read_log,
    user_environment,
    write_image,
    write_jsonl,
)
from tests.modeling import tiny
from tests.modeling.mtp_heads import write_with_head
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


@pytest.fixture
def saved(jobs, models, thinking_model, tmp_path):
    """Runs the jobs with our FSDP2 config. `saved(name)` is then what one of them wrote."""
    (tmp_path / "fp32").symlink_to(models())
    (tmp_path / "bf16").symlink_to(models(dtype=torch.bfloat16))  # with some gates in fp32
    write_jsonl(tmp_path / "data.jsonl", pairs(10))  # a step with one sample leaves a process with none
    config = ROOT / "qwen_gdn" / "finetuning" / "fsdp2.yaml"
    if jobs == "others":
        pytest.importorskip("trl")
        (tmp_path / "vision").symlink_to(thinking_model)
        write_image(tmp_path / "a.png", 16, 16)
        write_jsonl(tmp_path / "images.jsonl", [*pairs(2), {"prompt": "a", "completion": "b", "image": "a.png"}])
    if jobs == "heads":
        for name, kind in {"dense": "text", "moe": "moe_text"}.items():
            make_tokenizer().save_pretrained(write_with_head(tmp_path / name, kind, tied=name == "dense"))
    launch("--config_file", config, ROOT / "tests" / "finetuning" / "two_processes.py", tmp_path, jobs)
    return lambda name: stored_tensors(tmp_path / name)


def assert_gates_train_and_stay_in_fp32(trained, source):
    assert trained.keys() == source.keys()
    gates = [name for name in source if name.endswith(GATES) and source[name].dtype == torch.float32]
    assert gates and all(trained[name].dtype == torch.float32 for name in gates)
    assert all(not torch.equal(trained[name], source[name]) for name in gates if name.endswith("norm.weight"))


@pytest.mark.parametrize("jobs", ["essentials"])
def test_two_processes_train_and_save_as_one_does(saved, tmp_path):
    assert_same_change(saved("trainer-fsdp"), saved("trainer-alone"), saved("fp32"))

    assert_same_change(saved("command-two"), saved("command-alone"), saved("fp32"))
    got, want = read_log(tmp_path / "command-two"), read_log(tmp_path / "command-alone")
    assert got["loss"] == pytest.approx(want["loss"], rel=tiny.TOLERANCE)
    assert got["held_out_loss"][-1] == pytest.approx(want["held_out_loss"][-1], rel=tiny.TOLERANCE)

    assert_same_tensors(saved("hand-fsdp-untrained"), saved("bf16"))
    assert_same_change(saved("hand-fsdp"), saved("hand-alone"), saved("bf16"), limit=0.05)
    assert_gates_train_and_stay_in_fp32(saved("hand-fsdp"), saved("bf16"))


@pytest.mark.full
@pytest.mark.parametrize("jobs", ["others"])
def test_two_processes_with_trl_lora_and_resuming(saved, tmp_path):
    assert_same_change(saved("trainer-ddp"), saved("trainer-alone"), saved("fp32"))
    assert_same_change(saved("sft-fsdp"), saved("sft-alone"), saved("fp32"))

    assert_same_change(saved("tower-ddp"), saved("tower-alone"), saved("vision"))
    assert_same_change(saved("images-fsdp"), saved("images-alone"), saved("vision"))

    source = saved("bf16")
    got, want = (read_log(tmp_path / name)["held_out_loss"] for name in ("lora-fsdp", "lora-alone"))
    assert got[1]["loss"] - got[0]["loss"] == pytest.approx(want[1]["loss"] - want[0]["loss"], rel=0.05)
    assert all(torch.equal(tensor, source[name]) for name, tensor in saved("lora-fsdp").items() if "_proj" not in name)

    assert_same_tensors(saved("loaded-fsdp"), source)
    for name in ("halves-no", "halves-bf16"):
        assert_gates_train_and_stay_in_fp32(saved(name), source)
        assert_same_tensors(saved(f"{name}-resumed"), saved(name))


@pytest.mark.full
@pytest.mark.parametrize("jobs", ["heads"])
def test_two_processes_train_the_mtp_head_as_one_does(saved, tmp_path):
    for names in (("full-two", "full-alone", "dense"), ("lora-two", "lora-alone", "moe")):
        assert_same_change(*map(saved, names))
        assert_same_change(*({key: x for key, x in saved(name).items() if key.startswith("mtp.")} for name in names))
        got, want = (read_log(tmp_path / name)["mtp_loss"] for name in names[:2])
        assert got == pytest.approx(want, rel=tiny.TOLERANCE)
    got, want = (read_log(tmp_path / name)["held_out_loss"] for name in ("halves-two", "halves-alone"))
    assert got[1]["mtp_loss"] - got[0]["mtp_loss"] == pytest.approx(want[1]["mtp_loss"] - want[0]["mtp_loss"], rel=0.05)


@pytest.mark.full
def test_the_command_runs_under_the_launcher_and_speaks_once(models, tmp_path):
    data, out = write_jsonl(tmp_path / "data.jsonl", pairs(10)), tmp_path / "out"
    pytest.importorskip("tensorboard")
    arguments = [models(), data, out, "--report-to", "tensorboard"]
    result = launch("--multi_gpu", "--num_processes", 2, "-m", "qwen_gdn", "finetune", *arguments)
    assert result.stderr.count("on 2 x cpu") == result.stdout.count("Saved the model") == 1
    assert result.stderr.count("on each CPU process") == len(list(out.glob("tensorboard/events.*"))) == 1
    assert stored_tensors(out).keys() == stored_tensors(models()).keys()
