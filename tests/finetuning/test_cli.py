"""`convert`, `generate`, `doctor`, and what all commands share."""

import io
import json
import logging
import re
import shutil
import subprocess
import sys
import warnings

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, GenerationMixin

from qwen_gdn import QwenGDNForCausalLM, __version__, kernels, lora_targets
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


def test_the_version_is_shown(cli):
    assert cli("--version").out == f"qwen-gdn {__version__}\n"


def always_writing(token, source, folder):
    """A copy of the untied model `source` that writes `token` after any prompt."""
    shutil.copytree(source, folder)
    tensors = tiny.stored_tensors(folder)
    tensors["model.embed_tokens.weight"][:, 0] = 1e3
    tensors["lm_head.weight"][token, 0] = 1e2
    tiny.write_tensors(folder, tensors)
    return folder


def test_a_chat_stops_at_the_end_of_the_turn_with_a_base_tokenizer(cli, models, tmp_path):
    tokenizer = make_tokenizer()
    folder = always_writing(tokenizer.eos_token_id, models("text", tied=False), tmp_path / "base")
    tokenizer.eos_token = "<|endoftext|>"
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tokenizer.eos_token_id}))
    assert cli("generate", folder, "Hi", "--max-new-tokens", 5).err.endswith("; 1 new tokens\n")

    import demo

    model, steps = demo.load(str(folder))[0], []
    generate = model.generate
    model.generate = lambda **options: steps.append(generate(**options).shape[1] - options["input_ids"].shape[1])
    demo.stream(model, tokenizer, "Hi", 5)
    assert steps == [1]


@pytest.mark.parametrize(("on_terminal", "want"), [(True, "\\x0c\\x0c\n"), (False, "\f\f\n")])
def test_control_characters_are_spelt_out_for_a_terminal_only(on_terminal, want, cli, models, tmp_path, monkeypatch):
    folder = always_writing(make_tokenizer().encode("\f")[0], models("text", tied=False), tmp_path / "model")
    monkeypatch.setattr("sys.stdout.isatty", lambda: on_terminal)
    assert cli("generate", folder, "Hi", "--max-new-tokens", 2).out == want


def test_messages_spell_out_the_control_characters_of_a_checkpoint(cli, models, tmp_path, caplog, monkeypatch):
    source, escape = shutil.copytree(models("text"), tmp_path / "source"), "\x1b]0;title\x07"
    tiny.write_tensors(source, tiny.stored_tensors(source) | {escape: torch.ones(1)})
    (source / f"{escape}.bin").touch()
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    cli("generate", source, "Hi", "--max-new-tokens", 1)
    with warnings.catch_warnings():
        warnings.showwarning = lambda *warning: print(warnings.formatwarning(*warning[:4]), end="", file=sys.stderr)
        warned = cli("convert", source, tmp_path / "out").err
    assert warned.startswith("qwen-gdn convert: warning: Not copied")
    (source / f"{escape}.txt").symlink_to("gone")
    for text in (caplog.messages[-1], warned, cli("convert", source, tmp_path / "other", status=1).err):
        assert "\\x1b]0;title\\x07" in text and escape not in text


def test_an_adapter_runs_on_its_base(cli, models, tmp_path):
    source, folder = models(tied=False), tmp_path / "adapter"
    model = QwenGDNForCausalLM.from_pretrained(source)
    config = LoraConfig(r=4, lora_alpha=32, target_modules=lora_targets(model), init_lora_weights=False)
    (model := get_peft_model(model, config)).save_pretrained(folder)
    tokenizer, options = make_tokenizer(), ["Hi", "--raw", "--max-new-tokens", 6]
    want = tiny.greedy(model.merge_and_unload(), tokenizer("Hi", return_tensors="pt").input_ids, 6, eos_token_id=2)
    got = cli("generate", folder, *options).out
    assert (
        got == tokenizer.decode(want[0, 2:], skip_special_tokens=True) + "\n" != cli("generate", source, *options).out
    )
    assert f"it is an adapter for {source}" in cli("convert", folder, tmp_path / "out", status=1).err

    tokenizer.chat_template = "its own"
    tokenizer.save_pretrained(folder)
    assert "7 prompt tokens" in cli("generate", folder, "Hi", "--max-new-tokens", 1).err
    tensors = load_file(folder / "adapter_model.safetensors")
    save_file({name: t.clone() for name, t in tensors.items() if "q_proj" not in name}, folder / "less")
    (folder / "less").replace(folder / "adapter_model.safetensors")
    assert re.search("has no weights for .*q_proj", cli("generate", folder, "Hi", status=1).err)
    settings = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": "./moved"}))
    assert "correct base_model_name_or_path" in cli("generate", folder, "Hi", status=1).err


def test_a_tokenizer_that_does_not_fit_is_named_before_the_weights_load(cli, models, tmp_path):
    folder, tokenizer = shutil.copytree(models(), tmp_path / "model"), make_tokenizer()
    (folder / "model.safetensors").unlink()
    tokenizer.add_tokens([f"<{number}>" for number in range(40)])
    tokenizer.save_pretrained(folder)
    printed = cli("generate", folder, "<39>", status=1)
    assert re.fullmatch(r".*gives token 142, but .* has a vocabulary of only 128\..*\n", printed.err)
    (folder / "chat_template.jinja").write_text("{% if %}")
    assert "chat template of" in cli("generate", folder, "Hi", status=1).err
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.json").symlink_to("gone")
    assert "tokenizer.json is a broken link" in cli("generate", folder, "Hi", status=1).err


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("model.layers.2.mlp.up_proj.weight", torch.nan, "model.layers.2.mlp.up_proj.weight of .* holds NaN"),
        ("lm_head.weight", -torch.inf, "lm_head.weight of .* holds NaN or infinity"),
        ("model.layers.0.input_layernorm.weight", 3e38, "logits of .* are NaN"),
    ],
)
def test_nan_is_an_error(name, value, message, temperature, cli, models, tmp_path):
    folder = shutil.copytree(models("text", tied=False), tmp_path / "model")
    tensors = tiny.stored_tensors(folder)
    tensors[name].view(-1)[:32] = value
    tiny.write_tensors(folder, tensors)
    printed = cli("generate", folder, "Hi", "--temperature", temperature, "--max-new-tokens", 2, status=1)
    assert re.match(f"qwen-gdn generate: error: .*{message}", printed.err.splitlines()[-1])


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
