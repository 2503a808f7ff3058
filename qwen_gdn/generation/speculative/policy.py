"""Chooses the number of drafts for each round, from the acceptance so far and from what a round costs.

Nothing here reads a clock, so a call takes the same rounds on every run.
"""

from collections.abc import Callable

Cost = Callable[[int, int], float]  # the time of a round of so many rows and drafts, in any unit

ROUND_TOKENS = 256  # the most in a round with drafts; beyond them the GEMMs are bound by arithmetic
_COUNTS = (1, 2, 3, 5, 7, 11)  # each has graphs of its own
_FIRST_GUESS, _BEST_CASE = 0.7, 0.9  # chances that a draft is right if those before it are
_MEMORY = 0.5 ** (1 / 12)  # what is left of the earlier drafts' weight after one more
_LONGEST_PAUSE = 64  # steps without drafts


def draft_counts(most: int, rows: int) -> list[int]:
    """The numbers of drafts that a round of `rows` rows may take."""
    counts = [count for count in _COUNTS if count < most] + [most]
    return [0, *(count for count in counts if rows * (count + 1) <= ROUND_TOKENS)]


class DraftPolicy:
    """While drafts do not pay, it tries one after ever longer pauses.

    Without `probes` it never does, for a drafter that tells in every step whether it would have been right.
    """

    def __init__(self, most: int, cost: Cost, probes: bool) -> None:
        self._most, self._cost, self._probes = most, cost, probes
        self._right, self._judged = 2 * _FIRST_GUESS, 2.0
        self._pause, self._waited = 1.0, 0

    def choose(self, rows: int) -> int:
        """The number of drafts for the next round."""
        if count := self._best(rows, self._right / self._judged):
            return count
        self._waited += 1
        if not self._probes or self._waited <= self._pause or not self._best(rows, _BEST_CASE):
            return 0
        self._pause, self._waited = min(self._pause * 1.5, _LONGEST_PAUSE), 0
        return 1

    def observe(self, right: int, wrong: int) -> None:
        """Takes a round's accepted drafts, and the number of its rows that ended at a wrong one."""
        kept = _MEMORY ** (right + wrong)
        self._right, self._judged = self._right * kept + right, self._judged * kept + right + wrong
        if right > wrong:
            self._pause = max(self._pause / 4, 1.0)

    def useful_counts(self, rows: int) -> list[int]:
        """The numbers of drafts that `choose` is at all likely to return."""
        return [count for count in draft_counts(self._most, rows) if count <= self._best(rows, _BEST_CASE)]

    def _best(self, rows: int, chance: float) -> int:
        def rate(count: int) -> float:
            return sum(chance**depth for depth in range(count + 1)) / self._cost(rows, count)

        return max(draft_counts(self._most, rows), key=rate)
