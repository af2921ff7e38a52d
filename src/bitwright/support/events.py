"""What a job tells its caller: its progress, its warnings, its assumptions and the fallbacks that it took.

A job is a `listening` block. Outside one, warnings and log lines still go out, but nothing is kept.
"""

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
_recordings: ContextVar[tuple[set[str], ...]] = ContextVar("recordings", default=())
"""The fallbacks of each `recording` block that is open."""


def _current_job() -> _Job:
    return _job.get(_Job())


@contextmanager
def listening(progress: Progress | None) -> Iterator[None]:
    """Collect the events of this block as one job, apart from those of jobs on other threads.

    Args:
        progress: Is told of each step, if given.
    """
    token = _job.set(_Job(progress))
    try:
        yield
    finally:
        _job.reset(token)


def warn(message: str) -> None:
    """Warn the caller now, once in a job. The report, the summary and the model card repeat it."""
    job = _current_job()
    if message not in job.warnings:
        job.warnings.append(message)
        warnings.warn(message, BitwrightWarning, stacklevel=3)


def warned() -> list[str]:
    """Return this job's warnings so far, in order."""
    return list(_current_job().warnings)


@contextmanager
def recording() -> Iterator[set[str]]:
    """Yield a set that gathers this block's fallbacks, even those that the job has taken before."""
    recorded: set[str] = set()
    token = _recordings.set((*_recordings.get(), recorded))
    try:
        yield recorded
    finally:
        _recordings.reset(token)


def fall_back(module: str, message: str) -> None:
    """Log a fallback that changes the result, and keep it for the report.

    For a fallback that does not change the result, call the module's logger.

    Args:
        module: The name of the logger.
        message: A sentence for the user. It is logged once in a job.
    """
    for recorded in _recordings.get():
        recorded.add(message)
    job = _current_job()
    if message not in job.fallbacks:
        logging.getLogger(module).info("%s", message)
        job.fallbacks.add(message)


def fallbacks() -> list[str]:
    """Return this job's fallbacks so far, sorted."""
    return sorted(_current_job().fallbacks)


def assume(what: str, value: str) -> None:
    """Say how the data is read, where the user did not: `assume("pooling", "mean, from the folder")`."""
    _current_job().assumptions[what] = value


def assumptions() -> dict[str, str]:
    """Return what this job has passed to `assume` so far."""
    return dict(_current_job().assumptions)


def report(stage: str, done: int, total: int) -> None:
    """Tell the job's progress callback that `done` of a stage's `total` steps are finished."""
    progress = _current_job().progress
    if progress:
        progress(stage, done, total)


def track(items: Iterable[T], stage: str, total: int | None = None) -> Iterator[T]:
    """Yield the items, and report each as a step once the caller has finished with it.

    Args:
        items: One for each step.
        stage: The name to report.
        total: The number of items. It is needed only if they have no length.
    """
    if total is None:
        total = length_hint(items)
    report(stage, 0, total)
    for done, item in enumerate(items, 1):
        yield item
        report(stage, done, total)


@contextmanager
def step(stage: str) -> Iterator[None]:
    """Report the block as a stage of one step."""
    report(stage, 0, 1)
    yield
    report(stage, 1, 1)
