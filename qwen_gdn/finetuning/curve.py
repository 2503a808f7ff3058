"""The plot of a run's losses."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from qwen_gdn.finetuning.log import Log


def draw(log: Log, path: Path) -> None:
    """Plot the whole log, which in a resumed run starts with the earlier steps."""
    losses, held_out = log["loss"], log["held_out_loss"]
    figure = Figure(figsize=(8, 4.5))
    axes = figure.add_subplot(xlabel="Step", ylabel="Loss")
    axes.plot(range(1, len(losses) + 1), losses, marker="." if len(losses) == 1 else "", linewidth=1, label="Training")
    if held_out:
        axes.plot([entry["step"] for entry in held_out], [entry["loss"] for entry in held_out], "o-", label="Held-out")
    if head_losses := log.get("mtp_loss"):
        axes.plot(range(1, len(head_losses) + 1), head_losses, linewidth=1, label="MTP head, training")
    if measured := {entry["step"]: entry["mtp_loss"] for entry in held_out if "mtp_loss" in entry}:
        axes.plot(list(measured), list(measured.values()), "o-", label="MTP head, held-out")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.legend(loc="upper right")
    figure.savefig(path)
