"""The learner's settings, under LightGBM's scikit-learn names."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import FrozenInstanceError, dataclass, field
from numbers import Integral, Real
from typing import Any, cast

import numpy as np

from bitwright.boost.gradients import BINS, BINS_WORDING
from bitwright.boost.native import Array
from bitwright.boost.trees import Schema
from bitwright.support.errors import InputError

REGRESSIONS = ("regression", "l1", "huber", "quantile", "poisson", "tweedie")
OBJECTIVES = (*REGRESSIONS, "binary", "multiclass", "lambdarank")
_ALIASES = {
    **dict.fromkeys(("l2", "mse", "squared_error", "regression_l2", "mean_squared_error"), "regression"),
    **dict.fromkeys(("regression_l1", "mae", "absolute_error", "mean_absolute_error"), "l1"),
    "softmax": "multiclass",
}
_LARGE = 2**31 - 1


def objective_name(name: object) -> str:
    text = str(name).strip().lower()
    if _ALIASES.get(text, text) not in OBJECTIVES:
        raise InputError(f"There is no objective {name!r}. Choose from {', '.join(OBJECTIVES)}.")
    return _ALIASES.get(text, text)


def _metrics(given: Any) -> str | tuple[str, ...] | None:
    if given is None or isinstance(given, str):
        return given
    if not (isinstance(given, list | tuple) and all(isinstance(each, str) for each in given)):
        raise InputError(f"metric is {given!r}. Give a name, or a list of names.")
    return tuple(given) or None


def _constraints(given: Any) -> tuple[Any, ...] | None:
    """A direction for each feature, or pairs of a feature's name and its direction."""
    if given is None:
        return None
    try:
        items: list[Any] = list(given.items() if isinstance(given, Mapping) else given)
        if isinstance(given, str):  # 1,0,-1 or size:1,age:-1
            parts = (each.rpartition(":") for each in given.strip("()[] ").split(","))
            items = [(name.strip(), int(value)) if colon else int(value) for name, colon, value in parts]
        named = all(isinstance(each, tuple) for each in items)
        if set(dict(items).values() if named else items) <= {-1, 0, 1}:
            return tuple((str(each[0]), int(each[1])) if named else int(each) for each in items) or None
    except (TypeError, ValueError):
        pass
    raise InputError(
        f"monotone_constraints is {given!r:.60}. Give -1, 0 or 1 for each feature, or for some by name."
    )


def _max_delta_step(given: Any) -> float | None:
    if given is None:
        return None
    with suppress(TypeError, ValueError):
        if 0 <= float(given) < math.inf:
            return float(given)
    raise InputError(f"max_delta_step is {given!r:.60}. Give a number above 0, or 0 for no cap.")


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "objective": objective_name,
    "metric": _metrics,
    "monotone_constraints": _constraints,
    "max_delta_step": _max_delta_step,
}


def _checked(default: Any, kind: Any, allowed: Callable[[Any], bool], wording: str) -> Any:
    """A field that `Settings` checks, and converts to the type of its default."""
    return field(default=default, metadata={"rule": (kind, allowed, wording)})


def _whole(default: int, low: int, high: int = _LARGE) -> Any:
    return _checked(default, Integral, lambda x: low <= x <= high, f"a whole number from {low:,} to {high:,}")


def _real(
    default: float, allowed: Callable[[float], bool] = lambda x: x >= 0, wording: str = "that is not negative"
) -> Any:
    return _checked(default, Real, lambda x: math.isfinite(x) and allowed(x), f"a finite number {wording}")


def _flag(default: bool) -> Any:
    return _checked(default, bool | np.bool_, lambda _: True, "True or False")


@dataclass(eq=False, repr=False, kw_only=True)
class Parameters:
    """What the settings share with every estimator. docs/boosting.md describes each field.

    The defaults are LightGBM's, wherever it has the parameter, except that of `max_delta_step`.
    """

    objective: Any = None
    n_estimators: int = _whole(100, 1)
    learning_rate: float = _real(0.1, lambda x: x > 0, "above 0")
    num_leaves: int = _whole(31, 2, 131072)
    max_depth: int = _whole(-1, -_LARGE)
    min_child_samples: int = _whole(20, 0)
    min_child_weight: float = _real(1e-3)
    min_split_gain: float = _real(0.0)
    reg_alpha: float = _real(0.0)
    reg_lambda: float = _real(0.0)
    subsample: float = _real(1.0, lambda x: 0 < x <= 1, "above 0 and at most 1")
    subsample_freq: int = _whole(0, 0)
    colsample_bytree: float = _real(1.0, lambda x: 0 < x <= 1, "above 0 and at most 1")
    max_bin: int = _whole(255, 2, 65535)
    min_data_in_bin: int = _whole(3, 1)
    subsample_for_bin: int = _whole(200_000, 1)
    cat_l2: float = _real(10.0)
    cat_smooth: float = _real(10.0)
    max_cat_threshold: int = _whole(32, 1)
    max_cat_to_onehot: int = _whole(4, 1)
    min_data_per_group: int = _whole(100, 1)
    num_grad_quant_bins: int = _checked(4, Integral, lambda x: x in BINS, BINS_WORDING)
    adaptive_quant_bins: bool = _flag(True)
    stochastic_rounding: bool = _flag(True)
    monotone_constraints: Any = None
    first_metric_only: bool = _flag(False)
    max_delta_step: float | None = None


@dataclass(kw_only=True)
class Settings(Parameters):
    """Everything that decides the model, apart from the data."""

    objective: str = field(default="regression", kw_only=False)
    tweedie_variance_power: float = _real(1.5, lambda x: 1 <= x < 2, "from 1 to below 2")
    lambdarank_truncation_level: int = _whole(30, 1)
    alpha: float = _real(0.9, lambda x: x > 0, "above 0")
    metric: str | tuple[str, ...] | None = None
    eval_at: int = _whole(5, 1)
    early_stopping_rounds: int = _whole(0, 0)
    random_state: int = _whole(0, -(2**63), 2**64)

    def __setattr__(self, name: str, value: Any) -> None:
        """Each field is checked and set once. `frozen` cannot be used on a base that estimators share."""
        if name in vars(self):
            raise FrozenInstanceError(f"cannot assign to field {name!r}")
        if (own := self.__dataclass_fields__[name]).metadata:
            kind, allowed, wording = own.metadata["rule"]
            if not (isinstance(value, kind) and allowed(value)):
                raise InputError(f"{name} is {value!r}. Give {wording}.")
            value = cast(Any, type(own.default))(value)
        vars(self)[name] = _CONVERTERS[name](value) if name in _CONVERTERS else value

    def __post_init__(self) -> None:
        if self.objective == "quantile" and self.alpha >= 1:
            raise InputError(f"alpha is {self.alpha:g}. Give a quantile between 0 and 1.")

    def directions(self, schema: Schema) -> Array:
        """(feature): 1 where the prediction may only rise with it, -1 where it may only fall, or else 0."""
        names = schema.names
        given: Any = self.monotone_constraints or (0,) * len(names)
        if isinstance(given[0], tuple):
            if unknown := sorted(set(by_name := dict(given)) - set(names)):
                raise InputError(
                    f"monotone_constraints names {unknown[0]!r}, which is not a feature. Correct it."
                )
            given = [by_name.get(name, 0) for name in names]
        if len(given) != len(names):
            raise InputError(
                f"monotone_constraints has {len(given)} values, for {len(names)} features. Give one for each."
            )
        if unordered := [names[each] for each in schema.categorical if given[each]]:
            raise InputError(
                f"The categories of {unordered[0]!r} have no order. Set its monotone constraint to 0."
            )
        return np.array(given, np.int64)
