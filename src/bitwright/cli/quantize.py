"""The commands on a float model: quantize, analyze and calibrate."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bitwright.cli import flags
from bitwright.cli.course import ANALYZE, QUANTIZE, REPLAY
from bitwright.cli.data_flags import data_flags
from bitwright.cli.flags import judging_flags, option, search_flags, with_flags
from bitwright.cli.terminal import running, show
from bitwright.support.errors import BudgetError

if TYPE_CHECKING:
    from bitwright.sources.resolve import Source


@with_flags(judging_flags, search_flags, data_flags)
def quantize(
    model: flags.Model,
    data: flags.Data,
    out: Annotated[
        Path | None, option("[default: MODEL.quantized.onnx, or NAME-quantized/]", "OUT", "-o", "--out")
    ] = None,
    max_drop: flags.MaxDrop = None,
    metric: flags.Metric = "auto",
    strict: flags.Strict = None,
    prefer: Annotated[str | None, option("What to spend the budget on.", "balanced|size|speed")] = None,
    as_json: flags.AsJson = False,
    verbose: flags.Verbose = False,
    preset: flags.Preset = None,
    max_size: Annotated[
        str | None, option("The most accurate model under this size, as 25MB.", "BYTES")
    ] = None,
    plan: Annotated[Path | None, option("Replay a saved or edited plan, and verify it.", "FILE")] = None,
    calibration: flags.Calibrations = None,
    **options: Any,
) -> None:
    """Write a small, fast model that keeps an accuracy budget.

    Exits with 0 if the budget held on held-out data, 1 if no quantized plan keeps it, and 2 on bad input.
    """
    from bitwright.bundles.replacing import check_place
    from bitwright.jobs.options import request_of
    from bitwright.jobs.quantize import run

    chosen: list[Path] = []

    def destination(source: "Source") -> Path:
        chosen.append(out or source.usual_output)
        return chosen[0]

    options |= {"prefer": prefer, "max_size": max_size, "strict": strict}
    try:
        with running(REPLAY if plan else QUANTIZE) as progress:
            request = request_of(options, metric, preset, max_drop, calibration, plan)
            if out is not None:
                check_place(out, request.cache)
            result = run(model, data, request, progress, destination)
    except BudgetError as error:
        if as_json:
            show(error.report, "", as_json)
        raise
    if result:
        from bitwright.report.summary import labelled

        path = result.save(chosen[0])
        graphs = " and ".join([*(str(path.with_name(x)) for x in list(result.graphs)[:-1]), str(path)])
        wrote = labelled([("Wrote", f"{graphs}, with {path.name}.report.html, .report.json and .plan.json")])
        show(result.report, f"{result}\n{wrote}", as_json)


@with_flags(judging_flags, search_flags, data_flags)
def analyze(
    model: flags.Model,
    data: flags.Data,
    max_drop: flags.MaxDrop = None,
    metric: flags.Metric = "auto",
    as_json: flags.AsJson = False,
    verbose: flags.Verbose = False,
    preset: flags.Preset = None,
    calibration: flags.Calibrations = None,
    plans: Annotated[Path | None, option("Write each point of the front here, as a plan.", "DIR")] = None,
    **options: Any,
) -> None:
    """Measure each layer's sensitivity, without writing a model."""
    from bitwright.jobs.quantize import analyze
    from bitwright.report.summary import summarize_analysis
    from bitwright.support.cluster import world

    options |= {"config": preset, "calibration": calibration}
    with running(ANALYZE) as progress:
        found = analyze(model, data, max_drop, metric=metric, plans=plans, progress=progress, **options)
    if world().is_root:
        show(found, summarize_analysis(found), as_json)


@with_flags(data_flags)
def calibrate(
    model: flags.Model,
    out: Annotated[Path, option("The file to write.", "OUT", "-o", "--out")],
    data: Annotated[Path | None, option(flags.DATA_HELP, "DATA")] = None,
    merge: Annotated[list[Path] | None, option("Add in an earlier calibration; repeatable.", "FILE")] = None,
    as_json: flags.AsJson = False,
    verbose: flags.Verbose = False,
    stress: flags.Stress = None,
    effort: flags.Effort = None,
    seed: flags.Seed = None,
    **options: Any,
) -> None:
    """Save a model's statistics, for `quantize --calibration`."""
    from bitwright.jobs.calibrate import calibrate
    from bitwright.report.summary import labelled
    from bitwright.support.cluster import world

    with running() as progress:
        found = calibrate(
            model,
            data,
            out,
            merge=merge,
            progress=progress,
            stress=stress,
            effort=effort,
            seed=seed,
            **options,
        )
    if world().is_root:
        text = f"{out}: {found['tensors']:,} tensors, from {found['samples']:,} samples"
        show(found, labelled([("Wrote", text)]), as_json)


def register(app: typer.Typer) -> None:
    for command in (quantize, analyze, calibrate):
        app.command()(command)
