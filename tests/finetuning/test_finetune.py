"""`qwen-gdn finetune`, from the command to the folder."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from qwen_gdn import QwenGDNForCausalLM
from qwen_gdn.finetuning import job, output, trainer
from tests.finetuning.helpers import make_thinking_tokenizer, make_tokenizer, pairs, read_log, write_jsonl
from tests.modeling import tiny
from tests.modeling.tiny import assert_same_tensors, stored_tensors

SMALL = ["--batch-tokens", 96, "--max-length", 64, "--learning-rate", 3e-3]


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "data.jsonl", pairs(12))


def before_step(monkeypatch, number, action):
    """Calls `action` before the step of this number, counted from here."""
    step, calls = trainer.Trainer.step, []

    def counted(self, *args):
        calls.append(None)
        if len(calls) == number:
            action(self)
        return step(self, *args)

    monkeypatch.setattr(trainer.Trainer, "step", counted)


def stock_loss(model, records):
    """The mean loss of the completions, each run alone."""
    tokenizer, total, count = make_tokenizer(), 0, 0
    for record in records:
        prompt = tokenizer(f"<|im_start|>user\n{record['prompt']}<|im_end|>\n<|im_start|>assistant\n").input_ids
        answer = tokenizer(f"{record['completion']}<|im_end|>").input_ids
        ids, labels = torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])
        total, count = total + model(ids, labels=labels).loss * len(answer), count + len(answer)
    return total / count


@pytest.mark.parametrize("flags", [[], ["--no-packing", "--gradient-checkpointing"]])
def test_it_trains_as_a_plain_loop_over_the_stock_model_does(flags, cli, models, tmp_path, in_fp32):
    source, records, out = models("text"), pairs(7), tmp_path / "out"
    data, held = write_jsonl(tmp_path / "data.jsonl", records[:5]), write_jsonl(tmp_path / "held.jsonl", records[5:])
    cli(
        "finetune",
        source,
        data,
        out,
        "--held-out",
        held,
        "--epochs",
        3,
        "--max-length",
        100,
        "--learning-rate",
        1e-3,
        *flags,
    )

    stock = AutoModelForCausalLM.from_pretrained(source).train()
    optimizer, losses = torch.optim.AdamW(stock.parameters(), weight_decay=0), []
    for rate in (1e-3, 0.55e-3, 0.1e-3):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        losses.append(stock_loss(stock, records[:5]))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(stock.parameters(), 1)
        optimizer.step()
    log = read_log(out)
    assert log["loss"] == pytest.approx([loss.item() for loss in losses], rel=tiny.TOLERANCE)
    want = stock_loss(stock, records[5:]).item()
    assert log["held_out_loss"][-1] == {"step": 3, "loss": pytest.approx(want, rel=tiny.TOLERANCE)}
    assert stock_loss(AutoModelForCausalLM.from_pretrained(out), records[5:]).item() == pytest.approx(
        want, rel=tiny.TOLERANCE
    )


def test_it_learns_and_the_folder_loads_with_or_without_the_package(cli, models, tmp_path):
    source, out = shutil.copytree(models(dtype=torch.bfloat16), tmp_path / "source"), tmp_path / "out"
    (source / "preprocessor_config.json").write_text("{}")
    records = [record | {"completion": "yes"} for record in pairs(30)] + [{"prompt": "a" * 99, "completion": "b"}]
    data = write_jsonl(tmp_path / "data.jsonl", records)
    printed = cli("finetune", source, data, out, *SMALL, "--steps", 12).err
    assert f"left out, as the answer starts too late: 1 (the first is {data}, line 31)" in printed
    assert "Step 12 of 12" in printed and "tokens/s" in printed
    first, last = (entry["loss"] for entry in read_log(out)["held_out_loss"])
    assert last < first / 4
    answer = cli("generate", out, "fade")
    assert answer.out == "yes\n" and "stopped by" not in answer.err  # at the end of its turn, which the config lacks

    before, after = stored_tensors(source), stored_tensors(out)
    assert {name: t.dtype for name, t in after.items()} == {name: t.dtype for name, t in before.items()}
    assert all(torch.equal(after[name], before[name]) != ("language_model" in name) for name in before)
    assert (out / "preprocessor_config.json").is_file() and not any(path.is_dir() for path in out.iterdir())
    assert not isinstance(AutoModelForImageTextToText.from_pretrained(out), QwenGDNForCausalLM)
    assert isinstance(AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True), QwenGDNForCausalLM)


@pytest.mark.parametrize("kind", ["multimodal", "moe_multimodal", "next"])
def test_lora_gives_the_merged_model_and_the_adapter(kind, cli, models, data, tmp_path, in_fp32):
    peft = pytest.importorskip("peft", minversion="0.22" if kind == "next" else None)
    source, out, records = models(kind), tmp_path / "out", pairs(2)
    held = write_jsonl(tmp_path / "held.jsonl", records)
    cli(
        "finetune", source, data, out, *SMALL, "--lora", 4, "--steps", 2, "--held-out", held, "--gradient-checkpointing"
    )
    first, last = (entry["loss"] for entry in read_log(out)["held_out_loss"])
    assert last < 0.99 * first
    assert stored_tensors(out).keys() == stored_tensors(source).keys()
    for model in (
        AutoModelForCausalLM.from_pretrained(out),
        peft.AutoPeftModelForCausalLM.from_pretrained(out / "adapter"),
    ):
        assert stock_loss(model, records).item() == pytest.approx(last, rel=tiny.TOLERANCE)


@pytest.mark.parametrize("flags", [[], ["--lora", 4]])
def test_ctrl_c_saves_the_step_and_a_resumed_run_equals_an_unbroken_one(
    flags, cli, models, data, tmp_path, monkeypatch, in_fp32
):
    if flags:
        pytest.importorskip("peft")
    source, unbroken, out = models(), tmp_path / "unbroken", tmp_path / "out"
    flags = [*SMALL, "--steps", 3, *flags]
    cli("finetune", source, data, unbroken, *flags, "--resume")
    before_step(monkeypatch, 2, lambda _: signal.raise_signal(signal.SIGINT))
    assert "Step 2 is saved" in cli("finetune", source, data, out, *flags, status=130).err

    assert "Add --resume" in cli("finetune", source, data, out, *flags, status=1).err
    assert (
        "--seed was 0 and is now 1" in cli("finetune", source, data, out, *flags, "--seed", 1, "--resume", status=1).err
    )
    other = write_jsonl(tmp_path / "other.jsonl", pairs(13))
    assert "checksum of DATA" in cli("finetune", source, other, out, *flags, "--resume", status=1).err
    assert "Resuming after step 2" in cli("finetune", source, data, out, *flags, "--resume").err
    assert_same_tensors(stored_tensors(out), stored_tensors(unbroken))
    assert read_log(out) == read_log(unbroken)
    assert "already finished" in cli("finetune", source, data, out, *flags, "--resume").err


def test_a_kill_at_any_point_of_a_save_leaves_a_run_that_resumes(cli, models, data, tmp_path, monkeypatch, in_fp32):
    """A copy of the folder, taken between two changes to it, is what a kill there would leave."""
    source, out, flags, copies = models("text"), tmp_path / "out", [*SMALL, "--steps", 2, "--save-every", 1], {}

    def copying(name, call):
        def wrapped(*args, **kwargs):
            listing = tuple(sorted(str(path) for path in out.glob("*")))
            saved = copies or output.find_checkpoint(out)
            moving_files = name == "replace" and sum(name in key for key in copies.values()) == 3  # one is the curve
            if saved and listing not in copies and not moving_files:
                copies[listing] = f"{name}-{len(copies)}"
                shutil.copytree(out, tmp_path / copies[listing])
            return call(*args, **kwargs)

        return wrapped

    with monkeypatch.context() as patch:
        for name in ("fsync", "rename", "unlink", "replace"):
            patch.setattr(os, name, copying(name, getattr(os, name)))
        cli("finetune", source, data, out, *flags)
    assert len(copies) >= 5
    for name in copies.values():
        assert "Held-out loss at step 0" not in cli("finetune", source, data, tmp_path / name, *flags, "--resume").err
        assert sorted(os.listdir(tmp_path / name)) == sorted(os.listdir(out))
        assert_same_tensors(stored_tensors(tmp_path / name), stored_tensors(out))


def test_a_full_disk_or_a_diverged_loss_keeps_the_last_checkpoint(cli, models, data, tmp_path, monkeypatch):
    def full(*unused, **options):
        raise OSError(28, "No space left on device")

    out = tmp_path / "out"
    command = ["finetune", models(), data, out, *SMALL, "--steps", 3, "--save-every", 1, "--resume"]
    with monkeypatch.context() as patch:
        before_step(patch, 2, lambda _: patch.setattr(os, "fsync", full))
        assert "No space left on device. Make room" in cli(*command, status=1).err
    before_step(monkeypatch, 1, lambda self: self.state()["weights"]["model.norm.weight"].fill_(torch.inf))
    assert "not finite at step 2" in cli(*command, status=1).err
    assert output.find_checkpoint(out).name == "checkpoint-1"


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.gpu)])
def test_the_launchers_mixed_precision_is_used(precision, cli, models, data, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", precision)
    held = write_jsonl(tmp_path / "held.jsonl", pairs(2))
    printed = cli("finetune", models(), data, tmp_path / "out", *SMALL, "--steps", 1, "--held-out", held).err
    assert f"computing in {precision}" in printed
    want = stock_loss(AutoModelForCausalLM.from_pretrained(models()), pairs(2)).item()
    assert read_log(tmp_path / "out")["held_out_loss"][0]["loss"] == pytest.approx(want, rel=1e-2)


def test_mistakes_show_before_the_weights_load(cli, models, data, tmp_path, monkeypatch):
    monkeypatch.setattr("qwen_gdn.finetuning.job.fetch", lambda name: pytest.fail("fetched the weights"))
    out = tmp_path / "out"
    chats = write_jsonl(tmp_path / "chats.jsonl", [{"prompt": [{"role": "user", "content": "a"}], "completion": "b"}])
    assert f"{chats}, line 1 is a chat" in cli("finetune", models(chat=False), chats, out, status=1).err
    assert "Raise --max-length" in cli("finetune", models(), data, out, "--max-length", 4, status=1).err
    assert "is a file" in cli("finetune", models(), data, data, status=1).err
    assert "is not empty" in cli("finetune", models(), data, models(), "--resume", status=1).err
    assert not out.exists()


def test_a_dry_run_shows_the_trained_tokens_without_weights_and_writes_nothing(cli, thinking_model, tmp_path):
    source = shutil.copytree(thinking_model, tmp_path / "source", ignore=shutil.ignore_patterns("*.safetensors"))
    data = write_jsonl(tmp_path / "data.jsonl", [{"q": "Hi\x0b", "a": "Hello", "id": 7}] * 5)
    command = ["finetune", source, data, tmp_path / "out", "--dry-run", "--columns", "prompt=q,completion=a"]
    printed = cli(*command)
    sample = "<|im_start|>user\nHi\\x0b<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n[[Hello<|im_end|>]]\n"
    assert printed.out.count(sample) == 3
    assert "5 samples" in printed.err and f"Ignored fields of {data}: id." in printed.err
    assert "has no column rules" in cli(*command, "--columns", "system=rules", status=1).err
    assert "FIELD=NAME" in cli(*command, "--columns", "answer=a", status=2).err

    write_jsonl(data, [{"q": "Hi", "a": "Hello"}] * 5 + [{"q": "Hi", "a": "Hel<|im_end|>lo"}])
    assert "line 6: the assistant's turns cannot be told apart" in cli(*command, status=1).err
    assert sorted(os.listdir(tmp_path)) == ["data.jsonl", "source"]


@pytest.mark.parametrize("has_generation_config", [False, True])
def test_a_tuned_model_stops_at_the_end_of_its_turn(has_generation_config, cli, thinking_model, data, tmp_path):
    source, out = shutil.copytree(thinking_model, tmp_path / "source"), tmp_path / "out"
    (source / "generation_config.json").unlink()
    if has_generation_config:
        (source / "generation_config.json").write_text('{"eos_token_id": [9], "do_sample": true, "top_k": 7}')
    else:
        config = json.loads((source / "config.json").read_text())
        config["text_config"]["eos_token_id"] = 9
        (source / "config.json").write_text(json.dumps(config))
    cli("finetune", source, data, out, "--steps", 1, "--held-out", 0, "--batch-tokens", 64)
    saved = AutoModelForCausalLM.from_pretrained(out).generation_config
    assert {9, make_thinking_tokenizer().convert_tokens_to_ids("<|im_end|>")} <= set(saved.eos_token_id)
    assert (saved.top_k == 7) == has_generation_config


def test_a_second_run_on_the_same_folder_is_refused(cli, models, data, tmp_path, monkeypatch):
    out, refusals = tmp_path / "out", []
    command = ["finetune", models("text"), data, out, *SMALL, "--steps", 2, "--save-every", 1]
    second = ([], ["--resume"])
    before_step(monkeypatch, 2, lambda _: refusals.extend(cli(*command, *flags, status=1).err for flags in second))
    cli(*command)
    assert [f"{out} is in use" in refusal for refusal in refusals] == [True, True]
    assert not list(out.glob(".*"))


def test_a_killed_run_holds_no_lock(cli, models, data, tmp_path):
    out, code = (
        tmp_path / "out",
        "import filelock, sys\nwith filelock.FileLock(sys.argv[1]): print(flush=True); input()",
    )
    command = ["finetune", models("text"), data, out, *SMALL, "--steps", 1, "--resume"]
    out.mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, out / output._LOCK], **pipes) as holder:
        holder.stdout.readline()
        assert "is in use" in cli(*command, status=1).err
        holder.kill()
    assert "Saved the model" in cli(*command).out


def test_the_download_is_over_before_the_process_group_starts(cli, models, data, tmp_path, monkeypatch):
    calls = []
    for name in ("fetch", "Accelerator"):

        def noted(*args, name=name, call=getattr(job, name), **options):  # noqa: B008
            calls.append(name)
            return call(*args, **options)

        monkeypatch.setattr(job, name, noted)
    cli("finetune", models("text"), data, tmp_path / "out", *SMALL, "--steps", 1)
    assert calls == ["fetch", "Accelerator"]


def test_a_run_of_the_first_release_goes_on_with_its_own_tokens(cli, thinking_model, data, tmp_path, monkeypatch):
    out = tmp_path / "out"
    command = ["finetune", thinking_model, data, out, "--steps", 2, "--batch-tokens", 64, "--held-out", 0, "--resume"]
    before_step(monkeypatch, 1, lambda _: signal.raise_signal(signal.SIGINT))
    cli(*command, status=130)
    path = out / "checkpoint-1" / "training.json"
    log, name, released = json.loads(path.read_text()), "the checksum of DATA and --held-out", "be82d7181fe2f906"
    assert log["settings"][name] != released  # that is dadcc54's, which marked the empty <think> block in another way
    log["settings"][name] = released
    path.write_text(json.dumps(log))
    assert "goes on with that version's tokens" in cli(*command).err
    assert read_log(out)["step"] == 2


def test_the_example_script_trains_an_adapter(models, tmp_path):
    pytest.importorskip("peft")
    import finetune_example

    data = write_jsonl(tmp_path / "data.jsonl", [{"text": record["prompt"]} for record in pairs(8)])
    finetune_example.main(str(models()), str(data), str(tmp_path / "out"))
    before, after = stored_tensors(models()), stored_tensors(tmp_path / "out")
    assert after.keys() == before.keys()
    assert all(torch.equal(after[name], before[name]) != ("_proj" in name and "visual" not in name) for name in before)
