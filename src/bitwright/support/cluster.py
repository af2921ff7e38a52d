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
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from bitwright.support.errors import BitwrightError, BudgetError, InputError

T = TypeVar("T")
S = TypeVar("S", bound=np.generic)
Operation = Literal["sum", "max", "min"]

_LAUNCHER_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_LAUNCHER_RANKS = ("PMI_RANK", "PMIX_RANK", "SLURM_PROCID")
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0  # from here up, the steps of batch scripts and interactive shells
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

    def exchange(self, values: Sequence[T]) -> list[T]:
        """Send each rank its own one of `values`. Returns what each sent to this one."""
        return list(values)

    @contextmanager
    def lockstep(self) -> Iterator[Callable[[NDArray[Any]], None]]:
        """Gives a function that sums an array over the ranks in place, with no roll call.

        It is for many small sums with nothing between them that can fail: an error aborts the job.
        """
        yield lambda _: None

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
        self._process: int | None = os.getpid()
        atexit.register(self._leave)
        # MPI deletes this attribute first, if the program calls Finalize itself.
        mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: self._leave()), None)

    def _wait(self, request: Any) -> None:
        """MPI's own wait spins and ignores signals, which starves the working rank when cores are shared."""
        start = time.monotonic()
        while not request.Test():
            waited = time.monotonic() - start
            if waited > _SPIN_SECONDS:
                time.sleep(min(waited / 20, 0.02))
            elif hasattr(os, "sched_yield"):
                os.sched_yield()

    def _answer(self, failed: bool, leaving: bool) -> list[int]:
        """The first rank that has failed, the first that is leaving and the first that is not; or `size`."""
        first = np.array(
            [self.rank if each else self.size for each in (failed, leaving, not leaving)], np.int32
        )
        self._wait(self._comm.Iallreduce(self._mpi.IN_PLACE, first, self._mpi.MIN))
        return list(first.tolist())

    def _leave(self) -> None:
        """Answer roll calls until every rank is leaving."""
        if self._process == os.getpid():
            self._process = None
            while self._answer(False, True)[2] < self.size:
                pass

    def _roll_call(self, error: BaseException | None = None) -> None:
        """Return if no rank has failed. Otherwise raise, on every rank, the error of the first that has."""
        culprit, gone, _ = self._answer(error is not None, False)
        if gone < self.size:
            self._shared = error or InputError(
                f"Rank {gone} has exited, while others still need it. See its own error, if it printed one, "
                "and have every rank make the same calls."
            )
            raise self._shared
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

    def exchange(self, values: Sequence[T]) -> list[T]:
        messages = [None if rank == self.rank else pickle.dumps(each) for rank, each in enumerate(values)]
        self._roll_call()
        return [
            values[self.rank] if each is None else pickle.loads(each)
            for each in self._comm.alltoall(messages)
        ]

    @contextmanager
    def lockstep(self) -> Iterator[Callable[[NDArray[Any]], None]]:
        self._roll_call()
        try:
            yield lambda array: self._wait(self._comm.Iallreduce(self._mpi.IN_PLACE, array, self._mpi.SUM))
        except Exception:
            traceback.print_exc()
            self._comm.Abort(1)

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


def _number(name: str) -> int | None:
    return int(text) if (text := os.environ.get(name, "")).isdecimal() else None


def _launched() -> int | None:
    """How many processes a launcher started, or at least; None if it does not say, or there is none."""
    if sizes := [size for name in _LAUNCHER_SIZES if (size := _number(name))]:
        return max(sizes)
    # Slurm gives a batch script SLURM_NTASKS too, though it is one process, as is the shell of `srun --pty`.
    step = _number("SLURM_STEP_ID")
    in_step = _number("SLURM_PROCID") or (step is not None and step < _SLURM_SPECIAL_STEPS)
    tasks = _number("SLURM_STEP_NUM_TASKS") or (_number("SLURM_NTASKS") if in_step else None) or 1
    least = max(
        1 if "SLURM_PTY_PORT" in os.environ else tasks,
        *((_number(name) or 0) + 1 for name in _LAUNCHER_RANKS),
    )
    return least if least > 1 else None


@cache
def world() -> Cluster:
    """The ranks that a launcher started, or `SOLO` if there is one or none."""
    started = _launched()
    if _number("BITWRIGHT_ALONE") or started == 1 or not (started or "PMIX_RANK" in os.environ):
        return SOLO
    alone = "If each process has a job of its own, set BITWRIGHT_ALONE=1."
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"Running on several ranks needs the mpi extra ({error}). "
            f"Run: pip install 'bitwright[mpi]'. {alone}"
        ) from error
    found = MPI.COMM_WORLD.Get_size()
    if found < (started or 1):
        raise InputError(
            f"The launcher started {started} ranks, but the MPI library sees {found}. Use the mpiexec that "
            f"belongs to the MPI library which mpi4py loads, or srun with --mpi=pmi2 or --mpi=pmix. {alone}"
        )
    return _MpiCluster(MPI) if found > 1 else SOLO


def training_world() -> Cluster:
    """`world`, for a caller that was told to use every rank. It refuses PyTorch's launcher too."""
    cluster, started = world(), _number("WORLD_SIZE") or 1
    if cluster.size == 1 < started and "RANK" in os.environ and not _number("BITWRIGHT_ALONE"):
        raise InputError(
            f"The launcher started {started} ranks (WORLD_SIZE), and MPI cannot see them. Use mpiexec."
        )
    return cluster
