"""Collectives over MPI ranks. Without MPI the same calls run as one rank.

Every rank must make the same collective calls in the same order. Each begins with a roll call, which a rank
that has failed answers from its `guard`: that is how the others learn of the error and do not wait for ever.
"""

import os
import pickle
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from bitwright.errors import BitwrightError, BudgetError, InputError

T = TypeVar("T")
S = TypeVar("S", bound=np.generic)
Operation = Literal["sum", "max", "min"]

_LAUNCHER_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_SPIN_SECONDS = 0.005


class Cluster:
    """The ranks of one job. This base class is the job with one rank."""

    rank = 0
    size = 1

    @property
    def is_root(self) -> bool:
        return self.rank == 0

    def allreduce(self, array: NDArray[S], operation: Operation = "sum") -> NDArray[S]:
        """Combine every rank's array, element by element. On one rank the result may be `array` itself."""
        return np.asarray(array)

    def allgather(self, value: T) -> list[T]:
        """Every rank's value, in order of rank. Values must pickle."""
        return [value]

    def broadcast(self, value: T) -> T:
        """The root's value. What the other ranks pass is ignored."""
        return value

    @contextmanager
    def guard(self, exit_others: bool = True) -> Iterator[None]:
        """End the block on every rank if it fails on one, at the others' next collective or the block's end.

        The root raises the error, so that it is reported once, and the others exit with the matching code.
        With `exit_others=False` every rank raises it. Guards nest.
        """
        yield

    def share(self, count: int) -> range:
        """This rank's part of `count` items, when they are dealt out in even, contiguous runs."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def __repr__(self) -> str:
        return f"Cluster(rank={self.rank}, size={self.size})"


SOLO = Cluster()


class _MpiCluster(Cluster):
    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self._comm = mpi.COMM_WORLD.Dup()
        self._operations = {"sum": mpi.SUM, "max": mpi.MAX, "min": mpi.MIN}
        self._shared: BaseException | None = None
        self.rank = self._comm.Get_rank()
        self.size = self._comm.Get_size()

    def _wait(self, request: Any) -> None:
        """MPI's own wait spins and ignores signals, which starves the working rank when cores are shared."""
        start = time.monotonic()
        while not request.Test():
            waited = time.monotonic() - start
            if waited > _SPIN_SECONDS:
                time.sleep(min(waited / 20, 0.02))
            elif hasattr(os, "sched_yield"):
                os.sched_yield()

    def _roll_call(self, error: BaseException | None = None) -> None:
        """Return if no rank has failed. Otherwise raise, on every rank, the error of the first that has."""
        first = np.array([self.size if error is None else self.rank], np.int32)
        self._wait(self._comm.Iallreduce(self._mpi.IN_PLACE, first, self._mpi.MIN))
        culprit = int(first[0])
        if culprit == self.size:
            return
        if error is not None and not isinstance(error, BitwrightError | SystemExit):
            error = RuntimeError(f"Rank {self.rank} failed:\n{''.join(traceback.format_exception(error))}")
        shared: BaseException = self._comm.bcast(error, root=culprit)
        self._shared = shared
        raise shared from None

    def allreduce(self, array: NDArray[S], operation: Operation = "sum") -> NDArray[S]:
        result, how = np.array(array, order="C"), self._operations[operation]
        self._roll_call()
        self._wait(self._comm.Iallreduce(self._mpi.IN_PLACE, result.reshape(-1), how))
        return result

    def allgather(self, value: T) -> list[T]:
        message = pickle.dumps(value)  # before the roll call, so that a failure here is shared too
        self._roll_call()
        return [pickle.loads(each) for each in self._comm.allgather(message)]

    def broadcast(self, value: T) -> T:
        message = pickle.dumps(value) if self.is_root else None
        self._roll_call()
        message = self._comm.bcast(message, root=0)
        return value if self.is_root else pickle.loads(message)

    @contextmanager
    def guard(self, exit_others: bool = True) -> Iterator[None]:
        try:
            try:
                yield
            except BaseException as error:
                if error is self._shared or isinstance(error, KeyboardInterrupt):
                    raise
                self._roll_call(error)
            self._roll_call()
        except KeyboardInterrupt:  # it can land inside a collective, after which no other is safe
            self._comm.Abort(130)
        except Exception as error:
            if self.is_root or not exit_others:
                raise
            bad_input = isinstance(error, BitwrightError) and not isinstance(error, BudgetError)
            self._shared = SystemExit(2 if bad_input else 1)
            raise self._shared from None


@cache
def world() -> Cluster:
    """The ranks that an MPI launcher started, or `SOLO` if there is one or none."""
    sizes = [int(text) for name in _LAUNCHER_SIZES if (text := os.environ.get(name, "")).isdecimal()]
    if max(sizes, default=0) == 1 or not (sizes or "PMIX_RANK" in os.environ):
        return SOLO
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"Running on several ranks needs the mpi extra ({error}). Run: pip install 'bitwright[mpi]'"
        ) from error
    found = MPI.COMM_WORLD.Get_size()
    if found < max(sizes, default=1):
        raise InputError(
            f"The launcher started {max(sizes)} ranks, but the MPI library sees {found}. "
            "Use the mpiexec that belongs to the MPI library which mpi4py loads."
        )
    return _MpiCluster(MPI) if found > 1 else SOLO
