"""The settings from which LightGBM's `refit` computes leaves, as a model file lists them."""

import math

from bitwright.boost.objectives.steps import largest_step
from bitwright.boost.settings import Settings
from bitwright.boost.trees import Ensemble, NamedValues


def lightgbm_objective(objective: str) -> str:
    """Return the name under which LightGBM's files know an objective."""
    return "regression_l1" if objective == "l1" else objective


def refit_parameters(model: Ensemble, settings: Settings) -> NamedValues:
    """List the settings under LightGBM's names. Without them it would refit any model by squared error."""
    max_delta_step = largest_step(settings) / settings.learning_rate
    values = {
        "objective": lightgbm_objective(model.objective),
        "num_class": model.outputs,
        "learning_rate": settings.learning_rate,
        "max_delta_step": max_delta_step if math.isfinite(max_delta_step) else 0,
        "lambda_l1": settings.reg_alpha,
        "lambda_l2": settings.reg_lambda,
        "alpha": settings.alpha,
        "tweedie_variance_power": settings.tweedie_variance_power,
        "lambdarank_truncation_level": settings.lambdarank_truncation_level,
    }
    return tuple((name, str(value)) for name, value in values.items())
