"""The main job, and `analyze`, which is its first half."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import onnx

from bitwright.calibration.activations import Calibrated
from bitwright.cluster import world
from bitwright.data.split import Split
from bitwright.errors import BudgetError
from bitwright.fallbacks import listing_fallbacks
from bitwright.files import PathLike
from bitwright.graph.load import Loaded
from bitwright.graph.prepare import Prepared
from bitwright.jobs.inputs import input_files, open_inputs
from bitwright.jobs.options import Paths, Request, given_config, request_of
from bitwright.jobs.result import Result, check_output
from bitwright.metrics import Metric
from bitwright.models.sources import Source
from bitwright.recipes.costs import Explanation
from bitwright.recipes.encoder import Encoder
from bitwright.recipes.plan import REPLAYED, Plan
from bitwright.records.config import AnalysisConfig
from bitwright.records.progress import Progress
from bitwright.records.survey import Survey
from bitwright.report import contents
from bitwright.stages import build, calibrate, prepare, smooth, verify
from bitwright.stages.choose.estimates import estimate
from bitwright.stages.choose.explain import explain
from bitwright.stages.choose.ladder import choose
from bitwright.stages.measure.costs import measure
from bitwright.stages.prepare import MetricChoice


def quantize(
    model: Any,
    data: Any,
    max_drop: float | None = None,
    *,
    metric: MetricChoice = "auto",
    config: AnalysisConfig | str | None = None,
    plan: Plan | PathLike | None = None,
    calibration: Paths = None,
    progress: Progress | None = None,
    **options: Any,
) -> Result:
    """Find a small, fast model that loses at most `max_drop` percent, and check it on held-out data.

    `model` is an ONNX file or ModelProto, a model folder, a hub id or a torch module. `data` is a file, a
    folder, or any iterable of batches. `options` are the command's flags, such as `prefer="size"`,
    `effort="quick"` or `tokenizer="tokenizer.json"`.

    Raises BudgetError if no quantized plan keeps the budget, and InputError on bad input.
    """
    return run(
        model, data, request_of(options, progress, metric, given_config(config, max_drop), calibration, plan)
    )


def analyze(
    model: Any,
    data: Any,
    max_drop: float | None = None,
    *,
    metric: MetricChoice = "auto",
    config: AnalysisConfig | str | None = None,
    calibration: Paths = None,
    progress: Progress | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Each layer's sensitivity with its class and advice, and the estimated front of accuracy against size
    and speed. The arguments are those of `quantize`.
    """
    request, found = request_of(options, progress, metric, given_config(config, max_drop), calibration), {}
    with listing_fallbacks() as fallbacks, open_inputs(model, data, request) as (source, prepared, split):
        survey, judge, calibrated, encoder = _first_stages(prepared, split, request)
        config, arguments = (
            request.config_for(judge),
            (encoder, judge, calibrated.unseen, survey, request.settings, request.progress),
        )
        if costs := measure(*arguments):
            estimates = estimate(costs, build.builder(*arguments), config)
            explained = explain(
                estimates, prepared.layers, None, config.max_accuracy_drop_percent, request.settings.prefer
            )
            found = contents.setup(source.name, judge, split, calibrated, config, request.settings)
            found = contents.analysis(found, encoder.smoothed, explained, None) | {
                "fallbacks": sorted(fallbacks)
            }
        return dict(world().broadcast(contents.jsonable(found)))


def run(
    model: Any, data: Any, request: Request, destination: Callable[[Source], PathLike] | None = None
) -> Result:
    """`quantize`, which first checks that the result can be saved at `destination`."""

    def preflight(source: Source, loaded: Loaded) -> None:
        if destination:
            check_output(source, destination(source), input_files(data, request, loaded), loaded.nbytes // 4)

    with (
        listing_fallbacks() as fallbacks,
        open_inputs(model, data, request, preflight) as (source, prepared, split),
    ):
        result = None
        if outcome := _stages(source.name, prepared, split, request):
            proto, plan, report, external = outcome
            report = contents.jsonable(report | {"plan": plan.to_dict(), "fallbacks": sorted(fallbacks)})
            inputs = input_files(data, request, prepared.original)
            result = Result(
                proto, plan, report, _source=replace(source, data=None), _inputs=inputs, _external=external
            )
        result = world().broadcast(result)
    assert result is not None
    return result


def _first_stages(
    prepared: Prepared, split: Split, request: Request
) -> tuple[Survey, Metric, Calibrated, Encoder]:
    settings, progress = request.settings, request.progress
    survey, metric = prepare.survey(prepared, split, request.metric, settings.batch_size)
    if request.calibrations:
        calibrated = calibrate.reuse(prepared, split, request.calibrations, settings.seed)
    else:
        calibrated = calibrate.calibrate(prepared, split, survey, settings, progress)
    smoothed = smooth.smooth(prepared, calibrated.statistics, survey, progress)
    return survey, metric, calibrated, Encoder(smoothed, request.target)


def _stages(
    name: str, prepared: Prepared, split: Split, request: Request
) -> tuple[onnx.ModelProto, Plan, contents.Data, bool] | None:
    """None on every rank but the root."""
    settings, progress = request.settings, request.progress
    survey, metric, calibrated, encoder = _first_stages(prepared, split, request)
    config = request.config_for(metric)
    budget = math.inf if settings.max_size and not request.config else config.max_accuracy_drop_percent
    costs = None if request.plan else measure(encoder, metric, calibrated.unseen, survey, settings, progress)
    if not world().is_root:
        return None
    ladder = None
    if costs:
        builder = build.builder(encoder, metric, calibrated.unseen, survey, settings, progress)
        ladder = choose(estimate(costs, builder, config), builder, budget, settings)
    rungs = ladder.rungs if ladder else [build.replay(request.plan or Plan({}), encoder)]
    held_out = verify.held_out_set(prepared, metric, split.held_out, survey, settings, progress)
    verified = verify.verify(rungs, partial(build.build, encoder), prepared, held_out, budget, progress)
    nbytes, choices = verified.chosen.nbytes, verified.chosen.choices
    if nbytes > (settings.max_size or math.inf):
        raise BudgetError(
            f"The plan takes {nbytes:,} bytes, which is over the limit of {settings.max_size:,}.", nbytes
        )
    encoder.clear()
    timed = verify.benchmark(verified.path, prepared, survey, settings.threads, progress)
    explained = Explanation({}, {})
    if ladder:
        explained = explain(
            ladder.estimates, prepared.layers, choices, config.max_accuracy_drop_percent, settings.prefer
        )
    model = onnx.load(verified.path)
    report = contents.setup(name, metric, split, calibrated, config, settings)
    report = contents.result(report, encoder.smoothed, explained, verified, budget)
    unpacks = any(choices[x.name].storage.unpacks and x.op != "Gather" for x in prepared.layers)
    report |= contents.in_use(model, unpacks, timed, survey, settings.threads)
    plan = Plan(
        {n: str(recipe) for n, recipe in choices.items()}, {n: getattr(settings, n) for n in REPLAYED}
    )
    return model, plan, report, verified.external
