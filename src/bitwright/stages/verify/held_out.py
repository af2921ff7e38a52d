"""Chooses what plans are checked on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from bitwright.data.split import Split, joined
from bitwright.data.stress.base import Use
from bitwright.data.stress.batches import LARGEST_BATCH, LargeBatches, takes_any_batch
from bitwright.data.stress.coverage import Coverage
from bitwright.metrics.checks import SAMPLES
from bitwright.model.stress import InputSet, StressSource
from bitwright.model.workload import Workload
from bitwright.records import Batch, Settings
from bitwright.records.settings import EFFORTS

MOST_HELD_OUT = 1024  # the split's default cap
_LARGE_BATCH_WORK = 200  # billions of multiply-adds. By hand: it bounds the memory of one run


@dataclass(frozen=True, eq=False)
class HeldOut:
    own: InputSet
    """The user's samples, and then the spare ones."""
    spare: int
    """How many of those batches are spare, and so for the leading metric alone."""
    stress: tuple[InputSet, ...]
    coverage: Coverage
    reach: Mapping[str, int]
    """The most samples that each effort would score, from the one in use upwards."""
    enlarged: Callable[[InputSet], InputSet | None]
    """See `StressSource.enlarged`."""

    @cached_property
    def counts(self) -> dict[str, int]:
        """The samples of each kind."""
        return {inputs.name: inputs.samples for inputs in (self.own, *self.stress)}


def held_out(split: Split, workload: Workload, stress: StressSource, settings: Settings) -> HeldOut:
    """Take as many of the held-out samples as the effort pays for, and make stress samples from those."""
    allowance = settings.work.verification
    batches = workload.affordable(split.held_out, allowance)
    own = InputSet(SAMPLES, joined(batches, split.spare), stress.driver)
    derived = stress.derive(batches, Use.CHECK, allowance)
    reach = _reach(split, workload, settings)
    enlarged = partial(stress.enlarged, batches=batches)
    return HeldOut(own, len(split.spare), tuple(derived), stress.coverage, reach, enlarged)


def with_large_batches(data: HeldOut, workload: Workload, settings: Settings) -> HeldOut:
    """Add the user's samples again in large batches, for plans whose results depend on the batch."""
    driver = data.own.driver
    batches: Sequence[Batch] = data.own.batches[: len(data.own.batches) - data.spare]
    size = max(settings.batch_size, LARGEST_BATCH if settings.stress else 0)
    can_merge = takes_any_batch(driver.signature, batches[0]) and not driver.state and not driver.adds_inputs
    if size <= batches[0].size or not can_merge:
        return data
    stressor = LargeBatches(size)
    merged = stressor.derive(batches, Use.CHECK, _LARGE_BATCH_WORK / workload.work, settings.seed)
    return replace(data, stress=(*data.stress, InputSet(stressor.name, merged, driver)))


def _reach(split: Split, workload: Workload, settings: Settings) -> dict[str, int]:
    sizes = [batch.size for batch in split.held_out]
    held = sum(sizes)
    # Where far less than a quarter is held out of plenty, the split's own cap has been reached.
    is_capped = split.total > 5 * held and split.total > MOST_HELD_OUT // 4
    most = held if is_capped else max(MOST_HELD_OUT, held)

    efforts = list(EFFORTS)
    reach = {}
    for effort in efforts[efforts.index(settings.effort) :]:
        batches = max(int(EFFORTS[effort].verification / workload.work), 2)
        reach[effort] = min(batches * held // len(sizes), most)
    return reach
