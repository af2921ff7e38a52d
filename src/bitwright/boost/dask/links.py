"""One rank's connections to its neighbours, over `distributed.comm`.

They go to each worker's own port, with the cluster's own security settings, so no new port is opened. They
live on the worker's event loop, and the thread that trains waits for them. A rank that fails or dies drops
its links. That stops its neighbours, which drop theirs, and so on until no rank is left waiting.
"""

import asyncio
from collections.abc import Coroutine, Mapping
from concurrent.futures import wait
from typing import Any, Self, TypeVar

from distributed import get_worker
from distributed.comm import Comm, connect
from distributed.core import Status
from distributed.worker import WORKER_ANY_RUNNING

T = TypeVar("T")

_HANDLER = "bitwright_link"
# How often a rank that waits checks whether it is still wanted. Set by hand.
_CHECK_SECONDS = 0.5
# The pause before a rank asks again for a neighbour that has not started. Set by hand.
_REDIAL_SECONDS = 0.01
_RUNNING_STATES = ("executing", "long-running")

# The ranks in this process that take calls, by the name of their run and their number.
_answering: dict[tuple[str, int], "Links"] = {}


class Interrupted(Exception):
    """A rank has stopped through no fault of its own: a link broke, or its task was cancelled."""


def accept_links() -> None:
    """Have this task's worker answer other ranks. Every worker must do so before any opens its `Links`."""
    get_worker().handlers[_HANDLER] = _answer


async def _answer(comm: Comm, run: str, caller: int, callee: int) -> object:
    """Hand a connection to the rank that is called, or say that it has not started."""
    links = _answering.get((run, callee))
    if links is None:
        return False
    await links.adopt(caller, comm)
    return Status.dont_reply


class Links:
    """The connections of the task that makes it. They are open within its `with` block.

    Args:
        run: A name that only the ranks of one run share.
        rank: This task's rank.
        neighbours: The worker's address for each rank that it talks to. Each of those must list this one.
    """

    def __init__(self, run: str, rank: int, neighbours: Mapping[int, str]) -> None:
        self._run = run
        self._rank = rank
        self._neighbours = neighbours
        self._worker = get_worker()
        self._task = self._worker.state.tasks[self._worker.get_current_task()]
        self._comms: dict[int, Comm] = {}
        self._all_linked = asyncio.Event()
        self._closed = asyncio.Event()

    def __enter__(self) -> Self:
        try:
            self._wait_for(self._open())
        except BaseException:
            self._close(flush=False)
            raise
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._close(flush=error_type is None)

    def send(self, rank: int, message: bytes) -> None:
        """Send a message to a neighbour. It does not wait for that to read it."""
        self._wait_for(self._comms[rank].write(message))

    def receive(self, rank: int) -> bytes:
        """Wait for a neighbour's next message."""
        message: bytes = self._wait_for(self._comms[rank].read())
        return message

    def swap(self, rank: int, message: bytes) -> bytes:
        """Do `send` and `receive`, in one visit to the event loop."""
        comm = self._comms[rank]

        async def write_and_read() -> bytes:
            await comm.write(message)
            received: bytes = await comm.read()
            return received

        return self._wait_for(write_and_read())

    def check_wanted(self) -> None:
        """Raise `Interrupted` if the client has cancelled the task or has gone, or the worker closes."""
        if self._task.state not in _RUNNING_STATES or self._worker.status not in WORKER_ANY_RUNNING:
            raise Interrupted(f"the task on {self._worker.address} was stopped")

    async def adopt(self, rank: int, comm: Comm) -> None:
        """Take a connection that the worker has accepted, and keep the worker from reading it."""
        self._add(rank, comm)
        await comm.write(True)
        await self._closed.wait()

    def _add(self, rank: int, comm: Comm) -> None:
        comm.allow_offload = False  # messages are bytes already, so another thread would have nothing to do
        self._comms[rank] = comm
        if len(self._comms) == len(self._neighbours):
            self._all_linked.set()

    async def _open(self) -> None:
        """Call the neighbours of lower rank, and wait for the others to call."""
        _answering[self._run, self._rank] = self
        for rank in self._neighbours:
            if rank < self._rank:
                await self._call(rank)
        if self._neighbours:
            await self._all_linked.wait()

    async def _call(self, rank: int) -> None:
        comm = await connect(self._neighbours[rank], **self._worker.connection_args)
        self._add(rank, comm)
        while True:
            await comm.write({"op": _HANDLER, "run": self._run, "caller": self._rank, "callee": rank})
            answer = await comm.read()
            if answer is True:
                return
            if answer is not False:  # the worker has restarted, or blocks the handler
                raise ConnectionRefusedError(f"{self._neighbours[rank]} does not take {_HANDLER!r}")
            await asyncio.sleep(_REDIAL_SECONDS)

    def _close(self, flush: bool) -> None:
        async def close() -> None:
            _answering.pop((self._run, self._rank), None)
            try:
                if flush:
                    await asyncio.gather(*(comm.close() for comm in self._comms.values()))
            finally:
                for comm in self._comms.values():
                    comm.abort()
                self._closed.set()

        asyncio.run_coroutine_threadsafe(close(), self._worker.loop.asyncio_loop)

    def _wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._worker.loop.asyncio_loop)
        try:
            while not wait([future], _CHECK_SECONDS).done:
                self.check_wanted()
            return future.result()
        except OSError as error:
            raise Interrupted(f"{self._worker.address} lost a connection: {error}") from error
        finally:
            future.cancel()
