"""A fallback is logged. One that changes the result is also listed in the job's report."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listed: ContextVar[set[str]] = ContextVar("fallbacks")


def fall_back(module: str, message: str) -> None:
    """Log a fallback that changes the result. For one that does not, call the module's logger."""
    listed = _listed.get(set())
    if message not in listed:
        logging.getLogger(module).info("%s", message)
        listed.add(message)


@contextmanager
def listing_fallbacks() -> Iterator[set[str]]:
    """Collect those of this job alone, whatever other threads run."""
    token = _listed.set(set())
    try:
        yield _listed.get()
    finally:
        _listed.reset(token)
