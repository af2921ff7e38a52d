"""Predicts for a table on disk, and writes the predictions as CSV."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bitwright.boost.arrays import Array
from bitwright.boost.distributed.threads import count_threads
from bitwright.boost.jobs.columns import feature_columns, open_and_warn
from bitwright.boost.jobs.reader import FeatureReader
from bitwright.boost.model import Model, ensemble_of, predict_encoded
from bitwright.boost.schema import Label
from bitwright.support.errors import InputError
from bitwright.support.files import atomic_write, check_writable

Rows = Sequence[Sequence[Label]]
"""Some rows of the output, each a list of cells."""

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


@dataclass(frozen=True)
class PredictionJob:
    """What to predict for.

    Attributes:
        model: A model in LightGBM's text format.
        data: A table with the model's features.
        raw: Whether to give the trees' sums, before any link function.
        keep: Columns to copy beside the predictions, by name or by position from 0.
        header: Whether the table's first row holds names. None detects it.
        threads: The number of threads. None uses all processors.
        encoding: That of the table's text. None detects it.
    """

    model: Path
    data: Path
    raw: bool = False
    keep: tuple[str, ...] = ()
    header: bool | None = None
    threads: int | None = None
    encoding: str | None = None


def predict_table(job: PredictionJob) -> Iterator[Rows]:
    """Predict for each row of a table. Nothing is read until the first block is asked for.

    Yields:
        A block with the row of column names, and then blocks with one row for each row of the table.

    Raises:
        InputError: If the model or the table cannot be read, or they do not match.
    """
    model = Model.load(job.model)
    schema = ensemble_of(model).schema
    raw = job.raw or model.objective == "custom"
    expected_names = schema.names if schema.named else job.keep
    table = open_and_warn(job.data, job.header, expected_names, job.encoding, keep_empty=True)
    kept = list(dict.fromkeys(map(table.column, job.keep)))
    threads = count_threads(job.threads)
    reader = FeatureReader(table, feature_columns(table, schema, kept), schema)

    kept_names = [table.names[column] for column in kept]
    output_names = _output_names(model, raw)
    for name in kept_names:
        if name in output_names:
            raise InputError(
                f"The predictions have their own column {name!r}, so --keep cannot add it. Rename it."
            )
    yield [[*map(_escape_formula, kept_names), *output_names]]

    for chunk in table.chunks():
        predictions = _predict_rows(model, reader.read(chunk), raw, threads)
        kept_columns = [chunk.text(column) for column in kept]
        rows = zip(predictions, *kept_columns, strict=True)
        yield [[*map(_escape_formula, kept_cells), *predicted] for predicted, *kept_cells in rows]
    reader.warn_of_unseen()


def as_csv(rows: Rows, separator: str = ",") -> str:
    """Return the rows as lines of CSV."""
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(rows)
    return text.getvalue()


def save_predictions(blocks: Iterable[Rows], path: Path, inputs: list[Path]) -> int:
    """Write predictions as CSV, or as TSV if the file's name says so.

    Args:
        blocks: From `predict_table`.
        path: The file to write.
        inputs: The job's files, which `path` must not be.

    Returns:
        The number of rows, not counting the header.

    Raises:
        InputError: If `path` names another format, or is one of the inputs.
        OutputError: If the file cannot be written.
    """
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".pq", ".jsonl", ".xlsx"):
        raise InputError(f"Predictions are written as CSV or TSV, and {path} is neither. Rename the output.")
    check_writable(path, inputs)
    separator = "\t" if suffix == ".tsv" else ","
    lines = 0
    with atomic_write(path) as file:
        for rows in blocks:
            file.write(as_csv(rows, separator).encode(errors="replace"))
            lines += len(rows)
    return lines - 1


def _escape_formula(value: Label) -> Label:
    """Put a quote before text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS) and not _NEGATIVE_NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def _output_names(model: Model, raw: bool) -> list[str]:
    if not raw:
        return ["prediction", *(f"probability_{label}" for label in model.classes)]
    outputs = ensemble_of(model).outputs
    if outputs == 1:
        return ["score"]
    return [f"score_{label}" for label in model.classes or range(outputs)]


def _predict_rows(model: Model, features: Array, raw: bool, threads: int) -> Rows:
    """Return the cells under `_output_names`, for each row of `features` (row, feature)."""
    values = predict_encoded(model, features, raw, None, threads).reshape(len(features), -1)
    if raw or not model.classes:
        return values.tolist()
    probabilities = np.hstack([1 - values, values]) if model.objective == "binary" else values
    classes = [_escape_formula(label) for label in model.classes]
    likeliest = probabilities.argmax(axis=1)
    return [[classes[code], *row] for code, row in zip(likeliest, probabilities.tolist(), strict=True)]
