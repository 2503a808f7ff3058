"""Every command and flag."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

from qwen_gdn import __version__
from qwen_gdn.cli import argument_types as types
from qwen_gdn.cli import finetune_arguments, generate_arguments, serve_arguments


class _Parser(argparse.ArgumentParser):
    """Errors take one line. Flags cannot be abbreviated, or a new one could break a user's script."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}. See {self.prog} --help.\n")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="qwen-gdn", description="Run and fine-tune Qwen3.5 on fused Gated DeltaNet kernels.")
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {__version__}", help="show the version and exit"
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, add_arguments, summary in (
        ("convert", _convert, "copy a checkpoint to a folder that trust_remote_code=True opens on these kernels"),
        ("generate", generate_arguments.add_generate, "stream a model's answer to a prompt, or answer a file of them"),
        ("chat", generate_arguments.add_chat, "talk with a model in the terminal"),
        ("serve", serve_arguments.add_arguments, "serve a model over HTTP with OpenAI's API"),
        ("finetune", finetune_arguments.add_arguments, "train a model, or a LoRA adapter, on texts or chats"),
        ("doctor", _doctor, "show which backends run on this machine, and check their results"),
    ):
        add_arguments(commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."))
    return parser


def _convert(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=types.MODEL_HELP)
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")
    parser.add_argument("--quantize", choices=types.FORMATS, help="write the weights in this format")
    parser.add_argument(
        "--standalone", action="store_true", help="put the package in OUT, so that it loads where that is not installed"
    )


def _doctor(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--warm", metavar="MODEL", help="also run this model once, to fill the cache of compiled kernels"
    )
