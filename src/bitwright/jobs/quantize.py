"""The main job, and `analyze`, which is its first half."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import onnx

from bitwright.calibration.activations import Calibrated
from bitwright.cluster import world
from bitwright.data.split import Split
from bitwright.errors import BitwrightWarning, BudgetError
from bitwright.events import Progress
from bitwright.files import PathLike
from bitwright.graph.load import Loaded
from bitwright.graph.prepare import Prepared
from bitwright.jobs.inputs import input_files, open_inputs
from bitwright.jobs.options import Paths, Request, request_of
from bitwright.jobs.result import Result, check_output
from bitwright.metrics import MetricChoice
from bitwright.metrics.task import Task
from bitwright.models.sources import Source
from bitwright.recipes.costs import Explanation
from bitwright.recipes.encoder import Encoder
from bitwright.recipes.plan import Plan, plan_of
from bitwright.records import AnalysisConfig
from bitwright.report import contents
from bitwright.stages import build, calibrate, prepare, smooth, verify
from bitwright.stages.choose.estimates import estimate
from bitwright.stages.choose.explain import explain
from bitwright.stages.choose.ladder import choose
from bitwright.stages.measure.costs import measure

Destination = Callable[[Source], PathLike]


def quantize(
    model: Any,
    data: Any,
    max_drop: float | None = None,
    *,
    metric: MetricChoice = "auto",
    evaluate: MetricChoice | None = None,
    config: AnalysisConfig | str | None = None,
    plan: Plan | PathLike | None = None,
    calibration: Paths = None,
    progress: Progress | None = None,
    **options: Any,
) -> Result:
    """Find a small, fast model that loses at most `max_drop` percent, and check it on held-out data.

    `model` is an ONNX file or ModelProto, a model folder, a hub id or a torch module. `data` is a file, a
    folder, or any iterable of batches. `options` are the command's flags, such as `prefer="size"`,
    `effort="quick"` or `tokenizer="tokenizer.json"`. `evaluate(model, samples)` is your own score, in place
    of a `metric`.

    Raises BudgetError if no quantized plan keeps the budget, and InputError on bad input.
    """
    options |= {"evaluate": evaluate}
    return run(model, data, request_of(options, metric, config, max_drop, calibration, plan), progress)


def analyze(
    model: Any,
    data: Any,
    max_drop: float | None = None,
    *,
    metric: MetricChoice = "auto",
    evaluate: MetricChoice | None = None,
    config: AnalysisConfig | str | None = None,
    calibration: Paths = None,
    progress: Progress | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Each layer's sensitivity with its class and advice, and the estimated front of accuracy against size
    and speed. The arguments are those of `quantize`.
    """
    options |= {"evaluate": evaluate}
    request, found = request_of(options, metric, config, max_drop, calibration), {}
    with open_inputs(model, data, request, progress) as (source, prepared, split):
        task, calibrated, encoder = _first_stages(prepared, split, request)
        settings, config = request.settings, request.config_for(task.metric)
        if costs := measure(encoder, calibrated.unseen, task, settings):
            estimates = estimate(costs, build.builder(encoder, calibrated.unseen, task, settings), config)
            explained = explain(estimates, prepared.layers, None, settings.prefer)
            found = contents.setup(source.name, task, split, calibrated, config, settings)
            found = contents.analysis(found, encoder.smoothed, explained, None)
        return dict(world().broadcast(contents.jsonable(found)))


def run(
    model: Any, data: Any, request: Request, progress: Progress | None, out: Destination | None = None
) -> Result:
    """`quantize`, which first checks that the result can be saved where `out` says."""

    def preflight(source: Source, loaded: Loaded) -> None:
        if out:
            check_output(source, out(source), input_files(data, request, loaded), loaded.nbytes // 4)

    with open_inputs(model, data, request, progress, preflight) as (source, prepared, split):
        result = _quantize(source, prepared, split, request, input_files(data, request, prepared.original))
        return cast(Result, world().broadcast(result))


def _first_stages(prepared: Prepared, split: Split, request: Request) -> tuple[Task, Calibrated, Encoder]:
    task = prepare.survey(prepared, split, request.metric, request.settings.batch_size)
    if world().is_root:
        prepare.study(prepared, split, task, request.settings)
    calibrated = calibrate.calibrate(prepared, split, task, request.settings, request.calibrations)
    return task, calibrated, Encoder(smooth.smooth(prepared, calibrated.statistics, task), request.target)


def _quantize(
    source: Source, prepared: Prepared, split: Split, request: Request, inputs: tuple[PathLike, ...]
) -> Result | None:
    task, calibrated, encoder = _first_stages(prepared, split, request)
    settings, config = request.settings, request.config_for(task.metric)
    costs = None if request.plan else measure(encoder, calibrated.unseen, task, settings)
    if not world().is_root:
        return None
    setup = partial(contents.setup, source.name, task, split, calibrated, config, settings)
    held_out = (
        sum(batch.size for batch in verify.to_score(split, task, settings)) if settings.strict else None
    )
    try:
        ladder = costs and choose(
            costs, build.builder(encoder, calibrated.unseen, task, settings), config, settings, held_out
        )
        rungs = ladder.rungs if ladder else [build.replay(request.plan or Plan({}), encoder)]
        verified = verify.verify(rungs, partial(build.build, encoder), prepared, split, task, settings)
    except BudgetError as error:
        tried = error.rungs if isinstance(error, verify.NonePassedError) else ()
        refusal = contents.jsonable(setup() | contents.refusal(error, tried, task.metric, settings.strict))
        raise BudgetError(str(error), error.closest, refusal) from None
    encoder.clear()
    benchmark, choices = verify.benchmark(verified.path, prepared, task, settings), verified.chosen.choices
    explained = (
        explain(ladder.estimates, prepared.layers, choices, settings.prefer) if ladder else Explanation()
    )
    report = contents.analysis(setup(), encoder.smoothed, explained, choices)
    plan, model = plan_of(choices, settings, request.judged(task.metric)), onnx.load(verified.path)
    report |= contents.result(report["layers"], prepared, explained, verified, task.metric, settings)
    report |= contents.in_use(model, prepared, choices, benchmark, task) | {"plan": plan.to_dict()}
    notes = [*verified.chosen.score.notes, *contents.slowness(benchmark)]
    report["warnings"] = [*report["warnings"], *notes]
    for note in notes:
        warnings.warn(note, BitwrightWarning, stacklevel=4)
    kept: dict[str, Any] = {
        "_source": replace(source, data=None),
        "_inputs": inputs,
        "_external": verified.external,
    }
    return Result(model, plan, contents.jsonable(report), **kept)
