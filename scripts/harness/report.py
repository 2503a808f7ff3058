"""Results as JSON, with the GPU and the versions, and as Markdown."""

import argparse
import json
import platform
import statistics
import sys
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from harness.measure import ON_GPU

PACKAGES = (
    "torch", "triton", "tilelang", "transformers", "flash-linear-attention", "flash-qla", "liger-kernel",
    "bitsandbytes", "torchao", "gemlite",
)  # fmt: skip
MISSING = "-"


def make_parser(usage: str | None) -> argparse.ArgumentParser:
    """A parser that shows a script's docstring and takes the folder for its results."""
    parser = argparse.ArgumentParser(description=usage, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("results"), help="the folder for the JSON and the Markdown")
    return parser


def versions() -> dict[str, str]:
    """Python's version and that of each installed package that affects a result."""
    found = {"python": platform.python_version()}
    for package in PACKAGES:
        if distribution := next(iter(metadata.distributions(name=package)), None):
            found[package] = distribution.version
    return found


class Report:
    """One script's results. They are written after every addition, so that a crash loses nothing."""

    def __init__(self, name: str, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / f"{name}.json"
        self.path.with_suffix(".md").unlink(missing_ok=True)
        self.gpu = torch.cuda.get_device_name() if ON_GPU else f"CPU ({platform.machine()})"
        self.versions = versions()
        self.rows: list[dict[str, Any]] = []

    def add(self, **row: Any) -> None:
        self.rows.append(row)
        content = {"command": sys.argv, "card": self.gpu, "versions": self.versions, "rows": self.rows}
        self.path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")

    def get(self, key: str, **where: Any) -> Any:
        """`key` in the first row that has it and matches `where`, or None."""
        return next((row[key] for row in self.rows if key in row and where.items() <= row.items()), None)

    def finish(self, *sections: str) -> None:
        """Prints and writes the sections, then the failures, the GPU and the versions."""
        failures = [
            f"- Failed: {' '.join(row[key] for key in ('stack', 'shape') if key in row)}: {row['failure']}"
            for row in self.rows
            if "failure" in row
        ]
        setting = ", ".join([self.gpu, *(f"{name} {version}" for name, version in self.versions.items())]) + "."
        text = "\n\n".join(part for part in (*sections, "\n".join(failures), setting) if part) + "\n"
        self.path.with_suffix(".md").write_text(text, encoding="utf-8")
        print(f"\n{text}", flush=True)


def summarize(error: BaseException) -> str:
    """An exception in one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return f"{title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def cell(values: Iterable[float | None], form: str = "{:.3f}") -> str:
    """Several figures in one cell."""
    return " / ".join(MISSING if value is None else form.format(value) for value in values)


def ratio(top: float | None, bottom: float | None) -> float | None:
    return None if top is None or bottom is None else top / bottom


def geometric_mean(values: Sequence[float | None]) -> float | None:
    """None if any value is missing: the mean of the rest would pass for the mean of all."""
    known = [value for value in values if value is not None]
    return statistics.geometric_mean(known) if known and len(known) == len(values) else None
