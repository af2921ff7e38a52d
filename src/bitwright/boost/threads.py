"""How many threads the learner uses."""

import os
import socket
from numbers import Integral

from bitwright.support.cluster import SOLO, Cluster
from bitwright.support.errors import InputError

MAX_THREADS = 1024  # set by hand, only to catch a mistyped number


def count_threads(n_jobs: int | None, cluster: Cluster = SOLO) -> int:
    """None and 0 mean this rank's share of the processors; -1 is all of that share, -2 all but one."""
    if n_jobs is not None and not (isinstance(n_jobs, Integral) and int(n_jobs) <= MAX_THREADS):
        raise InputError(f"n_jobs is {n_jobs!r}. Give a whole number up to {MAX_THREADS}, or leave it out.")
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if cluster.size > 1:
        neighbours = cluster.allgather(socket.gethostname()).count(socket.gethostname())
        usable = max(1, min(usable, (os.cpu_count() or 1) // neighbours))
    if n_jobs:
        return int(n_jobs) if n_jobs > 0 else max(1, usable + 1 + int(n_jobs))
    limit = os.environ.get("OMP_NUM_THREADS", "")  # joblib sets this in its workers
    return max(1, min(usable, int(limit))) if limit.isdecimal() else usable
