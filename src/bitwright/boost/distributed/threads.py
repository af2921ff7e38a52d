"""How many threads each rank uses."""

import os
import socket
from numbers import Integral

from bitwright.support.cluster import SOLO, Cluster
from bitwright.support.errors import InputError

# The most threads that may be asked for. Set by hand, only to catch a mistyped number.
MAX_THREADS = 1024


def _share_of_processors(cluster: Cluster) -> int:
    """Count the processors that this process may use, less those of the other ranks on its machine."""
    installed = os.cpu_count() or 1
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else installed
    if cluster.size == 1:
        return usable
    machine = socket.gethostname()
    ranks_on_machine = cluster.allgather(machine).count(machine)
    return max(1, min(usable, installed // ranks_on_machine))


def count_threads(n_jobs: int | None, cluster: Cluster = SOLO) -> int:
    """Turn scikit-learn's `n_jobs` into a number of threads.

    Args:
        n_jobs: None and 0 mean this rank's share of the processors, or `OMP_NUM_THREADS` if that is fewer.
            -1 is all of that share, and -2 all but one.
        cluster: The ranks, some of which may share this machine.

    Raises:
        InputError: If `n_jobs` is not a whole number, or is too large.
    """
    if n_jobs is not None and not (isinstance(n_jobs, Integral) and int(n_jobs) <= MAX_THREADS):
        raise InputError(f"n_jobs is {n_jobs!r}. Give a whole number up to {MAX_THREADS}, or leave it out.")
    usable = _share_of_processors(cluster)
    requested = int(n_jobs or 0)
    if requested > 0:
        return requested
    if requested < 0:
        return max(1, usable + 1 + requested)
    limit = os.environ.get("OMP_NUM_THREADS", "")  # joblib sets this in its workers
    if limit.isdecimal():
        return max(1, min(usable, int(limit)))
    return usable
