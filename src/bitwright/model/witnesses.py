"""Picks the few samples that a slow device is given."""

from collections.abc import Iterable

from bitwright import tuning
from bitwright.data.batches import some_samples
from bitwright.records import Batch, Settings, Signature


def few_samples(
    signature: Signature, batches: Iterable[Batch], work_per_sample: float, settings: Settings
) -> list[Batch]:
    """Take the first samples, each as a batch of its own if the model allows that.

    Args:
        signature: The model's.
        batches: Those on offer.
        work_per_sample: In billions of multiply-adds.
        settings: With the effort, which says how many are paid for.
    """
    affordable = int(tuning.DEVICE_SHARE * settings.work.verification / work_per_sample)
    wanted = min(max(affordable, tuning.FEWEST_DEVICE_SAMPLES), tuning.MOST_DEVICE_SAMPLES)
    taken: list[Batch] = []
    for batch in batches:
        alone = [some_samples(signature, batch, slice(place, place + 1)) for place in range(batch.size)]
        taken += alone if alone[0].size == 1 else [batch]
        if sum(each.size for each in taken) >= wanted:
            break
    return taken[:wanted]
