"""Where the marks of the report's charts go. Places are in percent, so that a chart fits any width."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Data = dict[str, Any]
_MOST_TICKS = 6
_MOST_DECADES = 8
_THRESHOLDS = {
    "aggressive_threshold": "Below it, may go under 8 bits",
    "sensitivity_threshold": "Above it, activations stay in float",
    "fp32_threshold": "Above it, stays in float",
}


def label(value: float | None, digits: int = 3) -> str:
    if value is None:
        return "not finite"
    if value and not 1e-6 <= abs(value) < 1e7:
        return f"{value:.{digits}g}"
    return np.format_float_positional(float(value), digits, fractional=False, trim="-")


def part(value: float | None, whole: float | None) -> float:
    """`value` as a percentage of `whole`, within 0 to 100."""
    return round(min(max(100 * value / whole, 0), 100), 3) if value and whole else 0


@dataclass(frozen=True)
class Axis:
    """A value that is not finite (None) lies at the high end, and one below a log axis at the low end."""

    low: float
    high: float
    ticks: tuple[float, ...]
    log: bool = False

    def x(self, value: float | None) -> float:
        if value is None:
            return 100
        if self.log:
            return part(math.log(max(value, self.low) / self.low), math.log(self.high / self.low))
        return part(value - self.low, self.high - self.low)

    def y(self, value: float | None) -> float:
        return round(100 - self.x(value), 3)


def linear(values: Iterable[float | None]) -> Axis:
    """Round ticks around the values, with room for the marks."""
    known = [value for value in values if value is not None] or [1.0]
    room = 0.04 * max(max(known) - min(known), abs(max(known))) or 1
    low, high = max(min(known) - room, 0), max(known) + room
    decade = 10 ** math.floor(math.log10((high - low) / _MOST_TICKS))
    step = next(decade * n for n in (1, 2, 5, 10) if (high - low) / (decade * n) <= _MOST_TICKS)
    ticks = tuple(n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1))
    return Axis(ticks[0], ticks[-1], ticks)


def logarithmic(values: Iterable[float | None]) -> Axis:
    """Whole decades around the positive values."""
    powers = [math.log10(value) for value in values if value and value > 0] or [0.0]
    top = math.ceil(max(powers) + 0.05)
    bottom = max(math.floor(min(powers) - 0.1), top - _MOST_DECADES)
    every = math.ceil((top - bottom + 1) / (_MOST_TICKS + 1))
    return Axis(10.0**bottom, 10.0**top, tuple(10.0**n for n in range(top, bottom - 1, -every)), log=True)


def front(points: Sequence[Data], key: str, budget: float | None) -> Data:
    """The estimated drop against one gain. A line joins the plans that no other beats on these two."""
    across = linear(point[key] for point in points)
    up = logarithmic([budget, *(point["estimated_drop"] for point in points)])
    dots = [point | {"x": across.x(point[key]), "y": up.y(point["estimated_drop"])} for point in points]
    best: list[Data] = []
    for dot in sorted(dots, key=lambda dot: (-dot["y"], -dot["x"])):
        if not best or dot["x"] > best[-1]["x"]:
            best.append(dot)
    dots.sort(key=lambda dot: dot["chosen"])  # drawn last, so on top
    return {"across": across, "up": up, "dots": dots, "lines": list(itertools.pairwise(best))}


def by_sensitivity(layers: Sequence[Data]) -> list[Data]:
    """The most sensitive first."""
    return sorted(layers, key=lambda row: -rank(row))


def rank(row: Data) -> float:
    """A layer with no figure was either not measured, or broke the model."""
    if row["class"] in (None, "pinned"):
        return -1
    return math.inf if row["sensitivity"] is None else float(row["sensitivity"])


def sensitivity(layers: Sequence[Data], config: Data) -> Data:
    rules = [(config[name], name, text) for name, text in _THRESHOLDS.items() if config[name] is not None]
    # A threshold of over 100% is switched off, and drawing it would only squash the bars.
    drawn = sorted({value for value, _, _ in rules if 0 < value <= 1})
    up = logarithmic([*drawn, *(row["sensitivity"] for row in layers)])
    return {"up": up, "rules": rules, "drawn": drawn}


def histogram(seen: Data) -> Data | None:
    """An outline in a box of 100 by 100, with counts on a log scale so that the tails show."""
    ends = [*seen["range"], *seen["extremes"], *seen["clip"]]
    if None in ends or not any(seen["counts"]):
        return None
    room = 0.03 * (max(ends) - min(ends)) or 1
    across = Axis(min(ends) - room, max(ends) + room, ())
    edges = np.linspace(seen["range"][0], seen["range"][1], len(seen["counts"]) + 1).tolist()
    tallest = math.log1p(max(seen["counts"]))
    steps = "".join(
        f"V{100 - 92 * math.log1p(count) / tallest:.0f}H{across.x(edge):.1f}"
        for count, edge in zip(seen["counts"], edges[1:], strict=True)
    )
    return {"path": f"M{across.x(edges[0]):.1f} 100{steps}V100Z", "clip": [across.x(x) for x in seen["clip"]]}
