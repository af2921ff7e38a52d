"""Progress bars and messages on stderr, and results on stdout."""

import json
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from rich.console import Console

from bitwright.cli.course import Course, Shares
from bitwright.report.escape import printable
from bitwright.support.events import Progress


def console(stderr: bool = False) -> Console:
    """A console that never reads users' text as markup."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def complain(kind: str, message: object) -> None:
    console(stderr=True).print(f"{kind}: {printable(str(message), keep_lines=True)}")


def show(data: object, text: str, as_json: bool) -> None:
    """`text` comes from the report package, which has made it printable."""
    shown = json.dumps(data, indent=1) if as_json else text
    print(shown.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))


@contextmanager
def running(shares: Shares | None = None) -> Iterator[Progress]:
    """Shows a job's progress, and keeps stdout for its result, whatever a user's metric prints."""
    with redirect_stdout(sys.stderr), progress_bars(shares) as progress:
        yield progress


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain("note", record.getMessage())


def show_fallbacks(wanted: bool) -> None:
    if wanted:
        logging.getLogger("bitwright").addHandler(_Notes())
        logging.getLogger("bitwright").setLevel(logging.INFO)


@contextmanager
def progress_bars(shares: Shares | None = None) -> Iterator[Progress]:
    """Live bars on a terminal; in a log, one line for each finished stage. `shares` adds the whole job."""
    from rich import progress as bars

    screen, course = console(stderr=True), Course(shares or {})
    if not screen.is_terminal:
        started: dict[str, float] = {}

        def log(stage: str, done: int, total: int) -> None:
            start = started.setdefault(stage, time.monotonic())
            course.advance(stage, done, total)
            if done >= total:
                whole = f" ({course})" if shares else ""
                screen.print(f"{printable(stage)}: {done}/{total} in {time.monotonic() - start:.0f} s{whole}")
                del started[stage]

        yield log
        return
    label = bars.TextColumn("{task.description}", markup=False)
    columns = (label, bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeElapsedColumn())
    with bars.Progress(*columns, console=screen, refresh_per_second=4, redirect_stdout=False) as live:
        tasks: dict[str, bars.TaskID] = {}
        job = live.add_task(str(course), total=100, visible=bool(shares))

        def show(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                tasks[stage] = live.add_task(printable(stage))
            live.update(tasks[stage], completed=done, total=total)
            course.advance(stage, done, total)
            live.update(job, description=str(course), completed=round(100 * course.done))

        yield show
