"""Lets benchmarks compile and check side by side, and then take their timings one after the other."""

import functools
import os

from filelock import FileLock

VARIABLE = "BENCH_LOCK"


@functools.cache
def take_turn() -> FileLock | None:
    """Waits for the lock file that the environment names, if any, and holds it until this process ends.

    The processes that this one starts afterwards share its turn.
    """
    if not (path := os.environ.pop(VARIABLE, None)):
        return None
    print(f"Ready; waiting for {path}.", flush=True)
    lock = FileLock(path)
    lock.acquire()
    return lock
