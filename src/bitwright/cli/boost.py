"""`bitwright boost train` and `bitwright boost predict`.

The learner is imported inside the commands, so that `--help` does not wait for NumPy and Numba.
"""

import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from bitwright.cli.data_flags import Encoding
from bitwright.cli.streams import stdout_is_lost
from bitwright.cli.terminal import console, progress_bars
from bitwright.report.escape import printable
from bitwright.support.errors import InputError
from bitwright.support.events import listening, report

if TYPE_CHECKING:
    from bitwright.boost.jobs.train import TrainingJob, TrainingSummary
    from bitwright.boost.schema import Schema
    from bitwright.boost.training import Watcher

# The least time between two lines of metrics. Set by hand: often enough to follow, and few lines in a log.
_REPORT_SECONDS = 2.0
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}

Header = Annotated[
    bool | None,
    Option("--header/--no-header", help="Whether the first row holds names. Detected by default."),
]
Threads = Annotated[int | None, Option(help="Threads for each rank. By default, its share of the cores.")]
Objective = Annotated[
    str | None,
    Option(
        help="regression, l1, huber, quantile, poisson, tweedie, binary, multiclass or lambdarank. "
        "By default, inferred from the label."
    ),
]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="NAME=VALUE", help="Any other parameter, such as reg_lambda=1.")
]


def _parse_value(text: str, default: object) -> object:
    """Read a flag or a number as the type of its default. `Settings` parses any other text itself."""
    if isinstance(default, bool):
        return _BOOLEANS[text.lower()]
    if isinstance(default, int | float):
        return type(default)(text)
    return text


def _collect_settings(assignments: Sequence[str], flags: Mapping[str, object]) -> dict[str, object]:
    """Gather the values of `--set NAME=VALUE`, and those of the flags that were given, which win."""
    from bitwright.boost.settings import Settings

    defaults = {field.name: field.default for field in fields(Settings)}
    settings = {}
    for assignment in assignments:
        name, _, text = assignment.partition("=")
        name = name.strip().replace("-", "_")
        if name not in defaults:
            raise InputError(f"There is no parameter {name!r}. Choose from {', '.join(defaults)}.")
        try:
            settings[name] = _parse_value(text.strip(), defaults[name])
        except (ValueError, KeyError):
            raise InputError(f"Cannot read {assignment!r}. Write it like {name}={defaults[name]}.") from None
    return settings | {name: value for name, value in flags.items() if value is not None}


def _format_metrics(names: Sequence[str], values: Sequence[float]) -> str:
    return ", ".join(f"{name}: {value:.6g}" for name, value in zip(names, values, strict=True))


def _progress_watcher(job: "TrainingJob") -> "Watcher":
    """Make a watcher that moves the progress bar, and now and then prints the validation metrics."""
    from bitwright.boost.settings import Settings

    given_rounds = job.settings.get("n_estimators")
    rounds = given_rounds if isinstance(given_rounds, int) else Settings.n_estimators
    printed_at = time.monotonic()

    def watch(done: int, names: Sequence[str], values: Sequence[float]) -> None:
        nonlocal printed_at
        report("Training", done, rounds)
        if values and time.monotonic() - printed_at >= _REPORT_SECONDS:
            printed_at = time.monotonic()
            console(stderr=True).print(f"round {done}: validation {_format_metrics(names, values)}")

    return watch


def _column_lines(schema: "Schema") -> list[str]:
    """Say which columns were read as something else than numbers."""
    lines = []
    if schema.categorical:
        names = [schema.names[feature] for feature in schema.categorical]
        lines.append(f"Read as categories: {', '.join(names)}.")
    if schema.dates:
        dates = []
        for feature, order in schema.dates:
            name = schema.names[feature]
            dates.append(f"{name} ({order})" if order else name)
        lines.append(f"Read as dates or times: {', '.join(dates)}.")
    return lines


def _format_summary(job: "TrainingJob", summary: "TrainingSummary") -> str:
    result = summary.training
    objective = result.ensemble.objective
    schema = result.ensemble.schema
    over_ranks = f", over {summary.ranks} ranks" if summary.ranks > 1 else ""
    lines = [
        f"Trained {summary.rounds} rounds of {objective} on {summary.training_rows:,} rows and "
        f"{len(schema.names):,} features{over_ranks}.",
        *_column_lines(schema),
    ]
    if objective == "regression" and "objective" not in job.settings:
        lines.append("The label was read as a quantity. If it names classes, add --objective multiclass.")
    if result.resumed_rounds:
        lines.append(f"Resumed from the checkpoint at round {result.resumed_rounds}.")
    if len(result.history) > summary.rounds:
        lines.append(f"Ran {len(result.history)} rounds, and kept those up to the best.")
    if summary.validation_rows:
        metrics = _format_metrics(result.metrics, result.history[summary.rounds - 1])
        lines.append(f"Validation {metrics}, on {summary.validation_rows:,} rows.")
    and_onnx = f" and {job.onnx}" if job.onnx else ""
    lines.append(f"Wrote {job.output}{and_onnx}.")
    return "\n".join(map(printable, lines))


def train(
    data: Annotated[Path, Argument(help="A CSV, TSV, JSON lines or Parquet table.")],
    label: Annotated[str, Option(help="The column to predict: a name, or a position from 0.")],
    output: Annotated[Path, Option("--output", "-o", help="The model, in LightGBM's text format.")],
    weight: Annotated[str | None, Option(help="The column of sample weights.")] = None,
    group: Annotated[str | None, Option(help="The column of query ids, for ranking.")] = None,
    categorical: Annotated[list[str] | None, Option(help="A column whose numbers are categories.")] = None,
    ignore: Annotated[list[str] | None, Option(help="A column to leave out. May be repeated.")] = None,
    header: Header = None,
    encoding: Encoding = None,
    validation: Annotated[Path | None, Option("--valid", help="A table to validate on instead.")] = None,
    validation_share: Annotated[float, Option("--valid-fraction", help="The share of rows held out.")] = 0.1,
    onnx: Annotated[Path | None, Option(help="Also write the model as ONNX.")] = None,
    threads: Threads = None,
    checkpoint_seconds: Annotated[float, Option(help="Time between saves of OUTPUT.checkpoint.")] = 30.0,
    objective: Objective = None,
    n_estimators: Annotated[int | None, Option(help="Boosting rounds.  [default: 100]")] = None,
    learning_rate: Annotated[float | None, Option(help="The step of each round.  [default: 0.1]")] = None,
    num_leaves: Annotated[int | None, Option(help="Leaves in a tree.  [default: 31]")] = None,
    early_stopping_rounds: Annotated[int | None, Option(help="Stop after N rounds of no gain.")] = None,
    metric: Annotated[str | None, Option(help="Validation metrics, with commas between.")] = None,
    random_state: Annotated[int | None, Option("--seed", help="Keys every draw.  [default: 0]")] = None,
    assignments: Assignments = None,
) -> None:
    """Train boosted trees on a table. Run it again to resume, or under mpiexec to use several ranks."""
    from bitwright.boost.jobs.train import TrainingJob, train_table
    from bitwright.support.cluster import world

    flags = {
        "objective": objective,
        "n_estimators": n_estimators,
        "learning_rate": learning_rate,
        "num_leaves": num_leaves,
        "early_stopping_rounds": early_stopping_rounds,
        "metric": metric,
        "random_state": random_state,
    }
    cluster = world()
    bars = progress_bars() if cluster.is_root else nullcontext()
    with cluster.guard(), bars as progress, listening(progress):
        job = TrainingJob(
            data=data,
            label=label,
            output=output,
            settings=_collect_settings(assignments or (), flags),
            weight=weight,
            group=group,
            categorical=tuple(categorical or ()),
            ignore=tuple(ignore or ()),
            header=header,
            validation=validation,
            validation_share=validation_share,
            onnx=onnx,
            threads=threads,
            checkpoint_seconds=checkpoint_seconds,
            encoding=encoding,
        )
        summary = train_table(job, _progress_watcher(job) if cluster.is_root else None)
    if cluster.is_root:
        console().print(_format_summary(job, summary))


def predict(
    model: Annotated[Path, Argument(help="A model in LightGBM's text format.")],
    data: Annotated[Path, Argument(help="A table with the model's features.")],
    output: Annotated[Path | None, Option("--output", "-o", help="CSV or TSV. By default, stdout.")] = None,
    raw: Annotated[bool, Option("--raw", help="Write the trees' sums, before any link function.")] = False,
    keep: Annotated[
        list[str] | None, Option(help="A column to copy across, such as an id. May be repeated.")
    ] = None,
    header: Header = None,
    encoding: Encoding = None,
    threads: Threads = None,
) -> None:
    """Write one row of predictions for each row of a table."""
    from bitwright.boost.jobs.predict import PredictionJob, as_csv, predict_table, save_predictions
    from bitwright.support.cluster import world

    cluster = world()
    with cluster.guard():
        if not cluster.is_root:
            return
        job = PredictionJob(model, data, raw, tuple(keep or ()), header, threads, encoding)
        blocks = predict_table(job)
        if output is not None:
            count = save_predictions(blocks, output, inputs=[model, data])
            console().print(printable(f"Wrote {count:,} predictions to {output}."))
            return
        for rows in blocks:
            text = as_csv(rows)
            if sys.stdout.isatty():
                text = printable(text, keep_lines=True)
            typer.echo(text.encode(errors="replace"), nl=False)
            if stdout_is_lost():
                return


def register(app: typer.Typer) -> None:
    """Add this module's commands."""
    group = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
    group.command()(train)
    group.command()(predict)
    app.add_typer(group, name="boost", help="Boosted trees on quantized gradients.")
