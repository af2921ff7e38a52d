"""What a job tells its caller: its progress, what it assumed, and the fallbacks that changed its result."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from operator import length_hint
from typing import TypeVar

T = TypeVar("T")
Progress = Callable[[str, int, int], None]
"""Called with a stage's name, the steps done and the steps in all."""

_listener: ContextVar[tuple[Progress | None, set[str], dict[str, str]]] = ContextVar("listener")
_records: ContextVar[tuple[set[str], ...]] = ContextVar("records", default=())


@contextmanager
def listening(progress: Progress | None) -> Iterator[None]:
    """Hear this job alone, whatever other threads run."""
    token = _listener.set((progress, set(), {}))
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def recording() -> Iterator[set[str]]:
    """The fallbacks of this block, whether or not they were met before."""
    token = _records.set((*_records.get(), met := set[str]()))
    try:
        yield met
    finally:
        _records.reset(token)


def fall_back(module: str, message: str) -> None:
    """Log a fallback that changes the result. For one that does not, call the module's logger."""
    for met in _records.get():
        met.add(message)
    if message not in (listed := _listener.get((None, set[str](), {}))[1]):
        logging.getLogger(module).info("%s", message)
        listed.add(message)


def fallbacks() -> list[str]:
    """This job's, so far."""
    return sorted(_listener.get()[1])


def assume(what: str, value: str) -> None:
    """Say how the data is read, where the user did not: `assume("pooling", "mean, from the folder")`."""
    _listener.get((None, (), dict[str, str]()))[2][what] = value


def assumptions() -> dict[str, str]:
    return dict(_listener.get()[2])


def report(stage: str, done: int, total: int) -> None:
    if progress := _listener.get((None, (), {}))[0]:
        progress(stage, done, total)


def track(items: Iterable[T], stage: str, total: int | None = None) -> Iterator[T]:
    """Yield the items, reporting each as a step. An iterator needs its `total`."""
    report(stage, 0, total := length_hint(items) if total is None else total)
    for done, item in enumerate(items, 1):
        yield item
        report(stage, done, total)


@contextmanager
def step(stage: str) -> Iterator[None]:
    """A stage of one step."""
    report(stage, 0, 1)
    yield
    report(stage, 1, 1)
