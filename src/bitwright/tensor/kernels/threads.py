"""Runs a kernel on several threads.

Each thread calls the same kernel, which claims numbered tasks until none is left. The caller starts at once
and never waits for a helper to wake. Unlike Numba's `parallel=True`, this is quick to compile, and safe both
after a fork and when several threads call it.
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
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.kernels.jit import F, kernel_with
from bitwright.tensor.kernels.simd import Pointer, Value, routine

Work = NDArray[np.int64]
_CLAIMED, _FINISHED, _TOTAL, _FLAG, _SEATS = range(5)
_SPINS = 200_000  # chosen by hand: about as long as the last task takes, after which the caller sleeps
# Numba notices a change only in a kernel's own file, and these kernels are assembled from several.
_SOURCES = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


def vector_kernel(variant: str = "", **options: Any) -> Callable[[F], F]:
    """A kernel that by default allocates nothing, so that its threads share no reference counts."""

    def decorate(function: F) -> F:
        function.__qualname__ = f"{function.__name__}{variant}_{_SOURCES:08x}"
        return kernel_with(**{"_nrt": False, "no_cfunc_wrapper": True, **options})(function)

    return decorate


def _claim(work: Pointer) -> Value:
    task = (work + _CLAIMED).atomic_add(1)
    return (task < (work + _TOTAL).load()).select(task, -1)


@routine("int64")
def first_task(work: Pointer) -> Value:
    """A task's number, or -1 if none is left."""
    return _claim(work)


@routine("int64")
def next_task(work: Pointer) -> Value:
    (work + _FINISHED).atomic_add(1)
    return _claim(work)


@routine("int64")
def take_seat(work: Pointer) -> Value:
    """A number for this thread, below `crew_size(tasks)`."""
    return (work + _SEATS).atomic_add(1)


@routine()
def raise_flag(work: Pointer) -> None:
    (work + _FLAG).atomic_add(1)


@routine("int64")
def _finished(work: Pointer) -> Value:
    return (work + _FINISHED).atomic_load()


# Holding the GIL for this short wait spares the caller from sleeping to get it back.
@vector_kernel(nogil=False)
def _settled(work: Work) -> bool:
    spins = 0
    while spins < _SPINS and _finished(work) < work[_TOTAL]:
        spins += 1
    return spins < _SPINS


def thread_count() -> int:
    """What `numba.set_num_threads` last set in this thread, or else `NUMBA_NUM_THREADS`."""
    try:
        numba.threading_layer()
    except ValueError:  # asking for the count would start Numba's own pool, which may not survive a fork
        return int(numba.config.NUMBA_NUM_THREADS)
    return int(numba.get_num_threads())


def crew_size(tasks: int) -> int:
    """The most threads that `run` uses. Waking one takes about as long as a task or two."""
    return min(thread_count(), tasks) if tasks > 2 else 1


class _Helpers:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.started = 0

    def offer(self, job: Callable[[], None], copies: int) -> None:
        try:
            while self.started < copies:
                threading.Thread(target=self.serve, name="bitwright-kernels", daemon=True).start()
                self.started += 1
        except RuntimeError as error:
            logging.getLogger(__name__).info("The kernel runs on %d threads: %s.", self.started + 1, error)
        for _ in range(min(copies, self.started)):
            self.jobs.put(job)

    def serve(self) -> None:
        while True:
            # A job can fail only before it claims a task, and the caller runs the same job and reports.
            with suppress(Exception):
                self.jobs.get()()


_helpers = _Helpers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.reset)


def run(kernel: Callable[..., None], tasks: int, *arguments: Any, scratch: int = 0) -> bool:
    """Call `kernel(work, [scratch,] *arguments)` on each thread. Returns whether any raised the flag."""
    work = np.array((0, 0, tasks, 0, 0), np.int64)

    def job() -> None:
        if scratch:
            floats = np.zeros(scratch + 16, np.float32)
            kernel(work, floats[-floats.ctypes.data % 64 // 4 :], *arguments)
        else:
            kernel(work, *arguments)

    _helpers.offer(job, crew_size(tasks) - 1)
    job()
    while not _settled(work):
        time.sleep(5e-5)
    return bool(work[_FLAG])
