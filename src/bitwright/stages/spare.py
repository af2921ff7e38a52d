"""Sets calibration samples aside for the check, where a metric counts decisions.

Such a bound is as wide as close calls are few, and a search needs fewer of them than a check does.
"""

from collections.abc import Sequence
from dataclasses import replace

from bitwright.calibration.activations import Calibrated
from bitwright.data.split import Split, picked
from bitwright.metrics.task import Task
from bitwright.records import Batch, Settings

_LEAST_FOR_SEARCH = 32  # samples. By hand: fewer would not tell where to aim


def set_aside(
    calibrated: Calibrated, split: Split, task: Task, settings: Settings
) -> tuple[Calibrated, Split]:
    """Move up to half of the search's samples, and all that it cannot afford, to `split.spare`.

    No stage has used them yet but to run the float model, and none will before the check.
    """
    unseen = calibrated.unseen
    if (
        not task.metric.counts_decisions
        or task.state
        or task.batch.group is not None
        or len(unseen) == len(split.calibration)
    ):
        return calibrated, split
    least = -(-max(_LEAST_FOR_SEARCH, settings.work.probe_samples) // task.batch.size)
    searched = max(least, len(task.affordable(unseen[: len(unseen) // 2], settings.work.search)))
    room = int(settings.work.verification / task.work) - len(split.held_out)
    count = min(len(unseen) - searched, room)
    if count <= 0:
        return calibrated, split
    used = split.calibration[:-count]
    spare = _without_copies(unseen[-count:], used, split)
    return replace(calibrated, unseen=unseen[:-count]), replace(split, calibration=used, spare=spare)


def _without_copies(batches: Sequence[Batch], used: Sequence[Batch], split: Split) -> Sequence[Batch]:
    """A copy of a sample that the weights were fitted to would flatter them."""
    known = set(split.sample_keys(used))
    return picked(batches, [at for at, x in enumerate(batches) if known.isdisjoint(split.sample_keys([x]))])
