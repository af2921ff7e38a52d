"""The model's task, as a few runs of the float model showed it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from bitwright.data.stress.base import Use
from bitwright.data.stress.coverage import Coverage
from bitwright.metrics.metric_set import MetricSet
from bitwright.records import Batch, StatePairs, Tensors
from bitwright.records.generation import Rules

Shapes = Mapping[str, tuple[int, ...]]
_CHEAP = 1 / 8  # of an allowance
_FEWEST_SAMPLES, _OVERDRAWN = 32, 650  # set by hand; the second is the most work that those may take
# Set by hand: scoring one kind of stress samples takes at most so many times the work of the user's own
# samples, or of a few batches.
_STRESS_TIMES = 1.5
_FEW_BATCHES = 16
_CHEAP_WORK = 160  # a calibration of less gets its stress samples as if it took so much. By hand


def decisions(outputs: Tensors) -> Tensors:
    """The outputs that a metric may study: those with no more than a row for each sample."""
    return {name: array for name, array in outputs.items() if array.ndim < 3}


@dataclass(frozen=True, eq=False)
class Writing:
    """How an encoder-decoder model is used."""

    rules: Rules
    steps: int
    """In a typical text."""
    step: Tensors
    """The decoder's feeds for one cached step."""


@dataclass(frozen=True, eq=False)
class Task:
    metric: MetricSet
    batch: Batch
    outputs: Tensors
    """The float model's, for that batch."""
    work: float
    """Billions of multiply-adds for one batch."""
    state: StatePairs
    timed: Tensors
    """The inputs that latency is measured on."""
    shapes: Shapes
    """Of the layers' inputs and outputs, for those."""
    decoding: bool
    ample: int | None = None
    """The batches past which more would add little to the statistics."""
    answers: Mapping[int, Tensors] = field(default_factory=dict)
    """The float model's outputs for single samples, by their places in the data, where they are at hand."""
    writing: Writing | None = None
    traced: Tensors | None = None
    """What stands in for the timed inputs, where those take a branch that the stages do not see."""
    masked: frozenset[str] = frozenset()
    coverage: Coverage = field(default_factory=Coverage)

    @property
    def by_token(self) -> bool:
        return self.metric.name in ("perplexity", "generation")

    def sufficient(
        self, batches: Sequence[Batch], allowance: float, tokens: int, least: int = 2
    ) -> Sequence[Batch]:
        """Those that are affordable; but where each token is a sample, no costly ones past so many tokens."""
        found = self.affordable(batches, allowance, least)
        if not self.by_token:
            return found
        logits, mask = self.outputs[self.metric.outputs[0]], self.batch.mask
        each = logits.size // logits.shape[-1] if mask is None else max(int(mask.sum()), 1)
        return found[: max(-(-tokens // each), len(self.affordable(found, _CHEAP * allowance, least)))]

    def affordable(self, batches: Sequence[Batch], allowance: float, least: int = 2) -> Sequence[Batch]:
        """As many of the batches as an allowance of work pays for. Unless one will do, a small allowance is
        overdrawn to reach a few dozen samples: fewer miss the ranges, and pass a bold plan by luck.
        """
        if least > 1 and not self.by_token:
            least = max(least, min(-(-_FEWEST_SAMPLES // self.batch.size), int(_OVERDRAWN / self.work)))
        return batches[: max(int(allowance / self.work), least)]

    def state_of(self, inputs: str) -> StatePairs:
        """What is carried from batch to batch through the inputs of this name."""
        own = (stressor.state for stressor in self.coverage.stressors if stressor.name == inputs)
        return next(own, ()) or self.state

    def stress_samples(
        self, batches: Sequence[Batch], use: Use, allowance: float, seed: int
    ) -> dict[str, Sequence[Batch]]:
        """Each kind by its name, made from these batches for a stage with this allowance of work.

        A user's own function can score only the user's own samples, so it gets none.
        """
        if use is not Use.CALIBRATION and not self.metric.metric_names:
            return {}
        made = {}
        for stressor in self.coverage.stressors:
            if use is Use.CALIBRATION:
                wanted = min(stressor.share * max(len(batches), _CHEAP_WORK / self.work), len(batches))
            else:
                wanted = _STRESS_TIMES * max(len(batches), _FEW_BATCHES)
            needs_many = use is Use.CHECK and self.metric.counts_decisions
            share = stressor.allowance_to_count if needs_many else stressor.allowance
            affordable = share * allowance / self.work
            made[stressor.name] = stressor.derive(batches, use, min(wanted, affordable), seed)
        return {name: derived for name, derived in made.items() if derived}
