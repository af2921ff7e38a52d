"""What was measured about layers and plans."""

from collections.abc import Mapping
from dataclasses import dataclass

from bitwright.recipes.plan import Recipe
from bitwright.records.score import Score

Choices = Mapping[str, Recipe]
"""Each layer's recipe, by the layer's name."""


@dataclass(frozen=True)
class Cost:
    """One recipe's price for one layer."""

    loss: float
    """The metric's smooth loss with this layer alone changed: measured, or scaled from a measurement."""
    nbytes: int
    seconds: float
    """As measured on this machine."""
    planned: float
    """The seconds that the search goes by: see `analysis.latency`."""


@dataclass(frozen=True)
class Finding:
    """One layer's menu."""

    name: str
    probed: Recipe
    """The 8-bit recipe that was run to find the layer's sensitivity."""
    loss: float
    costs: Mapping[Recipe, Cost]


@dataclass(frozen=True)
class Link:
    """Two neighbouring layers, and the conversion time paid if only one of them is integer."""

    first: str
    second: str
    seconds: float


@dataclass(frozen=True)
class Trial:
    """A plan that was built and run."""

    choices: Choices
    score: Score
    loss: float
    nbytes: int


@dataclass(frozen=True)
class Measured:
    """All that the search knows before it runs a plan."""

    findings: Mapping[str, Finding]
    links: tuple[Link, ...]
    float_bytes: int
    float_seconds: float


@dataclass(frozen=True)
class Verdict:
    """What a layer's sensitivity allows."""

    sensitivity: float
    """The share of the metric lost when this layer alone runs at 8 bits."""
    level: str
    advice: str
    allowed: tuple[Recipe, ...]


@dataclass(frozen=True)
class Point:
    """A plan with its estimated totals."""

    choices: Choices
    loss: float
    nbytes: float
    seconds: float
    planned: float
