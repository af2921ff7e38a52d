"""What was measured about recipes and plans: the values that the later stages hand on.

A **loss** is the metric's smooth measure of change, which about adds up over layers. A **drop** is the share
of the metric that a plan loses, which the budget limits.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bitwright import tuning
from bitwright.backends import Footprint
from bitwright.data.stress.coverage import Extent
from bitwright.recipes.catalog import Choices, Recipe
from bitwright.records import Score
from bitwright.records.chat import Replies
from bitwright.records.findings import DeviceCheck, Stop
from bitwright.support.errors import BudgetError

# From measuring to the search


@dataclass(frozen=True)
class Cost:
    """One recipe's price for one layer."""

    loss: float
    """With this layer alone changed: measured, or scaled from a measurement."""
    nbytes: int
    """In the file."""
    seconds: float
    """In one call, by the cost model."""
    memory: int = 0
    """Its part in the peak, in bytes. Like the time, it is an estimate."""


@dataclass(frozen=True)
class LayerCosts:
    """One layer's sensitivity, and the price of each recipe that it is offered."""

    probed: Recipe
    """The 8-bit recipe that was run to find the layer's sensitivity."""
    loss: float
    """That recipe's."""
    costs: Mapping[Recipe, Cost]
    unchanged: Recipe
    """The recipe that keeps its weights as the user gave them."""
    pinned: str = ""
    """Why it must stay unchanged, if it must."""

    def of_weights_alone(self, bits: float) -> Cost | None:
        """Return the price of the first recipe of this width that keeps the activations, if it has one."""
        for recipe, cost in self.costs.items():
            if recipe.bits == bits and recipe.keeps_activations:
                return cost
        return None


@dataclass(frozen=True)
class Link:
    """Two neighbouring layers, and the time lost if their kernels differ: infinite if they may not."""

    first: str
    second: str
    seconds: float


@dataclass(frozen=True)
class Costs:
    """All that the search knows before it runs a plan."""

    layers: Mapping[str, LayerCosts]
    """By name."""
    links: tuple[Link, ...]
    in_float: Cost
    """The whole float model's."""
    other: Cost
    """What lies outside the layers."""
    power: int = 2
    """The metric's drop grows as the loss to half this power."""
    is_held_to_float: bool = False
    """Whether the default plan must be no heavier and no slower than the float model."""

    @property
    def as_light_as_float(self) -> float:
        """The memory that such a plan is kept under if it can be, which leaves room for what is missed."""
        of_float_weights = self.in_float.memory - self.other.memory
        return self.other.memory + tuning.AS_LIGHT_AS_FLOAT * of_float_weights


# Plans that were run


@dataclass(frozen=True)
class Trial:
    """A plan that was built and run."""

    choices: Choices
    score: Score
    """On the user's own samples."""
    loss: float
    """On the same."""
    nbytes: int
    """Of its files."""
    stress: Mapping[str, Score] = field(default_factory=dict)
    """Its score on each kind of stress samples, unless the user's own ruled it out."""
    forecast: float = 0.0
    """Of a trial in the search: the highest bound to expect on held-out data, in its score's units."""
    seconds: float | None = None
    """Of a verified plan: the search's estimate of its latency."""
    device: DeviceCheck | None = None
    """Of a verified plan that was run on the target's device. Its scores are then carried over to that."""


class NonePassedError(BudgetError):
    """Plans were verified, and none may ship. It holds their `trials`, for the report of the failure."""

    def __init__(self, message: str, closest: float, trials: Sequence[Trial] = ()) -> None:
        super().__init__(message, closest)
        self.trials = trials


@dataclass(frozen=True)
class Builder:
    """How the search reaches the model, which it knows nothing else about."""

    run: Callable[[Choices], Trial]
    """Builds a plan, and scores it on the search's samples."""
    weigh: Callable[[Choices], int]
    """Builds a plan, and only counts the bytes of its files."""


# From the search to the report


@dataclass(frozen=True)
class Verdict:
    """What a layer's sensitivity allows."""

    sensitivity: float | None
    """The share of the metric lost when this layer alone runs at 8 bits. None if it is pinned."""
    level: str
    """`low`, `moderate`, `high`, `critical` or `pinned`."""
    advice: str
    allowed: tuple[Recipe, ...]


@dataclass(frozen=True)
class FrontPoint:
    """A plan on the front that trades accuracy for size and speed, with its estimates."""

    choices: Choices
    drop: float
    """In percent."""
    smaller: float
    """How many times smaller it is than the float model."""
    faster: float
    """How many times faster it is."""


@dataclass(frozen=True)
class Explanation:
    """What a search found. A replay has none of it."""

    verdicts: Mapping[str, Verdict] = field(default_factory=dict)
    """By layer name."""
    reasons: Mapping[str, str] = field(default_factory=dict)
    """Why each layer got its recipe."""
    front: tuple[FrontPoint, ...] = ()
    """From the smallest drop to the largest."""
    trials: tuple[Trial, ...] = ()
    """The plans that the search ran, in order."""
    by_width: Mapping[str, Mapping[float, float]] = field(default_factory=dict)
    """For each layer and width, the estimated share of the metric that its rounded weights alone lose."""
    restraint: Stop | None = None
    """What would keep the chosen plan from getting clearly smaller, were there no budget at all."""
    is_held_to_float: bool = False
    """Whether a clearly smaller plan of no more loss was passed over, as heavier or slower than float."""


# From the search to the result


@dataclass(frozen=True)
class Candidate:
    """A plan to verify."""

    choices: Choices
    seconds: float | None = None
    """The search's estimate."""
    is_safest: bool = False
    """Whether it may ship on its drop alone, if no plan is confirmed. Only the first such plan that
    keeps the budget counts."""
    relative_drop: float | None = None
    """Its estimated drop, over that of the plan aimed for. None if it is not to be passed over for that."""
    share_of_safest: float = 0.0
    """Its estimated drop over that of the first plan that `is_safest`. With 0 it is tried in any case."""


@dataclass(frozen=True, eq=False)
class Verified:
    """The plan that ships, and what it was checked on."""

    trials: tuple[Trial, ...]
    """Those that were scored on held-out data, safest first."""
    chosen: Trial
    paths: tuple[Path, ...]
    """The chosen plan's files, in the scratch store."""
    reach: Mapping[str, int]
    """The most held-out samples that each effort would score, from the one in use upwards."""
    extents: Mapping[str, Extent]
    """Of each set of inputs that the chosen plan was checked on."""


@dataclass(frozen=True)
class TokenRates:
    """Tokens a second."""

    reading: float
    writing: float


@dataclass(frozen=True)
class Benchmark:
    """The measured latency and loading of the result, beside the float model's."""

    float_seconds: float | None
    """None, like `seconds`, if the CPU only stands in for the target's device."""
    seconds: float | None
    rewritten_seconds: float | None
    """The float model's, after the rewrites that are exact."""
    float_loading: Footprint
    loading: Footprint
    threads: int
    empty_inputs: tuple[str, ...] = ()
    """The kinds of empty input that both models were seen to take."""
    token_rates: tuple[TokenRates, ...] = ()
    """Of a chat model: the float model's, and then the result's."""
    replies: tuple[Replies, ...] = ()
    """Of a chat model, for the report."""
