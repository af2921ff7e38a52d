"""Runs a task on each of some workers, and stops waiting if one of those is lost.

Dask itself would wait for ever: such a task may run nowhere else.
"""

import asyncio
import math
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from typing import Generic, NamedTuple, TypeVar

from distributed import Client, Future, KilledWorker

from bitwright.boost.dask.links import Interrupted
from bitwright.support.errors import BitwrightError

T = TypeVar("T")

# How often the client looks at the workers. Set by hand.
_WATCH_SECONDS = 0.5
# How long it waits to learn why tasks were interrupted. Set by hand: the cause is seldom a second behind.
_CAUSE_SECONDS = 10.0


class WorkerLostError(BitwrightError):
    """A worker died, left the cluster or could not be reached during a run. The other workers have stopped.

    Call `fit` again. With the same `checkpoint`, it goes on from there, on whichever workers hold the rows.
    """

    __module__ = "bitwright.boost.dask"


def worker_lost(cause: str) -> WorkerLostError:
    """Make the error, from words that say what happened."""
    return WorkerLostError(
        f"The run has stopped, because {cause}. The workers' logs may say why; a lack of memory is the usual "
        "cause. Run it again: with the same checkpoint, training goes on from there."
    )


class Call(NamedTuple, Generic[T]):
    """A function, and the partitions that are its arguments."""

    function: Callable[..., T]
    partitions: Sequence[Future]


def run_on_workers(
    client: Client, calls: Mapping[str, Call[T]], meanwhile: Callable[[], None] = lambda: None
) -> list[T]:
    """Make a call on each worker, and return the results in order. If one fails, all are cancelled.

    Args:
        client: The cluster's client.
        calls: By the worker's address.
        meanwhile: Is called now and then, and once the calls have ended.

    Raises:
        WorkerLostError: If one of the workers has gone, or they cannot reach each other.
    """
    futures = {}
    for worker, (function, partitions) in calls.items():
        key = f"bitwright-{uuid.uuid4().hex}"
        futures[worker] = client.submit(function, *partitions, key=key, workers=[worker])

    async def gather() -> list[T]:
        return list(await client.gather(list(futures.values()), asynchronous=True))

    results = asyncio.run_coroutine_threadsafe(gather(), client.loop.asyncio_loop)
    deadline = math.inf
    try:
        while True:
            has_ended = bool(wait([results], _WATCH_SECONDS).done)
            meanwhile()
            if has_ended and not results.cancelled() and results.exception() is None:
                return results.result()
            _raise_cause(client, futures)
            if has_ended:
                deadline = min(deadline, time.monotonic() + _CAUSE_SECONDS)
                if time.monotonic() > deadline:
                    raise worker_lost(
                        "its tasks were cancelled" if results.cancelled() else str(results.exception())
                    )
                time.sleep(_WATCH_SECONDS)
    finally:
        results.cancel()
        client.cancel(list(futures.values()))


def _raise_cause(client: Client, futures: Mapping[str, Future]) -> None:
    """Raise the error of a task that failed by itself, or one for a worker that has gone, if any."""
    for worker, future in futures.items():
        error = future.exception() if future.status == "error" else None
        if error is not None and not isinstance(error, Interrupted | KilledWorker):
            error.add_note(f"On the worker {worker}. Any row numbers count that worker's rows alone.")
            raise error.with_traceback(future.traceback())
    present = client.nthreads()
    for worker in futures:
        if worker not in present:
            raise worker_lost(f"the worker {worker} has died or left the cluster")
