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
from bitwright.cli import boost, checkpoints, examine, export, quantize
from bitwright.cli.streams import forgiving
from bitwright.cli.terminal import complain
from bitwright.support.errors import BitwrightError, BitwrightWarning, BudgetError

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for _commands in (quantize, examine, export, checkpoints, boost):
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


def _interrupt(number: int, _: object) -> NoReturn:
    if number != signal.SIGTERM:  # both the terminal and its shell send a hang-up
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _run() -> int | str | None:
    try:
        app(prog_name="bitwright")
    except SystemExit as end:
        return end.code
    except KeyboardInterrupt:
        return 130
    except BitwrightError as error:
        complain("error", error)
        return 1 if isinstance(error, BudgetError) else 2
    except MemoryError:
        complain("error", "There is not enough memory for this job. Free some, or give smaller samples.")
        return 2
    return 0


def main() -> None:
    """Exit with 0 on success, 1 if the budget cannot be kept, and 2 on bad input or a failed write."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # the runtime would leave a session file behind
    signal.signal(signal.SIGTERM, _interrupt)  # unwind, so that temporary files are removed
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # unless under nohup
        signal.signal(signal.SIGHUP, _interrupt)
    warnings.simplefilter("always", BitwrightWarning)
    warnings.showwarning = lambda message, *_, **__: complain("warning", message)
    with forgiving("stdout") as stdout, forgiving("stderr"):
        code = _run()
        sys.stdout.flush()
        if stdout.error and not isinstance(stdout.error, BrokenPipeError):  # a reader may stop when it likes
            complain("error", f"Cannot write to stdout: {stdout.error.strerror}. Send it somewhere else.")
            code = code or 2
    sys.exit(code)
