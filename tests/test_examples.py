"""The programs and the notebook in examples/ run in this process, on a tiny checkpoint in place of the Hub's."""

import json
import os
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import qwen_gdn
from qwen_gdn.kernels import chunk_gated_delta_rule
from tests.finetuning.conftest import checkpoints, exact_and_private, fresh_accelerate, models  # noqa: F401
from tests.modeling import tiny

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"

pytestmark = pytest.mark.filterwarnings("error:.* is deprecated:FutureWarning:__main__")


@pytest.fixture
def source(models):  # noqa: F811
    return models()


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        yield


def run(name, *arguments):
    """Runs an example and returns its variables."""
    with mock.patch("sys.argv", [name, *map(str, arguments)]):
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def stock_reply(source, prompt, count):
    tokenizer, model = AutoTokenizer.from_pretrained(source), AutoModelForCausalLM.from_pretrained(source)
    ids = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)["input_ids"]
    output = tiny.greedy(model, torch.tensor([ids]), count, eos_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True)


def assert_only_the_adapted_weights_changed(tuned, source):
    before, after = tiny.stored_tensors(source), tiny.stored_tensors(tuned)
    assert after.keys() == before.keys()
    changed = {name for name in before if not torch.equal(after[name], before[name].to(after[name].dtype))}
    assert changed == {name for name in before if "_proj" in name and "language_model" in name}
    reloaded = AutoModelForCausalLM.from_pretrained(tuned, trust_remote_code=True)
    assert isinstance(reloaded, qwen_gdn.QwenGDNForCausalLM) and reloaded.config.use_cache


def test_chat_streams_the_stock_models_reply(source, capsys):
    want = stock_reply(source, "Why?", 8)
    run("chat.py", source, "--prompt", "Why?", "--max-new-tokens", 8)
    assert want and capsys.readouterr().out == f"{want}\n"


def test_batch_gives_each_prompt_the_reply_that_it_gets_alone(source):
    result = run("batch.py", source, "--max-new-tokens", 6)
    assert all(result["replies"])
    assert result["replies"] == [stock_reply(source, prompt, 6) for prompt in result["prompts"]]


def test_sft_lora_saves_a_merged_model(source, tmp_path):
    pytest.importorskip("trl")
    run("sft_lora.py", source, "--steps", 2)
    assert_only_the_adapted_weights_changed(tmp_path / "tuned", source)


def test_grpo_trains_an_adapter(source, tmp_path):
    pytest.importorskip("trl")
    run("grpo.py", source, "--steps", 1, "--max-new-tokens", 8)
    adapter = load_file(tmp_path / "brief" / "adapter_model.safetensors")
    started_at_zero = [tensor for name, tensor in adapter.items() if "lora_B" in name]
    assert started_at_zero and all(tensor.any() and tensor.isfinite().all() for tensor in started_at_zero)


def test_the_decode_step_continues_the_packed_sequences():
    result = run("gated_delta_rule.py")
    second = {
        name: torch.cat([x[:, 30:], result["step"][name][1:]], 1).double() for name, x in result["packed"].items()
    }
    want, _ = chunk_gated_delta_rule(**second, use_qk_l2norm_in_kernel=True, backend="reference")
    assert tiny.error(result["next_output"][1], want[0, -1:]) < (2e-3 if torch.cuda.is_available() else 1e-4)


def test_the_notebook_trains_and_saves(source, tmp_path):
    cells = json.loads((EXAMPLES / "t4.ipynb").read_text(encoding="utf-8"))["cells"]
    install, *code = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    assert install.startswith("%pip install")
    program = "\n".join(code).replace("Qwen/Qwen3.5-0.8B", source.as_posix()).replace("STEPS = 50", "STEPS = 5")
    variables = {"__name__": "__main__"}
    exec(compile(program, "t4.ipynb", "exec"), variables)
    assert_only_the_adapted_weights_changed(tmp_path / "tuned", source)


def test_every_example_is_listed_and_run():
    listed, tested = (path.read_text(encoding="utf-8") for path in (EXAMPLES / "README.md", Path(__file__)))
    for path in [*EXAMPLES.glob("*.py"), *EXAMPLES.glob("*.ipynb")]:
        assert f"]({path.name})" in listed and f'"{path.name}"' in tested
