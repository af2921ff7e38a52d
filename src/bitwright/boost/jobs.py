"""Training boosted trees from a table on disk, and predicting for one."""

import csv
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from bitwright.boost import table_rows as tables
from bitwright.boost.checkpoint import Checkpoint
from bitwright.boost.dataset import Dataset, place
from bitwright.boost.metrics import metric_name
from bitwright.boost.model import Model
from bitwright.boost.native import Array
from bitwright.boost.objectives import MAX_CLASSES
from bitwright.boost.settings import Settings
from bitwright.boost.text_format import from_text, read_text
from bitwright.boost.threads import count_threads
from bitwright.boost.training import Execution, Training, Watcher, train
from bitwright.boost.trees import Label, Schema
from bitwright.cluster import Cluster, world
from bitwright.errors import BitwrightWarning, InputError
from bitwright.files import atomic_write, check_apart, check_writable
from bitwright.tables.formats import open_table
from bitwright.tables.table import Table


@dataclass(frozen=True)
class TrainingJob:
    """Columns are given by name, or by position from 0."""

    data: Path
    label: str
    output: Path
    settings: Mapping[str, Any] = field(
        default_factory=dict
    )  # of `Settings`; the label may settle `objective`
    weight: str | None = None
    group: str | None = None
    categorical: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    header: bool | None = None
    validation: Path | None = None
    validation_share: float = 0.1
    onnx: Path | None = None
    threads: int | None = None
    checkpoint_seconds: float = 30.0
    encoding: str | None = None

    @property
    def checkpoint(self) -> Path:
        return self.output.with_name(self.output.name + ".checkpoint")


@dataclass(frozen=True)
class TrainingSummary:
    training: Training
    rounds: int
    training_rows: int
    validation_rows: int
    ranks: int


def _check(job: TrainingJob, cluster: Cluster) -> None:
    if not 0 <= job.validation_share < 1:
        raise InputError(f"The validation fraction is {job.validation_share}. Give from 0 to below 1.")
    if not job.checkpoint_seconds >= 0:
        raise InputError(f"The time between checkpoints is {job.checkpoint_seconds}. Give 0 seconds or more.")
    if job.output.suffix.lower() == ".onnx":
        raise InputError(f"The model {job.output} would be LightGBM text. Name it .txt, and add --onnx FILE.")
    if cluster.is_root:
        inputs = [path for path in (job.data, job.validation) if path]
        outputs = [path for path in (job.output, job.checkpoint, job.onnx) if path]
        for output in outputs:
            check_writable(output)
        check_apart(outputs, inputs)


def _open(path: Path, header: bool | None, expect: Sequence[str], encoding: str | None) -> Table:
    table = open_table(path, header, expect, encoding)
    for note in table.notes if world().is_root else ():
        warnings.warn(note, BitwrightWarning, stacklevel=2)
    return table


def _roles(table: Table, job: TrainingJob) -> tables.Roles:
    label = table.column(job.label)
    weight, group = (None if key is None else table.column(key) for key in (job.weight, job.group))
    if label in (weight, group):
        raise InputError(f"The label {job.label!r} cannot also be the weight or the query. Name another.")
    taken = {label, weight, group, *map(table.column, job.ignore)}
    features = tuple(column for column in range(len(table.names)) if column not in taken)
    if not features:
        raise InputError(f"{table.path} has no columns left to learn from. Check its separator and --ignore.")
    names = [table.names[column] for column in features]
    if len(set(names)) < len(names):
        for name in names:
            table.find(name)  # refuses a name that stands twice
    return tables.Roles(features, label, weight, group)


def _objective(
    table: Table, job: TrainingJob, roles: tables.Roles, numeric: bool, rows: range, cluster: Cluster
) -> tuple[str, tuple[Label, ...]]:
    """The objective and its classes. Text, or two values, means classes; other numbers mean regression."""
    given = job.settings.get("objective") or ("lambdarank" if job.group else None)
    objective, name = given and Settings(given).objective, table.names[roles.label]
    if (objective == "lambdarank") != (roles.group is not None):
        raise InputError("lambdarank and --group go together. Give both, or neither.")
    if objective not in (None, "binary", "multiclass"):
        return str(objective), ()
    classes = tables.find_classes(table, roles.label, numeric, rows, cluster)
    if objective is None and numeric and len(classes) != 2:
        return "regression", ()
    if not 2 <= len(classes) <= (2 if objective == "binary" else MAX_CLASSES):
        count = f"over {MAX_CLASSES:,}" if len(classes) > MAX_CLASSES else len(classes)
        shown = ", ".join(repr(each)[:30] for each in classes[:5])
        raise InputError(
            f"The label {name!r} has {count} different value(s) ({shown}), which does not suit "
            f"{objective or 'a classifier'}. Check --label and --objective."
        )
    return objective or ("binary" if len(classes) == 2 else "multiclass"), classes


def _feature_columns(table: Table, schema: Schema) -> tuple[int, ...]:
    """Where a model's features are in a table: by name if both have names, and otherwise by position."""
    width = len(table.names)
    if table.has_header and schema.named:
        if lacking := [name for name in schema.names if table.find(name) is None]:
            raise InputError(f"{table.path} has no column {lacking[0]!r}, which the model needs. Add it.")
        return tuple(map(table.column, schema.names))
    if width == schema.table_width:
        return schema.columns
    if width == len(schema.names):
        return tuple(range(width))
    layout = f", or all {schema.table_width} of the training table" if schema.table_width else ""
    raise InputError(
        f"{table.path} has {width} columns, which cannot be matched to the model's by name. "
        f"Give its {len(schema.names)} features in order{layout}."
    )


def _read(job: TrainingJob, cluster: Cluster) -> tuple[list[Dataset], Schema, Settings]:
    settings = Settings(**{name: value for name, value in job.settings.items() if name != "objective"})
    named = [key for key in (job.label, job.weight, job.group) if key is not None]
    table = _open(job.data, job.header, named, job.encoding)
    roles, text = _roles(table, job), table.text_columns()
    shard = tables.own_shard(table, roles.group, cluster)
    objective, classes = _objective(table, job, roles, roles.label not in text, shard.rows, cluster)
    settings = replace(settings, objective=objective)
    metric_name(settings)
    categorical = {*text, *map(table.column, job.categorical)}
    levels = tables.find_levels(table, roles, categorical, shard.rows, cluster)
    names, width = tuple(table.names[column] for column in roles.features), len(table.names)
    schema = Schema(names, tuple(dict(levels)), levels, classes, table.has_header, roles.features, width)

    held = tables.held_out(shard, 0.0 if job.validation else job.validation_share, settings.random_state)
    held_rows, all_rows = (place(count, cluster)[1] for count in (int(held.sum()), len(held)))
    parts = [~held, held] if 0 < held_rows < all_rows else [np.ones_like(held)]
    datasets = tables.read_datasets(table, roles, shard, schema, objective, parts)
    if job.validation:
        other = (
            table if job.validation == job.data else _open(job.validation, job.header, named, job.encoding)
        )
        by_name = table.has_header and other.has_header
        label, weight, group = (
            column if column is None else other.column(table.names[column] if by_name else column)
            for column in (roles.label, roles.weight, roles.group)
        )
        roles = tables.Roles(_feature_columns(other, schema), label or 0, weight, group)
        shard = tables.own_shard(other, group, cluster)
        parts = [np.ones(len(shard.rows), np.bool_)]
        datasets += tables.read_datasets(other, roles, shard, schema, objective, parts)
    return datasets, schema, settings


def train_table(job: TrainingJob, watcher: Watcher | None = None) -> TrainingSummary:
    """Train and save. Under an MPI launcher every rank calls this, and reads only its own rows."""
    cluster = world()
    with cluster.guard():
        _check(job, cluster)
        (data, *validation), schema, settings = _read(job, cluster)
        checkpoint = Checkpoint(job.checkpoint, job.checkpoint_seconds)
        execution = Execution(job.threads, cluster, checkpoint, watcher)
        result = train(data, validation, schema, settings, execution)
        model = Model(result.ensemble)
        if cluster.is_root:
            model.save_model(job.output)
            if job.onnx:
                model.save_onnx(job.onnx)
            job.checkpoint.unlink(missing_ok=True)
        rows = [place(sum(len(each.labels) for each in part), cluster)[1] for part in ([data], validation)]
    return TrainingSummary(result, model.rounds, rows[0], rows[1], cluster.size)


def _text_cell(value: Label) -> Label:
    """A spreadsheet would run text that starts like a formula."""
    risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if risky else value


def _predictions(model: Model, features: Array, raw: bool, threads: int) -> list[list[Any]]:
    """One row for each of the [rows, features]."""
    values = model.predict(features, raw, n_jobs=threads).reshape(len(features), -1)
    if raw or not model.classes:
        return list(values.tolist())
    chances = np.hstack([1 - values, values]) if model.objective == "binary" else values
    classes = [_text_cell(each) for each in model.classes]
    return [[classes[best], *row] for best, row in zip(chances.argmax(axis=1), chances.tolist(), strict=True)]


def predict_table(
    model_path: Path, data: Path, raw: bool, header: bool | None, threads: int | None, encoding: str | None
) -> Iterator[list[list[Any]]]:
    """A row of column names, and then one row of predictions for each row of the table, in blocks."""
    ensemble = from_text(read_text(model_path), str(model_path))
    model, schema = Model(ensemble), ensemble.schema
    table = _open(data, header, schema.names if schema.named else (), encoding)
    reader = tables.FeatureReader(_feature_columns(table, schema), schema.levels)
    count = count_threads(threads)
    if raw:
        yield [[f"score_{each}" for each in model.classes] if ensemble.outputs > 1 else ["score"]]
    else:
        yield [["prediction", *(f"probability_{each}" for each in model.classes)]]
    for chunk in table.chunks():
        yield _predictions(model, reader.read(chunk), raw, count)


def as_csv(rows: list[list[Any]], separator: str = ",") -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(rows)
    return text.getvalue()


def save_predictions(blocks: Iterator[list[list[Any]]], path: Path, inputs: list[Path]) -> int:
    """Write CSV, or TSV if the name says so. Returns the number of rows."""
    if path.suffix.lower() in (".parquet", ".pq", ".jsonl", ".xlsx"):
        raise InputError(f"Predictions are written as CSV or TSV, and {path} is neither. Rename the output.")
    check_writable(path, inputs)
    count = -1
    with atomic_write(path) as file:
        for rows in blocks:
            file.write(as_csv(rows, "\t" if path.suffix.lower() == ".tsv" else ",").encode(errors="replace"))
            count += len(rows)
    return count
