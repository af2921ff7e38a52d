"""Reads the examples out of the manual, and runs them as a user would.

Blocks marked `sh`, `python` or `js` are examples. A `console` block is only shown, as for an install.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]


class Example(NamedTuple):
    language: str
    code: str


def examples(page):
    blocks = re.findall(r"^```(sh|python|js)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    return [Example(*block) for block in blocks]


def run(command, folder, offline=True):
    """Run a command in a folder, with this environment's `bitwright` and `python`, and return its stdout."""
    environment = dict(os.environ)
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    if offline:
        environment["HF_HUB_OFFLINE"] = "1"
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
