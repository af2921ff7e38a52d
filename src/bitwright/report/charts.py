"""Where the marks of the report's charts go. Places are in percent, so that a chart fits any width."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from bitwright.report.types import Activations, AnalyzedLayer, Config, FrontPoint

# All of these were chosen by eye.
_MOST_TICKS = 6
_MOST_DECADES = 8
_LINEAR_MARGIN = 0.04  # of the values' span, at each end
_DECADES_ABOVE = 0.05  # the least room over the largest value of a log axis
_DECADES_BELOW = 0.1  # and under the smallest
_HISTOGRAM_MARGIN = 0.03  # of its span, at each end
_TALLEST_BIN = 92  # percent of the box
_LEAST_POSITIONAL = 1e-6  # a label outside these two has an exponent
_MOST_POSITIONAL = 1e7


def label(value: float | None, digits: int = 3) -> str:
    """Write a figure to so many significant digits, and without an exponent unless it is extreme."""
    if value is None:
        return "not finite"
    if value and not _LEAST_POSITIONAL <= abs(value) < _MOST_POSITIONAL:
        return f"{value:.{digits}g}"
    return np.format_float_positional(float(value), digits, fractional=False, trim="-")


def part(value: float | None, whole: float | None) -> float:
    """Return `value` as a percentage of `whole`, within 0 to 100."""
    if not value or not whole:
        return 0
    percentage = 100 * value / whole
    return round(min(max(percentage, 0), 100), 3)


@dataclass(frozen=True)
class Axis:
    """A value that is not finite (None) lies at the high end, and one below a log axis at the low end."""

    low: float
    high: float
    ticks: tuple[float, ...]
    log: bool = False

    def x(self, value: float | None) -> float:
        """A value's place from the left, if the axis runs across."""
        if value is None:
            return 100
        if self.log:
            return part(math.log(max(value, self.low) / self.low), math.log(self.high / self.low))
        return part(value - self.low, self.high - self.low)

    def y(self, value: float | None) -> float:
        """A value's place from the top, if the axis runs up."""
        return round(100 - self.x(value), 3)


def linear(values: Iterable[float | None]) -> Axis:
    """Make an axis of round ticks around the values, with room for the marks."""
    known = [value for value in values if value is not None] or [1.0]
    least = min(known)
    greatest = max(known)
    room = _LINEAR_MARGIN * max(greatest - least, abs(greatest)) or 1
    low = max(least - room, 0)
    high = greatest + room
    decade = 10 ** math.floor(math.log10((high - low) / _MOST_TICKS))
    steps = [decade * factor for factor in (1, 2, 5, 10)]
    step = next(step for step in steps if (high - low) / step <= _MOST_TICKS)
    ticks = tuple(number * step for number in range(math.floor(low / step), math.ceil(high / step) + 1))
    return Axis(ticks[0], ticks[-1], ticks)


def logarithmic(values: Iterable[float | None]) -> Axis:
    """Make an axis of whole decades around the positive values."""
    powers = [math.log10(value) for value in values if value and value > 0] or [0.0]
    top = math.ceil(max(powers) + _DECADES_ABOVE)
    bottom = max(math.floor(min(powers) - _DECADES_BELOW), top - _MOST_DECADES)
    decades_per_tick = math.ceil((top - bottom + 1) / (_MOST_TICKS + 1))
    ticks = tuple(10.0**power for power in range(top, bottom - 1, -decades_per_tick))
    return Axis(10.0**bottom, 10.0**top, ticks, log=True)


@dataclass(frozen=True)
class Dot:
    """A plan's place in a chart."""

    point: FrontPoint
    x: float
    y: float


@dataclass(frozen=True)
class FrontChart:
    across: Axis
    up: Axis
    dots: list[Dot]
    """The chosen plan's is the last, so that it is drawn on top."""
    lines: list[tuple[Dot, Dot]]
    """They join the plans that no other beats on this chart's two figures."""


def front(
    points: Sequence[FrontPoint], gain: Literal["estimated_smaller", "estimated_faster"], budget: float | None
) -> FrontChart:
    """Chart the plans' estimated drops against one of their gains, on an axis that holds the budget."""
    gains = [point[gain] or 0 for point in points]
    across = linear(gains)
    up = logarithmic([budget, *(point["estimated_drop"] for point in points)])
    dots = [
        Dot(point, across.x(times), up.y(point["estimated_drop"]))
        for point, times in zip(points, gains, strict=True)
    ]
    unbeaten: list[Dot] = []
    for dot in sorted(dots, key=lambda dot: (-dot.y, -dot.x)):
        if not unbeaten or dot.x > unbeaten[-1].x:
            unbeaten.append(dot)
    dots.sort(key=lambda dot: dot.point["chosen"])
    return FrontChart(across, up, dots, list(itertools.pairwise(unbeaten)))


def rank(layer: AnalyzedLayer) -> float:
    """A layer's sensitivity for sorting: -1 if it was not measured, and infinite if it broke the model."""
    if layer["class"] in (None, "pinned"):
        return -1
    if layer["sensitivity"] is None:
        return math.inf
    return float(layer["sensitivity"])


def by_sensitivity(layers: Sequence[AnalyzedLayer]) -> list[AnalyzedLayer]:
    """Sort layers with the most sensitive first."""
    return sorted(layers, key=lambda layer: -rank(layer))


@dataclass(frozen=True)
class SensitivityChart:
    up: Axis
    rules: list[tuple[float, str, str]]
    """Each threshold's value, name and effect."""
    drawn: list[float]
    """The values that get a line."""


def sensitivity(layers: Sequence[AnalyzedLayer], config: Config) -> SensitivityChart:
    """Chart the layers' sensitivities against the config's thresholds."""
    thresholds = [
        (config["aggressive_threshold"], "aggressive_threshold", "Below it, may go under 8 bits"),
        (config["sensitivity_threshold"], "sensitivity_threshold", "Above it, activations stay in float"),
        (config["fp32_threshold"], "fp32_threshold", "Above it, stays in float"),
    ]
    rules = [(value, name, effect) for value, name, effect in thresholds if value is not None]
    # A threshold of over 100% is switched off, and drawing it would only squash the bars.
    drawn = sorted({value for value, _, _ in rules if 0 < value <= 1})
    up = logarithmic([*drawn, *(layer["sensitivity"] for layer in layers)])
    return SensitivityChart(up, rules, drawn)


@dataclass(frozen=True)
class Histogram:
    path: str
    """Its outline as an SVG path, in a box of 100 by 100."""
    clip: tuple[float, float]
    """The places of the clip points."""


def histogram(activations: Activations) -> Histogram | None:
    """Chart a layer's input with counts on a log scale, so that the tails show. None if it has no chart."""
    counts = activations["counts"]
    given = [*activations["range"], *activations["extremes"], *activations["clip"]]
    ends = [end for end in given if end is not None]
    if len(ends) < len(given) or not any(counts):
        return None
    first_edge, last_edge, _, _, low_clip, high_clip = ends

    room = _HISTOGRAM_MARGIN * (max(ends) - min(ends)) or 1
    across = Axis(min(ends) - room, max(ends) + room, ())
    edges = np.linspace(first_edge, last_edge, len(counts) + 1).tolist()
    tallest = math.log1p(max(counts))
    path = f"M{across.x(edges[0]):.1f} 100"
    for count, right_edge in zip(counts, edges[1:], strict=True):
        top = 100 - _TALLEST_BIN * math.log1p(count) / tallest
        path += f"V{top:.0f}H{across.x(right_edge):.1f}"
    return Histogram(f"{path}V100Z", (across.x(low_clip), across.x(high_clip)))
