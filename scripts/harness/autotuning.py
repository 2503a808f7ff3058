"""Shortens the first calls of another library's autotuned Triton kernels."""

import contextlib
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

WARMUP_MS, TIMED_MS = 2, 10  # for each config; Triton's own 25 and 100 add up to seconds for each weight shape


@contextlib.contextmanager
def compiling_ahead() -> Iterator[None]:
    """Inside it, autotuned kernels are not launched, so their results are meaningless.

    Instead, each config that the autotuner would try is compiled on a pool of threads, and all are ready at the end.
    """
    import triton
    from triton.runtime import Autotuner
    from triton.testing import do_bench

    def submit(tuner: Any, *args: object, warmup: bool, **options: object) -> None:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        tuner.do_bench = functools.partial(do_bench, warmup=WARMUP_MS, rep=TIMED_MS)
        for config in tuner.prune_configs(options) if len(tuner.configs) > 1 else tuner.configs:
            tuner.fn.run(*args, warmup=True, **options, **config.all_kwargs())

    with (
        ThreadPoolExecutor() as pool,
        triton.AsyncCompileMode(pool, ignore_errors=True),  # the first launch compiles such a config again
        mock.patch.object(Autotuner, "run", submit),
    ):
        yield
