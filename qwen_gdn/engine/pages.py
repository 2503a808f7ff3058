"""Counts who holds each page of the KV cache. Page 0 belongs to nobody: it takes the writes of padding."""

import heapq
from collections.abc import Iterable

from qwen_gdn.kernels.descriptors import PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PageAllocator:
    """A page is held by running requests, by entries of the prefix cache, or by both."""

    def __init__(self, count: int) -> None:
        self.free = list(range(1, count + 1))  # a heap, so that a prompt's pages tend to be consecutive
        self.available = count  # the pages that no running request holds, which are free or can be evicted
        self._requests, self._entries = [0] * (count + 1), [0] * (count + 1)

    def evictable(self, pages: Iterable[int]) -> int:
        """How many of these held pages count as available."""
        return sum(not self._requests[page] for page in pages)

    def take(self) -> int:
        """A free page for a running request."""
        page = heapq.heappop(self.free)
        self.hold([page], running=True)
        return page

    def hold(self, pages: Iterable[int], running: bool) -> None:
        counts = self._requests if running else self._entries
        for page in pages:
            self.available -= running and not counts[page]
            counts[page] += 1

    def release(self, pages: Iterable[int], running: bool) -> None:
        counts = self._requests if running else self._entries
        for page in pages:
            counts[page] -= 1
            self.available += running and not counts[page]
            if not self._requests[page] and not self._entries[page]:
                heapq.heappush(self.free, page)
