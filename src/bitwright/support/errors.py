"""The errors that bitwright raises on purpose."""

from typing import Any


class BitwrightError(Exception):
    """Base of every error that bitwright raises on purpose. The message is written for the user."""

    __module__ = "bitwright"


class InputError(BitwrightError, ValueError):
    """A model, file, value or option cannot be used. The command exits with 2."""

    __module__ = "bitwright"


class OutputError(BitwrightError, OSError):
    """A result cannot be written. What was there before is untouched. The command exits with 2."""

    __module__ = "bitwright"


class BudgetError(BitwrightError):
    """No quantized plan keeps the budget. The command exits with 1."""

    __module__ = "bitwright"

    def __init__(
        self, message: str, closest: float | None = None, report: dict[str, Any] | None = None
    ) -> None:
        super().__init__(message)
        self.closest = closest
        """The best figure reached: a drop in percent, or bytes if the size limit was missed."""
        self.report = report
        """What was asked and what was measured, as `--json` prints it."""


class BitwrightWarning(UserWarning):
    """Something that the user should know, which did not stop the job."""

    __module__ = "bitwright"
