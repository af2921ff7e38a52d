"""Collectives over MPI ranks. Without MPI the same calls run as one rank.

Every rank must make the same collective calls in the same order. Each begins with a roll call, which a rank
that has failed answers from its `guard`: that is how the others learn of the error and do not wait for ever.
A rank that is exiting answers too, so the others learn of a failure outside any guard.
"""

import atexit
import os
import pickle
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Literal, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from bitwright.support import launcher
from bitwright.support.errors import BitwrightError, BitwrightWarning, BudgetError, InputError

T = TypeVar("T")
S = TypeVar("S", bound=np.generic)
Operation = Literal["sum", "max", "min"]
SumInPlace = Callable[[NDArray[np.generic]], None]

# How long a rank polls for a collective before it starts to sleep. Set by hand.
_SPIN_SECONDS = 0.005
# After that, each sleep is the time waited so far divided by this. Set by hand.
_WAIT_PER_SLEEP = 20
# The longest sleep between two polls. Set by hand.
_LONGEST_SLEEP_SECONDS = 0.02

_EXIT_FAILURE = 1
_EXIT_BAD_INPUT = 2
_EXIT_INTERRUPTED = 130


class Cluster:
    """The ranks of one job. This base class is the job with one rank.

    Attributes:
        rank: This process's number, from 0.
        size: The number of ranks.
    """

    rank = 0
    size = 1

    @property
    def is_root(self) -> bool:
        """Whether this is rank 0, which writes results and reports errors."""
        return self.rank == 0

    def allreduce(self, array: NDArray[S], operation: Operation = "sum") -> NDArray[S]:
        """Combine every rank's array, element by element.

        Args:
            array: Of any shape, but the same on every rank.
            operation: How to combine the elements.

        Returns:
            An array of that shape. On one rank it may be `array` itself.
        """
        return np.asarray(array)

    def allgather(self, value: T) -> list[T]:
        """Return every rank's value, in order of rank.

        Under MPI, values must pickle. On Dask they must be plain: None, numbers, text and arrays, or lists,
        tuples and dicts of those.
        """
        return [value]

    def broadcast(self, value: T) -> T:
        """Return the root's value. What the other ranks pass is ignored."""
        return value

    def exchange(self, values: Sequence[T]) -> list[T]:
        """Send `values[rank]` to each rank, and return what each has sent to this one, in order of rank."""
        return list(values)

    @contextmanager
    def lockstep(self) -> Iterator[SumInPlace]:
        """Yield a function that sums an array over the ranks in place, with no roll call.

        It is for many small sums with nothing between them that can fail: an error aborts the job.
        """
        yield lambda _: None

    @contextmanager
    def guard(self, exit_others: bool = True) -> Iterator[None]:
        """End the block on every rank if it fails on one. Guards nest.

        The other ranks stop at their next collective, or at the block's end.

        Args:
            exit_others: If True, only the root raises the error, so that it is reported once, and the others
                exit with the matching code. If False, every rank raises it.
        """
        yield

    def warn(self, message: str) -> None:
        """Issue a `BitwrightWarning` where the user will see it."""
        warnings.warn(message, BitwrightWarning, stacklevel=4)

    def show(self, line: str) -> None:
        """Print a line where the user will see it."""
        print(line)

    def share(self, count: int) -> range:
        """Return this rank's part of `count` items, when they are dealt out in even, contiguous runs."""
        start = count * self.rank // self.size
        stop = count * (self.rank + 1) // self.size
        return range(start, stop)

    def __repr__(self) -> str:
        return f"Cluster(rank={self.rank}, size={self.size})"


SOLO = Cluster()
"""The job with one rank."""


class _Request(Protocol):
    """A collective that MPI has begun."""

    def Test(self) -> bool: ...


class _Attendance(NamedTuple):
    """The first rank in each state, or the number of ranks if none is in it."""

    first_failed: int
    first_leaving: int
    first_staying: int


def _wait(request: _Request) -> None:
    """Poll, as MPI's own wait spins and ignores signals, which starves the working rank on shared cores."""
    start = time.monotonic()
    while not request.Test():
        waited = time.monotonic() - start
        if waited > _SPIN_SECONDS:
            time.sleep(min(waited / _WAIT_PER_SLEEP, _LONGEST_SLEEP_SECONDS))
        elif hasattr(os, "sched_yield"):
            os.sched_yield()


def _exit_code(error: Exception) -> int:
    if isinstance(error, BitwrightError) and not isinstance(error, BudgetError):
        return _EXIT_BAD_INPUT
    return _EXIT_FAILURE


class _MpiCluster(Cluster):
    def __init__(self, mpi: ModuleType) -> None:
        self._mpi = mpi
        self._comm = mpi.COMM_WORLD.Dup()
        self._operations = {"sum": mpi.SUM, "max": mpi.MAX, "min": mpi.MIN}
        self.rank = self._comm.Get_rank()
        self.size = self._comm.Get_size()
        # The error that every rank already knows of, so that an outer guard does not announce it again.
        self._shared_error: BaseException | None = None
        # The process that has yet to say that it leaves. A forked child must not answer for it.
        self._owner_pid: int | None = os.getpid()
        atexit.register(self._leave)
        # MPI deletes this attribute first, if the program calls Finalize itself.
        on_finalize = mpi.Comm.Create_keyval(delete_fn=lambda *_: self._leave())
        mpi.COMM_SELF.Set_attr(on_finalize, None)

    def _reduce_in_place(self, array: NDArray[np.generic], operation: Operation = "sum") -> None:
        _wait(self._comm.Iallreduce(self._mpi.IN_PLACE, array, self._operations[operation]))

    def _answer_roll_call(self, failed: bool, leaving: bool) -> _Attendance:
        states = (failed, leaving, not leaving)
        first_ranks = np.array([self.rank if applies else self.size for applies in states], np.int32)
        self._reduce_in_place(first_ranks, "min")
        return _Attendance(*first_ranks.tolist())

    def _leave(self) -> None:
        """Answer roll calls until every rank is leaving."""
        if self._owner_pid != os.getpid():
            return
        self._owner_pid = None
        while self._answer_roll_call(failed=False, leaving=True).first_staying < self.size:
            pass

    def _roll_call(self, error: BaseException | None = None) -> None:
        """Return if no rank has failed. Otherwise raise, on every rank, the error of the first that has."""
        attendance = self._answer_roll_call(failed=error is not None, leaving=False)
        if attendance.first_leaving < self.size:
            self._shared_error = error or InputError(
                f"Rank {attendance.first_leaving} has exited, while others still need it. See its own error, "
                "if it printed one, and have every rank make the same calls."
            )
            raise self._shared_error
        if attendance.first_failed == self.size:
            return
        if error is not None and not isinstance(error, BitwrightError | SystemExit):
            details = "".join(traceback.format_exception(error))
            error = RuntimeError(f"Rank {self.rank} failed:\n{details}")
        first_error: BaseException = self._comm.bcast(error, root=attendance.first_failed)
        self._shared_error = first_error
        raise first_error from None

    def allreduce(self, array: NDArray[S], operation: Operation = "sum") -> NDArray[S]:
        result = np.array(array, order="C")
        self._roll_call()
        self._reduce_in_place(result.reshape(-1), operation)
        return result

    def allgather(self, value: T) -> list[T]:
        message = pickle.dumps(value)  # before the roll call, so that a failure here is shared too
        self._roll_call()
        return [pickle.loads(received) for received in self._comm.allgather(message)]

    def broadcast(self, value: T) -> T:
        message = pickle.dumps(value) if self.is_root else None
        self._roll_call()
        received = self._comm.bcast(message, root=0)
        return value if self.is_root else pickle.loads(received)

    def exchange(self, values: Sequence[T]) -> list[T]:
        # What a rank sends to itself is not pickled.
        messages = [None if rank == self.rank else pickle.dumps(value) for rank, value in enumerate(values)]
        self._roll_call()
        received = self._comm.alltoall(messages)
        return [values[self.rank] if message is None else pickle.loads(message) for message in received]

    @contextmanager
    def lockstep(self) -> Iterator[SumInPlace]:
        self._roll_call()
        try:
            yield self._reduce_in_place
        except Exception:
            traceback.print_exc()
            self._comm.Abort(_EXIT_FAILURE)

    @contextmanager
    def guard(self, exit_others: bool = True) -> Iterator[None]:
        try:
            try:
                yield
            except BaseException as error:
                if error is self._shared_error or isinstance(error, KeyboardInterrupt):
                    raise
                self._roll_call(error)
            self._roll_call()
        except KeyboardInterrupt:  # it can land inside a collective, after which no other is safe
            self._comm.Abort(_EXIT_INTERRUPTED)
        except Exception as error:
            if self.is_root or not exit_others:
                raise
            self._shared_error = SystemExit(_exit_code(error))
            raise self._shared_error from None


@cache
def world() -> Cluster:
    """Return the ranks that a launcher started, or `SOLO` if there is one rank or no launcher.

    Raises:
        InputError: Several ranks were started, but mpi4py is missing or its library does not see them.
    """
    started = launcher.mpi_processes()
    has_launcher = started is not None or launcher.is_under_pmix()
    if launcher.told_to_run_alone() or started == 1 or not has_launcher:
        return SOLO
    way_to_run_alone = "If each process has a job of its own, set BITWRIGHT_ALONE=1."
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"Running on several ranks needs the mpi extra ({error}). "
            f"Run: pip install 'bitwright[mpi]'. {way_to_run_alone}"
        ) from error
    visible = MPI.COMM_WORLD.Get_size()
    if visible < (started or 1):
        raise InputError(
            f"The launcher started {started} ranks, but the MPI library sees {visible}. Use the mpiexec that "
            "belongs to the MPI library which mpi4py loads, or srun with --mpi=pmi2 or --mpi=pmix. "
            f"{way_to_run_alone}"
        )
    return _MpiCluster(MPI) if visible > 1 else SOLO


def training_world() -> Cluster:
    """Return `world()`, for a caller that was told to use every rank.

    Raises:
        InputError: As `world` does, and also if the ranks come from PyTorch's launcher, unseen by MPI.
    """
    cluster = world()
    started = launcher.pytorch_processes()
    if cluster.size == 1 and started > 1 and not launcher.told_to_run_alone():
        raise InputError(
            f"The launcher started {started} ranks (WORLD_SIZE), and MPI cannot see them. Use mpiexec."
        )
    return cluster
