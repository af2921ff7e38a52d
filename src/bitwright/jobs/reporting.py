"""Hands what the main job's stages found to the report's layout."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from bitwright.jobs.inputs import Inputs
from bitwright.jobs.options import Request
from bitwright.jobs.result import Result
from bitwright.jobs.steps import Ready
from bitwright.recipes.catalog import Choices
from bitwright.recipes.costs import Explanation, NonePassedError
from bitwright.recipes.plan import Plan, plan_of
from bitwright.report.layout import analysis as analysis_layout
from bitwright.report.layout import result as result_layout
from bitwright.report.shortfalls import shortfall_warnings
from bitwright.stages.assess.accuracy import candidate_outcomes
from bitwright.support.errors import BudgetError
from bitwright.support.events import warn


def front_plans(explained: Explanation, ready: Ready, request: Request) -> list[Plan]:
    """Make the plan of each point of the front."""
    return [_plan(point.choices, ready, request) for point in explained.front]


def result(inputs: Inputs, ready: Ready, outcome: result_layout.Outcome, request: Request) -> Result:
    """Warn of the result's shortfalls, and gather its graphs, its plan and its report."""
    job = job_setup(inputs, ready, request)
    chosen = outcome.verified.chosen
    for warning in (*chosen.score.notes, *shortfall_warnings(outcome.assessed, job.processor)):
        warn(warning)
    plan = _plan(chosen.choices, ready, request)
    plans = front_plans(outcome.explained, ready, request)
    report = result_layout.report(job, outcome, plan, plans, ready.survey.scenario)
    *earlier, last = outcome.graphs
    source = replace(inputs.source, data=None)
    return Result(last, plan, report, _source=source, _inputs=inputs.files, _earlier=tuple(earlier))


@contextmanager
def reported_refusal(inputs: Inputs, ready: Ready, request: Request) -> Iterator[None]:
    """Give a BudgetError that leaves the block the report that `--json` prints."""
    try:
        yield
    except BudgetError as error:
        trials = error.trials if isinstance(error, NonePassedError) else ()
        safest = trials[0].score if trials else None
        candidates = candidate_outcomes(ready.survey.metrics, trials)
        report = result_layout.refusal(job_setup(inputs, ready, request), error, safest, candidates)
        raise BudgetError(str(error), error.closest, dict(report)) from None


def job_setup(inputs: Inputs, ready: Ready, request: Request) -> analysis_layout.JobSetup:
    """Gather what was asked, of which model and data."""
    survey = ready.survey
    return analysis_layout.JobSetup(
        model_name=inputs.source.name,
        prepared=ready.smoothed.prepared,
        split=survey.split,
        calibration_samples=ready.calibrated.samples,
        metrics=survey.metrics,
        config=request.config_for(survey.metrics),
        settings=request.settings,
        backend=request.target.backend,
    )


def _plan(choices: Choices, ready: Ready, request: Request) -> Plan:
    return plan_of(choices, request.settings, request.checks_for_replay(ready.survey.metrics))
