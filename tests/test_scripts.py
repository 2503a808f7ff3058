"""The scripts, at sizes that suit a CPU, and that each of their checks can fail."""

import argparse
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import bench_grpo
import bench_quantization
import bench_rule
import check_training
import run_tests
from harness import checkpoints, environment, models, quantized, quantized_peers, small
from harness.cases import Shape, rule_case
from harness.contest import run_contest, time_table
from harness.measure import saved_bytes
from harness.report import Report
from tests.modeling.conftest import exact_and_private  # noqa: F401

ROOT = Path(__file__).resolve().parents[1]
RELEASED_TENSORS = ROOT / "tests" / "data" / "tensors" / "Qwen3.5-0.8B.tsv"


def run(script, *arguments):
    """Runs a script as a user would, offline, and returns all that it printed."""
    settings = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    settings["PYTHONPATH"] = os.pathsep.join(filter(None, [settings.get("PYTHONPATH"), str(ROOT)]))
    command = [sys.executable, str(ROOT / "scripts" / script), *map(str, arguments)]
    settings |= {"HF_HUB_OFFLINE": "1", "PYTHONUTF8": "1"}
    result = subprocess.run(command, env=settings, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8")
    assert result.returncode == 0, result.stdout
    return result.stdout


@pytest.fixture
def run_here(capsys, monkeypatch):
    """Like `run`, but in this process, which saves importing torch and Transformers again."""
    for package in ("fla", "causal_conv1d"):  # the scripts hide these, and this brings them back afterwards
        monkeypatch.setitem(sys.modules, package, None)

    def run_script(script, *arguments):
        capsys.readouterr()
        with mock.patch("sys.argv", [script, *map(str, arguments)]):
            runpy.run_path(str(ROOT / "scripts" / script), run_name="__main__")
        return capsys.readouterr().out

    return run_script


def rows_of(path):
    content = json.loads(path.read_text())
    assert content["card"] and content["versions"]["torch"]
    return content["rows"]


@pytest.fixture
def tiny_config(tmp_path):
    """The released config, shrunk in everything but its head size."""
    config = models.read_config()
    config["text_config"] |= {
        "hidden_size": 64,
        "intermediate_size": 64,
        "vocab_size": 512,
        "eos_token_id": 511,
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "num_attention_heads": 2,
    }
    config["vision_config"] |= {"depth": 1, "hidden_size": 48, "intermediate_size": 48, "out_hidden_size": 64}
    path = tmp_path / "tiny.json"
    path.write_text(json.dumps(config))
    return path


@pytest.fixture
def untied_config(tiny_config):
    """With a tied head, so small a model would repeat one token."""
    config = json.loads(tiny_config.read_text())
    config["text_config"]["tie_word_embeddings"] = False
    tiny_config.write_text(json.dumps(config))
    return tiny_config


def test_the_main_job_learns_and_its_folder_generates(run_here, tmp_path):
    output = run("demo.py", "--steps", 12, "--tokens", 20, "--save", tmp_path)
    losses = [float(line.split()[3]) for line in output.splitlines() if line.startswith("  step")]
    assert len(losses) == 12 and losses[-1] < 0.7 * losses[0]
    assert "reloaded as qwen_gdn.modeling" in output
    assert re.search("tilelang|triton|sm70" if torch.cuda.is_available() else "reference", output)
    assert len(output.split("The value of ")[1].strip()) > 5

    (tmp_path / "chat_template.jinja").write_text("Q: {{ messages[0].content }} A:")
    assert "> Why?" in run_here("demo.py", tmp_path, "--prompt", "Why?", "--tokens", 4)


@pytest.mark.parametrize("model_type", [None, "gpt2"])
def test_the_main_job_explains_a_wrong_model(run_here, tmp_path, model_type):
    if model_type:
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(SystemExit, match="Cannot load") as stopped:
        run_here("demo.py", tmp_path if model_type else tmp_path / "absent")
    assert (model_type or "absent") in str(stopped.value)


@pytest.mark.parametrize(("name", "options"), [("rule", []), ("mixer", ["--memory", "1x128"])])
def test_kernel_benchmarks(run_here, tmp_path, name, options):
    shape = ["--heads", "1/2", "--tokens", "2x70"]
    output = run_here(f"bench_{name}.py", *shape, "--peers", "--kernels", "--out", tmp_path, *options)
    row = next(row for row in rows_of(tmp_path / f"{name}.json") if "errors" in row)
    assert max(row["errors"].values()) > 0 and row["forward_backward_device_ms"] > 0
    assert (tmp_path / f"{name}.md").read_text() in output


def doubled_gradient(v, **inputs):
    return bench_rule.ours(None)(v=2 * v - v.detach(), **inputs)


def test_a_wrong_gradient_of_ours_ends_the_benchmark(tmp_path):
    report, cases = Report("rule", tmp_path), [rule_case(Shape("1/2", "1x20"))]
    with pytest.raises(SystemExit, match="wrong"):
        run_contest(report, cases, {"ours": doubled_gradient}, bench_rule.ours("reference"), bench_rule.LIMIT)
    (row,) = rows_of(report.path)
    assert "dv" in row["failure"] and "forward_device_ms" not in row


def test_a_failing_baseline_costs_no_other_result(tmp_path):
    report, shape = Report("rule", tmp_path), Shape("1/2", "1x20")
    right = bench_rule.ours(None)
    ops = {"ours": right, "broken": lambda **_: 1 / 0, "wrong": doubled_gradient, "sound": right}
    run_contest(report, [rule_case(shape)], ops, bench_rule.ours("reference"), bench_rule.LIMIT)
    assert [row["stack"] for row in rows_of(report.path) if "failure" in row] == ["broken", "wrong"]
    means = time_table(report, [shape], list(ops)[1:], "device").splitlines()[-1]
    assert means.count("- / -") == 2 and means.count("x") == 2


def test_saved_bytes_counts_each_storage_once():
    x = torch.ones(100, requires_grad=True)
    assert saved_bytes(lambda: (x[:10] * x[10:20]).exp()) == (100 + 10) * 4


@pytest.mark.full
def test_model_benchmark(tmp_path, tiny_config):
    sizes = ["--prompts", 70, "--decode", 8, "--batch", 2, 70]
    run("bench_model.py", "--config", tiny_config, *sizes, "--stacks", "ours", "stock", "--out", tmp_path)
    assert [row["stack"] for row in rows_of(tmp_path / "model.json") if row["training_ms"] > 0] == ["stock", "ours"]


@pytest.mark.full
def test_training_benchmark(tmp_path, tiny_config):
    sizes = ["--batch", "2", "70", "--long", "160"]
    run("bench_training.py", "--config", tiny_config, *sizes, "--peers", "--kernels", "--out", tmp_path)
    rows = rows_of(tmp_path / "step.json")
    assert [row["shape"] for row in rows if row["ms"] > 0] == ["full", "packed", "lora", "long"]


@pytest.mark.full
def test_benchmarks_of_an_moe_model(tmp_path, tiny_config):
    config = models.read_config(models.RELEASED_CONFIG.with_name("Qwen3.5-35B-A3B-8-layers.json"))
    dense = models.read_config(tiny_config)["text_config"]
    config["text_config"] |= {
        name: dense[name] for name in dense.keys() & config["text_config"].keys() - {"model_type"}
    }
    config["text_config"] |= {"num_experts": 8, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    tiny_config.write_text(json.dumps(config))
    common = ["--config", tiny_config, "--out", tmp_path]
    run("bench_generate.py", *common, "--prompts", 70, "--decode", 8, "--rows", 2, "--no-9b", "--stacks", "ours")
    run("bench_training.py", *common, "--batch", 2, 70, "--jobs", "full", "packed", "--peers")
    assert rows_of(tmp_path / "generate.json")[0]["greedy"] > 0
    assert [row["shape"] for row in rows_of(tmp_path / "step.json") if row["ms"] > 0] == ["full", "packed"]


@pytest.mark.full
def test_generation_benchmark(tmp_path, tiny_config):
    sizes = ["--prompts", 70, "--decode", 8, "--rows", 2, "--no-9b"]
    run("bench_generate.py", "--config", tiny_config, *sizes, "--stacks", "ours", "stock", "--out", tmp_path)
    assert [row["stack"] for row in rows_of(tmp_path / "generate.json") if row["greedy"] > 0] == ["ours", "stock"]


@pytest.mark.full
def test_benchmark_of_ordinary_calls(tmp_path, untied_config):
    run("bench_calls.py", "--configs", untied_config, "--rows", 2, "--prompt", 9, "--decode", 4, "--out", tmp_path)
    assert sum(row.get("decode", 0) > 0 for row in rows_of(tmp_path / "calls.json")) == 8


@pytest.mark.full
def test_batching_benchmark(tmp_path, tiny_config):
    run("bench_batching.py", "--config", tiny_config, "--shrink", 32, "--out", tmp_path)
    assert len(rows_of(tmp_path / "batching.json")) == 19


@pytest.mark.full
def test_benchmark_of_whole_steps(tmp_path, quantizable_configs, tiny_config):
    memory = ["--configs", quantizable_configs, "--shapes", "9B"]
    run("bench_steps.py", "--config", tiny_config, *memory, "--shrink", 32, "--steps", 2, "--peers", "--out", tmp_path)
    timed = [row for row in rows_of(tmp_path / "steps.json") if row.get("ms", 0) > 0]
    assert len(timed) == 3 * 2 * 5  # ours twice and once without graphs; fixed and varied lengths; the sizes


@pytest.mark.full
def test_grpo_benchmark(tmp_path, untied_config):
    sizes = ["--prompts", 2, "--prompt", 12, "--tokens", 8, "--steps", 1]
    output = run("bench_grpo.py", "--config", untied_config, *sizes, "--peers", "stock", "--out", tmp_path)
    assert [row["stack"] for row in rows_of(tmp_path / "grpo.json") if row["step"] > 0] == ["ours", "stock"]
    assert "without TRL" in output


@pytest.mark.full
def test_the_grpo_benchmark_notices_wrong_answers(untied_config):
    args = argparse.Namespace(config=untied_config, prompts=2, prompt=12, tokens=8)
    sequences, values = bench_grpo.answer("ours", args)
    wrong = bench_grpo.Answers([sequences[0], sequences[1].flip(1)], values | {"head": 1.1 * values["head"]})
    errors = bench_grpo.judge({"ours": wrong}, args)["ours"]
    assert [name for name, error in errors.items() if error > 1] == ["rollout 1", "head"]


@pytest.fixture
def quantizable_configs(tmp_path, tiny_config):
    """A folder with a tiny dense model as the 9B, and a tiny MoE model as the 35B-A3B. FP8 blocks are 128 wide."""
    dense = models.read_config(tiny_config)["text_config"] | {"hidden_size": 128, "intermediate_size": 128}
    # Every token takes every expert. Among so few tokens, one flipped route would outweigh all rounding errors.
    experts = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
    moe = dense | experts | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 64}
    for shape, config in (("9B", dense), ("35B-A3B", moe)):
        (tmp_path / f"Qwen3.5-{shape}.json").write_text(json.dumps({"text_config": config}))
    return tmp_path


@pytest.mark.full
@pytest.mark.parametrize("shape", ["9B", "35B-A3B"])
def test_quantization_benchmark(tmp_path, quantizable_configs, shape):
    options = ["--configs", quantizable_configs, "--shapes", shape, "--shrink", 64, "--peers", "--out", tmp_path]
    run("bench_quantization.py", *options)
    *speeds, memory = rows_of(tmp_path / "quantized_models.json")
    assert [row["stack"] for row in speeds if row["batch"] > 0] == ["bf16", "fp8", "int4", "nvfp4"]
    assert memory["qlora_seconds"] > 0 and memory["errors"]["gradients"] > 0


@pytest.mark.full
def test_the_quantization_benchmark_notices_wrong_answers(quantizable_configs):
    config = models.read_config(quantizable_configs / "Qwen3.5-9B.json")["text_config"]
    model = quantized.random_quantized_model(config, "int4", torch.bfloat16)
    model.model.layers[0].mlp.down_proj.register_forward_hook(lambda module, inputs, output: 1.5 * output)
    errors = bench_quantization.errors_of(model, config, bench_quantization.Sizes(2, 4, 4, 16), trains=True)
    assert [name for name, error in errors.items() if error > 1] == ["decode, batch 1", "prefill", "gradients"]
    assert "failure" in bench_quantization.verdict(errors)


@pytest.mark.full
def test_a_quantized_baseline_is_checked(quantizable_configs, monkeypatch):
    pytest.importorskip("bitsandbytes")
    config = models.read_config(quantizable_configs / "Qwen3.5-9B.json")["text_config"]
    model, error = quantized_peers.random_peer_model(config, "bitsandbytes", [1, 2])
    assert 0.3 < error <= 1 and models.generate(model, models.random_tokens(model, 1, 4), 2).shape == (1, 6)
    monkeypatch.setitem(quantized_peers.LAYERS, "wrong", lambda x: quantized_peers.LAYERS["bitsandbytes"](x.flip(1)))
    assert quantized_peers.random_peer_model(config, "wrong", [1])[1] > 1


@pytest.mark.full
def test_decoding_accuracy(tmp_path):
    run("check_generate.py", "--checks", "accuracy", "--training-steps", 30, "--steps", 50, "--out", tmp_path)
    assert [row["passed"] for row in rows_of(tmp_path / "decoding.json")] == [True]


@pytest.mark.full
def test_context_parallel_equals_one_process_and_divides_its_activations(tmp_path):
    run("check_context_parallel.py", "--out", tmp_path)
    (row,) = rows_of(tmp_path / "context_parallel.json")
    assert row["gradient_errors"] and 0 < row["peak"] < row["peak_alone"]


@pytest.mark.full
def test_packed_training_parity(tmp_path):
    assert "Ours, packed" in run("check_packing.py", "--steps", "16", "--samples", "3", "--out", tmp_path)


SMALL_SPECULATIVE = ["check_speculative.py", "--layers", 2, "--samples", 2, "--prompts", 1, "--tokens", 12]


@pytest.mark.full
def test_the_speculative_check_reports_the_acceptance_of_each_drafter(run_here, tmp_path):
    run_here(*SMALL_SPECULATIVE, "--steps", 30, "--out", tmp_path)
    rows = [row for row in rows_of(tmp_path / "speculative.json") if "drafter" in row]
    assert len(rows) == 8
    for row in rows:
        assert row["speed_up"] > 0
        assert row["drafter"] != "None" or (row["speed_up"], row["tokens_per_round"]) == (1, None)
        assert "MTP" not in row["drafter"] or 1 <= row["tokens_per_round"] <= 4


@pytest.mark.full
def test_the_speculative_check_fails_if_the_head_gains_too_little(run_here, tmp_path):
    with pytest.raises(SystemExit, match=r"fewer than 4\.5 tokens a round"):
        run_here(*SMALL_SPECULATIVE, "--steps", 1, "--least-acceptance", 4.5, "--out", tmp_path)


@pytest.mark.full
def test_the_speculative_check_fails_if_a_drafter_changes_a_token(run_here, tmp_path, monkeypatch):
    from transformers import GenerationMixin

    generate = GenerationMixin.generate

    def wrong(self, *args, **options):
        tokens = generate(self, *args, **options).clone()
        tokens[0, -1] += "prompt_lookup_num_tokens" in options
        return tokens

    monkeypatch.setattr(GenerationMixin, "generate", wrong)
    with pytest.raises(SystemExit, match=r"Prompt lookup.*token 11 after prompt 0"):
        run_here(*SMALL_SPECULATIVE, "--steps", 1, "--out", tmp_path)


@pytest.mark.full
def test_cold_start(tmp_path, tiny_config):
    sizes = ["--prompt", 70, "--batch", 2, 70]
    run("check_cold_start.py", "--config", tiny_config, *sizes, "--no-limits", "--out", tmp_path)
    assert [row["job"] for row in rows_of(tmp_path / "cold_start.json")] == ["generate()", "training step"]


def test_sums_benchmark(run_here, tmp_path):
    run_here("bench_sums.py", "--backends", "reference", "--shrink", 2**12, "--out", tmp_path)
    assert [row["share_of_copy"]["reference"] > 0 for row in rows_of(tmp_path / "sums.json")] == [True] * 6


def test_checkpoint_check(run_here, tmp_path, tiny_config):
    run_here("check_checkpoint.py", "--config", tiny_config, "--prompt", 150, "--out", tmp_path)
    count = len(checkpoints.tensor_list(models.read_config(tiny_config)))
    assert [row["tensors"] for row in rows_of(tmp_path / "checkpoint.json") if "stage" in row] == [count, count]


def test_checkpoint_comparison_names_each_fault(tmp_path):
    source, copy = tmp_path / "source", tmp_path / "copy"
    for folder in (source, copy):
        folder.mkdir()
    save_file({name: torch.zeros(2) for name in ("same", "lost", "cast", "sign")}, source / "model.safetensors")
    tensors = load_file(source / "model.safetensors")
    tensors |= {"new": tensors.pop("lost"), "cast": tensors["cast"].bfloat16(), "sign": -tensors["sign"]}
    save_file({name: tensors[name] for name in ("same", "new", "cast", "sign")}, copy / "model.safetensors")
    count, faults = checkpoints.compare_checkpoints(source, copy)
    assert count == 4 and sorted(fault.split()[0] for fault in faults) == ["cast", "lost", "new", "sign"]


def test_the_tensor_list_is_the_released_one():
    dtypes = {"BF16": torch.bfloat16, "F32": torch.float32}
    rows = (line.split("\t") for line in RELEASED_TENSORS.read_text().splitlines()[1:])
    released = {name: (dtypes[dtype], tuple(map(int, shape.split(",")))) for name, dtype, shape in rows}
    assert checkpoints.tensor_list(models.read_config()) == released


@pytest.mark.full
def test_training_parity(tmp_path):
    run("check_training.py", "--steps", 40, "--rows", 4, "--out", tmp_path)
    assert [len(row["losses"]) for row in rows_of(tmp_path / "training.json") if "run" in row] == [40] * (
        3 + torch.cuda.is_available()
    )


@pytest.mark.parametrize(("ours", "control"), [(0.03, 0.2), (-0.03, 0.2), (float("nan"), 0.2), (0, 0.01)])
def test_training_parity_can_fail(ours, control):
    assert len(check_training.find_misses({"ours": ours, "control": control})) == 1


def test_held_out_text_is_not_trained_on():
    seen, unseen = (set(text.splitlines()) for text in small.split_text())
    assert len(unseen) > 50 and not seen & unseen


EVERY_MODEL_TEST = ["tests", "--ignore=tests/kernels", "--ignore=tests/shipping", "--ignore=tests/test_scripts.py"]


@pytest.mark.parametrize(
    ("arguments", "selection"),
    [
        ([], list(run_tests.VERSION_DEPENDENT)),
        (["-x"], ["-x", *run_tests.VERSION_DEPENDENT]),
        (["--full"], ["--full", *EVERY_MODEL_TEST]),
        (["tests", "-k", "cache"], ["-k", "cache", *EVERY_MODEL_TEST]),
        (["tests/kernels", "-x"], []),
        (["tests/kernels", "tests/modeling/__init__.py::name"], ["tests/modeling/__init__.py::name"]),
    ],
)
def test_what_runs_on_the_oldest_transformers(arguments, selection):
    assert run_tests.oldest_selection(arguments) == selection


def test_the_tests_that_run_tests_names_exist():
    assert [path for path in (*run_tests.VERSION_DEPENDENT, *run_tests.NEWEST_ONLY) if not (ROOT / path).exists()] == []


@pytest.mark.parametrize(
    ("platform", "has_gpu", "installed", "named"),
    [
        ("win32", True, {"torch": "2.13.0"}, ["CUDA build of torch", "triton-windows", "untested"]),
        ("win32", True, {"torch": "2.13.0+cu130"}, ["triton-windows", "untested"]),
        ("win32", True, {"torch": "2.13.0+cu130", "triton-windows": "3.7.0"}, []),
        ("win32", False, {"torch": "2.13.0"}, []),
        ("linux", True, {"torch": "2.13.0"}, []),
    ],
)
def test_a_gpu_on_windows_is_told_what_it_lacks(platform, has_gpu, installed, named):
    with (
        mock.patch("sys.platform", platform),
        mock.patch("shutil.which", return_value=has_gpu),
        mock.patch.object(environment, "installed_version", lambda package: installed.get(package, "")),
    ):
        advice = environment.windows_gpu_advice() or ""
    assert re.findall("CUDA build of torch|triton-windows|untested", advice) == named


def test_an_interrupted_install_is_forgotten(tmp_path):
    for name in ("whole-1.dist-info", "half-1.dist-info"):
        (tmp_path / name).mkdir()
    (tmp_path / "whole-1.dist-info" / "INSTALLER").touch()
    environment.drop_unfinished(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["whole-1.dist-info"]
