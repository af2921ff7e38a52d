"""The learner's settings, under LightGBM's scikit-learn names."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from bitwright.boost.gradients import check_bins
from bitwright.errors import InputError

OBJECTIVES = ("regression", "binary", "multiclass", "poisson", "tweedie", "lambdarank")
_ALIASES = {"l2": "regression", "mse": "regression", "squared_error": "regression", "softmax": "multiclass"}
_LARGE = 2**31 - 1
_WHOLE = {
    "n_estimators": (1, _LARGE),
    "num_leaves": (2, 131072),
    "max_depth": (-_LARGE, _LARGE),
    "min_child_samples": (0, _LARGE),
    "subsample_freq": (0, _LARGE),
    "subsample_for_bin": (1, _LARGE),
    "max_bin": (2, 255),
    "min_data_in_bin": (1, _LARGE),
    "max_cat_threshold": (1, _LARGE),
    "max_cat_to_onehot": (1, _LARGE),
    "min_data_per_group": (1, _LARGE),
    "lambdarank_truncation_level": (1, _LARGE),
    "early_stopping_rounds": (0, _LARGE),
    "eval_at": (1, _LARGE),
    "random_state": (-(2**63), 2**64),
}
_NOT_NEGATIVE = ("min_split_gain", "min_child_weight", "reg_alpha", "reg_lambda", "cat_l2", "cat_smooth")
_REAL: dict[str, tuple[Callable[[float], bool], str]] = dict.fromkeys(
    _NOT_NEGATIVE, (lambda value: value >= 0, "that is not negative")
) | {
    "learning_rate": (lambda value: value > 0, "above 0"),
    "subsample": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "colsample_bytree": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "tweedie_variance_power": (lambda value: 1 <= value < 2, "from 1 to below 2"),
}


def objective_name(name: object) -> str:
    text = str(name).strip().lower()
    if _ALIASES.get(text, text) not in OBJECTIVES:
        raise InputError(f"There is no objective {name!r}. Choose from {', '.join(OBJECTIVES)}.")
    return _ALIASES.get(text, text)


@dataclass(frozen=True)
class Settings:
    """Everything that decides the model, apart from the data. docs/boosting.md describes each field."""

    objective: str = "regression"
    n_estimators: int = 100
    learning_rate: float = 0.1
    num_leaves: int = 31
    max_depth: int = -1
    min_child_samples: int = 20
    min_child_weight: float = 1e-3
    min_split_gain: float = 0.0
    reg_alpha: float = 0.0
    reg_lambda: float = 0.0
    subsample: float = 1.0
    subsample_freq: int = 0
    colsample_bytree: float = 1.0
    max_bin: int = 255
    min_data_in_bin: int = 3
    subsample_for_bin: int = 200_000
    cat_l2: float = 10.0
    cat_smooth: float = 10.0
    max_cat_threshold: int = 32
    max_cat_to_onehot: int = 4
    min_data_per_group: int = 100
    num_grad_quant_bins: int = 4
    adaptive_quant_bins: bool = True
    stochastic_rounding: bool = True
    tweedie_variance_power: float = 1.5
    lambdarank_truncation_level: int = 30
    metric: str | None = None
    eval_at: int = 5
    early_stopping_rounds: int = 0
    random_state: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "objective", objective_name(self.objective))
        check_bins(self.num_grad_quant_bins, "num_grad_quant_bins")
        object.__setattr__(self, "num_grad_quant_bins", int(self.num_grad_quant_bins))
        for name, (low, high) in _WHOLE.items():
            value = getattr(self, name)
            if not isinstance(value, Integral) or not low <= int(value) <= high:
                raise InputError(f"{name} is {value!r}. Give a whole number from {low:,} to {high:,}.")
            object.__setattr__(self, name, int(value))
        for name, (allowed, wording) in _REAL.items():
            value = getattr(self, name)
            if not isinstance(value, Real) or not math.isfinite(value) or not allowed(float(value)):
                raise InputError(f"{name} is {value!r}. Give a finite number {wording}.")
            object.__setattr__(self, name, float(value))
        for name in ("adaptive_quant_bins", "stochastic_rounding"):
            if not isinstance(value := getattr(self, name), bool | np.bool_):
                raise InputError(f"{name} is {value!r}. Give True or False.")
            object.__setattr__(self, name, bool(value))
