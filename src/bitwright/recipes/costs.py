"""What was measured about recipes and plans: the values that the later stages hand on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from bitwright.recipes.catalog import Choices, Recipe
from bitwright.records import Score


@dataclass(frozen=True)
class Cost:
    """One recipe's price for one layer."""

    loss: float
    """The metric's smooth loss with this layer alone changed: measured, or scaled from a measurement."""
    nbytes: int
    seconds: float
    """As measured on this machine."""
    planned: float
    """The seconds that the search goes by: see `stages.measure.latency`."""


@dataclass(frozen=True)
class LayerCosts:
    probed: Recipe
    """The 8-bit recipe that was run to find the layer's sensitivity."""
    loss: float
    costs: Mapping[Recipe, Cost]
    unchanged: Recipe
    pinned: str = ""
    """Why it must stay unchanged, if it must."""


@dataclass(frozen=True)
class Link:
    """Two neighbouring layers, and the conversion time paid if only one is integer: infinite if none may."""

    first: str
    second: str
    seconds: float


@dataclass(frozen=True)
class Costs:
    """All that the search knows before it runs a plan."""

    layers: Mapping[str, LayerCosts]
    links: tuple[Link, ...]
    float_bytes: int
    float_seconds: float
    power: int = 2
    """The metric's drop grows as the loss to half this power."""


@dataclass(frozen=True)
class Trial:
    """A plan that was built and run."""

    choices: Choices
    score: Score
    loss: float
    nbytes: int


@dataclass(frozen=True)
class Builder:
    """How the search reaches the model, which it knows nothing else about."""

    run: Callable[[Choices], Trial]
    weigh: Callable[[Choices], int]


@dataclass(frozen=True)
class Verdict:
    """What a layer's sensitivity allows."""

    sensitivity: float | None
    """The share of the metric lost when this layer alone runs at 8 bits."""
    level: str
    advice: str
    allowed: tuple[Recipe, ...]


@dataclass(frozen=True)
class FrontPoint:
    choices: Choices
    drop: float
    smaller: float
    faster: float


@dataclass(frozen=True)
class Explanation:
    """What a search found. A replay has none of it."""

    verdicts: Mapping[str, Verdict] = field(default_factory=dict)
    reasons: Mapping[str, str] = field(default_factory=dict)
    front: tuple[FrontPoint, ...] = ()
    trials: tuple[Trial, ...] = ()


@dataclass(frozen=True, eq=False)
class Verified:
    rungs: tuple[Trial, ...]
    """On held-out data, safest first. Only the last may have failed."""
    chosen: Trial
    path: Path
    """The chosen plan's file, in the scratch store."""
    external: bool
    seconds: Mapping[int, float] = field(default_factory=dict)
    """The latencies of the rungs that had to be timed to choose between them, by their places."""
    reach: Mapping[str, int] = field(default_factory=dict)
    """The most held-out samples that each effort would score, from the one in use upwards."""


@dataclass(frozen=True)
class Benchmark:
    float_seconds: float
    seconds: float
    float_loading: Mapping[str, float | None]
    loading: Mapping[str, float | None]
    threads: int
