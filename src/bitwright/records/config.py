"""How sensitivity becomes a decision."""

import math
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Self

from bitwright.support.errors import InputError


def check_number(name: str, value: object, positive: bool = False, finite: bool = True) -> None:
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (number > 0 if positive else number >= 0) or (finite and math.isinf(number)):
        wanted = "above 0" if positive else "of 0 or more"
        raise InputError(f"{name} is {value!r}. Give a {'finite ' * finite}number {wanted}.")


@dataclass(frozen=True)
class EfficiencyWeights:
    """How much accuracy, size and speed each count. Only their proportions matter."""

    __module__ = "bitwright"
    accuracy: float = 0.5
    size: float = 0.3
    speed: float = 0.2

    def __post_init__(self) -> None:
        for part in fields(self):
            check_number(f"The {part.name} weight", getattr(self, part.name))
        if self.accuracy + self.size + self.speed == 0:
            raise InputError("The efficiency weights are all 0. Make at least one of them positive.")


@dataclass(frozen=True)
class NormalizationFactors:
    """The gains in size and speed past which a plan earns no more efficiency."""

    __module__ = "bitwright"
    max_size_reduction: float = 8.0
    max_speed_improvement: float = 10.0

    def __post_init__(self) -> None:
        for part in fields(self):
            check_number(part.name, getattr(self, part.name), positive=True)


@dataclass(frozen=True)
class AnalysisConfig:
    """Guard rails on a layer's sensitivity, the accuracy budget, and how plans are ranked.

    A layer's sensitivity is the share of the metric lost when that layer alone runs at 8 bits.
    """

    __module__ = "bitwright"
    sensitivity_threshold: float = 0.05
    """Above this, a layer is flagged and its activations stay in float."""
    fp32_threshold: float = 0.05
    """Above this, a layer stays in float."""
    aggressive_threshold: float = 0.01
    """Only below this may a layer go under 8 bits."""
    max_accuracy_drop_percent: float = 5.0
    efficiency_weights: EfficiencyWeights = field(default_factory=EfficiencyWeights)
    normalization_factors: NormalizationFactors = field(default_factory=NormalizationFactors)

    def __post_init__(self) -> None:
        for name in ("sensitivity_threshold", "fp32_threshold", "aggressive_threshold"):
            check_number(name, getattr(self, name), finite=False)
        check_number("The accuracy budget", self.max_accuracy_drop_percent)
        for name, kind in (
            ("efficiency_weights", EfficiencyWeights),
            ("normalization_factors", NormalizationFactors),
        ):
            if not isinstance(getattr(self, name), kind):
                raise InputError(f"{name} is {getattr(self, name)!r}. Give a bitwright.{kind.__name__}.")

    @classmethod
    def conservative(cls) -> Self:
        """A higher standard that protects more layers, so its numbers are smaller."""
        return cls(0.02, 0.02, 0.005, 2.0)

    @classmethod
    def aggressive(cls) -> Self:
        """A looser standard that lets more layers shrink."""
        return cls(0.1, 0.1, 0.05, 10.0)

    @classmethod
    def with_sensitivity_thresholds(
        cls, sensitivity_threshold: float, fp32_threshold: float, aggressive_threshold: float
    ) -> Self:
        return cls(sensitivity_threshold, fp32_threshold, aggressive_threshold)

    @classmethod
    def with_efficiency_weights(cls, accuracy: float, size: float, speed: float) -> Self:
        return cls(efficiency_weights=EfficiencyWeights(accuracy, size, speed))

    def efficiency(self, kept: float, smaller: float, faster: float) -> float:
        """The score of a plan that keeps this share of the metric and gains these factors."""
        weights, limits = self.efficiency_weights, self.normalization_factors
        score = (
            weights.accuracy * kept
            + weights.size * min(smaller / limits.max_size_reduction, 1)
            + weights.speed * min(faster / limits.max_speed_improvement, 1)
        )
        return score / (weights.accuracy + weights.size + weights.speed)
