"""Tells a category such as NA (North America) from a mark that stands for a missing value."""

from collections.abc import Collection, Mapping

from bitwright.tables.numbers import is_missing, is_number
from bitwright.tables.table import Table

_NEVER_CATEGORIES = frozenset(
    {"", "N/A", "n/a", "n.a.", "#N/A", "<NA>", "NaN", "nan", "-nan", "null", "NULL", "\\N"}
)
"""Spelled exactly so: Nan is a province, and Null a surname."""
# The first rows of a table, which show how it writes a missing number. Set by hand.
_SAMPLE_ROWS = 1000


def marks_among_numbers(table: Table) -> set[str]:
    """Return the texts that the table writes for a missing value in its columns of numbers."""
    numeric_columns = set(range(len(table.names))) - set(table.text_columns())
    marks: set[str] = set()
    for chunk in table.chunks(range(_SAMPLE_ROWS)):
        for column in numeric_columns:
            cells = set(chunk.text(column))
            if not all(map(is_missing, cells)):
                marks.update(filter(is_missing, cells))
    return marks


def ambiguous_marks(texts: Collection[str]) -> list[str]:
    """Return those of a column's different texts that may be a category, or may stand for a missing value."""
    values = [text for text in texts if not is_missing(text)]
    if all(map(is_number, values)):
        return []
    return sorted(text for text in texts if is_missing(text) and text not in _NEVER_CATEGORIES)


def marks_that_are_categories(counts: Mapping[str, int], table_marks: Collection[str]) -> list[str]:
    """Decide which of a column's ambiguous marks are categories.

    Each is one, unless the table writes its missing numbers that way and this column has no other gap.

    Args:
        counts: The rows with each text of the column, the empty one included.
        table_marks: What `marks_among_numbers` found.
    """
    has_other_gaps = any(text in counts for text in _NEVER_CATEGORIES)
    return [mark for mark in ambiguous_marks(counts) if has_other_gaps or mark not in table_marks]
