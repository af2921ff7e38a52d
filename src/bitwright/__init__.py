"""Trade numeric precision for size and speed, and measure what the trade cost."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bitwright._version import __version__ as __version__

if TYPE_CHECKING:
    from bitwright import boost as boost
    from bitwright.calibration.observer import Observer as Observer
    from bitwright.calibration.stats import CalibStats as CalibStats
    from bitwright.errors import BitwrightError as BitwrightError
    from bitwright.errors import BitwrightWarning as BitwrightWarning
    from bitwright.errors import BudgetError as BudgetError
    from bitwright.errors import InputError as InputError
    from bitwright.errors import OutputError as OutputError
    from bitwright.numerics.formats import AccPrecision as AccPrecision
    from bitwright.numerics.formats import Propagation as Propagation
    from bitwright.numerics.formats import QuantMode as QuantMode
    from bitwright.numerics.formats import QuantStore as QuantStore
    from bitwright.numerics.formats import QuantValue as QuantValue
    from bitwright.numerics.formats import ScaleType as ScaleType
    from bitwright.numerics.gguf_codecs import quantize_gguf as quantize_gguf
    from bitwright.numerics.gradients import GradientStats as GradientStats
    from bitwright.numerics.params import QuantizationParams as QuantizationParams
    from bitwright.numerics.params import QuantizationType as QuantizationType
    from bitwright.numerics.qparams import QParams as QParams
    from bitwright.numerics.qtensor import NdArrayQTensor as NdArrayQTensor
    from bitwright.numerics.scheme import QuantScheme as QuantScheme
    from bitwright.numerics.tensor_files import load_tensors as load_tensors
    from bitwright.numerics.tensor_files import save_tensors as save_tensors
    from bitwright.pipeline.analyze import analyze as analyze
    from bitwright.pipeline.calibrate import calibrate as calibrate
    from bitwright.pipeline.checkpoints import pack as pack
    from bitwright.pipeline.checkpoints import unpack as unpack
    from bitwright.pipeline.compare import compare as compare
    from bitwright.pipeline.inspect import inspect as inspect
    from bitwright.pipeline.quantize import quantize as quantize
    from bitwright.pipeline.result import Result as Result
    from bitwright.records.config import AnalysisConfig as AnalysisConfig
    from bitwright.records.config import EfficiencyWeights as EfficiencyWeights
    from bitwright.records.config import NormalizationFactors as NormalizationFactors
    from bitwright.records.plan import Plan as Plan

# The whole public surface, with each name's home. Names load on first use, so the import stays quick.
_HOMES = {
    "Observer": "calibration.observer",
    "CalibStats": "calibration.stats",
    "BitwrightError": "errors",
    "BitwrightWarning": "errors",
    "BudgetError": "errors",
    "InputError": "errors",
    "OutputError": "errors",
    "AccPrecision": "numerics.formats",
    "Propagation": "numerics.formats",
    "QuantMode": "numerics.formats",
    "QuantStore": "numerics.formats",
    "QuantValue": "numerics.formats",
    "ScaleType": "numerics.formats",
    "quantize_gguf": "numerics.gguf_codecs",
    "GradientStats": "numerics.gradients",
    "QuantizationParams": "numerics.params",
    "QuantizationType": "numerics.params",
    "QParams": "numerics.qparams",
    "NdArrayQTensor": "numerics.qtensor",
    "QuantScheme": "numerics.scheme",
    "load_tensors": "numerics.tensor_files",
    "save_tensors": "numerics.tensor_files",
    "analyze": "pipeline.analyze",
    "calibrate": "pipeline.calibrate",
    "pack": "pipeline.checkpoints",
    "unpack": "pipeline.checkpoints",
    "compare": "pipeline.compare",
    "inspect": "pipeline.inspect",
    "quantize": "pipeline.quantize",
    "Result": "pipeline.result",
    "AnalysisConfig": "records.config",
    "EfficiencyWeights": "records.config",
    "NormalizationFactors": "records.config",
    "Plan": "records.plan",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "boost":
        return import_module("bitwright.boost")
    if name not in _HOMES:
        raise AttributeError(f"module 'bitwright' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"bitwright.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__", "boost"]
