"""The `qwen-gdn` command. Nothing heavy is imported until the arguments are known to be good."""

import importlib
import io
import os
import sys
from collections.abc import Sequence

from qwen_gdn.cli.arguments import make_parser
from qwen_gdn.cli.messages import one_line, printable_messages

INTERRUPTED, PIPE_CLOSED = 130, 141  # as a shell reports SIGINT and SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. Results go to stdout, all else to stderr."""
    args = make_parser().parse_args(argv)
    if "check" in args:  # for the rules between arguments that argparse cannot express
        args.check(args)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the terminal's encoding lacks
    try:
        with printable_messages(args.command):
            importlib.import_module(f"qwen_gdn.cli.{args.command}").run(args)
        sys.stdout.flush()
    except KeyboardInterrupt as interrupt:
        print(f"\nInterrupted. {interrupt}".rstrip(), file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except (OSError, ValueError, ImportError, MemoryError) as error:
        print(one_line(args.command, "error", str(error) or type(error).__name__), file=sys.stderr)
        return 1
    return 0
