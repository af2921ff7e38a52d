"""Trains boosted trees from a table on disk."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from bitwright.boost.arrays import Array
from bitwright.boost.dataset import Dataset
from bitwright.boost.distributed.collectives import sum_integers, warn_once
from bitwright.boost.formats.checkpoint import SAVE_INTERVAL, Checkpoint, OlderRun
from bitwright.boost.jobs.columns import Roles, open_and_warn, roles_in_other_table
from bitwright.boost.jobs.reader import FeatureReader, read_datasets
from bitwright.boost.jobs.shards import TableShard, hold_out, shard_table
from bitwright.boost.jobs.survey import find_classes, find_dates, find_schema
from bitwright.boost.model import Model
from bitwright.boost.objectives.labels import MAX_CLASSES
from bitwright.boost.objectives.metrics import metric_names
from bitwright.boost.schema import Label, Schema
from bitwright.boost.settings import Settings, objective_name
from bitwright.boost.training import Execution, Problem, Training, Watcher, train
from bitwright.support.cluster import Cluster, training_world
from bitwright.support.errors import InputError
from bitwright.support.files import check_apart, check_writable
from bitwright.tables.table import Table

# A numeric label with more different values like 007 is taken for a quantity. Set by hand.
_MOST_IDENTIFIERS = 100


@dataclass(frozen=True)
class TrainingJob:
    """What to train on, and where the model goes. Columns are given by name, or by position from 0.

    Attributes:
        data: The training table.
        label: The column to predict.
        output: Where the model is written, in LightGBM's text format.
        settings: Values of `Settings`, by name. Without `objective`, the label decides it.
        weight: The column of sample weights.
        group: The column of query ids, for ranking.
        categorical: Columns whose numbers are categories.
        ignore: Columns to leave out.
        header: Whether the first row holds names. None detects it.
        validation: A table to validate on, instead of rows that are held out.
        validation_share: The share of the rows, or of the queries, that is held out.
        onnx: Where the model is also written as ONNX.
        threads: The threads of each rank. None is its share of the processors.
        checkpoint_seconds: The time between two saves of the checkpoint.
        encoding: That of the tables' text. None detects it.
    """

    data: Path
    label: str
    output: Path
    settings: Mapping[str, object] = field(default_factory=dict)
    weight: str | None = None
    group: str | None = None
    categorical: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    header: bool | None = None
    validation: Path | None = None
    validation_share: float = 0.1
    onnx: Path | None = None
    threads: int | None = None
    checkpoint_seconds: float = SAVE_INTERVAL
    encoding: str | None = None

    @property
    def checkpoint(self) -> Path:
        """The file from which a killed run resumes."""
        return self.output.with_name(self.output.name + ".checkpoint")


@dataclass(frozen=True)
class TrainingSummary:
    """What a job did. The rows are counted over all ranks."""

    training: Training
    rounds: int
    training_rows: int
    validation_rows: int
    ranks: int


def train_table(job: TrainingJob, watcher: Watcher | None = None) -> TrainingSummary:
    """Train a model and save it. Under an MPI launcher every rank calls this, and reads only its own rows.

    Args:
        job: The table, the settings and the outputs.
        watcher: Is called after each round.

    Returns:
        The model, its metrics and the numbers of rows.

    Raises:
        InputError: If the job, a table or the checkpoint cannot be used.
        OutputError: If a file cannot be written.
    """
    cluster = training_world()
    with cluster.guard():
        _check_job(job, cluster)
        checkpoint = Checkpoint(job.checkpoint, job.checkpoint_seconds)
        problem = _read_problem(job, checkpoint, cluster)
        result = train(problem, Execution(job.threads, cluster, checkpoint, watcher))
        model = Model(result.ensemble)
        if cluster.is_root:
            model.save_model(job.output)
            if job.onnx:
                model.save_onnx(job.onnx)
            job.checkpoint.unlink(missing_ok=True)
        training_rows = sum_integers(len(problem.data.labels), cluster)
        validation_rows = sum_integers(sum(len(data.labels) for data in problem.validation), cluster)
    return TrainingSummary(result, model.rounds, training_rows, validation_rows, cluster.size)


def _check_job(job: TrainingJob, cluster: Cluster) -> None:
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


def _read_problem(job: TrainingJob, checkpoint: Checkpoint, cluster: Cluster) -> Problem:
    settings = Settings.from_values(
        {name: value for name, value in job.settings.items() if name != "objective"}
    )
    table = _open(job.data, job)
    older = checkpoint.older_run(cluster)
    roles = _find_roles(table, job, cluster, keep_index=older is not None and older.version == 1)
    text_columns = set(table.text_columns())
    shard = shard_table(table, roles.group, cluster)

    label_is_numeric = roles.label not in text_columns
    objective, classes = _choose_objective(table, job, roles, label_is_numeric, shard.rows, cluster)
    settings = replace(settings, objective=objective)
    metric_names(settings)  # refuses a bad metric before the rows are read

    declared = set(map(table.column, job.categorical))
    if older and _reads_alike(older, table, roles, text_columns | declared, classes):
        schema = older.schema
    else:
        schema = find_schema(table, roles.features, declared, text_columns, shard.rows, cluster)
        schema = replace(schema, classes=classes)
    settings.constraints(schema)  # refuses bad ones before the rows are read

    validation_share = 0.0 if job.validation else job.validation_share
    masks = _split_rows(shard, validation_share, settings.random_state, cluster)
    reader = FeatureReader(table, roles.features, schema, trained_on=True)
    data, *validation = read_datasets(table, reader, roles, shard, schema.classes, objective, masks)
    if job.validation:
        other = table if job.validation == job.data else _open(job.validation, job)
        other_roles = roles_in_other_table(other, table, roles, schema)
        validation.append(_read_validation_table(other, other_roles, schema, objective, cluster))
    return Problem(data, validation, schema, settings)


def _open(path: Path, job: TrainingJob) -> Table:
    named_columns = [key for key in (job.label, job.weight, job.group) if key is not None]
    return open_and_warn(path, job.header, named_columns, job.encoding)


def _find_roles(table: Table, job: TrainingJob, cluster: Cluster, keep_index: bool) -> Roles:
    """Find the job's columns. Every other is a feature, apart from a pandas index unless `keep_index`."""
    label = table.column(job.label)
    weight = None if job.weight is None else table.column(job.weight)
    group = None if job.group is None else table.column(job.group)
    if label in (weight, group):
        raise InputError(f"The label {job.label!r} cannot also be the weight or the query. Name another.")
    not_features = {label, weight, group, *map(table.column, job.ignore)}
    declared = set(map(table.column, job.categorical))
    index = set(range(table.index_columns)) - not_features - declared
    if index and not keep_index:
        warn_once(
            f"Left out the first {table.index_columns} column(s) of {table.path}: with no name, they "
            "look like the index of a pandas frame. To learn from one, give it a name.",
            cluster,
        )
        not_features |= index

    features = tuple(column for column in range(len(table.names)) if column not in not_features)
    if not features:
        raise InputError(f"{table.path} has no columns left to learn from. Check its separator and --ignore.")
    names = [table.names[column] for column in features]
    if len(set(names)) < len(names):
        for name in names:
            table.find(name)  # refuses a name that stands twice
    return Roles(features, label, weight, group)


def _given_objective(job: TrainingJob) -> str | None:
    given = job.settings.get("objective")
    if given:
        return objective_name(given)
    return "lambdarank" if job.group else None


def _choose_objective(
    table: Table, job: TrainingJob, roles: Roles, label_is_numeric: bool, rows: range, cluster: Cluster
) -> tuple[str, tuple[Label, ...]]:
    """Return the objective and its classes. Text, or two values, means classes; other numbers, regression."""
    objective = _given_objective(job)
    name = table.names[roles.label]
    if (objective == "lambdarank") != (roles.group is not None):
        raise InputError("lambdarank and --group go together. Give both, or neither.")
    if objective is not None and objective not in ("binary", "multiclass"):
        return objective, ()
    if objective is None and not label_is_numeric and find_dates(table, [roles.label], rows, cluster):
        raise InputError(
            f"The label {name!r} holds dates or times. Write them as numbers, or add --objective multiclass."
        )

    classes = find_classes(table, roles.label, label_is_numeric, rows, cluster)
    are_identifiers = 2 < len(classes) <= _MOST_IDENTIFIERS and isinstance(classes[0], str)
    if objective is None and label_is_numeric and len(classes) != 2 and not are_identifiers:
        return "regression", ()
    most_classes = 2 if objective == "binary" else MAX_CLASSES
    if not 2 <= len(classes) <= most_classes:
        count = f"over {MAX_CLASSES:,}" if len(classes) > MAX_CLASSES else len(classes)
        shown = ", ".join(repr(value)[:30] for value in classes[:5])
        raise InputError(
            f"The label {name!r} has {count} different value(s) ({shown}), which does not suit "
            f"{objective or 'a classifier'}. Check --label and --objective."
        )
    if objective is None:
        objective = "binary" if len(classes) == 2 else "multiclass"
    return objective, classes


def _reads_alike(
    older: OlderRun, table: Table, roles: Roles, not_numbers: set[int], classes: tuple[Label, ...]
) -> bool:
    """Return whether this job gives the table's columns the roles that an earlier release's run gave them."""
    schema = older.schema
    if schema.columns != roles.features:
        return False
    if older.version == 1:
        return True
    names = tuple(table.names[column] for column in roles.features)
    were_not_numbers = {schema.columns[feature] for feature in (*schema.categorical, *dict(schema.dates))}
    same_kinds = were_not_numbers == not_numbers.intersection(roles.features)
    return same_kinds and names == schema.names and classes == schema.classes


def _split_rows(shard: TableShard, validation_share: float, seed: int, cluster: Cluster) -> list[Array]:
    """Return (row) masks of the training rows and the held-out ones. If either has none, all rows train."""
    held_out = hold_out(shard, validation_share, seed)
    held_out_rows = sum_integers(int(held_out.sum()), cluster)
    all_rows = sum_integers(len(held_out), cluster)
    if 0 < held_out_rows < all_rows:
        return [~held_out, held_out]
    return [np.ones_like(held_out)]


def _read_validation_table(
    table: Table, roles: Roles, schema: Schema, objective: str, cluster: Cluster
) -> Dataset:
    shard = shard_table(table, roles.group, cluster)
    every_row = np.ones(len(shard.rows), np.bool_)
    reader = FeatureReader(table, roles.features, schema)
    (data,) = read_datasets(table, reader, roles, shard, schema.classes, objective, [every_row])
    reader.warn_of_unseen(cluster)
    return data
