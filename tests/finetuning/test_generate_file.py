"""`qwen-gdn generate --input --output`."""

import argparse
import datetime
import decimal
import gzip
import json
import re
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest
from transformers import AutoModelForCausalLM

from qwen_gdn.cli import answering
from qwen_gdn.cli.answers import line_end, line_start, open_answers
from qwen_gdn.cli.prompt_file import PromptFile
from qwen_gdn.data.prompts import Prompt
from tests.finetuning.helpers import make_tokenizer, pairs, user_environment, write_jsonl
from tests.finetuning.test_chat import parrot, with_context  # noqa: F401
from tests.modeling import tiny

SAMPLED = ("--max-new-tokens", 6, "--temperature", 1.5, "--seed", 3)


def said(role, content):
    return {"role": role, "content": content}


HI, YES, BRIEF = said("user", "Hi"), said("assistant", "Yes"), said("system", "Be brief.")


def read(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def prompts_of(path, columns=None):
    args = argparse.Namespace(input=str(path), columns=columns, split=None, subset=None)
    return list(PromptFile(args, path.with_name("out.jsonl")).checked())


@pytest.fixture
def questions(tmp_path):
    records = [{"id": number, "prompt": pair["prompt"]} for number, pair in enumerate(pairs(6))]
    return write_jsonl(tmp_path / "in.jsonl", records)


@pytest.fixture
def answer(cli, models, tmp_path):
    def run(source, *flags, out=tmp_path / "out.jsonl", model=None, status=0):
        return cli("generate", model or models(), "--input", source, "--output", out, *flags, status=status)

    return run


@pytest.fixture
def no_weights(models, tmp_path):
    folder = with_context(shutil.copytree(models("text"), tmp_path / "model"), 80)
    (folder / "model.safetensors").unlink()
    return folder


def test_each_record_gets_the_stock_models_answer(answer, models, tmp_path):
    system = said("system", "No")
    cases = [
        ({"id": "007", "prompt": "Hi", "tags": ["é", None]}, [system, HI]),
        ({"messages": [BRIEF, HI, YES, HI]}, [BRIEF, HI, YES, HI]),
        ({"messages": [said("user", "Long " * 60), YES]}, [system, said("user", "Long " * 60)]),
        ({"instruction": "Add", "input": "1 2", "output": "3"}, [system, said("user", "Add\n\n1 2")]),
    ]
    source, tokenizer = models(tied=False), make_tokenizer()
    stock, want, cut = AutoModelForCausalLM.from_pretrained(source), [], 0
    for record, chat in cases:
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids
        tokens = tiny.greedy(stock, ids, 6, eos_token_id=2)[0, ids.shape[1] :]
        want.append(record | {"completion": tokenizer.decode(tokens, skip_special_tokens=True)})
        cut += int(tokens[-1] != 2)
    data, out = write_jsonl(tmp_path / "in.jsonl", [record for record, _ in cases]), tmp_path / "new" / "out.jsonl"
    printed = answer(data, "--max-new-tokens", 6, "--temperature", 0, "--system", "No", model=source, out=out)
    assert read(out) == want and len({record["completion"] for record in want}) > 1
    assert not printed.out and list(out.parent.iterdir()) == [out]
    assert "not shown to the model: id, output, tags." in printed.err and "4/4" in printed.err
    assert f"{cut} of them were cut off by --max-new-tokens 6." in printed.err


def test_texts_and_raw_prompts_are_continued_as_one_prompt_is(cli, answer, models, tmp_path):
    flags, model = ("--max-new-tokens", 6, "--temperature", 0), models(tied=False)
    want = cli("generate", model, "--raw", *flags, "Once upon").out[:-1]
    for name, more in (("text", ()), ("prompt", ("--raw",))):
        out = tmp_path / f"{name}.jsonl"
        answer(write_jsonl(tmp_path / "in.jsonl", [{name: "Once upon"}]), *flags, *more, model=model, out=out)
        assert read(out) == [{name: "Once upon", "completion": want}]


def test_answers_that_are_cut_off_are_counted(answer, parrot, tmp_path):  # noqa: F811
    data = write_jsonl(tmp_path / "in.jsonl", [{"text": "a" * 77}, {"text": "a"}, {"text": "b"}])
    printed = answer(data, "--max-new-tokens", 5, model=parrot)
    assert [record["completion"] for record in read(tmp_path / "out.jsonl")] == ["xxx", "xxxxx", "xxxxx"]
    assert "2 of them were cut off by --max-new-tokens 5, and 1 by the end of the model's context" in printed.err


@pytest.mark.parametrize(
    ("record", "columns", "want"),
    [
        ({"Question": 12, "answer": "7", "system": "Be brief."}, None, [BRIEF, said("user", "12")]),
        ({"prompt": [HI], "chosen": [YES], "rejected": [YES]}, None, [HI]),
        ({"prompt": json.dumps([HI])}, None, [said("user", json.dumps([HI]))]),
        ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": ""}]}, None, [HI]),
        ({"messages": [HI, YES, said("tool", "3")]}, None, [HI, YES, said("tool", "3")]),
        ({"prompt": "Hi", "text": "Hi Yes", "images": []}, None, [HI]),
        ({"prompt": "Hi", "image": "a.png"}, [("ignore", "image")], [HI]),
        ({"english": "Hi", "messages": [BRIEF, HI]}, [("prompt", "english")], [HI]),
        ({"text": "Hi"}, [("prompt", "text")], [HI]),
        ({"body": "Hi", "prompt": "No"}, [("text", "body")], "Hi"),
    ],
)
def test_what_the_model_sees_of_a_record(record, columns, want, tmp_path):
    (prompt,) = prompts_of(write_jsonl(tmp_path / "in.jsonl", [record]), columns)
    assert prompt.content == want and prompt.record == record


def test_every_format_is_read_and_its_fields_are_kept(tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "a.csv").write_bytes("id;Prompt;Completion\r\n007;Hi;\r\n;;\r\n".encode("utf-16"))
    (data / "b.tsv").write_text(f"prompt\tcompletion\toriginal_completion\n{json.dumps([HI])}\tnew\told\n")
    (data / "c.json.gz").write_bytes(gzip.compress(b'[{"prompt": "Hi", "score": NaN, "note": "\\ud83d\\u2028"}]'))
    row = {"prompt": "Hi", "day": datetime.date(2024, 2, 1), "key": b"\xff", "price": decimal.Decimal("1.10")}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), data / "d.parquet")
    (data / "e.txt").write_text("One\nTwo\n")
    prompts, out = prompts_of(data), tmp_path / "out.jsonl"
    assert [prompt.content for prompt in prompts] == [[HI]] * 4 + ["One\nTwo"]
    out.write_bytes(b"".join(line_start(prompt) + line_end("ok") for prompt in prompts))
    kept = [
        {"id": "007", "Prompt": "Hi"},
        {"prompt": json.dumps([HI]), "original_original_completion": "new", "original_completion": "old"},
        {"prompt": "Hi", "score": None, "note": "\ud83d\u2028"},
        {"prompt": "Hi", "day": "2024-02-01", "key": "/w==", "price": "1.10"},
        {"file": "e.txt", "text": "One\nTwo"},
    ]
    assert read(out) == [record | {"completion": "ok"} for record in kept]
    with open_answers(out, str(data)) as answers:
        answers.match(iter(prompts))
    assert answers.count == 5


@pytest.mark.parametrize(
    ("record", "flags", "message"),
    [
        ({"prompt": " "}, [], "prompt is empty"),
        ({"english": "Hi"}, [], "found english, but a record needs prompt, or messages, or text"),
        ("Hi", [], "Each record must be an object with prompt"),
        (HI, [], "found a single message"),
        ({"messages": "[]"}, [], "messages is empty"),
        ({"messages": [BRIEF, YES]}, [], "does not end with a user's turn"),
        ({"messages": [said("user", "")]}, [], "last message is empty"),
        ({"messages": [HI | {"hint": "a"}]}, [], "would not be shown to the model"),
        ({"prompt": "\ud83d"}, [], "half of a surrogate pair"),
        ({"prompt": "Hi", "image": "a.png"}, [], "image is an image or other media.*ignore=image"),
        ({"messages": [said("user", [{"type": "image", "image": "a.png"}])]}, [], "message 1 has an image"),
        ({"prompt": "Hi", "tools": [{"name": "add"}]}, [], "drops the tools"),
        ({"messages": [BRIEF, HI]}, ["--raw"], "need a chat template, and --raw leaves it out"),
        ({"text": "Hi"}, ["--system", "No"], "a text is continued without one"),
        ({"text": "a" * 80}, [], "the prompt has 80 tokens, but the model's context is 80"),
    ],
)
def test_a_bad_record_is_named_before_the_weights_load(record, flags, message, answer, no_weights, tmp_path):
    data = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "Hi"}, record])
    assert re.search(f"in.jsonl, line 2: .*{message}", answer(data, *flags, model=no_weights, status=1).err)
    assert set(tmp_path.iterdir()) == {data, no_weights}


def test_a_mistake_in_the_data_needs_no_torch(tmp_path):
    (tmp_path / "in.jsonl").write_text("\n")
    command = [sys.executable, "-X", "importtime", "-m", "qwen_gdn", "generate", "m", "--input=in.jsonl", "--output=o"]
    result = subprocess.run(command, env=user_environment(), cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1 and "has nothing to answer" in result.stderr and "torch" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: PROMPT"),
        (["Hi", "--input", "a", "--output", "b"], "but not both"),
        (["--input", "a"], "--input needs --output"),
        (["--input", "", "--output", "b"], "--input is empty"),
        (["Hi", "--output", "b"], "--output needs --input"),
        (["Hi", "--columns", "prompt=a"], "--columns needs --input"),
    ],
)
def test_the_two_forms_of_the_command_do_not_mix(arguments, message, cli):
    printed = cli("generate", "m", *arguments, status=2)
    assert message in printed.err and printed.err.count("\n") == 1


def test_a_kill_at_any_byte_loses_and_repeats_nothing(tmp_path):
    records = [{"prompt": 'é"\\', "completion": "old"}, {"prompt": "b"}, {"prompt": "b"}]
    prompts, out = prompts_of(write_jsonl(tmp_path / "in.jsonl", records)), tmp_path / "out.jsonl"
    lines = [line_start(prompt) + line_end(f'{number}"}}\n\\é\x1b') for number, prompt in enumerate(prompts)]
    whole = b"".join(lines)
    for size in range(len(whole) + 1):
        out.write_bytes(whole[:size])
        with open_answers(out, "in.jsonl") as answers:
            answers.match(iter(prompts))
            assert answers.count == whole[: size + 1].count(b"\n")
            if answers.count < len(lines):
                with answers.appending({}) as file:
                    file.writelines(lines[answers.count :])
            answers.finish()
        assert out.read_bytes() == whole


def test_a_resumed_run_gives_the_same_samples(answer, tmp_path, monkeypatch):
    data, whole = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "Hi"}] * 6), tmp_path / "whole.jsonl"
    answer(data, *SAMPLED, out=whole)
    assert len({record["completion"] for record in read(whole)}) == 6
    in_order, out = answering._in_order, tmp_path / "out.jsonl"

    def interrupted(*arguments):
        answers = in_order(*arguments)
        yield from (next(answers), next(answers))
        assert len(read(out)) == 2
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(answering, "_in_order", interrupted)
        assert "Run the same command to resume" in answer(data, *SAMPLED, status=130).err
    assert "was begun with --seed 3" in answer(data, *SAMPLED[:-1], 4, status=1).err
    out.write_bytes(out.read_bytes() + b'{"prompt": "Hi", "completion": "ab')
    assert "Resuming after the 2 answers" in answer(data, *SAMPLED).err
    assert out.read_bytes() == whole.read_bytes() and set(tmp_path.iterdir()) == {data, whole, out}
    assert "already answers all 6 records" in answer(data, model="./absent").err


@pytest.mark.parametrize(
    "text",
    [
        b"my notes",
        b"\x89PNG\xff\n",
        b'{"id": 0, "prompt": "another", "completion": "a"}\n',
        b'{"id": 0, "prompt": "Hi"}',
        b'{"id": 0, "prompt": "Hi", "completion": "a", "score": 1}',
        b'{"id": 0, "prompt": "Hi", "completion": "a\n',
        b'{"id": 0, "prompt": "Hi", "completion": "a"}\n' * 2,
    ],
)
def test_another_file_is_left_alone(text, answer, tmp_path):
    data, out = write_jsonl(tmp_path / "in.jsonl", [{"id": 0, "prompt": "Hi"}]), tmp_path / "out.jsonl"
    out.write_bytes(text)
    assert "is not this input's output" in answer(data, status=1).err
    assert out.read_bytes() == text and set(tmp_path.iterdir()) == {data, out}


def test_the_output_is_a_file_of_its_own_with_one_writer(answer, questions, tmp_path):
    before, link, out = questions.read_bytes(), tmp_path / "link.jsonl", tmp_path / "out.jsonl"
    link.symlink_to(questions)
    for path, message in ((link, "is the input"), (tmp_path, "is not a file"), (tmp_path / "a.csv", "JSON lines")):
        assert message in answer(questions, out=path, status=1).err
    assert "has no column q" in answer(questions, "--columns", "system=q", status=1).err
    link.unlink()
    link.symlink_to(out)
    with open_answers(out, str(questions)):
        for path in (out, link):
            assert "in use by another run" in answer(questions, out=path, status=1).err
    assert questions.read_bytes() == before and not out.exists()


def test_an_output_in_the_input_folder_is_not_input(answer, questions, tmp_path):
    answer(tmp_path, *SAMPLED)
    questions.write_text(questions.read_text() + '{"id": 6, "prompt": "More"}\n')
    assert "Wrote 1 more" in answer(tmp_path, *SAMPLED).err
    assert [record["id"] for record in read(tmp_path / "out.jsonl")] == list(range(7))


def test_nan_names_the_record(answer, questions, models, tmp_path):
    folder = shutil.copytree(models("text", tied=False), tmp_path / "model")
    tensors = tiny.stored_tensors(folder)
    tensors["model.layers.0.input_layernorm.weight"][:32] = 3e38
    tiny.write_tensors(folder, tensors)
    assert "in.jsonl, line 1: The logits are NaN" in answer(questions, *SAMPLED, model=folder, status=1).err
    assert read(tmp_path / "out.jsonl") == []


def test_an_error_in_the_engine_ends_the_command(answer, questions, monkeypatch):
    def fail(self):
        raise MemoryError("No room.")

    monkeypatch.setattr("qwen_gdn.engine.engine.Engine.step", fail)
    monkeypatch.setattr("threading.excepthook", lambda failure: None)
    assert answer(questions, *SAMPLED, status=1).err.endswith("error: No room.\n")


def test_a_long_answer_keeps_the_engine_full_within_the_memory_limit(monkeypatch):
    """The first request ends only when it is the last one running."""
    monkeypatch.setattr(answering, "_MOST_HELD_BYTES", 100 * 10_000)
    added, running, most = [], [], []

    def add(number, ids):
        added.append(number)
        running.append(number)

    def next_result():
        most.append(len(running))
        number = running.pop(running[0] == 0 and len(running) > 1)
        return SimpleNamespace(request_id=str(number), generated_tokens=[1], finish_reason="stop", error=None)

    manager = SimpleNamespace(engine=SimpleNamespace(capacity=SimpleNamespace(rows=4)))
    requests = SimpleNamespace(manager=manager, add=add, next_result=next_result, answer=lambda got: got.request_id)
    prompts = (Prompt("", {"text": "a" * 10_000}, "a") for _ in range(1000))
    answers = answering._in_order(requests, SimpleNamespace(encode=lambda *_: [1], context=9), prompts, 0)
    first = next(answers)
    assert 90 < len(added) <= 100 and set(most[:80]) == {8}
    assert [json.loads(answer.line)["completion"] for answer in (first, *answers)] == list(map(str, range(1000)))


@pytest.mark.full
def test_a_killed_process_resumes(answer, models, tmp_path):
    data, out, whole = write_jsonl(tmp_path / "in.jsonl", pairs(600)), tmp_path / "out.jsonl", tmp_path / "whole.jsonl"
    command = [sys.executable, "-m", "qwen_gdn", "generate", models(), "--input", data, "--output", out, *SAMPLED]
    with subprocess.Popen(list(map(str, command)), env=user_environment()) as process:
        while process.poll() is None and not (out.exists() and out.stat().st_size):
            time.sleep(0.01)
        process.kill()
    assert 0 < out.read_bytes().count(b"\n") < 600
    answer(data, *SAMPLED)
    answer(data, *SAMPLED, out=whole)
    assert out.read_bytes() == whole.read_bytes()
