"""The learner's settings, under LightGBM's scikit-learn names."""

import math
from collections.abc import Callable
from dataclasses import FrozenInstanceError, dataclass, field
from numbers import Integral, Real
from typing import Any, cast

import numpy as np

from bitwright.boost.gradients import BINS, BINS_WORDING
from bitwright.errors import InputError

OBJECTIVES = ("regression", "binary", "multiclass", "poisson", "tweedie", "lambdarank")
_ALIASES = {"l2": "regression", "mse": "regression", "squared_error": "regression", "softmax": "multiclass"}
_LARGE = 2**31 - 1


def objective_name(name: object) -> str:
    text = str(name).strip().lower()
    if _ALIASES.get(text, text) not in OBJECTIVES:
        raise InputError(f"There is no objective {name!r}. Choose from {', '.join(OBJECTIVES)}.")
    return _ALIASES.get(text, text)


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

    The defaults are LightGBM's, wherever it has the parameter.
    """

    objective: str | None = None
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
    max_bin: int = _whole(255, 2, 255)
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


@dataclass(kw_only=True)
class Settings(Parameters):
    """Everything that decides the model, apart from the data."""

    objective: str = field(default="regression", kw_only=False)
    tweedie_variance_power: float = _real(1.5, lambda x: 1 <= x < 2, "from 1 to below 2")
    lambdarank_truncation_level: int = _whole(30, 1)
    metric: str | None = None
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
        vars(self)[name] = objective_name(value) if name == "objective" else value
