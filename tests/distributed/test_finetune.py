"""`qwen-gdn finetune --context-parallel`, against the same command on one process."""

import shutil

import pytest

from tests.distributed.launch import WITH_OUR_FSDP2_CONFIG, launch, needs_gloo
from tests.distributed.shared_sequences import HEADS
from tests.finetuning.conftest import cli, fresh_accelerate, in_fp32, models, thinking_model  # noqa: F401
from tests.finetuning.helpers import assert_same_change, make_tokenizer, pairs, read_log, write_image, write_jsonl
from tests.modeling import tiny
from tests.modeling.mtp_heads import write_with_head

SIZES = ["--batch-tokens", "150", "--max-length", "64", "--learning-rate", "1e-3", "--steps", "3", "--held-out", "0.3"]
RUNS = {  # the model, the data and the flags
    "full": ("text", "texts.jsonl"),
    "lora": ("text", "texts.jsonl", "--lora", "4"),
    "head": ("text", "texts.jsonl", "--train-mtp"),
    "images": ("vision", "images.jsonl", "--train-vision", "--held-out", "0"),
}


@pytest.fixture
def folder(tmp_path):
    write_with_head(tmp_path / "text", **HEADS)
    make_tokenizer().save_pretrained(tmp_path / "text")
    write_jsonl(tmp_path / "texts.jsonl", pairs(10))
    return tmp_path


@needs_gloo
@pytest.mark.full
@pytest.mark.parametrize("processes", [2, 4])
def test_it_trains_as_one_process_does(processes, folder, cli, in_fp32, thinking_model):  # noqa: F811
    shutil.copytree(thinking_model, folder / "vision")
    tiny.make_stock("multimodal", **HEADS).save_pretrained(folder / "vision")
    write_image(folder / "a.png", 16, 16)
    write_jsonl(folder / "images.jsonl", [*pairs(2), {"prompt": "a", "completion": "b", "image": "a.png"}])
    launch(processes, "commands", folder, *RUNS, launcher=WITH_OUR_FSDP2_CONFIG)
    for name, (source, data, *flags) in RUNS.items():
        cli("finetune", folder / source, folder / data, folder / f"{name}-alone", *SIZES, *flags)
        outs = folder / f"{name}-shared", folder / f"{name}-alone"
        assert_same_change(*map(tiny.stored_tensors, (*outs, folder / source)))
        got, want = map(read_log, outs)
        assert got["loss"] == pytest.approx(want["loss"], rel=tiny.TOLERANCE)
        assert got.get("mtp_loss", []) == pytest.approx(want.get("mtp_loss", []), rel=tiny.TOLERANCE)
        assert got["held_out_loss"] == [pytest.approx(entry, rel=tiny.TOLERANCE) for entry in want["held_out_loss"]]


@pytest.mark.parametrize(("processes", "size", "here"), [(1, 2, "1"), (6, 3, "1, 2"), (8, 8, "1, 2, 4")])
def test_a_wrong_size_is_refused_without_the_weights(processes, size, here, folder, cli, monkeypatch):  # noqa: F811
    (folder / "text" / "model.safetensors").unlink()
    monkeypatch.setenv("WORLD_SIZE", str(processes))
    command = "finetune", folder / "text", folder / "texts.jsonl", folder / "out", "--context-parallel", size
    message = cli(*command, status=1).err
    assert f"work in this launch: {here}." in message and "the model takes: 1, 2, 4." in message


def test_a_dry_run_needs_no_launcher(folder, cli):  # noqa: F811
    command = "finetune", folder / "text", folder / "texts.jsonl", folder / "out", "--dry-run", "--context-parallel"
    assert " on each " in cli(*command, 4).err
    assert "the model takes: 1, 2, 4." in cli(*command, 3, status=1).err
