"""What every benchmark shares: its command line, its kept results, timed commands and Markdown tables."""

import argparse
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypedDict, TypeVar

import psutil

BITWRIGHT = (sys.executable, "-m", "bitwright")
HOME = Path(__file__).resolve().parents[1] / "build" / "bench"
POLL_SECONDS = 0.1  # between two looks at a command's memory
LOG_TAIL = 3000  # the characters of a failed command's output that are shown

Figures = TypeVar("Figures")


class CommandError(RuntimeError):
    """A command that a benchmark started did not exit with 0."""


class Usage(TypedDict):
    """What a command took: its wall time, and the peak resident bytes of it and its children."""

    seconds: float
    peak: int
    private_peak: int
    """Without the pages of mapped files, which the system can take back at any time. It needs Linux."""


class Results:
    """A folder of finished measurements, so that a benchmark can be stopped and resumed.

    Args:
        root: Where the measurements lie. Each has a folder of its own, with its figures in result.json.
        again: Whether to repeat the measurements that earlier runs made.
    """

    def __init__(self, root: Path, again: bool = False) -> None:
        self.root = root
        self.again = again
        self._made: set[str] = set()

    def keep(self, name: str, measure: Callable[[Path], Figures], needs: Sequence[str] = ()) -> Figures:
        """Give a measurement's figures, and make it first unless it is kept. A failure is not kept.

        Args:
            name: The measurement's folder, relative to the root.
            measure: Takes that folder, emptied, and returns figures that JSON can hold.
            needs: The measurements that this one reads. It is repeated if one of them is newer.
        """
        record = self._record(name)
        if not self._is_current(name, needs):
            print(f"Measuring {record.parent}", file=sys.stderr, flush=True)
            if record.parent.exists():
                shutil.rmtree(record.parent)
            record.parent.mkdir(parents=True)
            figures = measure(record.parent)
            record.write_text(json.dumps(figures))
            self._made.add(name)
        return json.loads(record.read_text())

    def _record(self, name: str) -> Path:
        return self.root / name / "result.json"

    def _is_current(self, name: str, needs: Sequence[str]) -> bool:
        if name in self._made:
            return True
        if self.again or not self._record(name).exists():
            return False
        made_at = self._record(name).stat().st_mtime_ns
        return all(self._record(need).stat().st_mtime_ns <= made_at for need in needs)


class Options(argparse.Namespace):
    """A benchmark's parsed command line. `make_parser` says what each field is."""

    cases: list[str]
    data: Path
    work: Path
    results: Results


def make_parser(description: str | None, cases: Collection[str]) -> argparse.ArgumentParser:
    """Make the command line that all benchmarks have. A script may add flags of its own."""

    def known_case(name: str) -> str:
        if name not in cases:
            raise argparse.ArgumentTypeError(f"there is no case {name!r}. Choose from {', '.join(cases)}.")
        return name

    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "cases",
        nargs="*",
        type=known_case,
        default=list(cases),
        metavar="CASE",
        help=f"any of {', '.join(cases)} (default: all)",
    )
    for flag, default, holds in (
        ("--data", "data", "the public data, as `make bench-data` fetches it"),
        ("--work", "models", "float models and their samples, which are built once"),
        ("--results", "results", "quantized models, logs and figures"),
    ):
        parser.add_argument(
            flag,
            type=lambda text: Path(text).expanduser().resolve(),
            default=HOME / default,
            metavar="FOLDER",
            help=f"{holds} (default: build/bench/{default})",
        )
    parser.add_argument("--again", action="store_true", help="measure anew, even where a result is kept")
    return parser


def add_only(parser: argparse.ArgumentParser, quantizers: Collection[str]) -> None:
    """Add the flag that picks among a table's rows."""
    parser.add_argument(
        "--only",
        nargs="+",
        choices=quantizers,
        default=quantizers,
        metavar="QUANTIZER",
        help="run only these rows: %(choices)s",
    )


def parse(parser: argparse.ArgumentParser, benchmark: str) -> Options:
    """Read the command line, and open this benchmark's part of the results folder."""
    given = parser.parse_intermixed_args()
    options = Options(**vars(given))
    options.results = Results(given.results / benchmark, given.again)
    return options


def watch(command: Sequence[object], log: Path) -> Usage:
    """Run a command to its end, with its output going to `log`.

    Raises:
        CommandError: It did not exit with 0.
    """
    words = [str(word) for word in command]
    peak = 0
    private_peak = 0
    start = time.perf_counter()
    with log.open("w") as file:
        process = psutil.Popen(words, stdout=file, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.Error):  # a process may end while it is looked at
                family = [process, *process.children(recursive=True)]
                memories = [member.memory_info() for member in family]
                resident = sum(memory.rss for memory in memories)
                mapped = sum(getattr(memory, "shared", 0) for memory in memories)
                peak = max(peak, resident)
                private_peak = max(private_peak, resident - mapped)
            time.sleep(POLL_SECONDS)
    seconds = time.perf_counter() - start
    if process.returncode != 0:
        tail = log.read_text("utf-8", "replace")[-LOG_TAIL:]
        raise CommandError(f"`{' '.join(words)}` exited with {process.returncode}. {log} ends:\n{tail}")
    return {"seconds": seconds, "peak": peak, "private_peak": private_peak}


def quantize(model: object, samples: Path, out: Path, *flags: object) -> Usage:
    """Run `bitwright quantize` as a user would. Its output goes to log.txt, beside `out`."""
    command = [*BITWRIGHT, "quantize", model, "--data", samples, "-o", out, *flags]
    return watch(command, out.with_name("log.txt"))


def run_peer(name: str, model: Path, out: Path, samples: Path | None = None) -> Usage:
    """Run one of the quantizers in peers.py, in a process of its own."""
    command = [sys.executable, Path(__file__).with_name("peers.py"), name, model, out]
    if samples is not None:
        command += ["--samples", samples]
    return watch(command, out.with_name("log.txt"))


def usage_cells(usage: Usage) -> list[str]:
    """Give the cells of the columns `seconds` and `GiB`."""
    return [f"{usage['seconds']:.0f}", f"{usage['peak'] / 2**30:.1f}"]


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a Markdown table. A short row is filled with empty cells."""
    for row in (header, ["---"] * len(header), *rows):
        cells = [str(cell) for cell in row]
        cells += [""] * (len(header) - len(cells))
        print("|", " | ".join(cells), "|")
    print(flush=True)
