"""Counts the accepted drafts, and warns of an MTP head that has next to none."""

import warnings
import weakref
from typing import NamedTuple

from qwen_gdn.layers.mtp import MTPHead

_ENOUGH_ROUNDS, _NEXT_TO_NOTHING = 8, 1.1


class Acceptance(NamedTuple):
    """Summed over the rows. A step without drafts is not a round."""

    rounds: int = 0
    drafted: int = 0
    accepted: int = 0

    @property
    def tokens_per_round(self) -> float:
        """The accepted drafts and the model's own token."""
        return 1 + self.accepted / max(self.rounds, 1)

    @property
    def rate(self) -> float:
        """The share of the drafts that were accepted."""
        return self.accepted / max(self.drafted, 1)

    def plus(self, other: "Acceptance") -> "Acceptance":
        return Acceptance(self.rounds + other.rounds, self.drafted + other.drafted, self.accepted + other.accepted)

    def __str__(self) -> str:
        if not self.rounds:
            return "No drafts were verified."
        return (
            f"{self.accepted:,} of {self.drafted:,} drafts were accepted ({self.rate:.0%}), for "
            f"{self.tokens_per_round:.2f} tokens a round."
        )


def is_poor(acceptance: Acceptance) -> bool:
    """Whether enough rounds have shown that a drafter is almost never right."""
    return acceptance.rounds >= _ENOUGH_ROUNDS and acceptance.tokens_per_round < _NEXT_TO_NOTHING


# Each head's acceptance so far and the steps that it comes from, or None once it has been warned of.
_totals: "weakref.WeakKeyDictionary[MTPHead, tuple[Acceptance, float] | None]" = weakref.WeakKeyDictionary()


def judge_head(head: MTPHead, latest: Acceptance, rows: int) -> None:
    """Adds `latest` to all that `head` has drafted, and warns once if that total is poor.

    Rows may be samples of one prompt, and then miss together. So a round of many `rows` counts as one step.
    """
    if (before := _totals.get(head, (Acceptance(), 0.0))) is None:
        return
    total, steps = _totals[head] = before[0].plus(latest), before[1] + latest.rounds / rows
    if steps >= _ENOUGH_ROUNDS and is_poor(total):
        _totals[head] = None
        warnings.warn(
            f"The MTP head's drafts are almost never right: {total} The tokens are still the model's own, but they "
            f"come no faster. If the model was tuned without its head, tune it with `qwen-gdn finetune --train-mtp`. "
            f"Otherwise turn drafting off.",
            stacklevel=2,
        )
