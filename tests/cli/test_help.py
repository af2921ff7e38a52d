"""A command's help leads with the flags that most people need."""

import re

import pytest
from typer.testing import CliRunner

from bitwright.cli import app


def sections(command):
    """Each heading's flags, by their long names."""
    text = CliRunner().invoke(app, [command, "--help"]).output
    _, *parts = re.split(r"^(\w[\w ]+):\n", text, flags=re.MULTILINE)
    return {
        heading: re.findall(r"^  (?:-\w, )?(--[\w-]+)", rows, re.MULTILINE)
        for heading, rows in zip(parts[::2], parts[1::2], strict=True)
    }


def test_the_five_main_flags_come_first():
    assert list(sections("quantize").items())[:2] == [
        ("Arguments", []),
        ("Main options", ["--data", "--out", "--max-drop", "--metric", "--prefer"]),
    ]


@pytest.mark.parametrize("command", ["quantize", "analyze", "calibrate", "compare", "export"])
def test_commands_share_short_sections(command):
    shown = sections(command)
    assert shown["General options"] == ["--json", "--verbose", "--help"]
    assert max(map(len, shown.values())) <= 8
    for heading, flags in sections("quantize").items():
        elsewhere = [other for other in shown if other != heading and set(shown[other]) & set(flags)]
        assert elsewhere == []
