"""Draws docs/speed.svg, the README's chart, from the tables in docs/benchmarks.md. Run it when they change."""

import argparse
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"
GENERATION = ("qwen_gdn", "Stock", "Stock, compiled", "FLA + FlashQLA")
TRAINING = ("qwen_gdn", "without its graphs", "FLA + FlashQLA + Liger")
# A panel's title, the start of its table row, and the names of that row's figures.
PANELS = (
    ("Decoding, tokens/s", "| Batch 1, greedy, tokens/s |", GENERATION),
    ("First token after 8,192, ms", "| First token after 8,192, ms |", GENERATION),
    ("LoRA step on 2,048 tokens, ms", "| LoRA, 1 x 2,048 |", TRAINING),
)


def read_row(start: str, names: tuple[str, ...]) -> dict[str, float]:
    """The first figure of each cell after `start`, by name. Empty cells are left out."""
    lines = (DOCS / "benchmarks.md").read_text(encoding="utf-8").splitlines()
    row = next((line for line in lines if line.startswith(start)), None)
    if row is None:
        raise SystemExit(f"docs/benchmarks.md has no row that starts with {start!r}. Update PANELS in this script.")
    cells = [cell.split() for cell in row.removeprefix(start).split("|")]
    return {name: float(cell[0].replace(",", "")) for name, cell in zip(names, cells, strict=False) if cell}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=DOCS / "speed.svg")
    args = parser.parse_args()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9}):
        figure = Figure((10, 1.7), layout="constrained")
        for axes, (title, start, names) in zip(figure.subplots(1, len(PANELS)), PANELS, strict=True):
            figures = read_row(start, names)
            bars = axes.barh(list(figures), list(figures.values()), color=["#1f6feb", *["#afb8c1"] * len(names)])
            axes.bar_label(bars, fmt="{:,.0f}", padding=3)
            axes.set(xticks=[], xlim=(0, 1.2 * max(figures.values())), ylim=(len(GENERATION) - 0.5, -0.5))
            axes.set_title(title, loc="left", fontsize=9, fontweight="bold")
            axes.tick_params(length=0)
            axes.spines[:].set_visible(False)
        figure.savefig(args.out, metadata={"Date": None})


if __name__ == "__main__":
    main()
