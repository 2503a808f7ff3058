"""`qwen-gdn chat`."""

import io
import json
import os
import re
import select
import shutil
import signal
import subprocess
import sys

import pytest
from transformers import AutoModelForCausalLM

from qwen_gdn.cli.encoding import Encoder
from qwen_gdn.cli.streamer import Streamer
from tests.finetuning.helpers import make_tokenizer, user_environment
from tests.finetuning.test_cli import always_writing
from tests.modeling import tiny


@pytest.fixture
def pipe(monkeypatch):
    return lambda data: monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data), newline="\n"))


@pytest.fixture
def keyboard(monkeypatch):
    """Types these lines, or presses the keys that raise these exceptions, and then Ctrl-D."""

    def press(*keys):
        waiting = [*keys, EOFError]

        def read(prompt):
            if isinstance(key := waiting.pop(0), str):
                return key
            raise key

        monkeypatch.setattr("sys.stdin", io.StringIO())
        monkeypatch.setattr("sys.stdin.isatty", lambda: True)
        monkeypatch.setattr("builtins.input", read)

    return press


@pytest.fixture
def seen(monkeypatch):
    """The contents of each chat that is encoded."""
    chats, encode = [], Encoder.encode

    def noted(self, chat):
        chats.append([message["content"] for message in chat])
        return encode(self, chat)

    monkeypatch.setattr(Encoder, "encode", noted)
    return chats


def with_context(folder, length):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": length}))
    return folder


@pytest.fixture
def parrot(models, tmp_path):
    """Writes x for ever, in a context of 80 tokens."""
    folder = always_writing(make_tokenizer().encode("x")[0], models("text", tied=False), tmp_path / "parrot")
    return with_context(folder, 80)


def test_replies_are_the_stock_models_and_earlier_turns_come_from_the_cache(cli, models, pipe):
    source, tokenizer, turns = models(tied=False), make_tokenizer(), ["Say something. " * 22, "And then?", " Why?"]
    stock, chat = AutoModelForCausalLM.from_pretrained(source), [{"role": "system", "content": "Be brief."}]
    for turn in turns:
        chat.append({"role": "user", "content": turn})
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids
        reply = tiny.greedy(stock, ids, 5, eos_token_id=2)[0, ids.shape[1] :]
        chat.append({"role": "assistant", "content": tokenizer.decode(reply, skip_special_tokens=True)})
    pipe("\r\n\r\n".join(turns).encode("utf-8-sig"))
    printed = cli("chat", source, "--system", "Be brief.", "--max-new-tokens", 5, "--temperature", 0)
    assert printed.out.strip() and printed.out == "".join(f"{message['content']}\n" for message in chat[2::2])
    cached = [int(count) for count in re.findall(r"\((\d+) cached\)", printed.err)]
    assert len(cached) == 2 and min(cached) > len(turns[0])


def test_the_cache_serves_a_template_that_rewrites_earlier_turns(cli, thinking_model, pipe):
    pipe(b"Say something. " * 22 + b"\nMore" * 7)
    printed = cli("chat", thinking_model, "--no-thinking", "--max-new-tokens", 3)
    cached = [int(count) for count in re.findall(r"\((\d+) cached\)", printed.err)]
    assert len(cached) == 7 and min(cached) > 300


def test_the_token_that_ends_a_reply_is_not_printed(cli, parrot, pipe):
    (parrot / "generation_config.json").write_text(json.dumps({"eos_token_id": make_tokenizer().encode("x")}))
    pipe(b"Hi\n")
    printed = cli("chat", parrot)
    assert printed.out == "\n" and printed.err.endswith("; 1 new tokens\n")


def test_every_command_stops_at_the_models_own_stop_strings(cli, parrot, pipe, tmp_path):
    (parrot / "generation_config.json").write_text(json.dumps({"stop_strings": ["xxx"]}))
    pipe(b"Hi\n")
    for printed in (cli("chat", parrot), cli("generate", parrot, "Hi")):
        assert printed.out == "xxx\n" and "stopped" not in printed.err
    (tmp_path / "in.jsonl").write_text('{"prompt": "Hi"}')
    cli("generate", parrot, "--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text())["completion"] == "xxx"


def test_a_seed_repeats_a_chat(cli, models, pipe):
    def chat(seed):
        pipe(b"Hi\nMore\n")
        return cli("chat", models(), "--max-new-tokens", 5, "--temperature", 2, "--seed", seed).out

    assert chat(1) == chat(1) != chat(2)


def test_a_reply_ends_with_its_turn(cli, models, pipe, tmp_path):
    tokenizer = make_tokenizer()
    folder = always_writing(tokenizer.eos_token_id, models("text", tied=False), tmp_path / "base")
    tokenizer.eos_token = "<|endoftext|>"
    tokenizer.save_pretrained(folder)
    pipe(b"Hi\nMore\n")
    printed = cli("chat", folder)
    assert printed.out == "\n\n" and printed.err.count("; 1 new tokens\n") == 2


def test_ctrl_c_stops_a_reply_in_a_terminal_and_the_command_in_a_pipe(cli, parrot, keyboard, pipe, seen, monkeypatch):
    put, presses = Streamer.put, [KeyboardInterrupt]

    def interrupted(self, value):
        put(self, value)
        if len(self.arrivals) == 3 and presses:
            raise presses.pop()

    monkeypatch.setattr(Streamer, "put", interrupted)
    keyboard("Hi", KeyboardInterrupt, "More")
    printed = cli("chat", parrot, "--max-new-tokens", 6)
    assert printed.out == "xx\nxxxxxx\n" and "Stopped." in printed.err
    assert seen[-1] == ["Hi", "xx", "More"]
    presses.append(KeyboardInterrupt)
    pipe(b"Hi\nMore\n")
    assert cli("chat", parrot, "--max-new-tokens", 6, status=130).out.strip() in ("", "xx")


def test_a_conversation_that_outgrows_the_context_is_named(cli, parrot, keyboard, pipe, seen):
    pipe(b"Hi\n\nMore\n")
    printed = cli("chat", parrot, status=1)
    assert printed.out == "x" * 59 + "\n" and "stopped because the conversation fills the context" in printed.err
    assert re.search(r"Line 3: .* has 105 tokens, but the model's context is 80.* start a new chat", printed.err)
    keyboard("Hi", "long" * 20, "caf\udce9", "More")
    printed = cli("chat", parrot, "--max-new-tokens", 2)
    assert printed.out == "xx\nxx\n" and printed.err.count("That turn was left out.") == 2
    assert seen[-1] == ["Hi", "xx", "More"]


def test_mistakes_are_named(cli, models, pipe, tmp_path):
    pipe("Hi\n".encode("utf-16"))
    assert "Line 1: The message is not valid UTF-8" in cli("chat", models(), status=1).err
    assert "has no chat template" in cli("chat", models(chat=False), status=1).err
    folder = shutil.copytree(models(), tmp_path / "model")
    (folder / "model.safetensors").unlink()
    assert "no switch for thinking" in cli("chat", folder, "--thinking", status=1).err
    (folder / "chat_template.jinja").write_text("{% if %}")
    assert re.search(r"chat template of .* fails .* Repair it\.\n", cli("chat", folder, status=1).err)


@pytest.mark.full
def test_a_real_terminal(models, tmp_path):
    # It writes spaces, since the streamer of Transformers 5.17 holds a word back until it has ended.
    parrot = always_writing(make_tokenizer().encode(" ")[0], models("text", tied=False), tmp_path / "parrot")
    ours, theirs = pytest.importorskip("pty").openpty()
    command = [sys.executable, "-m", "qwen_gdn", "chat", with_context(parrot, 10**5), "--max-new-tokens", "50000"]
    # A shell's background job ignores SIGINT, and its children would inherit that. They do not inherit a handler.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(command, env=user_environment(), stdin=theirs, stdout=theirs, stderr=theirs)
    signal.signal(signal.SIGINT, before)

    def wait_for(pattern):
        text = b""
        while not re.search(pattern, text, re.DOTALL):
            assert select.select([ours], [], [], 300)[0], text
            text += os.read(ours, 4096)

    try:
        wait_for(b"ends the chat.*> ")
        for _ in range(2):
            os.write(ours, b"Hi\n")
            wait_for(b" {3}")
            process.send_signal(signal.SIGINT)
            wait_for(b"Stopped.*> ")
        os.write(ours, b"\x04")
        assert process.wait(300) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
