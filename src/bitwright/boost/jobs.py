"""Training boosted trees from a table on disk, and predicting for one."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from bitwright.boost import table_rows as tables
from bitwright.boost.categories import literal_features, warn
from bitwright.boost.checkpoint import Checkpoint, OlderRun
from bitwright.boost.dataset import place
from bitwright.boost.metrics import metric_names
from bitwright.boost.model import Model, ensemble_of
from bitwright.boost.native import Array
from bitwright.boost.objectives import MAX_CLASSES
from bitwright.boost.settings import Settings
from bitwright.boost.threads import count_threads
from bitwright.boost.training import Execution, Problem, Training, Watcher, train
from bitwright.boost.trees import Label, Schema
from bitwright.support.cluster import Cluster, training_world, world
from bitwright.support.errors import InputError
from bitwright.support.files import atomic_write, check_apart, check_writable
from bitwright.tables.formats import open_table
from bitwright.tables.table import Table
from bitwright.tables.units import shared_unit

_PLAIN_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")
_MOST_CODES = 100  # by hand: a label with more values like 007 is taken for a quantity
_FEW_MEASURES = 20  # by hand: as few as "36 months" and "60 months" are learnt as well as categories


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


def _open(
    path: Path, header: bool | None, expect: Sequence[str], encoding: str | None, keep_empty: bool = False
) -> Table:
    table = open_table(path, header, expect, encoding, keep_empty)
    for note in table.notes:
        warn(note, world())
    return table


def _roles(table: Table, job: TrainingJob, keep_index: bool) -> tables.Roles:
    label = table.column(job.label)
    weight, group = (None if key is None else table.column(key) for key in (job.weight, job.group))
    if label in (weight, group):
        raise InputError(f"The label {job.label!r} cannot also be the weight or the query. Name another.")
    taken = {label, weight, group, *map(table.column, job.ignore)}
    if (
        index := set(range(0 if keep_index else table.index_columns))
        - taken
        - set(map(table.column, job.categorical))
    ):
        warn(
            f"Left out the first {table.index_columns} column(s) of {table.path}: with no name, they "
            "look like the index of a pandas frame. To learn from one, give it a name.",
            world(),
        )
        taken |= index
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
    if objective is None and not numeric and tables.find_dates(table, [roles.label], rows, cluster):
        raise InputError(
            f"The label {name!r} holds dates or times. Write them as numbers, or add --objective multiclass."
        )
    classes = tables.find_classes(table, roles.label, numeric, rows, cluster)
    codes = 2 < len(classes) <= _MOST_CODES and isinstance(classes[0], str)
    if objective is None and numeric and len(classes) != 2 and not codes:
        return "regression", ()
    if not 2 <= len(classes) <= (2 if objective == "binary" else MAX_CLASSES):
        count = f"over {MAX_CLASSES:,}" if len(classes) > MAX_CLASSES else len(classes)
        shown = ", ".join(repr(each)[:30] for each in classes[:5])
        raise InputError(
            f"The label {name!r} has {count} different value(s) ({shown}), which does not suit "
            f"{objective or 'a classifier'}. Check --label and --objective."
        )
    return objective or ("binary" if len(classes) == 2 else "multiclass"), classes


def _feature_columns(table: Table, schema: Schema, kept: Sequence[int] = ()) -> tuple[int, ...]:
    """Where a model's features are in a table: by name if both have names, and otherwise by position."""
    width = len(table.names)
    if table.has_header and schema.named:
        if lacking := [name for name in schema.names if table.find(name) is None]:
            raise InputError(f"{table.path} has no column {lacking[0]!r}, which the model needs. Add it.")
        return tuple(map(table.column, schema.names))
    for spare in ({*kept, *range(table.index_columns)}, set(range(table.index_columns))):
        if spare and width - len(spare) == len(schema.names) and width != schema.table_width:
            return tuple(column for column in range(width) if column not in spare)
    if width == schema.table_width:
        return schema.columns
    if width == len(schema.names):
        return tuple(range(width))
    layout = f", or all {schema.table_width} of the training table" if schema.table_width else ""
    raise InputError(
        f"{table.path} has {width} columns, which cannot be matched to the model's by name. "
        f"Give its {len(schema.names)} features in order{layout}."
    )


def _check_not_measures(name: str, levels: Sequence[Label]) -> None:
    """Refuse a quantity that would be learnt as categories, because its cells name its unit."""
    unit = shared_unit([str(level) for level in levels]) if len(levels) > _FEW_MEASURES else None
    if unit:
        raise InputError(
            f"The column {name!r} holds numbers with the unit {unit!r}. Remove the unit from its cells, "
            "or name the column with --categorical if they are categories."
        )


def _schema(
    table: Table, roles: tables.Roles, chosen: set[int], text: set[int], rows: range, cluster: Cluster
) -> Schema:
    """The `chosen` columns are categories. So are those of `text`, unless they hold dates."""
    orders = tables.find_dates(
        table, [at for at in roles.features if at in text and at not in chosen], rows, cluster
    )
    places, categorical = list(enumerate(roles.features)), (text | chosen) - set(orders)
    levels = tables.find_levels(
        table, {at: column for at, column in places if column in categorical}, rows, cluster
    )
    for at, own in levels:
        if roles.features[at] not in chosen:
            _check_not_measures(table.names[roles.features[at]], own)
    return Schema(
        names=tuple(table.names[column] for column in roles.features),
        categorical=tuple(dict(levels)),
        levels=levels,
        named=table.has_header,
        columns=roles.features,
        table_width=len(table.names),
        literal=literal_features(levels),
        dates=tuple((at, orders[column]) for at, column in places if column in orders),
    )


def _reads_alike(
    older: OlderRun, table: Table, roles: tables.Roles, not_numbers: set[int], classes: tuple[Label, ...]
) -> bool:
    """Whether this job gives the table's columns the roles that they had in an earlier release's run."""
    schema = older.schema
    if older.version == 1 or schema.columns != roles.features:
        return schema.columns == roles.features
    names = tuple(table.names[column] for column in roles.features)
    were_not_numbers = {schema.columns[at] for at in (*schema.categorical, *dict(schema.dates))}
    same_kinds = were_not_numbers == not_numbers.intersection(roles.features)
    return same_kinds and names == schema.names and classes == schema.classes


def _read(job: TrainingJob, checkpoint: Checkpoint, cluster: Cluster) -> Problem:
    settings = Settings(**{name: value for name, value in job.settings.items() if name != "objective"})
    named = [key for key in (job.label, job.weight, job.group) if key is not None]
    table = _open(job.data, job.header, named, job.encoding)
    older = checkpoint.older_run(cluster)
    roles = _roles(table, job, keep_index=older is not None and older.version == 1)
    text = set(table.text_columns())
    shard = tables.own_shard(table, roles.group, cluster)
    objective, classes = _objective(table, job, roles, roles.label not in text, shard.rows, cluster)
    settings = replace(settings, objective=objective)
    metric_names(settings)
    chosen = set(map(table.column, job.categorical))
    if older and _reads_alike(older, table, roles, text | chosen, classes):
        schema = older.schema
        classes = schema.classes
    else:
        schema = replace(_schema(table, roles, chosen, text, shard.rows, cluster), classes=classes)
    settings.directions(schema)

    held = tables.held_out(shard, 0.0 if job.validation else job.validation_share, settings.random_state)
    held_rows, all_rows = (place(count, cluster)[1] for count in (int(held.sum()), len(held)))
    parts = [~held, held] if 0 < held_rows < all_rows else [np.ones_like(held)]
    reader = tables.FeatureReader(table, roles.features, schema, trained_on=True)
    datasets = tables.read_datasets(table, reader, roles, shard, classes, objective, parts)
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
        reader = tables.FeatureReader(other, roles.features, schema)
        datasets += tables.read_datasets(other, reader, roles, shard, classes, objective, parts)
        reader.warn_of_unseen(cluster)
    return Problem(datasets[0], datasets[1:], schema, settings)


def train_table(job: TrainingJob, watcher: Watcher | None = None) -> TrainingSummary:
    """Train and save. Under an MPI launcher every rank calls this, and reads only its own rows."""
    cluster = training_world()
    with cluster.guard():
        _check(job, cluster)
        checkpoint = Checkpoint(job.checkpoint, job.checkpoint_seconds)
        problem = _read(job, checkpoint, cluster)
        result = train(problem, Execution(job.threads, cluster, checkpoint, watcher))
        model = Model(result.ensemble)
        if cluster.is_root:
            model.save_model(job.output)
            if job.onnx:
                model.save_onnx(job.onnx)
            job.checkpoint.unlink(missing_ok=True)
        parts = [problem.data], problem.validation
        rows = [place(sum(len(each.labels) for each in part), cluster)[1] for part in parts]
    return TrainingSummary(result, model.rounds, rows[0], rows[1], cluster.size)


def _text_cell(value: Label) -> Label:
    """A spreadsheet would run text that starts like a formula."""
    risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if risky and not _PLAIN_NUMBER.fullmatch(str(value)) else value


def _predictions(model: Model, features: Array, raw: bool, threads: int) -> list[list[Any]]:
    """One row for each of the [rows, features]."""
    values = model._predict(features, raw, None, threads).reshape(len(features), -1)
    if raw or not model.classes:
        return list(values.tolist())
    chances = np.hstack([1 - values, values]) if model.objective == "binary" else values
    classes = [_text_cell(each) for each in model.classes]
    return [[classes[best], *row] for best, row in zip(chances.argmax(axis=1), chances.tolist(), strict=True)]


@dataclass(frozen=True)
class PredictionJob:
    model: Path
    data: Path
    raw: bool = False
    keep: tuple[str, ...] = ()  # columns to copy beside the predictions
    header: bool | None = None
    threads: int | None = None
    encoding: str | None = None


def predict_table(job: PredictionJob) -> Iterator[list[list[Any]]]:
    """A row of column names, and then one row of predictions for each row of the table, in blocks."""
    model = Model.load(job.model)
    schema, raw = ensemble_of(model).schema, job.raw or model.objective == "custom"
    table = _open(
        job.data, job.header, schema.names if schema.named else job.keep, job.encoding, keep_empty=True
    )
    kept, threads = list(dict.fromkeys(map(table.column, job.keep))), count_threads(job.threads)
    reader = tables.FeatureReader(table, _feature_columns(table, schema, kept), schema)
    names = ["prediction", *(f"probability_{each}" for each in model.classes)]
    if raw:
        outputs = ensemble_of(model).outputs
        names = [f"score_{each}" for each in model.classes or range(outputs)] if outputs > 1 else ["score"]
    if twice := [table.names[at] for at in kept if table.names[at] in names]:
        raise InputError(
            f"The predictions have their own column {twice[0]!r}, so --keep cannot add it. Rename it."
        )
    yield [[*(_text_cell(table.names[at]) for at in kept), *names]]
    for chunk in table.chunks():
        rows = _predictions(model, reader.read(chunk), raw, threads)
        yield [[*map(_text_cell, ids), *row] for row, *ids in zip(rows, *map(chunk.text, kept), strict=True)]
    reader.warn_of_unseen()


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
