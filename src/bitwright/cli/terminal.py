"""Progress bars and messages on stderr, and results on stdout."""

import json
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from rich.console import Console

from bitwright.cli.job_progress import JobProgress, Shares
from bitwright.report.escape import printable
from bitwright.support.events import Progress

_REDRAWS_PER_SECOND = 4


def console(stderr: bool = False) -> Console:
    """Make a console on stdout or on stderr that never reads users' text as markup."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def complain(kind: str, message: object) -> None:
    """Print a message on stderr after its kind, such as `error` or `warning`."""
    console(stderr=True).print(f"{kind}: {printable(str(message), keep_lines=True)}")


def show(data: object, text: str, as_json: bool) -> None:
    """Print a job's result on stdout, with escapes for what its encoding lacks.

    Args:
        data: The result as JSON values.
        text: The result for people. It comes from the report package, which has made it printable.
        as_json: Whether to print the data, and not the text.
    """
    shown = json.dumps(data, indent=1) if as_json else text
    encoding = sys.stdout.encoding
    print(shown.encode(encoding, "backslashreplace").decode(encoding))


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain("note", record.getMessage())


def show_fallbacks(wanted: bool) -> None:
    """From now on, print each fallback that a job logs, if that is wanted."""
    if wanted:
        logger = logging.getLogger("bitwright")
        logger.addHandler(_NoteHandler())
        logger.setLevel(logging.INFO)


@contextmanager
def running(shares: Shares | None = None) -> Iterator[Progress]:
    """Like `progress_bars`, and keep stdout for the job's result, whatever a user's metric prints."""
    with redirect_stdout(sys.stderr), progress_bars(shares) as progress:
        yield progress


@contextmanager
def progress_bars(shares: Shares | None = None) -> Iterator[Progress]:
    """Show a job's progress on stderr: as live bars on a terminal, and otherwise as a line for each stage.

    Args:
        shares: The job's stages. With them, the progress of the whole job is shown too.

    Yields:
        The function to give the job as its `progress`.
    """
    screen = console(stderr=True)
    if screen.is_terminal:
        with _live_bars(screen, shares) as progress:
            yield progress
    else:
        yield _log_lines(screen, shares)


def _log_lines(screen: Console, shares: Shares | None) -> Progress:
    job = JobProgress(shares or {})
    starts: dict[str, float] = {}

    def log(stage: str, done: int, total: int) -> None:
        starts.setdefault(stage, time.monotonic())
        job.advance(stage, done, total)
        if done < total:
            return
        seconds = time.monotonic() - starts.pop(stage)
        line = f"{printable(stage)}: {done}/{total} in {seconds:.0f} s"
        if shares:
            line += f" ({job})"
        screen.print(line)

    return log


@contextmanager
def _live_bars(screen: Console, shares: Shares | None) -> Iterator[Progress]:
    from rich import progress as bars

    job = JobProgress(shares or {})
    label = bars.TextColumn("{task.description}", markup=False)
    columns = (label, bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeElapsedColumn())
    live = bars.Progress(
        *columns, console=screen, refresh_per_second=_REDRAWS_PER_SECOND, redirect_stdout=False
    )
    with live:
        job_bar = live.add_task(str(job), total=100, visible=bool(shares))
        stage_bars: dict[str, bars.TaskID] = {}

        def update(stage: str, done: int, total: int) -> None:
            if stage not in stage_bars:
                stage_bars[stage] = live.add_task(printable(stage))
            live.update(stage_bars[stage], completed=done, total=total)
            job.advance(stage, done, total)
            live.update(job_bar, description=str(job), completed=round(100 * job.done))

        yield update
