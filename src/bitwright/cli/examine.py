"""The commands on any model, whichever tool made it: compare and inspect."""

from typing import Annotated, Any

import typer

from bitwright.cli import flags
from bitwright.cli.data_flags import data_flags
from bitwright.cli.flags import judging_flags, option, with_flags
from bitwright.cli.terminal import running, show
from bitwright.support.errors import BudgetError


@with_flags(judging_flags, data_flags)
def compare(
    a: Annotated[str, typer.Argument(help="The reference, most often the float model.", metavar="A")],
    b: Annotated[str, typer.Argument(help="The model to judge, made by any tool.", metavar="B")],
    data: flags.Data,
    max_drop: Annotated[float | None, option("Exit with 1 if B loses more, in percent.", "PCT")] = None,
    metric: flags.Metric = "auto",
    strict: flags.Strict = None,
    as_json: flags.AsJson = False,
    verbose: flags.Verbose = False,
    batch_size: flags.BatchSize = None,
    threads: flags.Threads = None,
    effort: Annotated[
        str | None, option("How many samples. [default: normal]", "quick|normal|thorough")
    ] = None,
    seed: Annotated[int | None, option("Decides which samples are used. [default: 0]", "N")] = None,
    **options: Any,
) -> None:
    """Measure B against A: drop, size, speed, and where they diverge."""
    from bitwright.jobs.compare import compare
    from bitwright.report.examined import summarize_comparison

    options |= {"batch_size": batch_size, "threads": threads, "effort": effort, "seed": seed}
    with running() as progress:
        found = compare(a, b, data, max_drop, metric=metric, strict=strict, progress=progress, **options)
    show(found, summarize_comparison(found), as_json)
    if found["failure"]:
        raise BudgetError(found["failure"], found["accuracy"]["drop"], found)


def inspect(model: flags.Model, as_json: flags.AsJson = False, verbose: flags.Verbose = False) -> None:
    """List a model's layers, types and bytes, and the kernels that will run it."""
    from bitwright.jobs.inspect import inspect
    from bitwright.report.examined import summarize_inspection

    with running() as progress:
        found = inspect(model, progress=progress)
    show(found, summarize_inspection(found), as_json)


def register(app: typer.Typer) -> None:
    for command in (compare, inspect):
        app.command()(command)
