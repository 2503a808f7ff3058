"""Decides what runs next, and gives each request its state slot and KV pages. It never touches a tensor.

Device work runs in the order in which it is queued. So a slot or a page may change hands at once, even while a step
that reads it is still queued.
"""

import time
from collections import OrderedDict
from typing import NamedTuple, Protocol

from qwen_gdn.engine.budget import Capacity
from qwen_gdn.engine.pages import PageAllocator, pages_for
from qwen_gdn.engine.prefix_cache import SHORTEST_GAIN, Entry, PrefixCache
from qwen_gdn.engine.request import TOKEN_BYTES, Request, key_of
from qwen_gdn.kernels.descriptors import PAGE_TOKENS

MOST_CHUNKS = 64  # in one prefill
# A chat template ends a prompt with a few tokens that the next turn's prompt lacks, such as "<think>". A state is
# therefore saved a little before the end, if the prompt has enough new tokens to pay for the further prefill.
_TEMPLATE_TAIL, _WORTH_SAVING = 32, 256
_ROWS_PER_WAIT = 16  # for so many decoding rows, a prefill that is not full waits one more step for others to join it


class Copier(Protocol):
    def clear_state(self, slot: int) -> None: ...

    def copy_state(self, source: int, target: int) -> None: ...

    def copy_page(self, source: int, target: int) -> None: ...


class Chunk(NamedTuple):
    """The tokens from `start` to `stop` of a request. The chunk that reaches its last token `samples` the next."""

    request: Request
    start: int
    stop: int
    samples: bool


class Scheduler:
    """First come, first served. With `keeps_replies`, it caches states for requests that have not arrived yet."""

    def __init__(self, capacity: Capacity, copier: Copier, shares_prefixes: bool, keeps_replies: bool) -> None:
        self._capacity, self._copier = capacity, copier
        self._shares_prefixes, self._keeps_replies = shares_prefixes, shares_prefixes and keeps_replies
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.running: dict[Request, None] = {}  # the oldest first
        self.pages, self.cache = PageAllocator(capacity.pages), PrefixCache()
        self.free_slots = list(range(capacity.slots, 0, -1))  # slot 0 is for padding
        self.preemptions = 0
        self._prefilling: dict[Request, None] = {}
        self._steps, self._is_behind = 0, False  # the decode steps since the last prefill, and whether that was full

    def add(self, request: Request) -> None:
        self.waiting[request] = None
        self.cache.announce(request.key)

    def remove(self, request: Request) -> None:
        """Takes out a request that has ended, wherever it is."""
        if request in self.waiting:
            del self.waiting[request]
            self.cache.withdraw(request.key)
            return
        gain = request.computed - request.cached_tokens
        is_known = not request.unread_drafts and request.computed <= len(request.tokens)  # what its state covers
        keeps = self._keeps_replies and gain >= SHORTEST_GAIN and is_known and not request.error
        if not (keeps and self._cache_state(request, request.slot)):
            self.free_slots.append(request.slot)
        self._leave(request)

    def clear_cache(self) -> None:
        """Forgets every saved state, and saves none of the requests that are now running."""
        self.cache.epoch += 1
        while self.cache.entries:
            self._evict()

    @property
    def decoding(self) -> int:
        """The most rows that the next decode step can have."""
        return len(self.running) - len(self._prefilling)

    @property
    def prefill_is_due(self) -> bool:
        """Prefills alternate with decode steps, so that a long prompt does not stall the running requests."""
        if not self._prefilling and not (self.waiting and len(self.running) < self._capacity.rows):
            return False
        decoding = self.decoding
        return not decoding or self._steps > (0 if self._is_behind else decoding // _ROWS_PER_WAIT)

    def next_prefill(self) -> list[Chunk]:
        """The chunks of one packed prefill, if any. Call `after_prefill` once they are queued."""
        chunks, room = list[Chunk](), self._capacity.chunk_tokens
        unfinished, candidates = list(self._prefilling), self._candidates()
        while room and len(chunks) < MOST_CHUNKS:
            request = unfinished.pop(0) if unfinished else self._admit_next(candidates)
            if request is None:
                break
            end = request.checkpoints[-1] if request.checkpoints else len(request.tokens)
            stop = min(end, request.computed + room)
            chunks.append(Chunk(request, request.computed, stop, stop == len(request.tokens)))
            room -= stop - request.computed
        if chunks:
            self._steps = 0
        self._is_behind = not room or len(chunks) == MOST_CHUNKS or not all(chunk.samples for chunk in chunks)
        return chunks

    def after_prefill(self, chunks: list[Chunk]) -> None:
        for request, _, stop, samples in chunks:
            request.computed = stop
            if samples:
                request.decoding = True
                del self._prefilling[request]
            elif request.checkpoints and stop == request.checkpoints[-1]:
                request.checkpoints.pop()
                self._save_checkpoint(request)

    def next_decode(self, drafts: int = 0) -> list[Request]:
        """The rows of one decode step, with pages for a token and its drafts. Call `after_decode` once it is queued."""
        rows = []
        for request in list(self.running):
            if not request.decoding or request.computed + 1 == request.max_length:  # its last token is on its way
                continue
            last = request.computed + request.unread_drafts + drafts
            if last >= len(request.pages) * PAGE_TOKENS < request.max_length - 1:
                while request.decoding and not self.pages.available:
                    self._preempt(next(reversed(self.running)))
                if not request.decoding:
                    continue
                request.pages.append(self._take_page())
            rows.append(request)
        self._steps += 1
        return rows

    def after_decode(self, rows: list[Request], drafts: int = 0) -> None:
        for request in rows:
            request.computed += 1
        for request in rows if drafts else ():
            request.unread_drafts += drafts

    def after_reading(self, request: Request, drafts: int, tokens: list[int]) -> None:
        """Takes the `tokens` that a round with so many `drafts` has given a request, before the request does."""
        if not request.decoding:  # it was preempted meanwhile
            return
        request.computed, request.unread_drafts = request.computed + len(tokens) - 1, request.unread_drafts - drafts
        length = len(request.tokens) + len(tokens)
        if length == request.max_length or tokens[-1] in request.listed_eos_ids:  # a later round leaves it alone
            request.computed, request.unread_drafts = length - 1, 0

    def _candidates(self) -> list[Request]:
        """The first waiting requests, the oldest last."""
        return [request for request, _ in zip(self.waiting, range(4 * MOST_CHUNKS), strict=False)][::-1]

    def _admit_next(self, candidates: list[Request]) -> Request | None:
        """Starts the oldest candidate, other than those that wait for a state that is being computed."""
        while candidates and len(self.running) < self._capacity.rows:
            request = candidates.pop()
            key = request.key if len(request.tokens) == len(request.prompt) else key_of(request.tokens)
            entry = self.cache.find(key)
            if not self._is_coming(key, entry.length if entry else 0):
                return request if self._admit(request, key, entry) else None
        return None

    def _is_coming(self, key: bytes, cached: int) -> bool:
        """Whether a running prefill will save a longer prefix of this prompt than the `cached` one."""
        return any(
            length >= cached + SHORTEST_GAIN and key[:-TOKEN_BYTES].startswith(other.key[: length * TOKEN_BYTES])
            for other in self._prefilling
            for length in other.checkpoints
        )

    def _admit(self, request: Request, key: bytes, entry: Entry | None) -> bool:
        start, length = entry.length if entry else 0, len(request.tokens)
        shared = entry.pages[: start // PAGE_TOKENS] if entry else []
        needed = pages_for(length) - len(shared)
        # Some pages stay in reserve for the requests that will grow, or the newcomer would soon be preempted.
        if needed + self.pages.evictable(shared) + self._reserve(needed) > self.pages.available:
            return False
        del self.waiting[request]
        self.cache.withdraw(request.key)
        self.running[request] = self._prefilling[request] = None
        self.pages.hold(shared, running=True)
        request.pages = shared + [self._take_page() for _ in range(needed)]
        while not self.free_slots:
            self._evict()
        request.slot, request.computed, request.epoch = self.free_slots.pop(), start, self.cache.epoch
        if entry is None:
            self._copier.clear_state(request.slot)
        else:  # the entry may just have been evicted, but nothing has overwritten it yet
            self._copier.copy_state(entry.slot, request.slot)
            if start % PAGE_TOKENS:
                self._copier.copy_page(entry.pages[-1], request.pages[len(shared)])
        if request.started < 0:
            request.started, request.cached_tokens = time.perf_counter(), start
            request.checkpoints = self._plan_checkpoints(key, start)
        return True

    def _reserve(self, needed: int) -> int:
        if self.pages.available - needed > len(self.running):
            return 0  # no need to count
        return sum(len(request.pages) * PAGE_TOKENS < request.max_length - 1 for request in self.running) // 4

    def _plan_checkpoints(self, key: bytes, start: int) -> list[int]:
        points = self.cache.branch_points(key, start) if self._shares_prefixes else []
        before_tail = len(key) // TOKEN_BYTES - _TEMPLATE_TAIL
        is_far = all(abs(before_tail - point) >= _WORTH_SAVING for point in points if point < before_tail)
        if self._keeps_replies and before_tail >= start + _WORTH_SAVING and is_far:
            points.append(before_tail)
        return sorted(set(points), reverse=True)

    def _save_checkpoint(self, request: Request) -> None:
        if not self.free_slots and self.cache.entries:
            self._evict()
        if self.free_slots and self._cache_state(request, self.free_slots[-1]):
            self._copier.copy_state(request.slot, self.free_slots.pop())

    def _cache_state(self, request: Request, slot: int) -> bool:
        """Makes `slot` and the request's pages an entry, unless that would be stale or is there already."""
        key = key_of(request.tokens[: request.computed])
        if request.epoch != self.cache.epoch or key in self.cache.entries:
            return False
        entry = Entry(request.computed, slot, request.pages[: pages_for(request.computed)])
        self.pages.hold(entry.pages, running=False)
        self.cache.add(key, entry)
        return True

    def _take_page(self) -> int:
        while not self.pages.free:
            self._evict()
        return self.pages.take()

    def _evict(self) -> None:
        entry = self.cache.evict()
        self.free_slots.append(entry.slot)
        self.pages.release(entry.pages, running=False)

    def _preempt(self, request: Request) -> None:
        """Puts a request back at the head of the queue. Its tokens so far will be prefilled again."""
        self.preemptions += 1
        self.free_slots.append(request.slot)
        self._leave(request)
        self.add(request)
        self.waiting.move_to_end(request, last=False)

    def _leave(self, request: Request) -> None:
        del self.running[request]
        self._prefilling.pop(request, None)
        self.pages.release(request.pages, running=True)
        request.slot, request.pages, request.computed, request.decoding, request.checkpoints = 0, [], 0, False, []
        request.unread_drafts = 0

    def requeue(self) -> list[Request]:
        """Preempts every running request, and returns all requests, the oldest first."""
        while self.running:
            self._preempt(next(reversed(self.running)))
        return list(self.waiting)
