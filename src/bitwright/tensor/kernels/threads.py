"""Runs a kernel on several threads.

Each thread calls the same kernel, which claims numbered tasks until none is left:

    task = first_task(work)
    while task >= 0:
        ...
        task = next_task(work)

The caller starts at once and never waits for a worker to wake. Unlike Numba's `parallel=True`, this is quick
to compile, and safe both after a fork and when several threads call it.
"""

import logging
import os
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

import numba
import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.kernels.jit import F, kernel_with
from bitwright.tensor.kernels.simd import CACHE_LINE, Pointer, Value, routine

Work = NDArray[np.int64]
"""The counters that the threads of one `run` share, at the indices below."""
_CLAIMED = 0  # tasks that a thread has asked for
_FINISHED = 1  # tasks that are done
_TOTAL = 2  # tasks in all
_FLAG = 3  # calls of `raise_flag`
_THREADS = 4  # calls of `take_seat`
_COUNTERS = 5

# How often the caller polls for the other threads before it sleeps. Chosen by hand, to last about one task.
_SPINS = 200_000
# How long the caller then sleeps between rounds of polling, in seconds. Chosen by hand.
_SLEEP_SECONDS = 5e-5
# Up to this many tasks run on the caller alone. Chosen by hand: waking a thread takes about a task or two.
_MOST_SERIAL_TASKS = 2

# Numba notices a change only in a kernel's own file, and these kernels are assembled from several.
_SOURCE_FILES = sorted(Path(__file__).parent.glob("*.py"))
_SOURCES_CHECKSUM = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCE_FILES))
_log = logging.getLogger(__name__)


def vector_kernel(variant: str = "", **options: object) -> Callable[[F], F]:
    """Make a decorator for a kernel that is built from this package's routines.

    The kernel is compiled again whenever a file of this package changes. By default it cannot allocate, so
    that its threads share no reference counts.

    Args:
        variant: Tells apart, in the cache, kernels that are made from one function.
        **options: Passed to `numba.njit`. With `_nrt=True` the kernel may allocate.
    """
    settings = {"_nrt": False, "no_cfunc_wrapper": True, **options}

    def decorate(function: F) -> F:
        function.__qualname__ = f"{function.__name__}{variant}_{_SOURCES_CHECKSUM:08x}"
        return kernel_with(**settings)(function)

    return decorate


def _claim_task(work: Pointer) -> Value:
    task = (work + _CLAIMED).atomic_add(1)
    total = (work + _TOTAL).load()
    return (task < total).select(task, -1)


@routine("int64")
def first_task(work: Pointer) -> Value:
    """Claim a task for this thread. Returns its number, or -1 if none is left."""
    return _claim_task(work)


@routine("int64")
def next_task(work: Pointer) -> Value:
    """Mark this thread's task as done, and claim another. Returns its number, or -1 if none is left."""
    (work + _FINISHED).atomic_add(1)
    return _claim_task(work)


@routine("int64")
def claim_thread_index(work: Pointer) -> Value:
    """Return an index for this thread, below `crew_size(tasks)`. A kernel may call it only once."""
    return (work + _THREADS).atomic_add(1)


@routine()
def raise_flag(work: Pointer) -> None:
    """Make `run` return True."""
    (work + _FLAG).atomic_add(1)


@routine("int64")
def _finished_tasks(work: Pointer) -> Value:
    return (work + _FINISHED).atomic_load()


# Holding the GIL for this short wait spares the caller from sleeping to get it back.
@vector_kernel(nogil=False)
def _wait_briefly(work: Work) -> bool:
    """Poll for a short while, and return whether every task has finished."""
    spins = 0
    while spins < _SPINS and _finished_tasks(work) < work[_TOTAL]:
        spins += 1
    return spins < _SPINS


def thread_count() -> int:
    """Return what `numba.set_num_threads` last set in this thread, or else `NUMBA_NUM_THREADS`."""
    try:
        numba.threading_layer()
    except ValueError:  # asking for the count would start Numba's own pool, which may not survive a fork
        return int(numba.config.NUMBA_NUM_THREADS)
    return int(numba.get_num_threads())


def threads_for(tasks: int) -> int:
    """Return the most threads, the caller's included, that `run` uses for this number of tasks."""
    if tasks <= _MOST_SERIAL_TASKS:
        return 1
    return min(thread_count(), tasks)


class _WorkerPool:
    """Daemon threads that take jobs from one queue. Each is started when it is first needed."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget the threads, which a forked child does not inherit."""
        self.jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.started = 0

    def offer(self, job: Callable[[], None], copies: int) -> None:
        """Queue a job for up to `copies` workers, without waiting for any."""
        try:
            while self.started < copies:
                threading.Thread(target=self._serve, name="bitwright-kernels", daemon=True).start()
                self.started += 1
        except RuntimeError as error:
            _log.info("The kernel runs on %d threads: %s.", self.started + 1, error)
        for _ in range(min(copies, self.started)):
            self.jobs.put(job)

    def _serve(self) -> None:
        while True:
            # A job can fail only before it claims a task, and the caller runs the same job and reports.
            # The job gets no name here, since that would keep its arrays alive until the next one.
            with suppress(Exception):
                self.jobs.get()()


_pool = _WorkerPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)


def _aligned_zeros(size: int) -> NDArray[np.float32]:
    """Allocate at least `size` zeros that start on a cache line."""
    padded = np.zeros(size + CACHE_LINE // 4, np.float32)
    bytes_to_skip = -padded.ctypes.data % CACHE_LINE
    return padded[bytes_to_skip // 4 :]


def run(kernel: Callable[..., None], tasks: int, *arguments: object, scratch: int = 0) -> bool:
    """Call a kernel on several threads, and wait until all its tasks are done.

    Args:
        kernel: Called as `kernel(work, *arguments)` on each thread.
        tasks: How many tasks there are to claim.
        *arguments: The same for every thread.
        scratch: If not 0, each thread gets at least this many float32 zeros of its own, after `work`.

    Returns:
        Whether any task called `raise_flag`.
    """
    work = np.zeros(_COUNTERS, np.int64)
    work[_TOTAL] = tasks

    def job() -> None:
        if scratch:
            kernel(work, _aligned_zeros(scratch), *arguments)
        else:
            kernel(work, *arguments)

    _pool.offer(job, threads_for(tasks) - 1)
    job()
    while not _wait_briefly(work):
        time.sleep(_SLEEP_SECONDS)
    return bool(work[_FLAG])
