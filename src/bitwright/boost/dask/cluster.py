"""The collectives among Dask's workers, by recursive doubling (Thakur, Rabenseifner and Gropp 2005).

The first ranks, as many as make a power of two, are the corners of a cube. In each step, each corner swaps
all that it has with its neighbour along one axis. Any further rank is the guest of a corner that acts for it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from bitwright.boost.dask.links import Links
from bitwright.boost.dask.messages import pack, unpack
from bitwright.boost.dask.news import NewsSender
from bitwright.support.cluster import Cluster, Operation, S, SumInPlace

T = TypeVar("T")
_Parcels = dict[tuple[int, int], bytes]
"""Messages on their way, by the rank that sent each and the rank that it is for."""

_OPERATIONS: dict[Operation, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}


class Corner(NamedTuple):
    """One rank's place in the cube."""

    corners: int  # the number of ranks in the cube itself
    host: int | None  # the corner that acts for this rank, if it is a guest
    guest: int | None  # the rank that this one acts for, if any
    partners: tuple[int, ...]  # its neighbour along each axis

    @property
    def neighbours(self) -> list[int]:
        """The ranks that this one needs a link to."""
        return [rank for rank in (self.host, self.guest, *self.partners) if rank is not None]


def corner_of(rank: int, size: int) -> Corner:
    """Find the place of one of `size` ranks."""
    axes = size.bit_length() - 1
    corners = 1 << axes
    if rank >= corners:
        return Corner(corners, host=rank - corners, guest=None, partners=())
    guest = rank + corners if rank + corners < size else None
    return Corner(corners, None, guest, partners=tuple(rank ^ (1 << axis) for axis in range(axes)))


class WorkerCluster(Cluster):
    """The tasks of one run on a Dask cluster. An error on one ends the others through their links.

    Args:
        rank: This task's number, from 0.
        size: The number of tasks.
        links: To the neighbours that `corner_of` lists.
        news: The way to the client.
    """

    def __init__(self, rank: int, size: int, links: Links, news: NewsSender) -> None:
        self.rank = rank
        self.size = size
        self.news = news
        self._links = links
        self._corner = corner_of(rank, size)

    def allreduce(self, array: NDArray[S], operation: Operation = "sum") -> NDArray[S]:
        self._links.check_wanted()
        result = np.array(array, order="C")
        self._reduce_in_place(result.reshape(-1), operation)
        return result

    def allgather(self, value: T) -> list[T]:
        messages = {self.rank: pack(value)}
        self._combine(lambda: pack(messages), lambda received: messages.update(unpack(received)))
        return [unpack(messages[rank]) for rank in range(self.size)]

    def broadcast(self, value: T) -> T:
        root_value: T = self.allgather([value] if self.is_root else [])[0][0]
        return root_value

    def exchange(self, values: Sequence[T]) -> list[T]:
        parcels = {(self.rank, rank): pack(value) for rank, value in enumerate(values)}
        self._deliver(parcels)
        return [unpack(parcels[sender, self.rank]) for sender in range(self.size)]

    @contextmanager
    def lockstep(self) -> Iterator[SumInPlace]:
        yield self._reduce_in_place

    def warn(self, message: str) -> None:
        self.news.send("warning", message)

    def show(self, line: str) -> None:
        self.news.send("line", line)

    def _reduce_in_place(self, array: NDArray[np.generic], operation: Operation = "sum") -> None:
        def take_in(received: bytes) -> None:
            theirs = np.frombuffer(received, array.dtype)
            if self._corner.host is None:
                _OPERATIONS[operation](array, theirs, out=array)
            else:  # a guest gets the result, in which its own part is counted
                array[:] = theirs

        self._combine(array.tobytes, take_in)

    def _combine(self, held: Callable[[], bytes], take_in: Callable[[bytes], None]) -> None:
        """Pass on what is `held`, and `take_in` what comes, until every rank has had every other's part."""
        _, host, guest, partners = self._corner
        if host is not None:
            take_in(self._links.swap(host, held()))
        if guest is not None:
            take_in(self._links.receive(guest))
        for partner in partners:
            take_in(self._links.swap(partner, held()))
        if guest is not None:
            self._links.send(guest, held())

    def _deliver(self, parcels: _Parcels) -> None:
        """Pass parcels along the axes, until `parcels` holds those for this rank."""
        corners, host, guest, partners = self._corner

        def take_out(ranks: Sequence[int]) -> bytes:
            """Remove and pack the parcels for these ranks."""
            wanted = set(ranks)
            leaving = [address for address in parcels if address[1] in wanted]
            return pack({address: parcels.pop(address) for address in leaving})

        if host is not None:
            parcels.update(unpack(self._links.swap(host, take_out(range(self.size)))))
        if guest is not None:
            parcels.update(unpack(self._links.receive(guest)))
        for partner in partners:
            axis = partner ^ self.rank
            beyond = [rank for rank in range(self.size) if (rank % corners) & axis == partner & axis]
            parcels.update(unpack(self._links.swap(partner, take_out(beyond))))
        if guest is not None:
            self._links.send(guest, take_out([guest]))
