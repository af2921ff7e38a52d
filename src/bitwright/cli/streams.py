"""Standard streams whose failure ends neither the job nor its clean-up."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Sink(io.RawIOBase):
    """Passes bytes on until the first error, which it keeps. After that it drops them."""

    def __init__(self, raw: Any) -> None:
        self._raw = raw
        self.error: OSError | None = None

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return bool(self._raw.isatty())

    def fileno(self) -> int:
        return int(self._raw.fileno())

    def write(self, data: Any) -> int:
        try:
            if self.error is None:
                return int(self._raw.write(data) or 0)  # None: a non-blocking pipe is full, so try again
        except OSError as error:
            self.error = error
        return len(data)


def stdout_is_lost() -> bool:
    raw = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    return isinstance(raw, Sink) and raw.error is not None


@contextmanager
def forgiving(name: str) -> Iterator[Sink]:
    """Put a sink behind `sys.stdout` or `sys.stderr`."""
    before = getattr(sys, name)
    # Opening this fills a closed descriptor, which would otherwise go to the next file that the job writes.
    stream = before or open(os.devnull, "w")  # noqa: PTH123, SIM115
    buffer = getattr(stream, "buffer", None)
    sink = Sink(getattr(buffer, "raw", buffer))
    if buffer is not None:
        stream.flush()
        text = io.TextIOWrapper(io.BufferedWriter(sink), stream.encoding, stream.errors, line_buffering=True)
        setattr(sys, name, text)
    try:
        yield sink
    finally:
        getattr(sys, name).flush()
        setattr(sys, name, stream)
