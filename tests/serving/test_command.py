"""`qwen-gdn serve` as a user runs it."""

import re
import signal
import socket
import subprocess
import sys
import warnings

import openai
import pytest
from peft import LoraConfig, get_peft_model

import qwen_gdn
from qwen_gdn.cli.arguments import make_parser
from qwen_gdn.serving.config import ServerConfig
from qwen_gdn.serving.server import bind, warn_if_open
from tests.finetuning.conftest import cli  # noqa: F401
from tests.finetuning.helpers import ROOT, user_environment
from tests.modeling import tiny
from tests.serving.helpers import HELLO, PATIENCE, client_of, joined


def test_sigterm_finishes_the_running_and_the_waiting_requests(folder):
    command = [sys.executable, "-m", "qwen_gdn", "serve", str(folder), "--port", "0", "--max-running", "1"]
    environment = user_environment() | {"QWEN_GDN_API_KEY": "secret"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            ready = next(line for line in process.stderr if line.startswith("Serving"))
            port = int(re.search(r"http://127\.0\.0\.1:(\d+)/v1", ready)[1])
            with client_of(port, "secret") as client:
                options = {"model": str(folder), "messages": HELLO, "max_tokens": 100, "stream": True}
                options |= {"stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
                streams = [client.chat.completions.create(**options) for _ in range(2)]
                with client_of(port, "wrong") as stranger, pytest.raises(openai.AuthenticationError):
                    stranger.models.list()
                process.send_signal(signal.SIGTERM)
                for chunks in map(list, streams):
                    assert (joined(chunks)[3], chunks[-1].usage.completion_tokens) == ("length", 100)
            assert (process.wait(PATIENCE), process.stderr.read()) == (0, "")
        finally:
            process.kill()


def test_a_mistake_takes_one_line(cli, folder, monkeypatch):  # noqa: F811
    for flag, value in (("--port", "70000"), ("--memory-share", "90"), ("--max-queue", "0"), ("--api-key", "")):
        assert f"argument {flag}" in cli("serve", folder, flag, value, status=2).err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another --host or --port" in cli("serve", folder, "--port", taken.getsockname()[1], status=1).err
    for flags in ([], ["--text-only"]):
        assert "allow 32,768" in cli("serve", folder, "--port", 0, "--context-length", 40000, *flags, status=1).err
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "needs uvicorn. Run: pip install 'qwen-gdn[serve]'" in cli("serve", folder, "--port", 0, status=1).err


def test_a_port_that_is_taken_while_the_model_loads_is_named(cli, folder, monkeypatch):  # noqa: F811
    with bind(ServerConfig(port=0)) as other:
        monkeypatch.setattr("qwen_gdn.cli.serve.check_weights", lambda *_: other.listen())
        assert "Choose another --host or --port" in cli("serve", folder, "--port", other.getsockname()[1], status=1).err


def test_the_key_comes_from_the_flag_or_else_the_environment(monkeypatch):
    monkeypatch.setenv("QWEN_GDN_API_KEY", "stored")
    assert make_parser().parse_args(["serve", "model"]).api_key == "stored"
    assert make_parser().parse_args(["serve", "model", "--api-key", "given"]).api_key == "given"


def test_only_an_open_address_without_a_key_warns():
    with pytest.warns(UserWarning, match="without an API key"):
        warn_if_open("0.0.0.0", None)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for address, key in (("127.0.0.1", None), ("::1", None), ("0.0.0.0", "secret")):
            warn_if_open(address, key)


def test_the_manual_has_every_flag(cli):  # noqa: F811
    flags = set(re.findall(r"--[a-z-]+[a-z]", cli("serve", "--help").out)) - {"--help"}
    assert "--port" in flags and flags <= set(re.findall(r"--[a-z-]+", (ROOT / "docs" / "serving.md").read_text()))


def test_a_text_adapter_acts_beside_the_vision_tower(cli, folder, tmp_path, monkeypatch):  # noqa: F811
    base, served = qwen_gdn.QwenGDNForCausalLM.from_pretrained(folder), []
    settings = LoraConfig(r=4, target_modules=qwen_gdn.lora_targets(base), init_lora_weights=False)
    tuned = get_peft_model(base, settings).to(tiny.DEVICE).eval()
    tuned.save_pretrained(tmp_path)
    monkeypatch.setattr("qwen_gdn.serving.server.serve", lambda model, *rest: served.append(model))
    cli("serve", tmp_path, "--port", 0)
    ids = tiny.tokens(1, 9)
    assert isinstance(served[0], qwen_gdn.QwenGDNForConditionalGeneration) and served[0].name_or_path == str(folder)
    tiny.assert_close(served[0](ids).logits, tuned(ids).logits)
