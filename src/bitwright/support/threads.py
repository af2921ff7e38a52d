"""The one pool of Python threads, for work that frees the GIL. Unlike OpenMP's, it survives a fork."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Self, TypeVar

T = TypeVar("T")
R = TypeVar("R")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Whole batches side by side use cores better than one batch split up, but each costs its own memory.
# The limit was chosen by hand.
WORKERS = min(CORES, 4)


class Pool:
    """Runs `size` tasks at a time. Its threads start when first needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.executor = ThreadPoolExecutor(size, thread_name_prefix="bitwright")

    def map(self, task: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """`task` of each item. The caller works too, which spares short tasks a handover."""
        numbers = iter(range(count := len(items)))
        results: dict[int, R] = {}

        def drain() -> None:
            try:
                for number in numbers:
                    results[number] = task(items[number])
            finally:
                for _ in numbers:  # after an error or an interrupt, leave nothing for the others
                    pass

        helpers = [self.executor.submit(drain) for _ in range(min(self.size, count) - 1)]
        drain()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
        return [results[number] for number in range(count)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.executor.shutdown(cancel_futures=True)


def in_parallel(work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Map in order on a pool, taking items only as they are needed."""
    running: deque[Future[R]] = deque()
    with Pool(WORKERS) as pool:
        for item in items:
            running.append(pool.executor.submit(copy_context().run, work, item))
            if len(running) > WORKERS + 1:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
