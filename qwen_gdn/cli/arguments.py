"""Every command and flag."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from qwen_gdn.finetuning.config import FinetuneConfig

_MODEL = "a Hub name, such as Qwen/Qwen3.5-0.8B, or the folder of a checkpoint"


class _Parser(argparse.ArgumentParser):
    """Errors take one line. Flags cannot be abbreviated, or a new one could break a user's script."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}. See {self.prog} --help.\n")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *unused: Any) -> None:  # type: ignore[override]
        from importlib import metadata

        try:
            print(parser.prog, metadata.version("qwen-gdn"))
        except metadata.PackageNotFoundError:
            print(parser.prog, "(not installed)")
        parser.exit()


def _number(kind: type, wanted: str, allows: Callable[[Any], bool]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if allows(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return parse


_count = _number(int, "a whole number above 0", lambda value: value > 0)
_length = _number(int, "a whole number above 1", lambda value: value > 1)
_seed = _number(int, "a whole number from 0 to 2^32 - 1", lambda value: 0 <= value < 2**32)
_rate = _number(float, "a number above 0", lambda value: 0 < value < math.inf)
_temperature = _number(float, "a number of 0 or more", lambda value: 0 <= value < math.inf)
_share = _number(float, "a file, or a share from 0 to below 1, such as 0.05", lambda value: 0 <= value < 1)


def _share_or_file(text: str) -> float | Path:
    return Path(text) if Path(text).is_file() else _share(text)


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="qwen-gdn", description="Run and fine-tune Qwen3.5 on fused Gated DeltaNet kernels.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, add_arguments, summary in (
        ("convert", _convert, "copy a checkpoint to a folder that trust_remote_code=True opens on these kernels"),
        ("generate", _generate, "stream a model's answer to a prompt"),
        ("finetune", _finetune, "train a model, or a LoRA adapter, on a file of texts or chats"),
        ("doctor", _doctor, "show which backends run on this machine, and check their results"),
    ):
        add_arguments(commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."))
    return parser


def _convert(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")
    parser.add_argument(
        "--standalone", action="store_true", help="put the package in OUT, so that it loads where that is not installed"
    )


def _generate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=_MODEL)
    add("prompt", metavar="PROMPT", help="the user's message, or the text to continue; - reads standard input")
    add("--system", metavar="TEXT", help="a system message")
    add("--thinking", action=argparse.BooleanOptionalAction, help="reason before answering (default: the template's)")
    add("--raw", action="store_true", help="continue PROMPT as it is, without the chat template")
    add("--max-new-tokens", metavar="N", type=_count, default=1024, help="default: %(default)s")
    add("--temperature", metavar="T", type=_temperature, help="0 is greedy (default: the model's setting)")
    add("--seed", metavar="N", type=_seed, help="makes sampling repeatable")


def _finetune(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, help: str, **options: Any) -> None:
        name = options.setdefault("dest", flag.removeprefix("--").replace("-", "_"))
        parser.add_argument(flag, default=getattr(FinetuneConfig, name), help=help, **options)

    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    parser.add_argument(
        "data",
        metavar="DATA",
        type=Path,
        help="a .txt or .md file, or a .jsonl, .json, .csv, .tsv or .parquet file whose records have text, messages, "
        "or prompt and completion",
    )
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder for the trained model")
    add("--lora", "train a LoRA adapter of this rank (default: train every weight)", metavar="RANK", type=_count)
    add("--epochs", "passes over DATA (default: 1)", metavar="N", type=_count)
    add("--steps", "optimizer steps, in place of --epochs", metavar="N", type=_count)
    add("--learning-rate", "its peak (default: 2e-5, or 2e-4 with --lora)", metavar="RATE", type=_rate)
    add("--batch-tokens", "tokens in a step, over all GPUs (default: 8192 for each)", metavar="N", type=_count)
    add(
        "--max-length",
        "the most tokens in a sample, and in one forward pass (default: %(default)s)",
        metavar="N",
        type=_length,
    )
    add(
        "--held-out",
        "the samples to measure the loss on: a file, or a share of DATA; 0 for none (default: 0.05, at most 500)",
        metavar="FILE|SHARE",
        type=_share_or_file,
    )
    add(
        "--save-every", "steps between checkpoints and held-out losses (default: %(default)s)", metavar="N", type=_count
    )
    add("--gradient-checkpointing", "use less memory, and more time", action="store_true")
    add("--no-packing", "give each sample its own forward pass", action="store_false", dest="packing")
    add("--seed", "of the samples' order and of the adapter (default: %(default)s)", metavar="N", type=_seed)
    add("--resume", "go on from the checkpoint in OUT, if there is one", action="store_true")


def _doctor(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--warm", metavar="MODEL", help="also run this model once, to fill the cache of compiled kernels"
    )
