"""The command line: arguments in, one API call, rendering out.

Command modules import the pipeline inside their functions, so that `--help` stays quick.
"""

import os
import signal
import sys
import warnings
from typing import Annotated, NoReturn

import typer

from bitwright._version import __version__
from bitwright.cli import boost, checkpoints, examine, quantize
from bitwright.cli.terminal import complain
from bitwright.errors import BitwrightError, BitwrightWarning, BudgetError

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for _commands in (quantize, examine, checkpoints, boost):
    _commands.register(app)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"bitwright {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Trade numeric precision for size and speed, and measure what the trade cost."""


def _interrupt(*_: object) -> NoReturn:
    raise KeyboardInterrupt


def main() -> None:
    """Exit with 0 on success, 1 if the budget cannot be kept, and 2 on bad input."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # the runtime would leave a session file behind
    signal.signal(signal.SIGTERM, _interrupt)  # unwind, so that temporary files are removed
    warnings.simplefilter("always", BitwrightWarning)
    warnings.showwarning = lambda message, *_, **__: complain("warning", message)
    try:
        app(prog_name="bitwright")
    except BitwrightError as error:
        complain("error", error)
        sys.exit(1 if isinstance(error, BudgetError) else 2)
    except MemoryError:
        complain("error", "There is not enough memory for this job. Free some, or give smaller samples.")
        sys.exit(2)
