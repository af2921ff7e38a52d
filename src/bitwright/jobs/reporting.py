"""Gathers what the main job's stages found into its report and its result."""

from dataclasses import replace

import onnx

from bitwright.calibration.activations import Calibrated
from bitwright.data.stress.batches import takes_one_sample
from bitwright.jobs.inputs import Inputs
from bitwright.jobs.options import Request
from bitwright.jobs.result import Result
from bitwright.jobs.surveying import Survey
from bitwright.recipes.catalog import Choices
from bitwright.recipes.costs import Benchmark, Explanation, NonePassedError, Verified
from bitwright.recipes.plan import Plan, plan_of
from bitwright.recipes.smoothed import Smoothed
from bitwright.report import contents
from bitwright.support.errors import BudgetError
from bitwright.support.events import warn, warned


def plan_for(choices: Choices, survey: Survey, request: Request) -> Plan:
    return plan_of(choices, request.settings, request.judged(survey.metrics))


def _setup(inputs: Inputs, survey: Survey, calibrated: Calibrated, request: Request) -> contents.Data:
    config = request.config_for(survey.metrics)
    return contents.setup(
        inputs.source.name, survey.metrics, survey.split, calibrated, config, request.settings
    )


def analysis(
    inputs: Inputs,
    survey: Survey,
    calibrated: Calibrated,
    smoothed: Smoothed,
    explained: Explanation,
    chosen: Choices | None,
    request: Request,
) -> contents.Data:
    setup = _setup(inputs, survey, calibrated, request)
    return contents.analysis(
        setup, smoothed, explained, chosen, lambda choices: plan_for(choices, survey, request)
    )


def refusal(
    error: BudgetError, inputs: Inputs, survey: Survey, calibrated: Calibrated, request: Request
) -> BudgetError:
    """The error again, with the report that `--json` prints."""
    trials = error.trials if isinstance(error, NonePassedError) else ()
    report = _setup(inputs, survey, calibrated, request) | contents.refusal(error, trials, survey.metrics)
    return BudgetError(str(error), error.closest, contents.jsonable(report))


def result(
    inputs: Inputs,
    survey: Survey,
    calibrated: Calibrated,
    smoothed: Smoothed,
    explained: Explanation,
    verified: Verified,
    timed: Benchmark,
    request: Request,
) -> Result:
    prepared = survey.prepared
    metrics = survey.metrics
    settings = request.settings
    choices = verified.chosen.choices
    plan = plan_for(choices, survey, request)
    graphs = [onnx.load(path) for path in verified.paths]

    report = analysis(inputs, survey, calibrated, smoothed, explained, choices, request)
    report |= contents.result(report["layers"], prepared, explained, verified, metrics, settings)
    report |= contents.in_use(graphs, prepared, choices, timed, survey.scenario, request.target.backend)
    report["plan"] = plan.to_dict()
    report["coverage"] = contents.coverage(metrics, verified, timed)
    shares_batches = not takes_one_sample(prepared.model.signature)
    shortfalls = contents.disappointments(timed, explained, choices, settings, shares_batches)
    for note in (*verified.chosen.score.notes, *shortfalls):
        warn(note)
    report["warnings"] = warned()
    source = replace(inputs.source, data=None)
    return Result(
        graphs[-1],
        plan,
        contents.jsonable(report),
        _source=source,
        _inputs=inputs.files,
        _earlier=tuple(graphs[:-1]),
    )
