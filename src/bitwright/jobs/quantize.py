"""The main job."""

from pathlib import Path
from typing import Unpack

from bitwright.bundles.replacing import check_place
from bitwright.jobs import reporting, steps
from bitwright.jobs.analyze import analyze as analyze  # where the pickles of release 0.1 look for it
from bitwright.jobs.inputs import Inputs, OpenModel, open_inputs
from bitwright.jobs.keywords import Keywords, ModelLike, with_keywords
from bitwright.jobs.options import Paths, Request, request_of
from bitwright.jobs.result import Result, check_output
from bitwright.jobs.surveying import survey
from bitwright.metrics import MetricChoice
from bitwright.recipes.plan import Plan
from bitwright.records import AnalysisConfig
from bitwright.support.cluster import world
from bitwright.support.events import Progress
from bitwright.support.files import PathLike

# How many times smaller a result is taken to be, to check for room on the disk: float32 in 8 bits.
_USUALLY_SMALLER = 4


@with_keywords
def quantize(
    model: ModelLike,
    data: object,
    max_drop: float | None = None,
    *,
    metric: MetricChoice = "auto",
    evaluate: MetricChoice | None = None,
    config: AnalysisConfig | str | None = None,
    plan: Plan | PathLike | None = None,
    calibration: Paths = None,
    progress: Progress | None = None,
    **options: Unpack[Keywords],
) -> Result:
    """Find a small, fast model that loses at most `max_drop` percent, and check it on held-out data.

    Args:
        model: An ONNX file or ModelProto, a model folder, a hub id or a torch module.
        data: Samples of its inputs: a file or a folder; an array, or a dict or tuple of arrays; or any
            iterable of batches, texts, images or paths.
        max_drop: The budget, in percent. The default is 1, or 5 for the metrics `error` and `audio`.
        metric: What the drop is measured by: a built-in metric, several with commas between, or a function
            that compares the two models' outputs for a batch. `auto` goes by the model's task.
        evaluate: Your own score, `evaluate(model, samples)`, in place of a `metric`.
        config: Guard rails: an `AnalysisConfig`, `conservative` or `aggressive`. `max_drop` overrules its
            budget.
        plan: A `Plan` or its file, to replay and verify in place of a search.
        calibration: A file that `calibrate` wrote, or several, to reuse.
        progress: Called with a stage's name, the steps done and the steps in all.

    Returns:
        The model, with its plan and its report. Nothing is written until you save it.

    Raises:
        BudgetError: If no quantized plan keeps the budget, or the limit on size or memory.
        InputError: If the model, the data or an option cannot be used.
    """
    request = request_of(options, metric, config, max_drop, calibration, plan, evaluate)
    with open_inputs(model, data, request, progress) as inputs:
        result = _quantize(inputs, request)
    return steps.from_root(result)


def quantize_and_save(
    model: ModelLike, data: object, out: Path | None, request: Request, progress: Progress | None
) -> tuple[Result, Path] | None:
    """Like `quantize` and then `Result.save`, but find out first whether the result can be saved.

    Args:
        model: As for `quantize`.
        data: As for `quantize`.
        out: The file or folder to write, or None for the model's usual one.
        request: The other arguments of `quantize`.
        progress: As for `quantize`.

    Returns:
        On the root rank, the result and the path of its last graph. On the others, None.

    Raises:
        BudgetError: As `quantize` does.
        InputError: As `quantize` does, or if saving would lose one of the user's files.
        OutputError: If the result cannot be written.
    """
    if out is not None:
        check_place(out, request.cache)

    def preflight(opened: OpenModel) -> None:
        needs_bytes = opened.model.nbytes // _USUALLY_SMALLER
        check_output(opened.source, out or opened.source.usual_output, opened.files, needs_bytes)

    with open_inputs(model, data, request, progress, preflight) as inputs:
        result = _quantize(inputs, request)
    if result is None:
        return None
    path = out or inputs.source.usual_output
    del inputs  # saving takes memory of its own
    return result, result.save(path)


def _quantize(inputs: Inputs, request: Request) -> Result | None:
    surveyed = survey(inputs.prepared, inputs.split, request)
    ready = steps.calibrate_and_smooth(surveyed, request)
    costs = steps.measure(ready, request)
    if not world().is_root:
        return None

    held_out = steps.hold_out(ready, request)
    with reporting.reported_refusal(inputs, ready, request):
        shortlist = steps.search(ready, costs, held_out, request)
        verified = steps.verify(ready, shortlist, held_out, request)
        timed = steps.time_result(ready, verified, request)
    explained = steps.explain(ready, shortlist, verified, request)
    outcome = steps.assess(ready, explained, verified, timed, request)
    return reporting.result(inputs, ready, outcome, request)
