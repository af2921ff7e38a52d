"""Trade numeric precision for size and speed, and measure what the trade cost."""

from importlib import import_module
from itertools import chain
from typing import TYPE_CHECKING

from bitwright import _moved
from bitwright._version import __version__ as __version__

if TYPE_CHECKING:
    from bitwright import boost as boost
    from bitwright.boost.gradients import GradientStats as GradientStats
    from bitwright.calibration.observer import CalibStats as CalibStats
    from bitwright.calibration.observer import Observer as Observer
    from bitwright.jobs.analyze import analyze as analyze
    from bitwright.jobs.calibrate import calibrate as calibrate
    from bitwright.jobs.compare import compare as compare
    from bitwright.jobs.export import export as export
    from bitwright.jobs.inspect import inspect as inspect
    from bitwright.jobs.quantize import quantize as quantize
    from bitwright.jobs.result import Result as Result
    from bitwright.jobs.tune import tune as tune
    from bitwright.recipes.plan import Plan as Plan
    from bitwright.records.config import AnalysisConfig as AnalysisConfig
    from bitwright.records.config import EfficiencyWeights as EfficiencyWeights
    from bitwright.records.config import NormalizationFactors as NormalizationFactors
    from bitwright.support.errors import BitwrightError as BitwrightError
    from bitwright.support.errors import BitwrightWarning as BitwrightWarning
    from bitwright.support.errors import BudgetError as BudgetError
    from bitwright.support.errors import InputError as InputError
    from bitwright.support.errors import OutputError as OutputError
    from bitwright.tensor.checkpoints import pack as pack
    from bitwright.tensor.checkpoints import unpack as unpack
    from bitwright.tensor.formats import AccPrecision as AccPrecision
    from bitwright.tensor.formats import Propagation as Propagation
    from bitwright.tensor.formats import QuantMode as QuantMode
    from bitwright.tensor.formats import QuantStore as QuantStore
    from bitwright.tensor.formats import QuantValue as QuantValue
    from bitwright.tensor.formats import ScaleType as ScaleType
    from bitwright.tensor.gguf_codecs import quantize_gguf as quantize_gguf
    from bitwright.tensor.named import load_tensors as load_tensors
    from bitwright.tensor.named import save_tensors as save_tensors
    from bitwright.tensor.params import QuantizationParams as QuantizationParams
    from bitwright.tensor.params import QuantizationType as QuantizationType
    from bitwright.tensor.qparams import QParams as QParams
    from bitwright.tensor.qtensor import NdArrayQTensor as NdArrayQTensor
    from bitwright.tensor.scheme import QuantScheme as QuantScheme

# The whole public surface, by module. Names load on first use, so the import stays quick.
_EXPORTS = {
    "boost.gradients": ["GradientStats"],
    "calibration.observer": ["CalibStats", "Observer"],
    "jobs.analyze": ["analyze"],
    "jobs.calibrate": ["calibrate"],
    "jobs.compare": ["compare"],
    "jobs.export": ["export"],
    "jobs.inspect": ["inspect"],
    "jobs.quantize": ["quantize"],
    "jobs.result": ["Result"],
    "jobs.tune": ["tune"],
    "recipes.plan": ["Plan"],
    "records.config": ["AnalysisConfig", "EfficiencyWeights", "NormalizationFactors"],
    "support.errors": ["BitwrightError", "BitwrightWarning", "BudgetError", "InputError", "OutputError"],
    "tensor.checkpoints": ["pack", "unpack"],
    "tensor.formats": ["AccPrecision", "Propagation", "QuantMode", "QuantStore", "QuantValue", "ScaleType"],
    "tensor.gguf_codecs": ["quantize_gguf"],
    "tensor.named": ["load_tensors", "save_tensors"],
    "tensor.params": ["QuantizationParams", "QuantizationType"],
    "tensor.qparams": ["QParams"],
    "tensor.qtensor": ["NdArrayQTensor"],
    "tensor.scheme": ["QuantScheme"],
}

__all__ = sorted(chain.from_iterable(_EXPORTS.values()))

_moved.register()


def _load(name: str) -> object:
    if name == "boost":
        return import_module("bitwright.boost")
    for module, names in _EXPORTS.items():
        if name in names:
            value = getattr(import_module(f"bitwright.{module}"), name)
            globals()[name] = value
            return value
    raise AttributeError(f"module 'bitwright' has no attribute {name!r}")


if not TYPE_CHECKING:  # a type checker that saw it would accept any misspelt name
    __getattr__ = _load


def __dir__() -> list[str]:
    return [*__all__, "__version__", "boost"]
