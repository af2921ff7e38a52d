"""How long jobs tell their caller where they are."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import length_hint
from typing import TypeVar

T = TypeVar("T")

Progress = Callable[[str, int, int], None]
"""Called with a stage's name, the steps done and the steps in all."""


def silent(stage: str, done: int, total: int) -> None:
    """Report nothing."""


def track(items: Iterable[T], stage: str, progress: Progress, total: int | None = None) -> Iterator[T]:
    """Yield the items, reporting each as a step. An iterator needs its `total`."""
    total = length_hint(items) if total is None else total
    progress(stage, 0, total)
    for done, item in enumerate(items, 1):
        yield item
        progress(stage, done, total)


@contextmanager
def step(stage: str, progress: Progress) -> Iterator[None]:
    """A stage of one step."""
    progress(stage, 0, 1)
    yield
    progress(stage, 1, 1)
