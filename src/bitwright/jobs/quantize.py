"""The main job, and `analyze`, which is its first half."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import onnx

from bitwright.calibration.activations import Calibrated
from bitwright.data.split import Split
from bitwright.data.stress.batches import takes_one_sample
from bitwright.graph.load import Loaded
from bitwright.graph.prepare import Prepared
from bitwright.jobs.inputs import input_files, open_inputs
from bitwright.jobs.options import Paths, Request, request_of
from bitwright.jobs.protected import each_file
from bitwright.jobs.result import Result, check_output
from bitwright.jobs.surveying import survey
from bitwright.metrics import MetricChoice
from bitwright.metrics.checks import SAMPLES
from bitwright.metrics.task import Task
from bitwright.recipes.catalog import Choices
from bitwright.recipes.costs import Candidate, Explanation, NonePassedError
from bitwright.recipes.encoder import Encoder
from bitwright.recipes.plan import Plan, plan_of, recipes_for
from bitwright.records import LEAST_FOR_BOUND, AnalysisConfig
from bitwright.records.generation import ENCODER
from bitwright.report import contents
from bitwright.sources.resolve import Source
from bitwright.stages import benchmark, build, calibrate, prepare, refit, smooth, spare
from bitwright.stages.measure.costs import measure
from bitwright.stages.search.candidates import choose
from bitwright.stages.search.estimates import estimate
from bitwright.stages.search.explain import explain
from bitwright.stages.verify.plans import Graphs, held_out, verify
from bitwright.support.cache import Cache
from bitwright.support.cluster import world
from bitwright.support.errors import BudgetError
from bitwright.support.events import Progress, warn, warned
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
    request, found = request_of(options, metric, config, max_drop, calibration), {}

    def preflight(source: Source, loaded: Loaded) -> None:
        if plans is not None:
            folder, inputs = make_folder(plans), each_file(input_files(data, request, loaded))
            check_writable(folder / "1.plan.json")
            check_apart(folder.glob("*.plan.json"), inputs)

    with open_inputs(model, data, request, progress, preflight) as (source, prepared, split):
        task, split, cache, calibrated, encoder = _first_stages(prepared, split, request)
        settings, config = request.settings, request.config_for(task.metric)
        if costs := measure(encoder, calibrated.unseen, task, settings, cache):
            builder = build.builder(encoder, calibrated.unseen, task, settings, cache, {})
            explained = explain(estimate(costs, builder, config, settings), (), None, settings.prefer)
            found = contents.setup(source.name, task, split, calibrated, config, settings)
            found = contents.analysis(
                found, encoder.smoothed, explained, None, planner := _planner(request, task)
            )
            for number, point in enumerate(explained.front if plans is not None else (), 1):
                planner(point.choices).save(Path(plans or "", f"{number}.plan.json"))
        return dict(world().broadcast(contents.jsonable(found)))


def run(
    model: Any, data: Any, request: Request, progress: Progress | None, out: Destination | None = None
) -> Result | None:
    """`quantize`, which first checks that the result can be saved where `out` says. Only the root gets it."""

    def preflight(source: Source, loaded: Loaded) -> None:
        if out:
            check_output(source, out(source), input_files(data, request, loaded), loaded.nbytes // 4)

    with open_inputs(model, data, request, progress, preflight) as (source, prepared, split):
        return _quantize(source, prepared, split, request, input_files(data, request, prepared.original))


def _first_stages(
    prepared: Prepared, split: Split, request: Request
) -> tuple[Task, Split, Cache, Calibrated, Encoder]:
    task, split, kept = survey(prepared, split, request)
    calibrated = calibrate.calibrate(
        prepared, split, task, request.settings, kept.statistics, request.calibrations
    )
    if world().is_root:
        prepare.learn_from_float(prepared, split, calibrated.answers, task, request.settings, kept.scores)
    calibrated, split = spare.set_aside(calibrated, split, task, request.settings)
    planned = recipes_for(request.plan or Plan({}), prepared.layers + prepared.products)
    prepared = prepare.with_products(prepared, task, request.settings, planned)
    smoothed = smooth.smooth(prepared, calibrated.statistics, task, kept.statistics)
    encoder = Encoder(smoothed, request.target, kept.weights)
    return task, split, kept.scores, calibrated, encoder


def _planner(request: Request, task: Task) -> Callable[[Choices], Plan]:
    return partial(plan_of, settings=request.settings, judged=request.judged(task.metric))


def _quantize(
    source: Source, prepared: Prepared, split: Split, request: Request, inputs: tuple[PathLike, ...]
) -> Result | None:
    task, split, cache, calibrated, encoder = _first_stages(prepared, split, request)
    prepared = replace(prepared, layers=encoder.smoothed.prepared.layers)
    settings, config, planner = request.settings, request.config_for(task.metric), _planner(request, task)
    costs = None if request.plan else measure(encoder, calibrated.unseen, task, settings, cache)
    if not world().is_root:
        return None
    setup = partial(contents.setup, source.name, task, split, calibrated, config, settings)
    checked_on = held_out(split, task, settings)
    search = None

    def finish(choices: Choices) -> Graphs:
        return build.files(encoder, choices, refit.refit(encoder, choices, split.calibration, task, settings))

    try:
        if costs:
            builder = build.builder(encoder, calibrated.unseen, task, settings, cache, checked_on.counts)
            has_bound = split.is_independent and checked_on.counts[SAMPLES] >= LEAST_FOR_BOUND
            search = choose(costs, builder, config, settings, has_bound)
            candidates = search.candidates
        else:
            candidates = (Candidate(build.replay(request.plan or Plan({}), encoder), is_safest=True),)
        verified = verify(candidates, finish, prepared, checked_on, task, settings, cache)
        encoder.clear()
        timed = benchmark.benchmark(verified, partial(build.files, encoder, {}), prepared, task, settings)
    except BudgetError as error:
        tried = error.rungs if isinstance(error, NonePassedError) else ()
        refusal = contents.jsonable(setup() | contents.refusal(error, tried, task.metric))
        raise BudgetError(str(error), error.closest, refusal) from None
    choices = verified.chosen.choices
    explained = (
        explain(search.estimates, prepared.layers, choices, settings.prefer) if search else Explanation()
    )
    report = contents.analysis(setup(), encoder.smoothed, explained, choices, planner)
    plan, graphs = planner(choices), {path.stem: onnx.load(path) for path in verified.paths}
    report |= contents.result(report["layers"], prepared, explained, verified, task.metric, settings)
    report |= contents.in_use(graphs.values(), prepared, choices, timed, task) | {"plan": plan.to_dict()}
    report["coverage"] = contents.coverage(task.metric, verified, timed)
    shares_batches = not takes_one_sample(prepared.original.signature)
    notes = [
        *verified.chosen.score.notes,
        *contents.disappointments(timed, explained, choices, settings, shares_batches),
    ]
    for note in notes:
        warn(note)
    report["warnings"] = warned()
    *_, model = graphs.values()
    source, encoding = replace(source, data=None), graphs.get(ENCODER)
    return Result(model, plan, contents.jsonable(report), _source=source, _inputs=inputs, _encoder=encoding)
