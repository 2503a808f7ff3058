"""Errors, warnings and the libraries' logs on standard error. Any of them may quote a checkpoint or a data file."""

import contextlib
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from qwen_gdn.terminal import printable

_COLOUR = re.compile(r"\x1b\[[\d;]*m")  # Transformers colours its loading report


def one_line(command: str, kind: str, message: object) -> str:
    return f"qwen-gdn {command}: {kind}: {printable(' '.join(str(message).splitlines()))}"


def say(line: str) -> None:
    print(printable(line), file=sys.stderr)


@contextlib.contextmanager
def printable_messages(command: str) -> Iterator[None]:
    """Spell out the control characters in warnings and log records, and give each warning one line."""
    format_warning, make_record = warnings.formatwarning, logging.getLogRecordFactory()

    def printable_warning(message: Warning | str, *unused: object, **also_unused: object) -> str:
        return one_line(command, "warning", message) + "\n"

    def printable_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        with contextlib.suppress(TypeError, ValueError):  # logging itself reports a message that does not format
            record.msg, record.args = printable(_COLOUR.sub("", record.getMessage())), ()
        return record

    warnings.formatwarning = printable_warning  # type: ignore[assignment]
    logging.setLogRecordFactory(printable_record)
    try:
        yield
    finally:
        warnings.formatwarning = format_warning
        logging.setLogRecordFactory(make_record)
