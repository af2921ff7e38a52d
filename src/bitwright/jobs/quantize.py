"""The main job, and `analyze`, which is its first half."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from bitwright.jobs import reporting, steps
from bitwright.jobs.inputs import Inputs, OpenModel, open_inputs
from bitwright.jobs.options import Paths, Request, request_of
from bitwright.jobs.protected import each_file
from bitwright.jobs.result import Result, check_output
from bitwright.jobs.surveying import survey
from bitwright.metrics import MetricChoice
from bitwright.recipes.costs import Candidate, Explanation
from bitwright.recipes.plan import Plan
from bitwright.recipes.rounding import Rounding
from bitwright.records import AnalysisConfig
from bitwright.report import contents
from bitwright.sources.resolve import Source
from bitwright.stages.replay import replay
from bitwright.stages.search.estimates import estimate
from bitwright.stages.search.explain import explain
from bitwright.stages.verify.held_out import held_out
from bitwright.support.cluster import world
from bitwright.support.errors import BudgetError
from bitwright.support.events import Progress
from bitwright.support.files import PathLike, check_apart, check_writable, make_folder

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
    result = run(model, data, request_of(options, metric, config, max_drop, calibration, plan), progress)
    return cast(Result, world().broadcast(result))


def analyze(
    model: Any,
    data: Any,
    max_drop: float | None = None,
    *,
    metric: MetricChoice = "auto",
    evaluate: MetricChoice | None = None,
    config: AnalysisConfig | str | None = None,
    calibration: Paths = None,
    plans: PathLike | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Each layer's sensitivity with its class and advice, and the estimated front of accuracy against size
    and speed. The arguments are those of `quantize`. Each point of the front is saved in the folder `plans`,
    if one is given, as N.plan.json.
    """
    options |= {"evaluate": evaluate}
    request = request_of(options, metric, config, max_drop, calibration)

    def preflight(opened: OpenModel) -> None:
        if plans is not None:
            folder = make_folder(plans)
            check_writable(folder / "1.plan.json")
            check_apart(folder.glob("*.plan.json"), each_file(opened.files))

    with open_inputs(model, data, request, progress, preflight) as inputs:
        return dict(world().broadcast(contents.jsonable(_analyze(inputs, request, plans))))


def run(
    model: Any, data: Any, request: Request, progress: Progress | None, out: Destination | None = None
) -> Result | None:
    """`quantize`, which first checks that the result can be saved where `out` says. Only the root gets it."""

    def preflight(opened: OpenModel) -> None:
        if out:
            check_output(opened.source, out(opened.source), opened.files, opened.model.nbytes // 4)

    with open_inputs(model, data, request, progress, preflight) as inputs:
        return _quantize(inputs, request)


def _quantize(inputs: Inputs, request: Request) -> Result | None:
    surveyed = survey(inputs.prepared, inputs.split, request)
    calibrated, split = steps.calibrate(surveyed, request)
    smoothed = steps.smooth(surveyed, calibrated)
    rounding = Rounding(smoothed, request.target.saturates, surveyed.caches.weights)
    costs = None if request.plan else steps.measure(surveyed, smoothed, rounding, calibrated.unseen, request)
    if not world().is_root:
        return None

    to_check_on = held_out(split, surveyed.workload, surveyed.stress, request.settings)
    try:
        search = None
        if costs:
            builder = steps.trial_builder(
                surveyed, smoothed, rounding, calibrated.unseen, to_check_on.counts, request
            )
            search = steps.search(surveyed, costs, builder, to_check_on, request)
            candidates = search.candidates
        else:
            candidates = (
                Candidate(replay(request.plan or Plan({}), smoothed, request.target), is_safest=True),
            )
        verified = steps.verify(surveyed, smoothed, rounding, candidates, split, to_check_on, request)
        timed = steps.time_result(surveyed, smoothed, rounding, verified, request)
    except BudgetError as error:
        raise reporting.refusal(error, inputs, surveyed, calibrated, request) from None

    explained = Explanation()
    if search:
        explained = explain(
            search.estimates, smoothed.prepared.layers, verified.chosen.choices, request.settings.prefer
        )
    return reporting.result(inputs, surveyed, calibrated, smoothed, explained, verified, timed, request)


def _analyze(inputs: Inputs, request: Request, plans: PathLike | None) -> contents.Data:
    surveyed = survey(inputs.prepared, inputs.split, request)
    calibrated, _ = steps.calibrate(surveyed, request)
    smoothed = steps.smooth(surveyed, calibrated)
    rounding = Rounding(smoothed, request.target.saturates, surveyed.caches.weights)
    costs = steps.measure(surveyed, smoothed, rounding, calibrated.unseen, request)
    if costs is None:
        return {}

    builder = steps.trial_builder(surveyed, smoothed, rounding, calibrated.unseen, {}, request)
    estimates = estimate(costs, builder, request.config_for(surveyed.metrics), request.settings)
    explained = explain(estimates, (), None, request.settings.prefer)
    if plans is not None:
        for number, point in enumerate(explained.front, 1):
            reporting.plan_for(point.choices, surveyed, request).save(Path(plans, f"{number}.plan.json"))
    return reporting.analysis(inputs, surveyed, calibrated, smoothed, explained, None, request)
