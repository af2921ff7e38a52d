"""The split data, as the stages receive it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from bitwright.data.split.lazy import changed, picked
from bitwright.records import Batch, DataOptions, StatePairs


@dataclass(frozen=True, eq=False)
class Split:
    """The user's data as two sequences of batches, which are read from disk each time they are used."""

    calibration: Sequence[Batch]
    """The batches to calibrate and search on."""
    held_out: Sequence[Batch]
    """The batches to verify the result on."""
    total: int
    """The usable samples in the data, of which the two parts may hold only some."""
    skipped: int
    """The samples that were unreadable or not finite."""
    fingerprint: str
    """A digest of the data, whatever the seed."""
    notes: tuple[str, ...]
    """What the user was warned of."""
    data_options: DataOptions
    """The options with the state and the length limit resolved. The metric is chosen by these."""
    keys: Callable[[Sequence[Batch]], tuple[int, ...] | None]
    """Gives the keys by which these batches' samples can be recognised in other data, if there are any."""
    seen: frozenset[int]
    """The ids of the samples that saved calibrations saw. They lead the calibration part."""
    ending_with: Callable[[Collection[int]], Sequence[Batch]]
    """Gives the calibration part batched anew, with the samples of these ids last."""
    sample_keys: Callable[[Sequence[Batch]], list[int]]
    """Gives one key for each sample of these batches, which its copies share."""
    is_independent: bool = True
    """Whether the held-out samples are known to differ from the others."""
    spare: Sequence[Batch] = ()
    """More batches to verify on, which may hold more than their share of low-margin samples."""

    @property
    def state(self) -> StatePairs:
        """The outputs that each batch hands to the next. Empty unless the data is a stream."""
        return self.data_options.state_pairs

    def calibrating_on(self, change: Callable[[Batch], Batch]) -> "Split":
        """Return the split with `change` applied to each calibration batch as it is loaded."""
        return replace(
            self,
            calibration=changed(self.calibration, change),
            ending_with=lambda ids: changed(self.ending_with(ids), change),
        )

    def calibrating_where(self, wanted: Callable[[Batch], bool]) -> "Split":
        """Return the split with only the `wanted` calibration batches, whose order is then fixed."""
        places = [place for place, batch in enumerate(self.calibration) if wanted(batch)]
        kept = picked(self.calibration, places)
        return replace(self, calibration=kept, ending_with=lambda _: kept)

    def led_by(self, place: int) -> "Split":
        """Return the split with the calibration batch at this place moved to the front."""
        if place == 0:
            return self
        others = [other for other in range(len(self.calibration)) if other != place]
        return replace(self, calibration=picked(self.calibration, [place, *others]))

    def checking_on(self, change: Callable[[Batch], Batch]) -> "Split":
        """Return the split with `change` applied to each held-out batch as it is loaded."""
        return replace(self, held_out=changed(self.held_out, change))

    def with_each(self, change: Callable[[Batch], Batch]) -> "Split":
        """Return the split with `change` applied to each batch of both parts as it is loaded."""
        return self.calibrating_on(change).checking_on(change)
