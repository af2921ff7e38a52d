"""How much work one batch is, and so how many batches a stage can afford."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from bitwright import tuning
from bitwright.records import Batch, Tensors


@dataclass(frozen=True, eq=False)
class Example:
    """The first batch of the data, and the float model's outputs for it."""

    batch: Batch
    outputs: Tensors


@dataclass(frozen=True)
class Workload:
    work: float
    """Billions of multiply-adds for one batch. Allowances are in the same unit."""
    batch_size: int
    tokens: int | None = None
    """In one batch, if each token counts as a sample."""
    ample_batches: int | None = None
    """More than so many would add little to the statistics."""

    def affordable(self, batches: Sequence[Batch], allowance: float, least: int = 2) -> Sequence[Batch]:
        """The first batches, as many as an allowance pays for.

        Args:
            batches: Those on offer.
            allowance: Of work. Unless one batch will do, it is overdrawn to reach a few dozen samples.
            least: The batches to take whatever they cost.
        """
        if least > 1 and self.tokens is None:
            wanted = math.ceil(tuning.FEWEST_SAMPLES / self.batch_size)
            least = max(least, min(wanted, int(tuning.MOST_OVERDRAWN / self.work)))
        return batches[: max(int(allowance / self.work), least)]

    def sufficient(
        self, batches: Sequence[Batch], allowance: float, tokens: int, least: int = 2
    ) -> Sequence[Batch]:
        """Like `affordable`; but where each token is a sample, no costly batches past so many `tokens`."""
        affordable = self.affordable(batches, allowance, least)
        if self.tokens is None:
            return affordable
        cheap = self.affordable(affordable, tuning.CHEAP_TOKENS_SHARE * allowance, least)
        return affordable[: max(math.ceil(tokens / self.tokens), len(cheap))]
