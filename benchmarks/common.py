"""Runs a command under a watch on its time and memory, and prints tables."""

import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

BITWRIGHT = (sys.executable, "-m", "bitwright")


def watch(command: Sequence[object], log: Path) -> dict[str, float]:
    """The exit code, the seconds, and the peak resident bytes of the process with its children."""
    start, peak = time.perf_counter(), 0
    with log.open("w") as file:
        process = psutil.Popen(list(map(str, command)), stdout=file, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(
                    peak, sum(p.memory_info().rss for p in (process, *process.children(recursive=True)))
                )
            time.sleep(0.1)
    return {"exit": process.returncode, "seconds": time.perf_counter() - start, "peak": peak}


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)
