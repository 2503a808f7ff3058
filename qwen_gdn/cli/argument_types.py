"""The kinds of value that the commands' flags take."""

import argparse
import math
from collections.abc import Callable
from typing import TypeVar

from qwen_gdn.data.fields import NAMES, field_name

FIELDS = f"{', '.join(NAMES)} or ignore"
MODEL_HELP = "a Hub name, such as Qwen/Qwen3.5-0.8B, or the folder of a checkpoint"
FORMATS = ("fp8", "int4")
QUANTIZE_HELP = "quantize the weights of a 16-bit checkpoint as they load"
DRAFTERS = ("mtp", "lookup", "none")
DRAFT_HELP = "speculative decoding with the checkpoint's MTP head, or with prompt lookup (default: %(default)s)"

_Number = TypeVar("_Number", int, float)


def _number(kind: type[_Number], wanted: str, allows: Callable[[_Number], bool]) -> Callable[[str], _Number]:
    def parse(text: str) -> _Number:
        try:
            if allows(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return parse


def columns(text: str) -> list[tuple[str, str]]:
    pairs = [(field_name(ours), field_name(theirs)) for ours, _, theirs in (p.partition("=") for p in text.split(","))]
    if not all(theirs and ours in (*NAMES, "ignore") for ours, theirs in pairs):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of FIELD=NAME, with FIELD one of {FIELDS}")
    return pairs


count = _number(int, "a whole number above 0", lambda value: value > 0)
length = _number(int, "a whole number above 1", lambda value: value > 1)
seed = _number(int, "a whole number from 0 to 2^32 - 1", lambda value: 0 <= value < 2**32)
rate = _number(float, "a number above 0", lambda value: 0 < value < math.inf)
temperature = _number(float, "a number of 0 or more", lambda value: 0 <= value < math.inf)
share = _number(float, "a file, or a share from 0 to below 1, such as 0.05", lambda value: 0 <= value < 1)
