"""Runs the app in uvicorn."""

import gc
import ipaddress
import socket
import sys
import warnings

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from qwen_gdn.serving.app import create_app
from qwen_gdn.serving.config import ServerConfig
from qwen_gdn.serving.shutdown import DrainingServer
from qwen_gdn.terminal import printable


def bind(config: ServerConfig) -> socket.socket:
    """A socket that does not listen yet. Binding it before the model loads shows at once that a port is taken."""
    listener = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        if listener is not None:
            listener.close()
        raise _cannot_listen(config, error) from None
    warn_if_open(listener.getsockname()[0], config.api_key)
    return listener


def _cannot_listen(config: ServerConfig, error: OSError) -> OSError:
    return OSError(
        f"The server cannot listen on {config.host}, port {config.port} ({error.strerror}). Choose another --host or "
        f"--port."
    )


def warn_if_open(address: str, api_key: str | None) -> None:
    if api_key is None and not ipaddress.ip_address(address).is_loopback:
        warnings.warn(
            f"The server listens on {address} without an API key, so anyone who can reach this machine can use it. "
            f"Set QWEN_GDN_API_KEY or --api-key.",
            stacklevel=3,
        )


def serve(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    config: ServerConfig,
    listener: socket.socket | None = None,
) -> None:
    """Serves a loaded model until SIGTERM or SIGINT, finishes the requests that it has, and raises that signal again.

    `listener` is the result of an earlier `bind(config)`.
    """
    with listener or bind(config) as listener:
        app = create_app(model, tokenizer, config)
        try:
            listener.listen()
        except OSError as error:  # another server has taken the port while the model loaded
            raise _cannot_listen(config, error) from None
        host, port = listener.getsockname()[:2]
        service, url = app.state.service, f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        print(
            f"Serving {printable(config.served_model_name)} at {url} with a context of {service.limit:,} tokens and "
            f"up to {service.manager.engine.capacity.rows:,} running requests.",
            file=sys.stderr,
            flush=True,
        )
        gc.freeze()  # a full collection over the libraries' objects would hold up every stream
        try:
            DrainingServer(app).run([listener])
        finally:
            gc.unfreeze()
            if service.manager.acceptance is not None:
                print(service.manager.acceptance, file=sys.stderr, flush=True)
