"""What a job tells its caller: its progress, its warnings, its assumptions and the fallbacks that it took."""

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from operator import length_hint
from typing import TypeVar

from bitwright.support.errors import BitwrightWarning

T = TypeVar("T")
Progress = Callable[[str, int, int], None]
"""Called with a stage's name, the steps done and the steps in all."""


@dataclass
class _Job:
    progress: Progress | None = None
    fallbacks: set[str] = field(default_factory=set)
    assumptions: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


_job: ContextVar[_Job] = ContextVar("job")
_records: ContextVar[tuple[set[str], ...]] = ContextVar("records", default=())


def _current() -> _Job:
    """Outside a job, nothing is kept."""
    return _job.get(_Job())


@contextmanager
def listening(progress: Progress | None) -> Iterator[None]:
    """Hear this job alone, whatever other threads run."""
    token = _job.set(_Job(progress))
    try:
        yield
    finally:
        _job.reset(token)


def warn(message: str) -> None:
    """Warn the caller now. The report, the summary and the model card repeat it."""
    if message not in _current().warnings:
        _current().warnings.append(message)
        warnings.warn(message, BitwrightWarning, stacklevel=3)


def warned() -> list[str]:
    """This job's warnings, so far."""
    return list(_current().warnings)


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
    if message not in (listed := _current().fallbacks):
        logging.getLogger(module).info("%s", message)
        listed.add(message)


def fallbacks() -> list[str]:
    """This job's, so far."""
    return sorted(_current().fallbacks)


def assume(what: str, value: str) -> None:
    """Say how the data is read, where the user did not: `assume("pooling", "mean, from the folder")`."""
    _current().assumptions[what] = value


def assumptions() -> dict[str, str]:
    return dict(_current().assumptions)


def report(stage: str, done: int, total: int) -> None:
    if progress := _current().progress:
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
