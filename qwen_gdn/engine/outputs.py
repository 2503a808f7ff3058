"""Hands the engine's results from its thread to the threads and event loops that wait for them."""

import asyncio
import contextlib
import itertools
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence

from qwen_gdn.engine.request import RequestOutput

Handler = Callable[[RequestOutput], object]


class Outputs:
    """A result waits here until it is taken, or until a handler is registered for its request."""

    def __init__(self, lock: "threading.RLock") -> None:
        self._changed = threading.Condition(lock)
        self._held: OrderedDict[int, RequestOutput] = OrderedDict()  # in the order of their arrival
        self._numbers: defaultdict[str, deque[int]] = defaultdict(deque)  # each request's keys in `_held`
        self._handlers: dict[str, tuple[Handler, asyncio.AbstractEventLoop]] = {}
        self._counter = itertools.count()

    def put(self, outputs: Sequence[RequestOutput]) -> None:
        calls = defaultdict[asyncio.AbstractEventLoop, list[tuple[Handler, RequestOutput]]](list)
        with self._changed:
            for output in outputs:
                if output.request_id in self._handlers:
                    handler, loop = self._handlers[output.request_id]
                    calls[loop].append((handler, output))
                    if output.is_finished():
                        del self._handlers[output.request_id]
                else:
                    self._held[number := next(self._counter)] = output
                    self._numbers[output.request_id].append(number)
            for loop, batch in calls.items():
                with contextlib.suppress(RuntimeError):  # the loop is closed, so nobody is waiting
                    loop.call_soon_threadsafe(_schedule, loop, batch)
            self._changed.notify_all()

    def get(self, request_id: str | None, timeout: float | None, is_coming: Callable[[], bool]) -> RequestOutput | None:
        """The oldest result of a request, or of any. None after `timeout`, or once no result `is_coming`."""

        def is_held() -> bool:
            return bool(self._held) if request_id is None else request_id in self._numbers

        with self._changed:
            self._changed.wait_for(lambda: is_held() or not is_coming(), timeout)
            if not is_held():
                return None
            request_id = next(iter(self._held.values())).request_id if request_id is None else request_id
            number = self._numbers[request_id].popleft()
            if not self._numbers[request_id]:
                del self._numbers[request_id]
            return self._held.pop(number)

    def register(self, request_id: str, handler: Handler) -> None:
        """Has the running event loop call `handler` with each of a request's results, those that are held included."""
        with self._changed:
            self._handlers[request_id] = handler, asyncio.get_running_loop()
            self.put([self._held.pop(number) for number in self._numbers.pop(request_id, ())])

    def forget(self, request_id: str) -> None:
        """Drops a request's handler and its held results."""
        with self._changed:
            self._handlers.pop(request_id, None)
            for number in self._numbers.pop(request_id, ()):
                del self._held[number]
            self._changed.notify_all()


def _schedule(loop: asyncio.AbstractEventLoop, calls: list[tuple[Handler, RequestOutput]]) -> None:
    """Each handler gets a callback of its own, so that one's exception costs no other its result."""
    for handler, output in calls:
        loop.call_soon(handler, output)
