"""Puts the samples on which a classifier is unsure where they tell most.

A sure classifier has few low-margin samples, and they alone show what a plan loses. Any samples will do for
the statistics, so these are kept for the search and the check.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from bitwright import tuning
from bitwright.calibration.activations import Calibrated
from bitwright.data.split import Split, picked
from bitwright.metrics import MetricSet
from bitwright.metrics.evaluation import FloatAnswers
from bitwright.model.prepared import Prepared
from bitwright.model.running import row_outputs
from bitwright.model.workload import Example, Workload
from bitwright.records import Batch, Settings, Tensors
from bitwright.support.cache import Cache
from bitwright.support.cluster import world
from bitwright.support.events import track


def move_last(
    prepared: Prepared,
    split: Split,
    metrics: MetricSet,
    example: Example,
    workload: Workload,
    settings: Settings,
    cache: Cache,
) -> tuple[Split, FloatAnswers]:
    """Move the third of the calibration samples with the lowest margins to the end, if a run on all is cheap.

    Returns:
        The split, and the float model's outputs that were found on the way.
    """
    batches = split.calibration
    is_affordable = len(batches) * workload.work <= settings.work.search
    can_reorder = not prepared.driver.state and not prepared.driver.adds_inputs
    if not (metrics.learns_from_float and is_affordable and can_reorder):
        return split, {}

    answers: dict[int, Tensors] = {}
    if world().is_root:
        for batch, outputs in zip(batches, _float_outputs(prepared, batches, cache), strict=True):
            metrics.learn_from_float(batch, outputs)
            if all(name in outputs and outputs[name].shape[:1] == (batch.size,) for name in example.outputs):
                for row, sample in enumerate(batch.ids.tolist()):
                    answers[sample] = {name: array[row] for name, array in outputs.items()}
    margins = world().broadcast(metrics.margins())
    by_margin = sorted(margins.keys() - split.seen, key=lambda sample: (margins[sample], sample))
    lowest = set(by_margin[: len(margins) // 3])
    return replace(split, calibration=split.ending_with(lowest)), answers


def learn_margins(
    prepared: Prepared,
    batches: Sequence[Batch],
    known: Sequence[Tensors],
    metrics: MetricSet,
    workload: Workload,
    settings: Settings,
    cache: Cache,
) -> None:
    """Show the float model's outputs to a metric whose bound gains from them, unless `move_last` has.

    Args:
        prepared: The model.
        batches: Those to calibrate on.
        known: The outputs for the first of them, which calibration found.
        metrics: What learns.
        workload: The work of a batch.
        settings: With the allowance for more.
        cache: Keeps the outputs between jobs.
    """
    if not world().is_root or not metrics.learns_from_float or metrics.margins():
        return
    affordable = workload.affordable(batches, tuning.MARGIN_LEARNING_SHARE * settings.work.search)
    all_outputs = [*known, *_float_outputs(prepared, affordable[len(known) :], cache)]
    for batch, outputs in zip(batches, all_outputs, strict=False):
        metrics.learn_from_float(batch, outputs)


def _float_outputs(prepared: Prepared, batches: Sequence[Batch], cache: Cache) -> list[Tensors]:
    def run() -> list[Tensors]:
        results = prepared.driver.run_batches(prepared.open_reference(), batches)
        return [row_outputs(outputs) for _, outputs in track(results, "find low margins", len(batches))]

    if not batches:
        return []
    return cache.kept(("answers", len(batches)), run)


def set_aside(
    calibrated: Calibrated,
    split: Split,
    metrics: MetricSet,
    example: Example,
    workload: Workload,
    settings: Settings,
) -> tuple[Calibrated, Split]:
    """Move up to half of the search's samples, and all that it cannot afford, to `split.spare`.

    Where a metric counts decisions, its bound is as wide as low margins are few, and a search needs fewer of
    them than a check does. No stage has used these samples but to run the float model, and none will before
    the check.
    """
    unseen = calibrated.unseen
    are_independent = not split.state and example.batch.group is None
    if not metrics.counts_decisions or not are_independent or len(unseen) == len(split.calibration):
        return calibrated, split

    least = math.ceil(max(tuning.LEAST_SEARCH_SAMPLES, settings.work.probe_samples) / workload.batch_size)
    first_half = unseen[: len(unseen) // 2]
    for_search = max(least, len(workload.affordable(first_half, settings.work.search)))
    room_in_check = int(settings.work.verification / workload.work) - len(split.held_out)
    count = min(len(unseen) - for_search, room_in_check)
    if count <= 0:
        return calibrated, split

    used = split.calibration[:-count]
    spare = _without_copies(unseen[-count:], used, split)
    return replace(calibrated, unseen=unseen[:-count]), replace(split, calibration=used, spare=spare)


def _without_copies(batches: Sequence[Batch], used: Sequence[Batch], split: Split) -> Sequence[Batch]:
    """A copy of a sample that the weights were fitted to would flatter them."""
    known = set(split.sample_keys(used))
    places = [place for place, batch in enumerate(batches) if known.isdisjoint(split.sample_keys([batch]))]
    return picked(batches, places)
