"""Recurrent states and KV pages that were saved at some token, for later prompts that start with the same tokens.

A recurrent state cannot be rewound, so only a prefix that ends exactly at a saved state is a hit. The cache therefore
also knows the prompts that are waiting, to tell a prefill where others will part from it.
"""

import bisect
from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from qwen_gdn.engine.request import TOKEN_BYTES

SHORTEST_GAIN = 32  # tokens; fewer are computed again faster than a state is saved for them


class Entry(NamedTuple):
    length: int
    slot: int
    pages: list[int]  # a request may have gone on writing in the last one, after `length`


class PrefixCache:
    """Keys are those of `request.key_of`."""

    def __init__(self) -> None:
        self.entries: OrderedDict[bytes, Entry] = OrderedDict()  # the least recently used first
        self.epoch = 0  # rises whenever the states computed so far become stale
        self._keys: list[bytes] = []  # sorted: those of the entries and of the waiting prompts

    def announce(self, key: bytes) -> None:
        """Notes a waiting prompt."""
        bisect.insort(self._keys, key)

    def withdraw(self, key: bytes) -> None:
        del self._keys[bisect.bisect_left(self._keys, key)]

    def add(self, key: bytes, entry: Entry) -> None:
        self.entries[key] = entry
        self.announce(key)

    def evict(self) -> Entry:
        key, entry = self.entries.popitem(last=False)
        self.withdraw(key)
        return entry

    def find(self, key: bytes) -> Entry | None:
        """The longest entry that starts a prompt and leaves at least its last token, whose logits are needed."""
        found = max(filter(key[:-TOKEN_BYTES].startswith, self.entries), key=len, default=None)
        if found is None:
            return None
        self.entries.move_to_end(found)
        return self.entries[found]

    def branch_points(self, key: bytes, start: int) -> list[int]:
        """The lengths well after `start` at which a prompt parts from other known ones, the longest first."""
        keys, points = self._keys, list[int]()
        first = last = bisect.bisect_left(keys, key)
        while True:
            neighbors = keys[max(first - 1, 0) : first] + keys[last : last + 1]
            length = max((_common_length(key[:-TOKEN_BYTES], other) for other in neighbors), default=0)
            if length < start + SHORTEST_GAIN:
                return points
            points.append(length)
            stem = key[: (length - SHORTEST_GAIN + 1) * TOKEN_BYTES]
            first, last = bisect.bisect_left(keys, stem), bisect.bisect_left(keys, stem + b"\xff" * TOKEN_BYTES)


def _common_length(left: bytes, right: bytes) -> int:
    length = min(len(left), len(right)) // TOKEN_BYTES
    differs = np.flatnonzero(np.frombuffer(left, np.int32, length) != np.frombuffer(right, np.int32, length))
    return int(differs[0]) if len(differs) else length
