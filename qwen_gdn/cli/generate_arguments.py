"""The arguments of `qwen-gdn generate` and `qwen-gdn chat`."""

import argparse
import functools
from pathlib import Path

from qwen_gdn.cli import argument_types as types


def add_chat(parser: argparse.ArgumentParser) -> None:
    _add_shared(parser)
    parser.set_defaults(raw=False)


def add_generate(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] MODEL (PROMPT | --input IN --output OUT)"
    parser.set_defaults(check=functools.partial(_check_generate, parser))
    _add_shared(parser)
    add = parser.add_argument
    prompt = add("prompt", metavar="PROMPT", help="the user's message, or the text to continue; - reads standard input")
    prompt.required = False  # with nargs="?", no flag could stand between MODEL and PROMPT before Python 3.12
    add("--raw", action="store_true", help="continue the prompt as it is, without the chat template")

    add = parser.add_argument_group("a file of prompts").add_argument
    add("--input", metavar="IN", help="records with a prompt or messages, in any file or folder that finetune reads")
    add("--output", metavar="OUT", type=Path, help="JSON lines: each record with its completion; a rerun resumes")
    add(
        "--columns",
        metavar="FIELD=NAME,...",
        type=types.columns,
        action="extend",
        help=f"the names of the columns of IN, such as prompt=english; FIELD is {types.FIELDS}",
    )
    add("--split", metavar="NAME", help="the split of a Hub or saved data set (default: train)")
    add("--subset", metavar="NAME", help="the subset of a Hub data set that has several")


def _add_shared(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=f"{types.MODEL_HELP} or of a PEFT adapter")
    add("--quantize", choices=types.FORMATS, help=types.QUANTIZE_HELP)
    add("--draft", choices=types.DRAFTERS, default="none", help=types.DRAFT_HELP)
    add("--system", metavar="TEXT", help="a system message")
    add("--thinking", action=argparse.BooleanOptionalAction, help="reason before answering (default: the template's)")
    add("--max-new-tokens", metavar="N", type=types.count, default=1024, help="default: %(default)s")
    add("--temperature", metavar="T", type=types.temperature, help="0 is greedy (default: the model's setting)")
    add("--seed", metavar="N", type=types.seed, help="makes sampling repeatable")


def _check_generate(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if args.input is None:
        if given := [name for name in ("output", "columns", "split", "subset") if getattr(args, name) is not None]:
            parser.error(f"--{given[0]} needs --input")
        if args.prompt is None:
            parser.error("the following arguments are required: PROMPT, or --input and --output")
    elif args.prompt is not None:
        parser.error("give PROMPT or --input, but not both")
    elif not args.input:
        parser.error("--input is empty")
    elif args.output is None:
        parser.error("--input needs --output")
