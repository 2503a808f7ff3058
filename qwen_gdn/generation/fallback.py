"""The reason for a slower path, and the warning that reports it once."""

import warnings
from typing import NamedTuple

_reported: set["Fallback"] = set()


class SlowPathWarning(UserWarning):
    """A call on a GPU takes a slower path than it could."""


class Fallback(NamedTuple):
    """Why a faster path declined, and what would change that. Without a remedy, it is no cause for a warning."""

    cause: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.cause}. {self.remedy}." if self.remedy else f"{self.cause}."

    def or_remedy(self, remedy: str) -> "Fallback":
        """With `remedy` if it has none, for where it is a cause for a warning all the same."""
        return self if self.remedy else self._replace(remedy=remedy)

    def warn_once(self, what: str) -> None:
        """Says that `what` happens, and why."""
        if self.remedy and self not in _reported:
            _reported.add(self)
            warnings.warn(f"{what}, because {self}", SlowPathWarning, stacklevel=2)
