"""The main job."""

import math
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import onnx

from bitwright.calibration.archive import first_seed
from bitwright.errors import BudgetError, InputError
from bitwright.files import PathLike
from bitwright.graph.load import Loaded
from bitwright.jobs import describe, stages
from bitwright.jobs.job import Job, MetricChoice, open_job
from bitwright.jobs.options import default_config, divide, given_config, paths
from bitwright.jobs.result import Result, check_output
from bitwright.jobs.verify import verify
from bitwright.models.sources import Source
from bitwright.recipes import catalog
from bitwright.recipes.context import Context
from bitwright.recipes.plan import RECIPES, REPLAYED, Plan
from bitwright.records.config import AnalysisConfig
from bitwright.records.findings import Choices
from bitwright.records.progress import Progress, silent

Destination = Callable[[Source], PathLike]


def quantize(
    model: Any,
    data: Any,
    max_drop: float | None = None,
    *,
    metric: MetricChoice = "auto",
    config: AnalysisConfig | str | None = None,
    plan: Plan | PathLike | None = None,
    calibration: PathLike | Iterable[PathLike] | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Result:
    """Find the smallest fast model that loses at most `max_drop` percent, and prove it on held-out data.

    `model` is an ONNX file or ModelProto, a model folder, a hub id or a torch module. `data` is a file, a
    folder, or any iterable of batches. `options` are the command's flags, such as `prefer="size"`,
    `effort="quick"` or `tokenizer="tokenizer.json"`.

    Raises BudgetError if no quantized plan keeps the budget, and InputError on bad input.
    """
    return run(
        model, data, given_config(config, max_drop), metric, plan, paths(calibration), progress, options
    )


def run(
    model: Any,
    data: Any,
    config: AnalysisConfig | None,
    metric: MetricChoice,
    plan: Plan | PathLike | None,
    files: tuple[PathLike, ...],
    progress: Progress | None,
    options: dict[str, Any],
    destination: Destination | None = None,
) -> Result:
    """`quantize`, which first checks that the result can be saved at `destination`."""
    plan = plan if plan is None or isinstance(plan, Plan) else Plan.load(*paths(plan))
    settings, reading = divide(options, first_seed(files) | dict(plan.settings if plan else {}))
    inputs = (*files, *(x for x in (data, reading.tokenizer) if isinstance(x, str | os.PathLike)))

    def preflight(source: Source, loaded: Loaded) -> None:
        if destination:
            check_output(source, destination(source), (*inputs, *loaded.files), loaded.nbytes // 4)

    with open_job(model, data, reading, metric, settings, progress or silent, preflight) as job:
        outcome = job.cluster.broadcast(_stages(job, config, plan, files))
    assert outcome is not None
    proto, made, report, external = outcome
    source, inputs = replace(job.source, data=None), (*inputs, *job.loaded.files)
    return Result(proto, made, report, _source=source, _inputs=inputs, _external=external)


def _stages(
    job: Job, config: AnalysisConfig | None, replay: Plan | None, files: tuple[PathLike, ...]
) -> tuple[onnx.ModelProto, Plan, describe.Data, bool] | None:
    """None on every rank but the root."""
    _check_names(job, replay)
    by_size_alone = config is None and job.settings.max_size is not None
    config = config or default_config(job.metric)
    budget = math.inf if by_size_alone else config.max_accuracy_drop_percent
    calibrated = stages.calibration(job, files)
    context = stages.smoothed(job, calibrated.statistics)
    search = None if replay else stages.searching(job, context, calibrated.unseen, config)
    if not job.cluster.is_root:
        return None
    ladder = search.ladder(budget) if search else [_replayed(job, context, replay or Plan({}))]
    proof = verify(job, context, ladder, budget)
    _check_size(proof.chosen.nbytes, job.settings.max_size)
    choices = proof.chosen.choices
    plan = Plan(
        {name: str(recipe) for name, recipe in choices.items()},
        {n: getattr(job.settings, n) for n in REPLAYED},
    )
    found = describe.analysis(job, calibrated, context, search, config, choices)
    report = describe.plain(describe.result(job, found, search, proof, plan, budget))
    return proof.model, plan, report, proof.external


def _check_names(job: Job, plan: Plan | None) -> None:
    if plan and (unknown := set(plan.layers).difference(layer.name for layer in job.prepared.layers)):
        raise InputError(
            f"The plan names the layer {min(unknown)!r}, which the model does not have. "
            "Is it a plan for another model? `bitwright inspect` lists the layers."
        )


def _check_size(nbytes: int, most: int | None) -> None:
    if most is not None and nbytes > most:
        raise BudgetError(f"The plan takes {nbytes:,} bytes, which is over the limit of {most:,}.", nbytes)


def _replayed(job: Job, context: Context, plan: Plan) -> Choices:
    """Layers that the plan leaves out stay in float, and so do pinned ones."""
    choices = {}
    for layer in context.prepared.layers:
        named = layer.name in plan.layers and layer.name not in job.pinned
        choices[layer.name] = RECIPES[plan.layers[layer.name]] if named else context.prepared.unchanged
        if choices[layer.name] not in (menu := catalog.menu(layer, context)):
            raise InputError(
                f"Layer {layer.name!r} ({layer.op}) cannot have the recipe {choices[layer.name]} for this "
                f"target and runtime. Use one of: {', '.join(map(str, menu))}."
            )
    return choices
