"""The two layouts of text for a terminal: labelled lines, and a table."""

from collections.abc import Iterable, Sequence

from bitwright.report.escape import printable

Line = tuple[str, str | None]
"""A label, which may be empty, and its text. A line without a text is left out."""

_LABEL_WIDTH = 9


def labelled(lines: Iterable[Line]) -> str:
    """Lay out lines with their labels in a column, and with control characters spelt out."""
    return "\n".join(f"{label:<{_LABEL_WIDTH}}{printable(text)}" for label, text in lines if text)


def listed(label: str, texts: Iterable[str]) -> list[Line]:
    """Make a line of each text, with the label on the first alone."""
    lines: list[Line] = []
    for text in texts:
        lines.append((label, text))
        label = ""
    return lines


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Lay out cells in columns that are aligned on the left, with control characters spelt out."""
    cells = [list(map(printable, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded = map(str.ljust, row, widths)
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)
