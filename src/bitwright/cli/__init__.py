"""The command line, one module a command: arguments in, one call of a job, rendering out.

A command imports its job inside its function, so that `--help` stays quick.
"""

import os
import signal
import sys
import warnings
from typing import Annotated, NoReturn

import typer

from bitwright._version import __version__
from bitwright.cli import analyze, boost, calibrate, checkpoints, compare, export, inspect, quantize, tune
from bitwright.cli.help_sections import GroupedCommand
from bitwright.cli.streams import forgiving
from bitwright.cli.terminal import complain
from bitwright.support.errors import BitwrightError, BitwrightWarning, BudgetError

EXIT_OVER_BUDGET = 1
EXIT_BAD_INPUT_OR_OUTPUT = 2
EXIT_INTERRUPTED = 130

_MODEL_COMMANDS = (
    quantize.quantize,
    analyze.analyze,
    calibrate.calibrate,
    compare.compare,
    inspect.inspect,
    export.export,
    tune.tune,
)

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for _command in _MODEL_COMMANDS:
    app.command(cls=GroupedCommand)(_command)
checkpoints.register(app)
boost.register(app)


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


def main() -> None:
    """Exit with 0 on success, 1 if the budget cannot be kept, and 2 on bad input or a failed write."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # the runtime would leave a session file behind
    _unwind_on_signals()
    warnings.simplefilter("always", BitwrightWarning)
    warnings.showwarning = lambda message, *_, **__: complain("warning", message)
    with forgiving("stdout") as stdout, forgiving("stderr"):
        code = _run_command()
        sys.stdout.flush()
        if stdout.error and not isinstance(stdout.error, BrokenPipeError):  # a reader may stop when it likes
            complain("error", f"Cannot write to stdout: {stdout.error.strerror}. Send it somewhere else.")
            code = code or EXIT_BAD_INPUT_OR_OUTPUT
    sys.exit(code)


def _unwind_on_signals() -> None:
    """Treat a request to end, and a hang-up, like Ctrl-C, so that temporary files are removed."""
    signal.signal(signal.SIGTERM, _interrupt)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # unless under nohup
        signal.signal(signal.SIGHUP, _interrupt)


def _interrupt(number: int, _: object) -> NoReturn:
    if number != signal.SIGTERM:  # both the terminal and its shell send a hang-up
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _run_command() -> int | str | None:
    """Return the exit code."""
    try:
        app(prog_name="bitwright")
    except SystemExit as end:
        return end.code
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except BudgetError as error:
        complain("error", error)
        return EXIT_OVER_BUDGET
    except BitwrightError as error:
        complain("error", error)
        return EXIT_BAD_INPUT_OR_OUTPUT
    except MemoryError:
        complain("error", "There is not enough memory for this job. Free some, or give smaller samples.")
        return EXIT_BAD_INPUT_OR_OUTPUT
    return 0
