"""Makes the stress samples that each stage gets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bitwright import tuning
from bitwright.data.stress.base import Stressor, Use
from bitwright.data.stress.coverage import Coverage
from bitwright.model.drivers.base import Driver
from bitwright.model.drivers.stream import Stream
from bitwright.records import Batch


@dataclass(frozen=True, eq=False)
class InputSet:
    """Batches of one kind, with the driver that runs them."""

    name: str
    """What the summary calls them."""
    batches: Sequence[Batch]
    driver: Driver

    @property
    def samples(self) -> int:
        return sum(batch.size for batch in self.batches)


@dataclass(frozen=True, eq=False)
class StressSource:
    coverage: Coverage
    driver: Driver
    work: float
    """Billions of multiply-adds for one of the user's batches."""
    seed: int
    can_be_scored: bool
    """False for a user's own function, which can score only the user's own samples."""
    needs_many: bool
    """Whether the metric counts decisions, so that a check takes many samples."""

    def derive(self, batches: Sequence[Batch], use: Use, allowance: float) -> list[InputSet]:
        """Make each kind of stress samples.

        Args:
            batches: The user's own, to start from.
            use: What they are for.
            allowance: The work that the stage may spend on the user's own samples.
        """
        if use is not Use.CALIBRATION and not self.can_be_scored:
            return []
        sets = []
        for stressor in self.coverage.stressors:
            most = min(self._wanted(stressor, len(batches), use), self._affordable(stressor, use, allowance))
            derived = stressor.derive(batches, use, most, self.seed)
            if derived:
                sets.append(InputSet(stressor.name, derived, self._driver_for(stressor)))
        return sets

    def enlarged(self, inputs: InputSet, batches: Sequence[Batch]) -> InputSet | None:
        """Add to the check's stress samples of one kind, if they are few and a count on them is noisy.

        Args:
            inputs: Those that it has.
            batches: The user's own, which they were made from.
        """
        if not self.needs_many or inputs.samples > Use.SECOND_LOOK.least:
            return None
        for stressor in self.coverage.stressors:
            if stressor.name == inputs.name and stressor.can_make_more:
                more = stressor.derive(batches, Use.SECOND_LOOK, 0, self.seed)
                return replace(inputs, batches=[*inputs.batches, *more])
        return None

    def _wanted(self, stressor: Stressor, batches: int, use: Use) -> float:
        if use is Use.CALIBRATION:
            return min(stressor.share * max(batches, tuning.STRESS_CHEAP_WORK / self.work), batches)
        return tuning.STRESS_WORK_TIMES * max(batches, tuning.STRESS_FEW_BATCHES)

    def _affordable(self, stressor: Stressor, use: Use, allowance: float) -> float:
        needs_many = use is Use.CHECK and self.needs_many
        share = stressor.allowance_to_count if needs_many else stressor.allowance
        return share * allowance / self.work

    def _driver_for(self, stressor: Stressor) -> Driver:
        """A long stream carries its own state, even where the user's samples come with a recorded one."""
        if not stressor.state:
            return self.driver
        return Stream(self.driver.graphs, replace(self.driver.options, state=stressor.state))
