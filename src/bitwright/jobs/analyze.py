"""The first half of the main job: what each layer's precision costs, without a result."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from bitwright.jobs import reporting, steps
from bitwright.jobs.inputs import Inputs, OpenModel, open_inputs
from bitwright.jobs.keywords import Keywords, ModelLike, with_keywords
from bitwright.jobs.options import Paths, Request, request_of
from bitwright.jobs.protected import each_file
from bitwright.jobs.surveying import survey
from bitwright.metrics import MetricChoice
from bitwright.recipes.plan import Plan
from bitwright.records import AnalysisConfig
from bitwright.report.layout.analysis import analysis
from bitwright.report.types import Analysis
from bitwright.stages.assess.layers import summarize_layers
from bitwright.support.events import Progress
from bitwright.support.files import PathLike, check_apart, check_writable, make_folder


@with_keywords
def analyze(
    model: ModelLike,
    data: object,
    max_drop: float | None = None,
    *,
    metric: MetricChoice = "auto",
    evaluate: MetricChoice | None = None,
    config: AnalysisConfig | str | None = None,
    calibration: Paths = None,
    plans: PathLike | None = None,
    progress: Progress | None = None,
    **options: Unpack[Keywords],
) -> Analysis:
    """Measure each layer's sensitivity, and estimate the front of accuracy against size and speed.

    Args:
        model: As for `quantize`.
        data: As for `quantize`.
        max_drop: The budget, in percent, that the front is drawn around.
        metric: As for `quantize`.
        evaluate: As for `quantize`.
        config: As for `quantize`.
        calibration: As for `quantize`.
        plans: A folder in which to save each point of the front, as N.plan.json.
        progress: As for `quantize`.

    Returns:
        Each layer with its class and advice, and the front.

    Raises:
        InputError: If the model, the data or an option cannot be used.
        OutputError: If the plans cannot be written.
    """
    request = request_of(options, metric, config, max_drop, calibration, evaluate=evaluate)

    def preflight(opened: OpenModel) -> None:
        if plans is not None:
            folder = make_folder(plans)
            check_writable(folder / "1.plan.json")
            check_apart(folder.glob("*.plan.json"), each_file(opened.files))

    with open_inputs(model, data, request, progress, preflight) as inputs:
        return steps.from_root(_analyze(inputs, request, plans))


def _analyze(inputs: Inputs, request: Request, folder: PathLike | None) -> Analysis | None:
    surveyed = survey(inputs.prepared, inputs.split, request)
    ready = steps.calibrate_and_smooth(surveyed, request)
    costs = steps.measure(ready, request)
    if costs is None:  # the root alone gets them
        return None

    explained = steps.estimate_front(ready, costs, request)
    layers = summarize_layers(ready.smoothed)
    plans = reporting.front_plans(explained, ready, request)
    if folder is not None:
        _save_plans(plans, folder)
    return analysis(reporting.job_setup(inputs, ready, request), explained, plans, layers)


def _save_plans(plans: Sequence[Plan], folder: PathLike) -> None:
    for number, plan in enumerate(plans, 1):
        plan.save(Path(folder, f"{number}.plan.json"))
