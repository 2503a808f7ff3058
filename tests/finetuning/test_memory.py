"""The estimate of a run's memory, and the advice that comes of it."""

import dataclasses
import functools
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from qwen_gdn.cli.arguments import make_parser
from qwen_gdn.finetuning import job
from qwen_gdn.finetuning.config import FinetuneConfig
from qwen_gdn.finetuning.forecast import Forecast, Machine
from qwen_gdn.finetuning.inputs import process_count
from qwen_gdn.finetuning.memory import Shape, Step, estimate
from qwen_gdn.quantization.config import saved_settings
from tests.finetuning.helpers import ROOT, make_tokenizer, pairs, read_log, write_image, write_jsonl
from tests.finetuning.test_finetune import SMALL, before_step
from tests.modeling import tiny

GIB = 2**30
CHECKPOINTED_LORA = {"lora": 16, "gradient_checkpointing": True}


def config_file(name):
    return (ROOT / "scripts" / "harness" if "layers" in name else tiny.DATA / "configs") / f"Qwen3.5-{name}.json"


@functools.cache
def shape(name):
    return Shape.of(AutoConfig.from_pretrained(config_file(name)), with_tower=False)


def settings(**flags):
    return FinetuneConfig("model", "data", Path("out"), **flags)


def forecast(name, gib, processes=1, sharded=False, **flags):
    machine = Machine(int(gib * GIB), True, torch.bfloat16, processes, sharded)
    return Forecast(settings(**flags), shape(name), machine, 8192 * processes, 4096)


def choices(message):
    return [choice.partition(" (")[0] for choice in message.partition("To make it fit, ")[2].split("; or ")]


@pytest.fixture
def command(models, tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", pairs(12))
    return ["finetune", models("text"), data, tmp_path / "out", *SMALL]


@pytest.mark.parametrize(
    ("name", "tokens", "flags", "measured"),
    [
        ("0.8B", 8192, {}, 16.3),
        ("4B", 8192, {"lora": 16}, 41.1),
        ("0.8B", 131072, {"gradient_checkpointing": True}, 17.7),
        ("4B", 8192, {}, 44.7),
        ("35B-A3B-8-layers", 8192, {}, 29.2),
    ],
)
def test_the_estimate_matches_the_benchmarks_peaks_on_a_gpu(name, tokens, flags, measured):
    """`bench_training.py` keeps the weights in bf16, and has no optimizer."""
    got = estimate(shape(name), settings(**flags), Step(tokens, accumulates=False, trained_size=2))
    assert (got.total - got.optimizer) / GIB == pytest.approx(measured, rel=0.03)


@pytest.mark.parametrize(
    ("name", "measured"), [("0.8B", 2.1e9), ("4B", 9.7e9), ("9B", 19.5e9), ("27B", 57.3e9), ("35B-A3B", 70.3e9)]
)
def test_the_estimate_matches_the_peaks_of_lora_with_checkpointing_on_a_gpu(name, measured):
    got = estimate(shape(name), settings(**CHECKPOINTED_LORA), Step(2048, accumulates=False))
    assert got.total == pytest.approx(measured, rel=0.05)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("text", []),
        pytest.param("images", ["--lora", 4, "--train-vision"], marks=pytest.mark.full),
        pytest.param("images", [], marks=pytest.mark.full),
        pytest.param("next", ["--lora", 4], marks=pytest.mark.full),
        pytest.param("moe_multimodal", [], marks=pytest.mark.full),
    ],
)
def test_the_weights_and_the_optimizer_are_counted_exactly(
    kind, flags, cli, command, models, thinking_model, tmp_path, monkeypatch, in_fp32
):
    command[1], seen, report = thinking_model if kind == "images" else models(kind), [], Forecast.report
    if kind == "images":
        write_image(tmp_path / "a.png", 16, 16)
        write_jsonl(command[2], [{"prompt": "a", "completion": "b", "image": "a.png"}])

    def count(trainer):
        moments = [state[name] for state in trainer.state()["optimizer"].values() for name in ("exp_avg", "exp_avg_sq")]
        seen.append((sum(x.nbytes for x in trainer._model.parameters()), sum(x.nbytes for x in moments)))
        raise KeyboardInterrupt

    monkeypatch.setattr(Forecast, "report", lambda self: seen.append(self.estimate[:2]) or report(self))
    before_step(monkeypatch, 1, count)
    cli(*command, *flags, "--held-out", 0, status=130)
    assert len(seen) == 2 and seen[0] == seen[1]


@pytest.mark.parametrize(("format", "gib"), [("fp8", 10.4), ("int4", 7.6)])
def test_a_quantized_checkpoint_counts_as_its_format_does(format, gib):
    config = AutoConfig.from_pretrained(config_file("9B"))
    config.quantization_config = saved_settings(format, [])
    step = Step(2048, accumulates=False)
    stored = estimate(Shape.of(config, with_tower=False), settings(lora=16), step)
    assert stored == estimate(shape("9B"), settings(lora=16, quantize=format), step)
    assert stored.weights / GIB == pytest.approx(gib, abs=0.05)


@pytest.mark.parametrize(
    ("name", "gib", "flags", "first"),
    [
        ("0.8B", 20, {}, "add --gradient-checkpointing"),
        ("9B", 79, {}, "add --lora 16"),
        ("9B", 16, {"lora": 16}, "add --quantize fp8 --gradient-checkpointing"),
        ("27B", 23.5, CHECKPOINTED_LORA, "add --quantize int4 --max-length 1024"),
        ("397B-A17B", 79, {}, "launch with FSDP2 on 32 GPUs and --lora 16 --gradient-checkpointing"),
    ],
)
def test_the_advice_starts_with_the_mildest_flags_and_each_choice_fits(name, gib, flags, first):
    run = forecast(name, gib, **flags)
    _, warning = run.report()
    assert choices(warning)[0] == first
    assert choices(run.failure(has_checkpoint=False)) == choices(warning)
    for choice in choices(warning):
        words = " ".join(re.findall(r"--.*", choice)).split()
        parsed = vars(make_parser().parse_args(["finetune", "model", "data", "out", *words]))
        added = {key: value for key, value in parsed.items() if f"--{key.replace('_', '-')}" in words}
        processes = int(found[1]) if (found := re.search(r"(\d+) GPUs", choice)) else 1
        assert len(forecast(name, gib, processes, processes > 1, **flags | added).report()) == 1


def test_the_advice_leaves_out_what_the_command_would_refuse():
    assert "FSDP2" not in forecast("27B", 30, lora=16, quantize="fp8").report()[1]
    assert "--quantize" not in forecast("27B", 30, processes=2, sharded=True, lora=16).report()[1]
    stored = dataclasses.replace(forecast("27B", 10, lora=16), shape=shape("27B")._replace(stored_format="int4"))
    assert "No flag saves enough" in stored.report()[1]


def test_a_run_that_failed_against_its_estimate_is_still_told_what_saves_memory():
    run = forecast("4B", 79, lora=16)
    assert len(run.report()) == 1
    assert choices(run.failure(has_checkpoint=False))[0] == "add --gradient-checkpointing"


def test_the_launchers_processes_share_the_weights_only_under_fsdp(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    alone, sizes = forecast("4B", 79), []
    for sharded in ("false", "true"):
        monkeypatch.setenv("ACCELERATE_USE_FSDP", sharded)
        sizes.append(
            dataclasses.replace(
                alone, machine=Machine.find(False, torch.bfloat16, process_count(alone.config))
            ).estimate.weights
        )
    assert sizes == [alone.estimate.weights, alone.estimate.weights // 4]


def test_a_dry_run_estimates_a_large_model_from_its_config(cli, command, tmp_path, monkeypatch):
    command[1] = tmp_path / "large"
    make_tokenizer().save_pretrained(command[1])
    shutil.copyfile(config_file("9B"), command[1] / "config.json")
    monkeypatch.setattr(Machine, "find", lambda *_: Machine(79 * GIB, True, torch.bfloat16))
    printed = cli(*command, "--dry-run").err
    assert "79.0 GiB is free: 33.4 GiB for the weights, 66.7 GiB for the optimizer" in printed
    assert "To make it fit, add --lora 16 (" in printed


def test_an_estimate_comes_before_the_download_and_stops_nothing(cli, command, tmp_path, monkeypatch):
    fetch, find = job.fetch, Machine.find
    monkeypatch.setattr(Machine, "find", lambda *args: find(*args)._replace(free=1))
    monkeypatch.setattr(job, "fetch", lambda name: job.say("Fetching.") or fetch(name))
    printed = cli(*command, "--steps", 1).err
    assert printed.index("The run may not fit.") < printed.index("Fetching.")
    assert read_log(tmp_path / "out")["step"] == 1


def test_running_out_of_memory_gives_advice_and_keeps_the_checkpoint(cli, command, monkeypatch):
    command += ["--steps", 2, "--save-every", 1, "--resume"]
    for number in (1, 2):
        with monkeypatch.context() as patch:
            before_step(patch, number, lambda _: torch.empty(2**60, dtype=torch.uint8, device=tiny.DEVICE))
            error = cli(*command, status=1).err.splitlines()[-1]
        assert "is out of memory" in error and "To make it fit, add --" in error
        assert ("--resume goes on from the checkpoint" in error) == (number == 2)
    assert "Resuming after step 1" in cli(*command, "--gradient-checkpointing").err


def test_only_a_failed_allocation_is_called_a_lack_of_memory():
    gpu = Machine(GIB, True, torch.bfloat16)
    assert gpu.ran_out(torch.OutOfMemoryError()) and gpu.ran_out(RuntimeError("Triton Error [CUDA]: out of memory"))
    assert not gpu.ran_out(RuntimeError("CUDA error: an illegal memory access was encountered"))


@pytest.mark.full
@pytest.mark.skipif(tiny.DEVICE != "cpu", reason="a tiny model's peak on a GPU is mostly the libraries' workspaces")
def test_the_check_script_runs_every_job(tmp_path, monkeypatch):
    import check_memory

    (tmp_path / "tiny.json").write_text(json.dumps({"text_config": tiny.make_config().to_dict()}))
    flags = ["--config", tmp_path / "tiny.json", "--out", tmp_path, "--max-length", 32, "--batch-tokens", 64]
    monkeypatch.setattr("sys.argv", ["check_memory.py", *map(str, flags), "--jobs", *check_memory.JOBS])
    check_memory.main()
    got = {row["shape"]: row["estimate"] for row in json.loads((tmp_path / "memory.json").read_text())["rows"]}
    assert got.keys() == check_memory.JOBS.keys()
    assert got["full"] > got["lora"] > got["lora-checkpointed"] > got["fp8"] > got["int4"] > 0


@pytest.mark.parametrize("machine", [{}, {"processes": 8, "sharded": True}])
def test_context_parallelism_is_advised_for_samples_that_no_gpu_holds(machine):
    run = forecast("27B", 79, **machine, **CHECKPOINTED_LORA, max_length=2**18)
    run = dataclasses.replace(run, longest_sample=2**18)
    assert choices(run.report()[1])[-1] == "launch with FSDP2 on 8 GPUs and --context-parallel 4"
