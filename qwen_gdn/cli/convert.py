"""`qwen-gdn convert`."""

import argparse

from qwen_gdn.conversion import convert


def run(args: argparse.Namespace) -> None:
    out = str(convert(args.model, args.out, standalone=args.standalone, quantize=args.quantize))
    print(f"Wrote {out}. Load it with AutoModelForCausalLM.from_pretrained({out!r}, trust_remote_code=True).")
