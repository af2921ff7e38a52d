"""The one pool of Python threads, for work that frees the GIL. Unlike OpenMP's, it survives a fork."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Self, TypeVar

T = TypeVar("T")
R = TypeVar("R")

# The most batches that run side by side. That uses cores better than one batch split up, but each costs its
# own memory. Set by hand.
_MOST_WORKERS = 4


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


CORES = _usable_cores()
"""The cores that this process may run on."""
WORKERS = min(CORES, _MOST_WORKERS)
"""The threads of `in_parallel`."""


class Pool:
    """Runs `size` tasks at a time. Its threads start when first needed, and end with its `with` block."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.executor = ThreadPoolExecutor(size, thread_name_prefix="bitwright")

    def map(self, task: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Call `task` on each item, and return the results in the items' order.

        The calling thread takes items too, which spares short tasks a handover.
        """
        count = len(items)
        unclaimed = iter(range(count))
        results: dict[int, R] = {}

        def drain() -> None:
            try:
                for index in unclaimed:
                    results[index] = task(items[index])
            finally:
                for _ in unclaimed:  # after an error or an interrupt, leave nothing for the others
                    pass

        other_threads = min(self.size, count) - 1
        futures = [self.executor.submit(drain) for _ in range(other_threads)]
        drain()
        for future in futures:
            if not future.cancel():  # one that has not started has nothing left to do
                future.result()
        return [results[index] for index in range(count)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.executor.shutdown(cancel_futures=True)


def in_parallel(work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Call `work` on each item, on `WORKERS` threads, and yield the results in the items' order.

    Items are taken only as they are needed, so few are in memory at once. Each call reports its events to the
    caller's job.
    """
    running: deque[Future[R]] = deque()
    with Pool(WORKERS) as pool:
        for item in items:
            running.append(pool.executor.submit(copy_context().run, work, item))
            if len(running) > WORKERS + 1:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
