"""What the root tells the client during a run: warnings, lines of metrics, and checkpoints.

It goes through a queue on the scheduler. So a checkpoint's file is on the client's machine, and outlives any
worker.
"""

import warnings
from typing import Literal

from distributed import Client, Queue

from bitwright.boost.formats.checkpoint import Checkpoint
from bitwright.support.errors import BitwrightWarning

Kind = Literal["warning", "line", "checkpoint"]


class NewsSender:
    """A rank's end of the queue named `run`. Only a rank that has news connects to it."""

    def __init__(self, run: str) -> None:
        self._run = run
        self._queue: Queue | None = None

    def send(self, kind: Kind, text: str) -> None:
        """Leave a text for the client."""
        if self._queue is None:
            self._queue = Queue(self._run)
        self._queue.put((kind, text))

    def close(self) -> None:
        """Let the scheduler drop the queue, once the client has done so too."""
        if self._queue is not None:
            self._queue.close()


class NewsReader:
    """The client's end of the queue named `run`. It writes checkpoints to `checkpoint`."""

    def __init__(self, run: str, client: Client, checkpoint: Checkpoint | None) -> None:
        self._queue = Queue(run, client)
        self._checkpoint = checkpoint

    def read(self) -> None:
        """Act on all that has come, without waiting for more."""
        for kind, text in self._queue.get(batch=True):
            if kind == "warning":
                warnings.warn(text, BitwrightWarning, stacklevel=2)
            elif kind == "line":
                print(text)
            elif self._checkpoint:
                self._checkpoint.store(text)

    def close(self) -> None:
        """Let the scheduler drop the queue."""
        self._queue.close()


class RelayedCheckpoint(Checkpoint):
    """Stands for the client's `checkpoint` on a worker, which is given the `text` that its file holds."""

    def __init__(self, checkpoint: Checkpoint, text: str | None, news: NewsSender) -> None:
        super().__init__(checkpoint.path, checkpoint.interval)
        self._text = text
        self._news = news

    def store(self, text: str) -> None:
        self._news.send("checkpoint", text)

    def stored(self) -> str | None:
        return self._text
