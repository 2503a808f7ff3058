"""`qwen-gdn generate`."""

import argparse


def run(args: argparse.Namespace) -> None:
    # One prompt needs torch at once, whereas a mistake in a file should not wait for that import.
    if args.input is None:
        from qwen_gdn.cli import generate_one

        generate_one.run(args)
    else:
        from qwen_gdn.cli import generate_file

        generate_file.run(args)
