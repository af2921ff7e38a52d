"""Measures what loading a model costs, in a process that does nothing else."""

import json
import logging
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from bitwright.backends.arrays import save_tensors
from bitwright.backends.base import Footprint, OutputShapes
from bitwright.records import Tensors
from bitwright.support.scratch import Scratch

_SCRIPT = Path(__file__).with_name("footprint_script.py")


def measure_footprint(
    package: str, graphs: Sequence[tuple[Path, Tensors]], scratch: Scratch, odd_inputs: Sequence[Tensors]
) -> tuple[Footprint, list[OutputShapes | None]]:
    """See `Backend.footprint`. `package` is the runtime's: `onnxruntime` or `openvino`."""
    order = {
        "package": package,
        "graphs": [str(path) for path, _ in graphs],
        "inputs": [save_tensors(inputs, scratch) for _, inputs in graphs],
        "odd_inputs": [save_tensors(inputs, scratch) for inputs in odd_inputs],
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
