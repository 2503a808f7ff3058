"""The arguments of `qwen-gdn serve`."""

import argparse
import re

from qwen_gdn import env
from qwen_gdn.cli import argument_types as types
from qwen_gdn.serving.config import ServerConfig


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**16):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def _share(text: str) -> float:
    if (share := types.rate(text)) > 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share of at most 1, such as 0.8")
    return share


def _key(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text):
        raise argparse.ArgumentTypeError(f"the key, given here or in {env.API_KEY}, must be ASCII text without spaces")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def limit(flag: str, help: str) -> None:
        default = getattr(ServerConfig, flag.removeprefix("--").replace("-", "_"))
        add(flag, metavar="N", type=types.count, default=default, help=help)

    add = parser.add_argument
    add("model", metavar="MODEL", help=f"{types.MODEL_HELP} or of a PEFT adapter")
    add("--quantize", choices=types.FORMATS, help=types.QUANTIZE_HELP)
    add("--draft", choices=types.DRAFTERS, default="none", help=types.DRAFT_HELP)
    add("--host", metavar="H", default=ServerConfig.host, help="the address to listen on (default: %(default)s)")
    add("--port", metavar="N", type=_port, default=ServerConfig.port, help="0 takes a free one (default: %(default)s)")
    add(
        "--api-key",
        metavar="KEY",
        type=_key,
        default=env.read(env.API_KEY),
        help=f"default: the value of {env.API_KEY}",
    )
    add("--served-model-name", metavar="NAME", help="the model's name in requests (default: MODEL)")
    limit("--context-length", "the most tokens of a prompt with its answer (default: the model's, or all that fit)")
    limit("--max-running", "the most answers that are generated at once (default: up to 256, as memory allows)")
    limit("--max-queue", "the most answers that wait beyond those (default: %(default)s)")
    add("--memory-share", metavar="X", type=_share, help="the most of the free memory to take (default: 0.9 on a GPU)")
    limit("--prefill-tokens", "the most prompt tokens in one step (default: the engine's)")
    add("--no-prefix-cache", dest="prefix_cache", action="store_false", help="compute every prompt from its start")
    limit("--max-body-mib", "the largest request body, in MiB (default: %(default)s)")
    add("--text-only", action="store_true", help="do not load the vision tower, and refuse images")
