"""`convert`, `generate`, `doctor`, and what all commands share."""

import io
import re
import shutil
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationMixin

from qwen_gdn import QwenGDNForCausalLM, kernels
from tests.finetuning.helpers import make_tokenizer, user_environment
from tests.modeling import tiny


def test_help_and_mistakes_in_the_data_need_no_torch(tmp_path):
    for arguments, status in ((["--help"], 0), (["finetune", "model", "absent.csv", "out"], 1)):
        command = [sys.executable, "-X", "importtime", "-m", "qwen_gdn", *arguments]
        result = subprocess.run(command, env=user_environment(), cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == status
        assert "argparse" in result.stderr and "torch" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "required: COMMAND"),
        (["generate", "m", "p", "--temperature", "nan"], 2, "'nan' is not a number of 0 or more"),
        (["generate", "m", "p", "--temp", "1"], 2, "unrecognized arguments"),
        (["finetune", "m", "d", "o", "--held-out", "absent.csv"], 2, "'absent.csv' is not a file, or a share"),
        (["finetune", "m", "d", "o", "--lora", "0"], 2, "'0' is not a whole number above 0"),
        (["finetune", "m", "d", "o", "--epochs", "1", "--steps", "1"], 1, "Give one of them"),
        (["convert", "./absent", "o"], 1, "./absent is not a folder"),
        (["generate", "./absent", "p"], 1, "./absent is not a folder"),
        (["generate", "m", " "], 1, "The prompt is empty"),
        (["doctor", "--warm", "./absent"], 1, "./absent is not a folder"),
    ],
)
def test_a_mistake_takes_one_line(arguments, status, message, cli):
    printed = cli(*arguments, status=status)
    assert message in printed.err and printed.err.count("\n") == 1 and not printed.out


def test_ctrl_c_leaves_nothing_behind(cli, models, tmp_path, monkeypatch):
    def interrupt(*unused):
        raise KeyboardInterrupt

    source = models()
    monkeypatch.setattr("qwen_gdn.checkpoint.files.write_entry_points", interrupt)
    assert cli("convert", source, tmp_path / "out", status=130).err.endswith("\nInterrupted.\n")
    assert not list(tmp_path.iterdir())


def test_convert_gives_a_folder_that_opens_with_our_class(cli, models, tmp_path):
    printed = cli("convert", models(), tmp_path / "out")
    assert re.search(r"Copying weights: 100%.* ([\d.]+[kM])/\1 .*B/s", printed.err) and printed.out.count("\n") == 1
    assert isinstance(
        AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True), QwenGDNForCausalLM
    )
    assert "not an empty folder" in cli("convert", models(), tmp_path / "out", status=1).err


@pytest.mark.parametrize(
    ("chat", "flags", "seen"),
    [
        (True, [], "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"),
        (
            True,
            ["--system", "No"],
            "<|im_start|>system\nNo<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n",
        ),
        (True, ["--raw"], "Hi"),
        (False, [], "Hi"),
    ],
)
def test_generate_prints_what_the_stock_model_writes(chat, flags, seen, cli, models, monkeypatch):
    source, tokenizer = models(tied=False, chat=chat), make_tokenizer()
    ids = tokenizer(seen, return_tensors="pt").input_ids
    want = tiny.greedy(AutoModelForCausalLM.from_pretrained(source), ids, 6, eos_token_id=2)[0, ids.shape[1] :]
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi"))
    printed = cli("generate", source, "Hi" if chat else "-", "--max-new-tokens", 6, "--temperature", 0, *flags)
    assert printed.out.strip() and printed.out == tokenizer.decode(want, skip_special_tokens=True) + "\n"
    assert re.search(rf"{ids.shape[1]} prompt tokens in .* {len(want)} new tokens at [\d,.]+ tokens/s", printed.err)


def test_sampling_repeats_with_a_seed(cli, models):
    options = ["--max-new-tokens", 6, "--temperature", 2, "--seed"]
    first, again, other = (cli("generate", models(), "Hi", *options, seed).out for seed in (1, 1, 2))
    assert first == again != other


def test_generate_ignores_no_flag_and_needs_a_tokenizer(cli, models, checkpoints, tmp_path):
    assert "need a chat template" in cli("generate", models(), "Hi", "--raw", "--system", "No", status=1).err
    assert "no switch for thinking" in cli("generate", models(), "Hi", "--no-thinking", status=1).err
    assert "Copy tokenizer.json" in cli("generate", checkpoints(), "Hi", status=1).err
    thinker, tokenizer = shutil.copytree(models(), tmp_path / "thinker"), make_tokenizer()
    tokenizer.chat_template = "{{ 'think' if enable_thinking else 'go' }}"
    tokenizer.save_pretrained(thinker)
    for flag, length in (("--thinking", 5), ("--no-thinking", 2)):
        assert f"{length} prompt tokens" in cli("generate", thinker, "Hi", flag, "--max-new-tokens", 1).err


@pytest.fixture
def no_interpreter(monkeypatch):
    """Without a GPU, leaves doctor the reference alone."""
    if not torch.cuda.is_available():
        monkeypatch.setattr("qwen_gdn.cli.selfcheck.BACKENDS", ("reference",))


def test_doctor_passes_and_warms(cli, models, no_interpreter, monkeypatch):
    generate, batch_sizes = GenerationMixin.generate, []

    def noted(self, ids, **options):
        batch_sizes.append(len(ids))
        return generate(self, ids, **options)

    monkeypatch.setattr(GenerationMixin, "generate", noted)
    printed = cli("doctor", "--warm", models(dtype=torch.bfloat16)).out
    assert batch_sizes == [1, 2, 32]
    assert re.search(r"reference +mixer, packed, backward +\S+ +ok", printed)
    assert "2 of 2 Gated DeltaNet layers" in printed and "Warmed training" in printed


@pytest.mark.full
def test_doctor_checks_the_kernels(cli):
    assert re.search(r"(triton|sm70) +mixer, packed, backward +\S+ +ok", cli("doctor").out)


@pytest.mark.parametrize("fault", [lambda y: y * 1.02, lambda y: y * torch.nan, lambda y: y.absent])
def test_doctor_fails_on_a_wrong_result_or_a_crash(fault, cli, no_interpreter, monkeypatch):
    norm = kernels.norm

    def broken(x, *args, **kwargs):
        return (fault if x.dtype != torch.float64 else torch.clone)(norm(x, *args, **kwargs))

    monkeypatch.setattr(kernels, "norm", broken)
    printed = cli("doctor", status=1)
    assert re.search("norm, backward .*FAILED", printed.out) and "self-check failed" in printed.err
