"""Checks that `qwen-gdn finetune` prepares large data in bounded memory and linear time. It needs Linux and no GPU.

    python scripts/check_data_size.py [--tokenizer NAME] [--template FILE] [--scale 0.05]

It trains a tiny model for one step on a .txt of 240 MB and on a million chats, on a tenth of each, and on a small file
of each. The text is Python's own manual, repeated.
"""

import argparse
import concurrent.futures
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

MOST_EXTRA_MB = 1500
MOST_SLOWDOWN = 1.5  # of the CPU time for each record or byte, from a tenth of the data to all of it
MANUAL = "\n".join(topics.values())


class Usage(NamedTuple):
    peak_mb: float
    cpu_seconds: float
    seconds: float
    output: str


def write_text(path: Path, size: int) -> None:
    with path.open("w", encoding="utf-8") as file:
        for start in range(0, size, len(MANUAL)):
            file.write(MANUAL[: size - start])


def write_chats(path: Path, count: int) -> None:
    lines = itertools.cycle(line.strip() for line in MANUAL.splitlines() if len(line.strip()) > 40)
    with path.open("w", encoding="utf-8") as file:
        for number in range(count):
            question, answer = f"{number}: {next(lines)}", f"{next(lines)} {next(lines)}"
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            file.write(json.dumps({"messages": messages}) + "\n")


def write_model(folder: Path, name: str, template: Path | None) -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if template is not None:
        tokenizer.chat_template = template.read_text(encoding="utf-8")
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4, "vocab_size": len(tokenizer) + 64}
    config = transformers.AutoConfig.for_model(
        "qwen3_5_text", **sizes, linear_num_key_heads=1, linear_num_value_heads=1
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def finetune(model: Path, data: Path, out: Path) -> Usage:
    """Its samples are short, so that the training step does not hide the memory of the preparation."""
    flags = ["--steps", "1", "--held-out", "0", "--max-length", "128", "--batch-tokens", "128"]
    command, start = (
        [sys.executable, "-m", "qwen_gdn", "finetune", str(model), str(data), str(out), *flags],
        time.time(),
    )
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        output = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(output)
    return Usage(usage.ru_maxrss * 1024 / 1e6, usage.ru_utime + usage.ru_stime, time.time() - start, output)


def check(folder: Path, name: str, write: Callable[[Path, int], None], sizes: tuple[int, int, int]) -> list[str]:
    """Prints a line for each size, and returns what failed."""
    runs = []
    for size in sizes:
        write(folder / name, size)
        runs.append(run := finetune(folder / "model", folder / name, Path(tempfile.mkdtemp(dir=folder))))
        samples = next(line for line in run.output.splitlines() if " samples of " in line).partition(", with")[0]
        print(
            f"{name}, {(folder / name).stat().st_size / 1e6:.1f} MB, {samples}: peak {run.peak_mb:,.0f} MB, "
            f"{run.cpu_seconds:.0f} s of CPU, {run.seconds:.0f} s in all",
            flush=True,
        )
    small, tenth, whole = runs
    faults = {
        f"took over {MOST_EXTRA_MB} MB more than a small file": whole.peak_mb - small.peak_mb > MOST_EXTRA_MB,
        "took more than linear time": whole.cpu_seconds - small.cpu_seconds
        > 10 * MOST_SLOWDOWN * (tenth.cpu_seconds - small.cpu_seconds),
        "showed no progress bar": "100%" not in whole.output,
    }
    return [f"{name} {fault}." for fault, happened in faults.items() if happened]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", default="Qwen/Qwen3.5-0.8B", help="a Hub name or folder (default: %(default)s)")
    parser.add_argument("--template", type=Path, help="a chat template to use in place of the tokenizer's")
    parser.add_argument("--scale", type=float, default=1, help="of the sizes; a small one makes the times noisy")
    args = parser.parse_args()
    size, count = round(240e6 * args.scale), round(1e6 * args.scale)
    with tempfile.TemporaryDirectory() as name:
        # A child inherits its parent's peak memory, so this process must not import torch.
        with concurrent.futures.ProcessPoolExecutor(1) as pool:
            pool.submit(write_model, Path(name) / "model", args.tokenizer, args.template).result()
        faults = check(Path(name), "text.txt", write_text, (10_000, size // 10, size))
        faults += check(Path(name), "chats.jsonl", write_chats, (20, count // 10, count))
    raise SystemExit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
