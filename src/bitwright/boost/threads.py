"""Plain threads around kernels that release the GIL. Unlike an OpenMP pool, they survive a fork."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from numbers import Integral
from typing import TypeVar

from bitwright.cluster import SOLO, Cluster
from bitwright.errors import InputError

T = TypeVar("T")
MAX_THREADS = 1024


def count_threads(n_jobs: int | None, cluster: Cluster = SOLO) -> int:
    """None and 0 mean this rank's share of the processors; -1 is all of that share, -2 all but one."""
    if n_jobs is not None and not (isinstance(n_jobs, Integral) and int(n_jobs) <= MAX_THREADS):
        raise InputError(f"n_jobs is {n_jobs!r}. Give a whole number up to {MAX_THREADS}, or leave it out.")
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if cluster.size > 1:
        import socket

        neighbours = cluster.allgather(socket.gethostname()).count(socket.gethostname())
        usable = max(1, min(usable, (os.cpu_count() or 1) // neighbours))
    if n_jobs:
        return int(n_jobs) if n_jobs > 0 else max(1, usable + 1 + int(n_jobs))
    limit = os.environ.get("OMP_NUM_THREADS", "")  # joblib sets this in its workers
    return max(1, min(usable, int(limit))) if limit.isdecimal() else usable


class Team:
    """The calling thread and `size - 1` others, which start when first needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.pool = ThreadPoolExecutor(max(1, size - 1), thread_name_prefix="bitwright")

    def map(self, task: Callable[[int], T], count: int) -> list[T]:
        """`task` of each number below `count`. Each thread takes the next number as it comes free."""
        numbers = iter(range(count))
        results: dict[int, T] = {}

        def drain() -> None:
            try:
                for number in numbers:
                    results[number] = task(number)
            finally:
                for _ in numbers:  # after an error or an interrupt, leave nothing for the others
                    pass

        helpers = [self.pool.submit(drain) for _ in range(min(self.size, count) - 1)]
        drain()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
        return [results[number] for number in range(count)]

    def __enter__(self) -> "Team":
        return self

    def __exit__(self, *_: object) -> None:
        self.pool.shutdown(cancel_futures=True)
