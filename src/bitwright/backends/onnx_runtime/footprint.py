"""Measures what loading a model costs, in a process that does nothing else."""

import json
import logging
import subprocess
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path

from bitwright.backends.base import Footprint, OutputShapes
from bitwright.records import Tensors
from bitwright.support.npz import add_array
from bitwright.support.scratch import Scratch

_SCRIPT = Path(__file__).with_name("footprint_script.py")


def measure_footprint(
    graphs: Sequence[tuple[Path, Tensors]], scratch: Scratch, odd_inputs: Sequence[Tensors]
) -> tuple[Footprint, list[OutputShapes | None]]:
    """See `Backend.footprint`."""
    order = {
        "graphs": [str(path) for path, _ in graphs],
        "inputs": [_save(inputs, scratch) for _, inputs in graphs],
        "odd_inputs": [_save(inputs, scratch) for inputs in odd_inputs],
    }
    command = [sys.executable, "-P", str(_SCRIPT), json.dumps(order)]
    try:
        printed = subprocess.run(command, capture_output=True, check=False).stdout.splitlines()
        answers = [json.loads(line) for line in printed if line.startswith((b"[", b"null"))]
        figures, *shapes = answers
    except (OSError, ValueError) as error:
        logging.getLogger(__name__).info("Loading %s was not measured: %s", graphs[0][0].name, error)
        return Footprint(), []
    unanswered = len(odd_inputs) - len(shapes)  # the process died on one
    return Footprint(*figures), shapes + [None] * unanswered


def _save(inputs: Tensors, scratch: Scratch) -> str:
    path = scratch.new_path(".npz")
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in inputs.items():
            add_array(archive, name, array.astype(str) if array.dtype == object else array)
    return str(path)
