"""Frozen values that the stages hand on."""

from bitwright.records.batch import Array, Batch, Run, Tensors
from bitwright.records.config import AnalysisConfig, check_number
from bitwright.records.data_options import MAX_SIDE, Config, DataOptions, StatePairs
from bitwright.records.layer import Layer, Product, Site, Window
from bitwright.records.score import LEAST_FOR_BOUND, Score
from bitwright.records.settings import OLDEST_RUNTIME, Settings, parse_runtime, parse_size
from bitwright.records.signature import Signature, TensorSpec

__all__ = [
    "LEAST_FOR_BOUND",
    "MAX_SIDE",
    "OLDEST_RUNTIME",
    "AnalysisConfig",
    "Array",
    "Batch",
    "Config",
    "DataOptions",
    "Layer",
    "Product",
    "Run",
    "Score",
    "Settings",
    "Signature",
    "Site",
    "StatePairs",
    "TensorSpec",
    "Tensors",
    "Window",
    "check_number",
    "parse_runtime",
    "parse_size",
]
