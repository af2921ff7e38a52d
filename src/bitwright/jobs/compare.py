"""Measures any model against the one that it was made from."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Unpack

from bitwright.backends import REFERENCE
from bitwright.data.split import Split, open_data
from bitwright.jobs.inputs import load_one_graph, workspace
from bitwright.jobs.keywords import CompareKeywords, ModelLike, with_keywords
from bitwright.jobs.options import Request, request_of
from bitwright.jobs.result import Result
from bitwright.metrics import MetricChoice
from bitwright.metrics.on_device import carried_to_device
from bitwright.model.model import Model
from bitwright.model.teacher import Teacher
from bitwright.report.layout.comparison import comparison
from bitwright.report.types import Comparison
from bitwright.sources.resolve import resolve_model
from bitwright.stages.assess.comparison import assess_comparison
from bitwright.stages.compare import pair
from bitwright.stages.compare.interface import common_signature
from bitwright.stages.survey import first_runs
from bitwright.support.errors import InputError
from bitwright.support.events import Progress
from bitwright.support.scratch import Scratch

# The most samples that are scored from each side of the split. Set by hand: about 2,000 in all, in the
# split's own proportions.
_MOST_CALIBRATION_SAMPLES = 1536
_MOST_HELD_OUT_SAMPLES = 512


@dataclass(frozen=True, eq=False)
class _Inputs:
    names: tuple[str, str]
    reference: Model
    """Model A, whose driver knows how such a model is called."""
    sides: Sequence[pair.ComparedModel]
    """Both models, made to take and give the same types."""
    split: Split
    scratch: Scratch


@with_keywords
def compare(
    a: ModelLike | Result,
    b: ModelLike | Result,
    data: object,
    max_drop: float | None = None,
    *,
    metric: MetricChoice = "auto",
    evaluate: MetricChoice | None = None,
    progress: Progress | None = None,
    **options: Unpack[CompareKeywords],
) -> Comparison:
    """Measure what `b` loses against `a`, how their sizes and speeds compare, and where they diverge.

    Args:
        a: The reference, of one graph. It is named as for `quantize`, or is a `Result`.
        b: The model to measure, likewise. Any tool may have made it.
        data: As for `quantize`.
        max_drop: A budget for `b`, in percent. With this, `max_error` or `strict`, the comparison's `passed`
            says whether `b` keeps its budgets.
        metric: As for `quantize`.
        evaluate: As for `quantize`.
        progress: As for `quantize`.

    Returns:
        The figures. A budget that is not kept raises nothing.

    Raises:
        InputError: If a model, the data or an option cannot be used, or the models' interfaces differ.
    """
    request = request_of(options, metric, max_drop=max_drop, evaluate=evaluate)
    has_budget = max_drop is not None or request.settings.strict or request.metric.max_error is not None
    with _open_pair(_as_model(a), _as_model(b), data, request, progress) as inputs:
        return _compare(inputs, request, has_budget)


def _compare(inputs: _Inputs, request: Request, has_budget: bool) -> Comparison:
    settings = request.settings
    backend = request.target.backend
    sides = inputs.sides
    split = inputs.split
    signature = sides[0].common

    runs = [side.open() for side in sides]
    metrics, example = first_runs.choose_metrics(runs[0], signature, split, request.metric, inputs.scratch)
    driver = inputs.reference.for_data(example.batch, split.data_options).driver
    call = first_runs.choose_call(runs[0], driver, signature, example.batch, settings.batch_size)
    divergence, notes, work_per_batch = pair.diverge(sides, runs, split, metrics, example)
    if backend != REFERENCE:
        runs[1] = sides[1].open(backend)
    score = pair.score(runs, metrics, split, settings.work.verification / work_per_batch)

    device = None
    seconds = None
    if backend.device:
        device = pair.on_device(sides[1], runs, backend.device, split, work_per_batch, settings)
        score = carried_to_device(metrics, score, device)
    else:
        del runs  # the timing loads sessions of its own
        seconds = pair.time(sides, backend, call.inputs, settings.threads)

    nbytes = [side.loaded.nbytes for side in sides]
    compared = assess_comparison(metrics, score, nbytes, seconds, device, has_budget, settings.strict)
    return comparison(
        inputs.names, metrics, split, compared, backend, call, settings.threads, divergence, notes
    )


def _as_model(model: ModelLike | Result) -> ModelLike:
    if not isinstance(model, Result):
        return model
    if len(model.graphs) > 1:
        raise InputError("`compare` takes one graph at a time. Give one of the result's `graphs`.")
    return model.model


@contextmanager
def _open_pair(
    a: ModelLike, b: ModelLike, data: object, request: Request, progress: Progress | None
) -> Iterator[_Inputs]:
    """Find and load both models, and split the data. All are valid while the context lasts."""
    with (
        workspace(progress, request.target) as scratch,
        resolve_model(a, data, request.data_options) as first,
        resolve_model(b, first.data, first.data_options) as second,
    ):
        reference = load_one_graph(replace(first, data_options=second.data_options), "compare", scratch)
        other = load_one_graph(second, "compare", scratch)
        sides = pair.pair(reference, other, scratch)
        with open_data(
            second.data,
            common_signature(reference.driver.data_signature, other.driver.data_signature),
            reference.driver.options,
            request.settings.seed,
            max_calibration=_MOST_CALIBRATION_SAMPLES,
            max_held_out=_MOST_HELD_OUT_SAMPLES,
        ) as split:
            for source in (first, second):
                if source.export_check:
                    source.export_check.on_samples(split.calibration)
            completed = split.with_each(Teacher(reference, scratch).complete)
            yield _Inputs((first.name, second.name), reference, sides, completed, scratch)
