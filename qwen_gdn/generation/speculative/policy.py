"""Chooses the number of drafts for each round, from the acceptance so far and from what a round costs.

Nothing here reads a clock, so a call takes the same rounds on every run.
"""

from collections.abc import Callable

Cost = Callable[[int, int], float]  # the time of a round of so many rows and drafts, in any unit

ROUND_TOKENS = 256  # the most in a round with drafts; beyond them the GEMMs are bound by arithmetic
_COUNTS = (1, 2, 3, 5, 7, 11)  # each has graphs of its own
_FIRST_GUESS, _BEST_CASE = 0.7, 0.9  # chances that a draft is right if those before it are
_GUESS_WEIGHT = 2.0  # as of so many drafts
_MEMORY = 0.5 ** (1 / 12)  # what is left of the earlier drafts' weight after one more
# In plain steps: the time that drafts may lose at first, the most that their gains save up, and what each step adds.
_FIRST_CREDIT, _MOST_CREDIT, _ALLOWANCE = 3.0, 8.0, 0.01


def draft_counts(most: int, rows: int) -> list[int]:
    """The numbers of drafts that a round of `rows` rows may take."""
    counts = [count for count in _COUNTS if count < most] + [most]
    return [0, *(count for count in counts if rows * (count + 1) <= ROUND_TOKENS)]


class DraftPolicy:
    """With `probes`, it tries one draft while none seem to pay, and drafts only within a budget for the time lost.

    A drafter that tells in every step whether it would have been right needs neither.
    """

    def __init__(self, most: int, cost: Cost, probes: bool) -> None:
        self._most, self._cost, self._probes = most, cost, probes
        self._right, self._judged, self._credit = _GUESS_WEIGHT * _FIRST_GUESS, _GUESS_WEIGHT, _FIRST_CREDIT

    def choose(self, rows: int) -> int:
        """The number of drafts for the next round."""
        if not self._probes:
            return self._best(rows, self._right / self._judged)
        self._credit = min(self._credit + _ALLOWANCE, _MOST_CREDIT)
        if self._credit <= 0:
            return 0
        count = self._best(rows, self._right / self._judged) or min(self._best(rows, _BEST_CASE), 1)
        self._credit -= self._cost(rows, count) / self._cost(rows, 0) - 1
        return count

    def observe(self, rows: int, right: int, wrong: int) -> None:
        """Takes a round's rows with drafts, its accepted drafts, and how many of those rows ended at a wrong one."""
        kept = _MEMORY ** (right + wrong)
        self._right, self._judged = self._right * kept + right, self._judged * kept + right + wrong
        self._credit += right / max(rows, 1)

    def useful_counts(self, rows: int) -> list[int]:
        """The numbers of drafts that `choose` may return."""
        return [count for count in draft_counts(self._most, rows) if count <= self._best(rows, 1.0)]

    def _best(self, rows: int, chance: float) -> int:
        def rate(count: int) -> float:
            return sum(chance**depth for depth in range(count + 1)) / self._cost(rows, count)

        return max(draft_counts(self._most, rows), key=rate)
