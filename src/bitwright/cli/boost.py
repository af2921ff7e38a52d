"""`bitwright boost train` and `bitwright boost predict`."""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from bitwright.cli.data_flags import Encoding
from bitwright.cli.flags import with_flags
from bitwright.cli.streams import stdout_is_lost
from bitwright.cli.terminal import console, progress_bars
from bitwright.report.escape import printable
from bitwright.support.errors import InputError
from bitwright.support.events import listening, report

if TYPE_CHECKING:
    from bitwright.boost.jobs import TrainingJob, TrainingSummary

_REPORT_SECONDS = 2.0  # by hand: often enough to follow, and few lines in a log
Header = Annotated[
    bool | None, Option("--header/--no-header", help="Whether the first row holds names. Judged by default.")
]
Threads = Annotated[int | None, Option(help="Threads for each rank. By default, its share of the cores.")]
_OBJECTIVES = (
    "regression, l1, huber, quantile, poisson, tweedie, binary, multiclass or lambdarank. "
    "By default, judged from the label."
)
_SET = Option("--set", metavar="NAME=VALUE", help="Any other parameter, such as reg_lambda=1.")


def _settings_flags(
    objective: Annotated[str | None, Option(help=_OBJECTIVES)] = None,
    n_estimators: Annotated[int | None, Option(help="Boosting rounds.  [default: 100]")] = None,
    learning_rate: Annotated[float | None, Option(help="The step of each round.  [default: 0.1]")] = None,
    num_leaves: Annotated[int | None, Option(help="Leaves in a tree.  [default: 31]")] = None,
    early_stopping_rounds: Annotated[int | None, Option(help="Stop after N rounds of no gain.")] = None,
    metric: Annotated[str | None, Option(help="Validation metrics, with commas between.")] = None,
    random_state: Annotated[int | None, Option("--seed", help="Keys every draw.  [default: 0]")] = None,
    pairs: Annotated[list[str] | None, _SET] = None,
) -> dict[str, Any]:
    return {name: value for name, value in locals().items() if value is not None}


def _parse_settings(pairs: Sequence[str]) -> dict[str, Any]:
    from bitwright.boost.settings import Settings

    defaults = {each.name: each.default for each in fields(Settings)}
    settings: dict[str, Any] = {}
    for pair in pairs:
        name, _, text = (part.strip() for part in pair.partition("="))
        default = defaults.get(name := name.replace("-", "_"), ...)
        if default is ...:
            raise InputError(f"There is no parameter {name!r}. Choose from {', '.join(defaults)}.")
        try:
            if isinstance(default, bool):
                settings[name] = {"true": True, "1": True, "false": False, "0": False}[text.lower()]
            else:
                settings[name] = type(default)(text) if isinstance(default, int | float) else text
        except (ValueError, KeyError):
            raise InputError(f"Cannot read {pair!r}. Write it like {name}={default}.") from None
    return settings


def _metrics(names: Sequence[str], values: Sequence[float]) -> str:
    return ", ".join(f"{name}: {value:.6g}" for name, value in zip(names, values, strict=True))


def _watcher(rounds: int) -> Callable[[int, Sequence[str], Sequence[float]], None]:
    last = time.monotonic()

    def watch(done: int, names: Sequence[str], values: Sequence[float]) -> None:
        nonlocal last
        report("Training", done, rounds)
        if values and time.monotonic() - last >= _REPORT_SECONDS:
            last = time.monotonic()
            console(stderr=True).print(f"round {done}: validation {_metrics(names, values)}")

    return watch


def _summary(job: "TrainingJob", summary: "TrainingSummary") -> str:
    result, ensemble = summary.training, summary.training.ensemble
    schema, run = ensemble.schema, len(result.history)
    lines = [
        f"Trained {summary.rounds} rounds of {ensemble.objective} on {summary.training_rows:,} rows and "
        f"{len(schema.names):,} features" + (f", over {summary.ranks} ranks." if summary.ranks > 1 else ".")
    ]
    if schema.categorical:
        lines.append(f"Read as categories: {', '.join(schema.names[each] for each in schema.categorical)}.")
    if schema.dates:
        dates = (schema.names[at] + f" ({order})" * bool(order) for at, order in schema.dates)
        lines.append(f"Read as dates or times: {', '.join(dates)}.")
    if ensemble.objective == "regression" and "objective" not in job.settings:
        lines.append("The label was read as a quantity. If it names classes, add --objective multiclass.")
    if result.resumed_rounds:
        lines.append(f"Resumed from the checkpoint at round {result.resumed_rounds}.")
    if run > summary.rounds:
        lines.append(f"Ran {run} rounds, and kept those up to the best.")
    if summary.validation_rows:
        values = _metrics(result.metrics, result.history[summary.rounds - 1])
        lines.append(f"Validation {values}, on {summary.validation_rows:,} rows.")
    lines.append(f"Wrote {job.output}" + (f" and {job.onnx}." if job.onnx else "."))
    return "\n".join(map(printable, lines))


@with_flags(_settings_flags)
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
    **settings: Any,
) -> None:
    """Train boosted trees on a table. Run it again to resume, or under mpiexec to use several ranks."""
    given = dict(locals())  # the parameters bear the names of the job's fields
    from bitwright.boost.jobs import TrainingJob, train_table
    from bitwright.boost.settings import Settings
    from bitwright.support.cluster import world

    cluster = world()
    with (
        cluster.guard(),
        progress_bars() if cluster.is_root else nullcontext() as progress,
        listening(progress),
    ):
        settings = _parse_settings(settings.pop("pairs", ())) | settings
        columns = {"categorical": tuple(categorical or ()), "ignore": tuple(ignore or ())}
        job = TrainingJob(**{**given, **columns, "settings": settings})
        rounds = int(settings.get("n_estimators", Settings.n_estimators))
        summary = train_table(job, _watcher(rounds) if cluster.is_root else None)
    if cluster.is_root:
        console().print(_summary(job, summary))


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
    from bitwright.boost.jobs import PredictionJob, as_csv, predict_table, save_predictions
    from bitwright.support.cluster import world

    with world().guard():
        if not world().is_root:
            return
        blocks = predict_table(PredictionJob(model, data, raw, tuple(keep or ()), header, threads, encoding))
        if output is not None:
            count = save_predictions(blocks, output, [model, data])
            console().print(printable(f"Wrote {count:,} predictions to {output}."))
            return
        for rows in blocks:
            text = as_csv(rows)
            text = printable(text, keep_lines=True) if sys.stdout.isatty() else text
            typer.echo(text.encode(errors="replace"), nl=False)
            if stdout_is_lost():
                return


def register(app: typer.Typer) -> None:
    """Add this module's commands."""
    group = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
    group.command()(train)
    group.command()(predict)
    app.add_typer(group, name="boost", help="Boosted trees on quantized gradients.")
