"""The user's guard rails: how a layer's sensitivity limits its recipes, and how plans are ranked."""

import math
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Self

from bitwright.support.errors import InputError


def check_number(name: str, value: object, positive: bool = False, finite: bool = True) -> None:
    """Check that an option is a real number of 0 or more. A bool is not a number here.

    Args:
        name: What the message calls the option.
        value: What the user gave.
        positive: Whether 0 is refused too.
        finite: Whether infinity is refused.

    Raises:
        InputError: The value is not such a number.
    """
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        is_large_enough = number > 0 if positive else number >= 0
        is_small_enough = math.isfinite(number) or not finite
        if is_large_enough and is_small_enough:
            return
    kind = "finite number" if finite else "number"
    bound = "above 0" if positive else "of 0 or more"
    raise InputError(f"{name} is {value!r}. Give a {kind} {bound}.")


def _check_class(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise InputError(f"{name} is {value!r}. Give a bitwright.{kind.__name__}.")


@dataclass(frozen=True)
class EfficiencyWeights:
    """How much accuracy, size and speed each count in a plan's efficiency. Only their proportions matter.

    Attributes:
        accuracy: The weight of the share of the metric that a plan keeps.
        size: The weight of how many times smaller it is.
        speed: The weight of how many times faster it is.

    Raises:
        InputError: A weight is negative or not a finite number, or all three are 0.
    """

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
    """The gains in size and speed past which a plan earns no more efficiency.

    Attributes:
        max_size_reduction: A plan that is this many times smaller gets the whole weight of size.
        max_speed_improvement: A plan that is this many times faster gets the whole weight of speed.

    Raises:
        InputError: A factor is not a finite number above 0.
    """

    __module__ = "bitwright"
    max_size_reduction: float = 8.0
    max_speed_improvement: float = 10.0

    def __post_init__(self) -> None:
        for part in fields(self):
            check_number(part.name, getattr(self, part.name), positive=True)


@dataclass(frozen=True)
class AnalysisConfig:
    """Guard rails on a layer's sensitivity, the accuracy budget, and how plans are ranked.

    A layer's sensitivity is the share of the metric lost when that layer alone runs at 8 bits. The budget
    does most of the work: the thresholds bind under a loose budget, or when they are lowered.

    Attributes:
        sensitivity_threshold: A layer whose sensitivity is above this is flagged, and its activations stay in
            float.
        fp32_threshold: A layer whose sensitivity is above this stays in float.
        aggressive_threshold: Only a layer whose sensitivity is below this may go under 8 bits.
        max_accuracy_drop_percent: The budget: the most of the metric that may be lost, in percent. A job's
            `max_drop` overrules it.
        efficiency_weights: How accuracy, size and speed count when `prefer="balanced"` ranks plans.
        normalization_factors: The gains past which a plan ranks no higher.

    Raises:
        InputError: A threshold or the budget is negative or not a number, the budget is infinite, or one of
            the last two attributes is not of its class.
    """

    __module__ = "bitwright"
    sensitivity_threshold: float = 0.05
    fp32_threshold: float = 0.05
    aggressive_threshold: float = 0.01
    max_accuracy_drop_percent: float = 5.0
    efficiency_weights: EfficiencyWeights = field(default_factory=EfficiencyWeights)
    normalization_factors: NormalizationFactors = field(default_factory=NormalizationFactors)

    def __post_init__(self) -> None:
        check_number("sensitivity_threshold", self.sensitivity_threshold, finite=False)
        check_number("fp32_threshold", self.fp32_threshold, finite=False)
        check_number("aggressive_threshold", self.aggressive_threshold, finite=False)
        check_number("The accuracy budget", self.max_accuracy_drop_percent)
        _check_class("efficiency_weights", self.efficiency_weights, EfficiencyWeights)
        _check_class("normalization_factors", self.normalization_factors, NormalizationFactors)

    @classmethod
    def conservative(cls) -> Self:
        """Return a higher standard, which protects more layers and has a budget of 2%.

        Its thresholds are smaller than the defaults: 0.02, 0.02 and 0.005.
        """
        return cls(
            sensitivity_threshold=0.02,
            fp32_threshold=0.02,
            aggressive_threshold=0.005,
            max_accuracy_drop_percent=2.0,
        )

    @classmethod
    def aggressive(cls) -> Self:
        """Return a looser standard, which lets more layers shrink and has a budget of 10%.

        Its thresholds are larger than the defaults: 0.1, 0.1 and 0.05.
        """
        return cls(
            sensitivity_threshold=0.1,
            fp32_threshold=0.1,
            aggressive_threshold=0.05,
            max_accuracy_drop_percent=10.0,
        )

    @classmethod
    def with_sensitivity_thresholds(
        cls, sensitivity_threshold: float, fp32_threshold: float, aggressive_threshold: float
    ) -> Self:
        """Return the default config with other thresholds.

        Args:
            sensitivity_threshold: Above this, a layer's activations stay in float.
            fp32_threshold: Above this, a layer stays in float.
            aggressive_threshold: Only below this may a layer go under 8 bits.

        Raises:
            InputError: A threshold is negative or not a number.
        """
        return cls(sensitivity_threshold, fp32_threshold, aggressive_threshold)

    @classmethod
    def with_efficiency_weights(cls, accuracy: float, size: float, speed: float) -> Self:
        """Return the default config with other `EfficiencyWeights`. Only their proportions matter.

        Args:
            accuracy: The weight of the share of the metric that a plan keeps.
            size: The weight of how many times smaller it is.
            speed: The weight of how many times faster it is.

        Raises:
            InputError: A weight is negative or not a finite number, or all three are 0.
        """
        return cls(efficiency_weights=EfficiencyWeights(accuracy, size, speed))

    def efficiency(self, kept: float, smaller: float, faster: float) -> float:
        """Score a plan, for ranking it among others.

        Args:
            kept: The share of the metric that it keeps, such as 0.98.
            smaller: How many times smaller it is than the float model.
            faster: How many times faster it is.

        Returns:
            The weighted mean of `kept` and the two gains, each as a share of its normalization factor and at
            most 1. A plan that loses nothing and reaches both factors scores 1.
        """
        weights = self.efficiency_weights
        size_gain = min(smaller / self.normalization_factors.max_size_reduction, 1)
        speed_gain = min(faster / self.normalization_factors.max_speed_improvement, 1)
        score = weights.accuracy * kept + weights.size * size_gain + weights.speed * speed_gain
        return score / (weights.accuracy + weights.size + weights.speed)
