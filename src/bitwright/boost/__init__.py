"""Boosted trees on quantized gradients: the same model, bit for bit, on any number of threads and ranks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bitwright.support.errors import InputError

if TYPE_CHECKING:
    from bitwright.boost.estimators import Classifier, Ranker, Regressor
    from bitwright.boost.model import Model

_HOMES = {"Classifier": "estimators", "Ranker": "estimators", "Regressor": "estimators", "Model": "model"}

__all__ = ["Classifier", "Model", "Ranker", "Regressor"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bitwright.boost' has no attribute {name!r}")
    try:
        return getattr(import_module(f"bitwright.boost.{_HOMES[name]}"), name)
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("sklearn"):
            raise
        raise InputError(f"{name} needs scikit-learn. Run: pip install 'bitwright[boost]'") from error


def __dir__() -> list[str]:
    return __all__
