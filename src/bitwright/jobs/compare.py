"""Measures any model against the one that it was made from."""

from typing import Any

from bitwright.backends import REFERENCE
from bitwright.data.split import open_data
from bitwright.graph.load import load
from bitwright.jobs.inputs import workspace
from bitwright.jobs.options import request_of
from bitwright.jobs.result import Result
from bitwright.metrics import MetricChoice
from bitwright.model.drivers.base import Driver
from bitwright.model.model import Model
from bitwright.report import contents
from bitwright.sources.resolve import resolve_model
from bitwright.stages.compare import pair
from bitwright.stages.survey import first_runs
from bitwright.support.errors import InputError
from bitwright.support.events import Progress

_MOST_SAMPLES = {"max_calibration": 1536, "max_held_out": 512}
_SEARCH_ONLY = (
    "prefer",
    "cpu",
    "target",
    "runtime",
    "max_size",
    "max_memory",
    "keep_float",
    "tune_for",
    "stress",
)


def compare(
    a: Any,
    b: Any,
    data: Any,
    max_drop: float | None = None,
    *,
    metric: MetricChoice = "auto",
    evaluate: MetricChoice | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> dict[str, Any]:
    """What `b` loses against `a` on `data`, how their sizes and speeds compare, and where they diverge.

    Each model is named as for `quantize`, or is a `Result`; any tool may have made `b`. With `max_drop`,
    `passed` says whether `b` keeps that budget. `options` are `batch_size` and `threads` for the timing,
    `strict`, `max_error`, `effort`, `seed`, and those that say how to read the data.
    """
    if unused := set(options).intersection(_SEARCH_ONLY):
        raise InputError(
            f"The option {min(unused)!r} steers a search, and `compare` does none. Leave it out."
        )
    request = request_of(options | {"evaluate": evaluate}, metric, None, max_drop)
    gate = max_drop is not None or request.settings.strict or request.metric.max_error is not None
    if any(isinstance(each, Result) and len(each.graphs) > 1 for each in (a, b)):
        raise InputError("`compare` takes one graph at a time. Give one of the result's `graphs`.")
    a, b = (each.model if isinstance(each, Result) else each for each in (a, b))
    with (
        workspace(progress) as scratch,
        resolve_model(a, data, request.data_options) as first,
        resolve_model(b, first.data, first.data_options) as second,
    ):
        models, settings = (
            pair.pair([load(source.alone("compare"), scratch) for source in (first, second)], scratch),
            request.settings,
        )
        with open_data(
            second.data, models[0].common, second.data_options, settings.seed, **_MOST_SAMPLES
        ) as split:
            for source in (first, second):
                if source.export_check:
                    source.export_check.on_samples(split.calibration)
            runs = [model.open() for model in models]
            common = models[0].common
            metrics, example = first_runs.choose_metrics(runs[0], common, split, request.metric, scratch)
            float_model = Model((models[0].loaded,), Driver((models[0].loaded,), split.data_options))
            driver = float_model.for_data(example.batch, split.data_options).driver
            call = first_runs.choose_call(runs[0], driver, common, example.batch, settings.batch_size)
            diverged, notes, work = pair.diverge(models, runs, split, metrics, example)
            score = pair.score(runs, metrics, split, settings.work.verification / work)
            del runs
            setup = contents.heading("comparison") | contents.scored_on(metrics, split)
            before, after = pair.time(models, call.inputs, settings.threads)
    sizes = [model.loaded.nbytes for model in models]
    times = {"a_seconds": before, "b_seconds": after, "runtime": REFERENCE.version}
    found = {
        "models": {"a": first.name, "b": second.name},
        "size": {"a_bytes": sizes[0], "b_bytes": sizes[1], "smaller": sizes[0] / sizes[1]},
        "accuracy": contents.accuracy(metrics, score, gate) | {"failure": score.failure},
        "speed": times | contents.speed(call, (), settings.threads, before, after),
        "divergence": diverged,
        "warnings": [*setup["warnings"], *score.notes, *notes],
    } | contents.verdict(metrics, score, settings.strict, gate)
    return dict(contents.jsonable(setup | found))
