"""Boosted trees on quantized gradients: the same model, bit for bit, on any number of threads and ranks.

`estimators` and `jobs` are the two ways in. Both state a problem for `training.train`, which bins the
features (`binning`), and then in each round computes gradients (`objectives`) and grows trees (`growing`).
The result is a `Model`, which predicts (`predicting`) and is saved and loaded (`formats`).
"""

from importlib import import_module
from typing import TYPE_CHECKING

from bitwright.support.errors import InputError

if TYPE_CHECKING:
    from bitwright.boost.estimators import Classifier, Ranker, Regressor
    from bitwright.boost.model import Model

# Names load on first use, since the estimators need scikit-learn and `Model` does not.
_MODULES = {"Classifier": "estimators", "Ranker": "estimators", "Regressor": "estimators", "Model": "model"}

__all__ = ["Classifier", "Model", "Ranker", "Regressor"]


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'bitwright.boost' has no attribute {name!r}")
    try:
        module = import_module(f"bitwright.boost.{_MODULES[name]}")
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("sklearn"):
            raise
        raise InputError(f"{name} needs scikit-learn. Run: pip install 'bitwright[boost]'") from error
    return getattr(module, name)


def __dir__() -> list[str]:
    return __all__
