"""Servers on loopback, in a thread of the test's process. Without the extra `serve`, no test here is collected."""

import importlib.util

import pytest

from tests.modeling.conftest import exact_and_private  # noqa: F401

if not all(importlib.util.find_spec(name) for name in ("fastapi", "uvicorn", "openai", "PIL", "trl")):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    from tests.serving.helpers import write_model

    return write_model(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def server(folder):
    from tests.serving.helpers import running

    with running(folder) as started:
        yield started


@pytest.fixture
def script(server, monkeypatch):
    """`script(text)` makes the model say that and end its turn, whatever it is asked. All else is real."""
    from qwen_gdn.engine.request import Request

    add_token = Request.add_token

    def say(text):
        tokens = server.tokenizer(text + "<|im_end|>").input_ids

        def scripted(request, token, logprob):
            return add_token(request, tokens[len(request.tokens) - len(request.prompt)], logprob)

        monkeypatch.setattr(Request, "add_token", scripted)
        return tokens

    return say
