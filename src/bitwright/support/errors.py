"""The errors that bitwright raises on purpose, and its warning."""

from typing import Any


class BitwrightError(Exception):
    """The base of every error that bitwright raises on purpose.

    Its message is written for the user: it names the cause and the way out.
    """

    __module__ = "bitwright"


class InputError(BitwrightError, ValueError):
    """A model, file, value or option cannot be used.

    It is also a `ValueError`. The command line exits with 2.
    """

    __module__ = "bitwright"


class OutputError(BitwrightError, OSError):
    """A result cannot be written. What was there before is untouched.

    It is also an `OSError`. The command line exits with 2.
    """

    __module__ = "bitwright"


class BudgetError(BitwrightError):
    """No quantized plan keeps the accuracy budget, or the limit on size or memory.

    The command line exits with 1.

    Attributes:
        closest: The best figure that a plan reached: a drop in percent, or bytes if a limit on bytes was
            missed. None if there is no such figure.
        report: What was asked and what was measured, as `--json` prints it, or None.
    """

    __module__ = "bitwright"

    def __init__(
        self, message: str, closest: float | None = None, report: dict[str, Any] | None = None
    ) -> None:
        super().__init__(message)
        self.closest = closest
        self.report = report


class BitwrightWarning(UserWarning):
    """Something that the user should know, which did not stop the job.

    It is issued through Python's `warnings`, once in a job, and the job's report repeats it.
    """

    __module__ = "bitwright"
