"""The model tests' fixtures, and checkpoints that come with a tokenizer."""

import json
import os
import shutil

import pytest
import torch

from tests.modeling.conftest import checkpoints, exact_and_private  # noqa: F401


@pytest.fixture(autouse=True)
def fresh_accelerate(monkeypatch):
    """Accelerate keeps its first settings for the whole process, and Trainer leaves some in the environment."""
    from accelerate.state import AcceleratorState, GradientState

    def reset():
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    before = {name: value for name, value in os.environ.items() if name.startswith("ACCELERATE_")}
    reset()
    yield
    monkeypatch.undo()
    reset()
    for name in [name for name in os.environ if name.startswith("ACCELERATE_")]:
        del os.environ[name]
    os.environ.update(before)


@pytest.fixture(scope="session")
def models(checkpoints, tmp_path_factory):  # noqa: F811
    """`models(kind, tied, dtype, chat)` is a checkpoint with a tokenizer, shared and not to be changed."""
    from tests.finetuning.helpers import make_tokenizer

    made = {}

    def model(kind="multimodal", tied=True, dtype=torch.float32, chat=True):
        key = kind, tied, dtype, chat
        if key not in made:
            made[key] = shutil.copytree(checkpoints(kind, tied, dtype), tmp_path_factory.mktemp("model") / kind)
            (made[key] / "chat_template.jinja").unlink()
            make_tokenizer(chat).save_pretrained(made[key])
        return made[key]

    return model


@pytest.fixture(scope="session")
def thinking_model(models, tmp_path_factory):
    """A multimodal checkpoint with `make_thinking_tokenizer` and an image processor, shared and not to be changed."""
    from tests.finetuning.helpers import make_thinking_tokenizer

    folder = shutil.copytree(models(), tmp_path_factory.mktemp("model") / "thinking")
    make_thinking_tokenizer().save_pretrained(folder)
    processor = {
        "image_processor_type": "Qwen2VLImageProcessorFast",
        "processor_class": "Qwen3VLProcessor",
        "size": {"shortest_edge": 64, "longest_edge": 1024},
        "patch_size": 4,
        "temporal_patch_size": 2,
        "merge_size": 2,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


@pytest.fixture
def in_fp32(monkeypatch):
    """On the CPU, as on a GPU the command always computes in 16 bits."""
    monkeypatch.setattr("qwen_gdn.finetuning.job.half_precision", lambda: None)


@pytest.fixture
def real_tokenizer(monkeypatch):
    from transformers import AutoTokenizer

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    for local in (True, False):
        try:
            return AutoTokenizer.from_pretrained(name, local_files_only=local)
        except (OSError, ValueError):
            continue
    pytest.skip(f"cannot download {name}")


@pytest.fixture
def cli(capsys):
    """Runs `qwen-gdn` in this process, checks its exit status, and returns what it printed."""
    from qwen_gdn.cli import main

    def run(*arguments, status=0):
        capsys.readouterr()
        try:
            got = main([str(argument) for argument in arguments])
        except SystemExit as leaving:
            got = leaving.code
        printed = capsys.readouterr()
        assert got == status, printed.err
        return printed

    return run
