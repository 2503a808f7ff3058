"""A tiny multimodal checkpoint with Qwen3.5's chat template, and a server for it."""

import contextlib
import http.client
import importlib.util
import json
import socket
import threading
import time
from pathlib import Path

import openai
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import qwen_gdn
from qwen_gdn.serving.app import create_app
from qwen_gdn.serving.config import ServerConfig
from qwen_gdn.serving.server import bind
from qwen_gdn.serving.shutdown import DrainingServer
from tests.modeling import tiny

NAME = "tiny/model"
HELLO = [{"role": "user", "content": "Hello"}]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
ENDLESS = {"prompt": "Hi", "ignore_eos": True}  # it would run for minutes
PATIENCE = 120  # seconds, after which a test has hung


def qwen_template(name):
    """TRL ships the released templates."""
    return (Path(importlib.util.find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def make_tokenizer():
    """A token for each byte. As in Qwen's, the markers of reasoning and calls are added tokens, but not special."""
    special = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    special += ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    symbols = [*alphabet[: tiny.IMAGE], *special, *alphabet[tiny.IMAGE :]]
    core = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(special)
    core.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    template = qwen_template("qwen3_5_think")
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|endoftext|>", chat_template=template)


def write_model(folder):
    make_tokenizer().save_pretrained(folder)
    tiny.make_stock("multimodal", vocab_size=288, max_position_embeddings=32768).save_pretrained(folder)
    processor = {
        "image_processor_type": "Qwen2VLImageProcessorFast",
        "size": {"shortest_edge": 64, "longest_edge": 1024},
        "patch_size": 4,
        "temporal_patch_size": 2,
        "merge_size": 2,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def client_of(port, key="none"):
    """It checks every response against OpenAI's types."""
    url = f"http://127.0.0.1:{port}/v1"
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=PATIENCE, _strict_response_validation=True)


class Server:
    def __init__(self, service, tokenizer, port, key):
        self.manager, self.pacer, self.tokenizer, self.port = service.manager, service._pacer, tokenizer, port
        self.client = client_of(port, key or "none")

    @property
    def unfinished(self):
        return len(self.manager._unfinished)

    def chat(self, messages=HELLO, **options):
        return self.client.chat.completions.create(**{"model": NAME, "messages": messages} | options)

    def complete(self, prompt="Hello", **options):
        return self.client.completions.create(**{"model": NAME, "prompt": prompt} | options)

    def send(self, path, body=None, method="POST"):
        """A connection whose response is still to be read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body)
        return connection

    def ask(self, path, body=None, method="POST"):
        with contextlib.closing(self.send(path, body, method)) as connection:
            response = connection.getresponse()
            return response.status, json.loads(response.read())


@contextlib.contextmanager
def running(folder, kind=qwen_gdn.QwenGDNForConditionalGeneration, **settings):
    config = ServerConfig(**{"served_model_name": NAME, "port": 0, "max_running": 4} | settings)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    app = create_app(kind.from_pretrained(folder).to(tiny.DEVICE), tokenizer, config)
    with bind(config) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # so that a slow reader soon fills it
        runner = DrainingServer(app)
        thread = threading.Thread(target=runner.run, args=([listener],), daemon=True)
        thread.start()
        wait_until(lambda: runner.started)
        server = Server(app.state.service, tokenizer, listener.getsockname()[1], config.api_key)
        server.runner, server.thread = runner, thread
        try:
            yield server
        finally:
            server.client.close()
            runner.should_exit = True
            thread.join()


def joined(chunks, index=0):
    """A streamed chat's content, reasoning, calls and finish reason."""
    choices = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
    assert [choice.delta.role for choice in choices] == ["assistant"] + [None] * (len(choices) - 1)
    assert not any(choice.finish_reason for choice in choices[:-1])
    calls = [call for choice in choices for call in choice.delta.tool_calls or ()]
    assert [call.index for call in calls] == list(range(len(calls)))
    content = "".join(choice.delta.content or "" for choice in choices)
    reasoning = "".join(getattr(choice.delta, "reasoning_content", "") for choice in choices)
    return content, reasoning, _plain(calls), choices[-1].finish_reason


def whole(completion, index=0):
    """The same of a chat that was not streamed."""
    choice = completion.choices[index]
    reasoning = getattr(choice.message, "reasoning_content", "")
    return choice.message.content or "", reasoning, _plain(choice.message.tool_calls or []), choice.finish_reason


def _plain(calls):
    assert len({call.id for call in calls}) == len(calls)
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]
