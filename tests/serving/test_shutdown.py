"""No client holds up the server's end, and none that reads loses its answer."""

import contextlib
import json
import signal
import socket

import pytest

from qwen_gdn.serving import shutdown
from tests.serving.helpers import ENDLESS, PATIENCE, running, wait_until

COMPLETION = "/v1/completions"


@contextlib.contextmanager
def never_reading(server, body, missing=0):
    data = json.dumps(body).encode()
    head = f"POST {COMPLETION} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(data) + missing}\r\n\r\n"
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect(("127.0.0.1", server.port))
        client.sendall(head.encode() + data)
        wait_until(lambda: server.runner.server_state.tasks)
        yield


@pytest.mark.parametrize(
    ("body", "missing"),
    [
        (ENDLESS | {"stream": True, "logprobs": 0, "n": 4}, 0),
        (ENDLESS | {"logprobs": 0, "n": 16, "max_tokens": 30}, 0),
        (ENDLESS, 5),
    ],
    ids=["an endless stream", "a finished answer", "half a body"],
)
def test_a_stalled_client_is_dropped(body, missing, folder, monkeypatch, caplog):
    monkeypatch.setattr(shutdown, "GRACE_SECONDS", 0.3)
    with running(folder) as server, never_reading(server, body, missing):
        server.runner.handle_exit(signal.SIGTERM, None)
        server.thread.join(PATIENCE)
        assert not server.thread.is_alive() and not server.manager.is_running()
    assert not any(record.exc_info for record in caplog.records)


def test_an_answer_may_take_longer_than_a_stalled_client_gets(folder, monkeypatch):
    monkeypatch.setattr(shutdown, "GRACE_SECONDS", 1)
    with running(folder) as server:
        with server.manager.pause():
            connection = server.send(COMPLETION, ENDLESS | {"max_tokens": 5})
            wait_until(lambda: server.unfinished)
            server.runner.handle_exit(signal.SIGTERM, None)
            server.thread.join(2)
        with contextlib.closing(connection):
            assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 5


def test_a_second_ctrl_c_ends_the_answers_without_a_traceback(folder, monkeypatch, caplog):
    monkeypatch.setattr(shutdown, "GRACE_SECONDS", 2 * PATIENCE)
    with running(folder) as server, never_reading(server, ENDLESS | {"stream": True}):
        wait_until(lambda: server.unfinished)
        for _ in range(2):
            server.runner.handle_exit(signal.SIGINT, None)
        server.thread.join(PATIENCE)
        assert not server.thread.is_alive() and not server.manager.is_running()
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
