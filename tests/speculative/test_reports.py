"""What a user is told: refusals, warnings, `describe`, and the acceptance that the commands report."""

import json
import re
import warnings
from unittest import mock

import peft
import pytest
import torch

import qwen_gdn
from qwen_gdn.generation import fallback, support
from qwen_gdn.generation.speculative import acceptance
from qwen_gdn.generation.speculative.acceptance import Acceptance, judge_head
from qwen_gdn.layers.mtp import KEPT_HEAD
from qwen_gdn.modeling.mtp import load_head
from tests.finetuning.conftest import cli  # noqa: F401
from tests.finetuning.helpers import make_tokenizer
from tests.finetuning.test_chat import pipe  # noqa: F401
from tests.modeling.mtp_heads import add_head, head_tensors, load_with_head, write_with_head
from tests.modeling.tiny import greedy, make_ours, tokens
from tests.speculative.helpers import LOOKUP, MTP, Oracle, fixed_drafts, full, plain

# ruff: noqa: F811

REPORT = r"\d+ of [1-9]\d* drafts were accepted \(\d+%\), for \d\.\d\d tokens a round\."


@pytest.fixture(autouse=True)
def unreported(monkeypatch):
    monkeypatch.setattr(fallback, "_reported", set())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_mtp": True}, "has no MTP head"),
        ({"prompt_lookup_num_tokens": 0}, "prompt_lookup_num_tokens is 0, but must be a positive integer"),
        (LOOKUP | {"max_matching_ngram_size": -1}, "max_matching_ngram_size is -1"),
        (MTP | {"num_assistant_tokens": 1.5}, "num_assistant_tokens is 1.5"),
    ],
    ids=["no head", "no drafts", "n-gram", "fraction"],
)
def test_a_missing_head_or_a_bad_count_is_refused_before_any_forward(options, message):
    model = make_ours()
    with mock.patch.object(type(model.model), "run_layers") as run_layers:
        with pytest.raises(ValueError, match=message):
            greedy(model, tokens(1, 4), **options)
        with pytest.raises(ValueError, match=message):
            model.generate_batch([[1, 2]], **options)
    assert not run_layers.called


@pytest.mark.parametrize(
    ("options", "cause"), [({"use_cache": False}, "no cache"), ({"output_hidden_states": True}, "hidden states")]
)
def test_the_head_refuses_what_only_transformers_loops_do(tmp_path, options, cause):
    with pytest.raises(ValueError, match=f"cannot draft with use_mtp=True, because .*{cause}"):
        greedy(load_with_head(tmp_path), tokens(1, 4), return_dict_in_generate=True, **options, **MTP)


@pytest.mark.parametrize("path", ["forward"], indirect=True)
def test_prompt_tuning_is_refused(path):
    model = peft.get_peft_model(make_ours(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    ids = tokens(1, 3).repeat(1, 3)
    with fixed_drafts(1), pytest.raises(ValueError, match="prompt tuning"):
        greedy(model.eval(), input_ids=ids, attention_mask=torch.ones_like(ids), **LOOKUP)


@pytest.mark.parametrize("path", ["forward"], indirect=True)
def test_a_good_head_is_not_warned_of_because_many_rows_miss_at_once_or_in_turn(tmp_path, path):
    model, prompts = load_with_head(tmp_path), tokens(8, 4)
    want = plain(model, prompts, 12)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The MTP head")
        judge_head(load_head(model), Acceptance(8, 16, 0), 8)
        with Oracle(want, [list(range(row, 16, 8)) for row in range(8)]).drafting(), fixed_drafts(1):
            assert torch.equal(greedy(model, prompts, 12, **MTP), want)
    assert model.last_acceptance.accepted == 0


@pytest.mark.parametrize("path", ["forward"], indirect=True)
def test_a_head_that_is_never_right_is_rarely_asked_and_is_warned_of_once(tmp_path, path):
    model, prompt = load_with_head(tmp_path), tokens(1, 4)
    want = plain(model, prompt, 90)
    with Oracle(want, [list(range(94))]).drafting():
        with pytest.warns(UserWarning, match="almost never right: 0 of .*--train-mtp"):
            assert torch.equal(greedy(model, prompt, 90, **MTP), want)
        assert 8 <= model.last_acceptance.rounds <= 12
        with warnings.catch_warnings(), fixed_drafts(1):
            warnings.filterwarnings("error", "The MTP head")
            greedy(model, prompt, 15, **MTP)


@pytest.mark.full
def test_an_assistant_that_is_never_right_is_dropped(fused, monkeypatch):
    monkeypatch.setattr(acceptance, "_ENOUGH_ROUNDS", 1)
    model, assistant, prompt = make_ours(), make_ours(), tokens(1, 4)
    assistant.lm_head.weight.neg_()
    assistant.generation_config.update(num_assistant_tokens=1)
    assert torch.equal(greedy(model, prompt, 4, assistant_model=assistant), plain(model, prompt, 4))
    assert model.last_acceptance == Acceptance(1, 1, 0)


def test_a_graph_of_the_modules_decodes_without_drafts_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(support, "DEVICES", ("cuda", "cpu"))
    monkeypatch.setattr(support, "_WITH_TRITON", set())
    model, prompt = load_with_head(tmp_path), tokens(2, 4)
    with pytest.warns(fallback.SlowPathWarning) as caught:
        assert torch.equal(greedy(model, prompt, **MTP), plain(model, prompt))
    assert "decodes without drafts, because the fused kernels need" in str(caught[0].message)
    assert model.last_acceptance == Acceptance()
    assert getattr(model.model, KEPT_HEAD, None) is None
    with pytest.raises(ValueError, match="has no MTP head"):
        greedy(make_ours(), prompt, **MTP)
    assert "Speculative decoding is off, and such calls decode without drafts: the fused" in qwen_gdn.describe(model)


def test_a_hook_in_a_layer_sees_the_drafts_and_describe_names_it(tmp_path, fused):
    model, prompt, widths = load_with_head(tmp_path), tokens(1, 4), []
    want = plain(model, prompt)
    assert "Speculative decoding drafts, verifies and rolls back in a CUDA graph" in qwen_gdn.describe(model)
    model.model.layers[0].register_forward_hook(lambda _, __, output: widths.append(output.shape[1]))
    assert re.search("verifies drafts through the model's forward.*hook", qwen_gdn.describe(model))
    with Oracle(want, [[]]).drafting(), fixed_drafts(3):
        assert torch.equal(greedy(model, prompt, **MTP), want)
    assert widths == [4, 4, 3]


@pytest.fixture
def folder(tmp_path):
    folder = write_with_head(tmp_path / "model")
    make_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("drafter", ["mtp", "lookup"])
def test_generate_reports_the_acceptance_and_prints_the_same_text(cli, folder, drafter):
    arguments = "generate", folder, "Hello", "--max-new-tokens", 9, "--temperature", 0
    with fixed_drafts(2):  # on a GPU, drafts never pay for so small a model
        want, got = cli(*arguments), cli(*arguments, "--draft", drafter)
    assert got.out == want.out
    assert re.fullmatch(REPORT, got.err.splitlines()[-1])
    assert "drafts" not in want.err


def test_a_command_refuses_part_of_a_head(cli, folder):
    add_head(folder, {name: x for name, x in head_tensors().items() if name != "mtp.fc.weight"})
    assert "mtp.fc.weight" in cli("generate", folder, "Hello", "--draft", "mtp", status=1).err


@pytest.mark.parametrize("command", [full("chat"), full("generate")])
def test_the_engines_commands_report_the_acceptance(cli, pipe, fused, folder, tmp_path, command):
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "Hi"}) + "\n")
    files = ["--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl"] if command == "generate" else []
    pipe(b"Hi\n")
    with fixed_drafts(1):
        printed = cli(command, folder, *files, "--max-new-tokens", 3, "--temperature", 0, "--draft", "mtp")
    assert re.fullmatch(REPORT, printed.err.splitlines()[-1])


@pytest.mark.full
def test_the_server_counts_the_drafts_in_its_usage(fused, tmp_path):
    for package in ("fastapi", "uvicorn", "openai", "PIL", "trl"):
        pytest.importorskip(package)
    from tests.serving.helpers import running, write_model

    (write_model(tmp_path) / "generation_config.json").write_text(json.dumps(LOOKUP))
    with fixed_drafts(2), running(tmp_path) as server:
        details = server.complete(max_tokens=3, temperature=0).usage.completion_tokens_details
        assert details.accepted_prediction_tokens + details.rejected_prediction_tokens == 1
        assert server.manager.acceptance[:2] == (1, 1)
