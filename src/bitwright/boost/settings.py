"""The learner's settings, under LightGBM's scikit-learn names."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import FrozenInstanceError, dataclass, field
from numbers import Integral, Real
from typing import Any, NamedTuple, Self, SupportsFloat, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from bitwright.boost.arrays import Array
from bitwright.boost.gradients import ALLOWED_BINS, BINS_WORDING
from bitwright.boost.interactions import Groups, convert_groups, membership
from bitwright.boost.schema import Schema
from bitwright.support.errors import InputError

T = TypeVar("T")

ObjectiveFunction = Callable[..., tuple[ArrayLike, ArrayLike]]
"""From (y_true, raw scores), and then weight and group if it likes, to gradients and hessians."""
MetricResult = tuple[str, float, bool]
"""A metric's name, its value, and whether higher is better."""
MetricFunction = Callable[..., MetricResult | list[MetricResult]]
"""From (y_true, predictions), and then weight and group if it likes, to one result or a list of them."""
Directions = tuple[int, ...] | tuple[tuple[str, int], ...]
"""A direction (-1, 0 or 1) for each feature, or pairs of a feature's name and its direction."""

REGRESSIONS = ("regression", "l1", "huber", "quantile", "poisson", "tweedie")
OBJECTIVES = (*REGRESSIONS, "binary", "multiclass", "lambdarank")
_ALIASES = {
    **dict.fromkeys(("l2", "mse", "squared_error", "regression_l2", "mean_squared_error"), "regression"),
    **dict.fromkeys(("regression_l1", "mae", "absolute_error", "mean_absolute_error"), "l1"),
    "softmax": "multiclass",
}
_LARGEST_INT32 = 2**31 - 1


class Constraints(NamedTuple):
    """The monotone and the interaction constraints, matched to the features."""

    directions: Array  # (feature): 1 if the prediction may only rise with it, -1 if only fall, or else 0
    groups: Array  # (group, feature): whether it is in the group


def objective_name(name: object) -> str:
    """Return the name in `OBJECTIVES` that a name or an alias stands for, in any letter case.

    Raises:
        InputError: If there is no such objective.
    """
    text = str(name).strip().lower()
    objective = _ALIASES.get(text, text)
    if objective not in OBJECTIVES:
        raise InputError(f"There is no objective {name!r}. Choose from {', '.join(OBJECTIVES)}.")
    return objective


def _convert_metric(given: object) -> str | tuple[str, ...] | None:
    if given is None or isinstance(given, str):
        return given
    if not (isinstance(given, list | tuple) and all(isinstance(name, str) for name in given)):
        raise InputError(f"metric is {given!r}. Give a name, or a list of names.")
    return tuple(given) or None


def _constraint_items(given: object) -> list[Any]:
    """List the directions, or the pairs of a name and a direction. Text is `1,0,-1` or `size:1,age:-1`."""
    if isinstance(given, Mapping):
        return list(given.items())
    if not isinstance(given, Iterable):
        raise TypeError("not a list")
    if not isinstance(given, str):
        return list(given)
    items: list[int | tuple[str, int]] = []
    for part in given.strip("()[] ").split(","):
        name, colon, direction = part.rpartition(":")
        if colon:
            items.append((name.strip(), int(direction)))
        else:
            items.append(int(direction))
    return items


def _convert_directions(given: object) -> Directions | None:
    if given is None:
        return None
    with suppress(TypeError, ValueError):
        items = _constraint_items(given)
        if not items:
            return None
        if all(isinstance(item, tuple) for item in items):
            if set(dict(items).values()) <= {-1, 0, 1}:
                return tuple((str(name), int(direction)) for name, direction in items)
        elif set(items) <= {-1, 0, 1}:
            return tuple(map(int, items))
    raise InputError(
        f"monotone_constraints is {given!r:.60}. Give -1, 0 or 1 for each feature, or for some by name."
    )


def _convert_max_delta_step(given: object) -> float | None:
    if given is None:
        return None
    with suppress(TypeError, ValueError):
        if isinstance(given, str | SupportsFloat) and 0 <= float(given) < math.inf:
            return float(given)
    raise InputError(f"max_delta_step is {given!r:.60}. Give a number above 0, or 0 for no cap.")


# The fields that take several forms. Each of the others states its rule beside its default.
_CONVERTERS: dict[str, Callable[[object], object]] = {
    "objective": objective_name,
    "metric": _convert_metric,
    "monotone_constraints": _convert_directions,
    "max_delta_step": _convert_max_delta_step,
    "interaction_constraints": convert_groups,
}


def _checked(default: T, is_allowed: Callable[[object], bool], wording: str) -> T:
    """Declare a field that `Settings` checks, and converts to the type of its default."""
    return field(
        default=default, metadata={"is_allowed": is_allowed, "wording": wording, "type": type(default)}
    )


def _whole(default: int, low: int, high: int = _LARGEST_INT32) -> int:
    def is_allowed(value: object) -> bool:
        return isinstance(value, Integral) and low <= int(value) <= high

    return _checked(default, is_allowed, f"a whole number from {low:,} to {high:,}")


def _real(default: float, is_in_range: Callable[[float], bool], wording: str) -> float:
    def is_allowed(value: object) -> bool:
        return isinstance(value, Real) and math.isfinite(value) and is_in_range(float(value))

    return _checked(default, is_allowed, f"a finite number {wording}")


def _not_negative(default: float) -> float:
    return _real(default, lambda value: value >= 0, "that is not negative")


def _positive(default: float) -> float:
    return _real(default, lambda value: value > 0, "above 0")


def _share(default: float) -> float:
    return _real(default, lambda value: 0 < value <= 1, "above 0 and at most 1")


def _flag(default: bool) -> bool:
    return _checked(default, lambda value: isinstance(value, bool | np.bool_), "True or False")


def _gradient_bins(default: int) -> int:
    def is_allowed(value: object) -> bool:
        return isinstance(value, Integral) and int(value) in ALLOWED_BINS

    return _checked(default, is_allowed, BINS_WORDING)


@dataclass(eq=False, repr=False, kw_only=True)
class Parameters:
    """What the settings share with every estimator. The estimators' docstrings describe each field.

    The defaults are LightGBM's, wherever it has the parameter, except that of `max_delta_step`.
    A checkpoint holds a hash of the fields in this order.
    """

    objective: str | ObjectiveFunction | None = None
    n_estimators: int = _whole(100, low=1)
    learning_rate: float = _positive(0.1)
    num_leaves: int = _whole(31, low=2, high=131072)
    max_depth: int = _whole(-1, low=-_LARGEST_INT32)
    min_child_samples: int = _whole(20, low=0)
    min_child_weight: float = _not_negative(1e-3)
    min_split_gain: float = _not_negative(0.0)
    reg_alpha: float = _not_negative(0.0)
    reg_lambda: float = _not_negative(0.0)
    subsample: float = _share(1.0)
    subsample_freq: int = _whole(0, low=0)
    colsample_bytree: float = _share(1.0)
    max_bin: int = _whole(255, low=2, high=65535)
    min_data_in_bin: int = _whole(3, low=1)
    subsample_for_bin: int = _whole(200_000, low=1)
    cat_l2: float = _not_negative(10.0)
    cat_smooth: float = _not_negative(10.0)
    max_cat_threshold: int = _whole(32, low=1)
    max_cat_to_onehot: int = _whole(4, low=1)
    min_data_per_group: int = _whole(100, low=1)
    num_grad_quant_bins: int = _gradient_bins(4)
    adaptive_quant_bins: bool = _flag(True)
    stochastic_rounding: bool = _flag(True)
    monotone_constraints: Sequence[int | tuple[str, int]] | Array | Mapping[str, int] | str | None = None
    first_metric_only: bool = _flag(False)
    max_delta_step: float | None = None
    interaction_constraints: Iterable[Iterable[int | str]] | str | None = None


@dataclass(kw_only=True)
class Settings(Parameters):
    """Everything that decides the model, apart from the data. Each field is checked once, and then fixed.

    Raises:
        InputError: If a value is not allowed.
    """

    objective: str = field(default="regression", kw_only=False)
    monotone_constraints: Directions | None = None
    interaction_constraints: Groups | None = None
    tweedie_variance_power: float = _real(1.5, lambda power: 1 <= power < 2, "from 1 to below 2")
    lambdarank_truncation_level: int = _whole(30, low=1)
    alpha: float = _positive(0.9)
    metric: str | tuple[str, ...] | None = None
    eval_at: int = _whole(5, low=1)
    early_stopping_rounds: int = _whole(0, low=0)
    random_state: int = _whole(0, low=-(2**63), high=2**64)

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Build settings from what a user gave, by field name. The values may be of any type."""
        return cls(**values)

    def __setattr__(self, name: str, value: object) -> None:
        # `frozen=True` cannot be used, since the estimators share the base class and may be changed.
        if name in vars(self):
            raise FrozenInstanceError(f"cannot assign to field {name!r}")
        rule = self.__dataclass_fields__[name].metadata
        if not rule:
            vars(self)[name] = _CONVERTERS[name](value)
        elif rule["is_allowed"](value):
            vars(self)[name] = rule["type"](value)
        else:
            raise InputError(f"{name} is {value!r}. Give {rule['wording']}.")

    def __post_init__(self) -> None:
        if self.objective == "quantile" and self.alpha >= 1:
            raise InputError(f"alpha is {self.alpha:g}. Give a quantile between 0 and 1.")

    def constraints(self, schema: Schema) -> Constraints:
        """Match the constraints to the features of a schema.

        Raises:
            InputError: If they do not match the features, or a categorical feature has a direction.
        """
        names = schema.names
        directions = _directions_in_order(self.monotone_constraints, names)
        if len(directions) != len(names):
            raise InputError(
                f"monotone_constraints has {len(directions)} values, for {len(names)} features. "
                "Give one for each."
            )
        for feature in schema.categorical:
            if directions[feature]:
                raise InputError(
                    f"The categories of {names[feature]!r} have no order. Set its monotone constraint to 0."
                )
        return Constraints(directions, membership(self.interaction_constraints, names))


def _directions_in_order(constraints: Directions | None, names: Sequence[str]) -> Array:
    if constraints is None:
        return np.zeros(len(names), np.int64)
    by_name = dict(pair for pair in constraints if isinstance(pair, tuple))
    if not by_name:
        return np.array(constraints, np.int64)
    unknown = set(by_name) - set(names)
    if unknown:
        raise InputError(f"monotone_constraints names {min(unknown)!r}, which is not a feature. Correct it.")
    return np.array([by_name.get(name, 0) for name in names], np.int64)
