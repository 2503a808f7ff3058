"""Bad requests, slow and lost clients, and a full queue."""

import asyncio
import contextlib
import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest
from uvicorn.protocols.http.flow_control import FlowControl

import qwen_gdn
from qwen_gdn.engine.request import Request
from qwen_gdn.serving import reply
from tests.serving.helpers import ENDLESS, HELLO, client_of, joined, running, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client, of plain completions

CHAT, COMPLETION = "/v1/chat/completions", "/v1/completions"
TOOL = {"type": "function", "function": {"name": "f"}}
BAD_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}


def assert_refused(result, status, message):
    assert result[0] == status, result
    assert result[1]["error"].keys() == {"message", "type", "param", "code"}
    assert message in result[1]["error"]["message"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logit_bias": {"1": 5}}, "logit_bias"),
        ({"top_logprobs": 3}, "top_logprobs"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"temprature": 1}, "temprature"),
        ({"tools": [TOOL], "tool_choice": "required"}, "tool_choice cannot be used"),
        ({"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]}, "strict"),
        ({"reasoning_effort": "high"}, "no option 'reasoning_effort'"),
        ({"chat_template_kwargs": {"enable_thinkin": False}}, "no option 'enable_thinkin'"),
        ({"chat_template_kwargs": {"chat_template": "Hi"}}, "no option 'chat_template'"),
        ({"chat_template_kwargs": {"add_generation_prompt": False}}, "no option 'add_generation_prompt'"),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, "true or false"),
        ({"temperature": -1}, "temperature is -1"),
        ({"top_p": "high"}, "top_p cannot be used"),
        ({"n": 0}, "n cannot be used"),
        ({"stop": [""]}, "stop.0 cannot be used"),
        ({"max_completion_tokens": 2}, "differ"),
        ({"min_tokens": 2}, "min_tokens is above"),
        ({"max_tokens": 10**30}, "maximum context length"),
        ({"messages": HELLO * 16385}, "at most 16384 items"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": ""}] * 16385}]}, "at most 16384 items"),
        ({"messages": []}, "messages cannot be used"),
        ({"messages": [{"role": "user"}]}, "has no content"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages.0.content.0 cannot"),
        ({"messages": [{"role": "system", "content": "Hi"}]}, "No user query"),
        ({"messages": [*HELLO, BAD_CALL]}, "not a JSON object"),
        ({"messages": [{"role": "user", "content": "\ud83d"}]}, "Invalid JSON"),
        ({"messages": [{"role": "user", "content": "a" * 40_000}]}, "maximum context length is 32,768"),
        ({"messages": [{"role": "user", "content": "a " * 2_000_000}]}, "more than 32,768 tokens"),
    ],
)
def test_what_cannot_be_honoured_is_refused(changes, message, server):
    assert_refused(server.ask(CHAT, {"messages": HELLO, "max_tokens": 1, "stream": True} | changes), 400, message)


def test_other_mistakes_get_openais_form_of_error(server, folder):
    for body in ('{"messages": [', "", b"\xff", "[" * 100_000):
        assert_refused(server.ask(CHAT, body), 400, "Invalid JSON")
    assert_refused(server.ask(CHAT, "[]"), 400, "should be an object")
    for changes, message in (({"prompt": ""}, "empty"), ({"prompt": [288]}, "token id 288"), ({"echo": True}, "echo")):
        assert_refused(server.ask(COMPLETION, {"prompt": "Hi"} | changes), 400, message)
    assert_refused(server.ask(COMPLETION, {"prompt": "Hi", "logprobs": 5}), 400, "logprobs")
    assert_refused(server.ask(COMPLETION, {"prompt": "Hi", "model": str(folder)}), 404, "serves only")
    assert_refused(server.ask("/load_model", {"model": str(folder)}), 404, "Not Found")
    assert_refused(server.ask(CHAT, method="GET"), 405, "Method Not Allowed")
    for body in (b" " * (16 * 2**20 + 1), iter([b" " * 2**20] * 17)):  # with its length announced, and in chunks
        assert_refused(server.ask(CHAT, body), 413, "over 16 MiB")


def test_what_clients_send_for_nothing_changes_nothing(server):
    answer = {"role": "assistant", "content": "{}", "parsed": {}}
    unset = {"chat_template_kwargs": {"enable_thinking": None}}
    assert server.chat([*HELLO, answer, *HELLO], max_tokens=1, stop="", extra_body=unset).usage.completion_tokens == 1
    for logprobs, is_given in ((False, False), (True, True), (0, True)):
        assert (server.complete(max_tokens=1, logprobs=logprobs).choices[0].logprobs is not None) == is_given


def test_values_that_ask_for_nothing_pass(server):
    neutral = {"logit_bias": {}, "user": "me", "top_logprobs": 0, "store": False, "audio": None, "n": None, "tools": []}
    neutral |= {"response_format": {"type": "text"}, "stop": [], "top_k": -1, "parallel_tool_calls": True}
    assert server.ask(CHAT, {"messages": HELLO, "max_tokens": 1} | neutral)[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_connection_cancels_its_answers(stream, server, caplog):
    with contextlib.closing(server.send(COMPLETION, ENDLESS | {"stream": stream, "n": 2})):
        wait_until(lambda: server.unfinished == 2)
    wait_until(lambda: not server.unfinished and not server.manager.engine.busy)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_a_slow_reader_holds_up_nobody_and_loses_nothing(server, monkeypatch):
    """The reader reads nothing until its answers are finished. Small buffers make the server's writes block."""
    blocked, pause = [], FlowControl.pause_writing
    monkeypatch.setattr(FlowControl, "pause_writing", lambda flow: (blocked.append(flow), pause(flow)))
    body = ENDLESS | {"max_tokens": 150, "n": 3, "seed": 1, "logprobs": 0}
    slow = http.client.HTTPConnection("127.0.0.1", server.port)
    slow.sock = socket.socket()
    slow.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    with contextlib.closing(slow):
        slow.sock.connect(("127.0.0.1", server.port))
        slow.request("POST", COMPLETION, json.dumps(body | {"stream": True}))
        wait_until(lambda: blocked)
        want = server.ask(COMPLETION, body)[1]["choices"]
        wait_until(lambda: not server.unfinished)
        *events, done = slow.getresponse().read().decode().split("\n\n")[:-1]
    choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert done == "data: [DONE]" and max(len(choice["logprobs"]["tokens"]) for choice in choices) > 10
    assert ["".join(x["text"] for x in choices if x["index"] == i) for i in range(3)] == [x["text"] for x in want]


def test_requests_at_once_get_what_each_gets_alone(server):
    def ask(number):
        if number % 3 == 2:
            return server.ask(COMPLETION, {"prompt": [-1]})[0]
        return server.complete("Hi" * (number + 1), seed=number, max_tokens=6).choices[0].text

    with ThreadPoolExecutor(9) as threads:
        assert list(threads.map(ask, range(9))) == list(map(ask, range(9)))


def test_many_streams_send_several_tokens_at_a_time(server, monkeypatch):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(
        reply, "asyncio", SimpleNamespace(Event=asyncio.Event, sleep=lambda x: sleep(pauses.append(x) or x))
    )
    options = {"seed": 1, "max_tokens": 20, "extra_body": {"ignore_eos": True}}
    alone = joined(server.chat(stream=True, **options))
    assert not pauses
    with contextlib.ExitStack() as others:
        for _ in range(63):
            others.enter_context(server.pacer.counting())
        assert joined(server.chat(stream=True, **options)) == alone
    assert pauses and min(pauses) >= 0.016


def test_a_failed_answer_is_an_error_and_the_server_goes_on(server, monkeypatch):
    def fail(request, token, logprob):
        server.manager.engine.finish(request, "error", "The logits are NaN.")

    with monkeypatch.context() as patch:
        patch.setattr(Request, "add_token", fail)
        with pytest.raises(openai.InternalServerError, match="NaN"):
            server.chat()
        with pytest.raises(openai.APIError, match="NaN"):
            list(server.chat(stream=True))
    assert server.chat(max_tokens=1).usage.completion_tokens == 1


def test_a_full_queue_is_a_503_until_there_is_room(folder):
    with running(folder, max_running=1, max_queue=1) as server:
        assert_refused(server.ask(COMPLETION, {"prompt": "Hi", "n": 3}), 400, "the server holds 2")
        with contextlib.closing(server.send(COMPLETION, ENDLESS | {"n": 2})):
            wait_until(lambda: server.unfinished == 2)
            assert_refused(server.ask(COMPLETION, {"prompt": "Hi", "stream": True}), 503, "Try again later")
        wait_until(lambda: not server.unfinished)
        assert server.complete(max_tokens=1).usage.completion_tokens == 1


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_text_model_with_a_key_a_short_context_and_at_last_a_dead_engine(folder, monkeypatch):
    with running(folder, qwen_gdn.QwenGDNForCausalLM, api_key="secret", context_length=40) as server:
        assert_refused(server.ask(COMPLETION, {"prompt": "Hi"}), 401, "API key")
        with client_of(server.port, "wrong") as stranger, pytest.raises(openai.AuthenticationError):
            stranger.models.list()
        assert server.ask("/health", method="GET")[0] == 200
        answer = server.complete("a" * 10, extra_body={"ignore_eos": True})
        assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (40, "length")
        with pytest.raises(openai.BadRequestError, match="maximum context length is 40") as refusal:
            server.complete("a" * 40)
        assert refusal.value.code == "context_length_exceeded"
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
        with pytest.raises(openai.BadRequestError, match="without a vision tower"):
            server.chat([{"role": "user", "content": [image]}])

        monkeypatch.setattr(server.manager.engine, "step", lambda: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
            server.complete()
        wait_until(lambda: not server.manager.is_running())
        assert_refused(server.ask("/health", method="GET"), 503, "Restart the server")
