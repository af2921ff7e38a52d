"""Standard streams whose failure ends neither the job nor its clean-up."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class Sink(io.RawIOBase):
    """Passes bytes on to a stream until the first error. After that it drops them.

    Attributes:
        error: That first error, if there has been one.
    """

    def __init__(self, raw: io.RawIOBase) -> None:
        self._raw = raw
        self.error: OSError | None = None

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return self._raw.isatty()

    def fileno(self) -> int:
        return self._raw.fileno()

    def write(self, data: "ReadableBuffer") -> int:
        if self.error is None:
            try:
                # None means that a non-blocking pipe is full. With 0, the caller tries again.
                return self._raw.write(data) or 0
            except OSError as error:
                self.error = error
        return memoryview(data).nbytes


def stdout_is_lost() -> bool:
    """Tell whether a write to stdout has failed, so that nobody will see any more of it."""
    buffer = getattr(sys.stdout, "buffer", None)
    raw = getattr(buffer, "raw", None)
    return isinstance(raw, Sink) and raw.error is not None


@contextmanager
def forgiving(name: Literal["stdout", "stderr"]) -> Iterator[Sink]:
    """Put a sink behind `sys.stdout` or `sys.stderr` while the block lasts, and yield it."""
    # Opening this fills a closed descriptor, which would otherwise go to the next file that the job writes.
    stream = getattr(sys, name) or open(os.devnull, "w")  # noqa: PTH123, SIM115
    buffer = getattr(stream, "buffer", None)
    if buffer is None:  # it holds text in memory, and cannot fail
        sink = Sink(io.RawIOBase())
    else:
        sink = Sink(getattr(buffer, "raw", buffer))
        stream.flush()
        text = io.TextIOWrapper(io.BufferedWriter(sink), stream.encoding, stream.errors, line_buffering=True)
        setattr(sys, name, text)
    try:
        yield sink
    finally:
        getattr(sys, name).flush()
        setattr(sys, name, stream)
