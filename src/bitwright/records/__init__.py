"""Frozen values that the stages hand on."""

from bitwright.records.batch import Array, Batch, Tensors
from bitwright.records.config import AnalysisConfig, check_number
from bitwright.records.layer import Layer, Product, Site, Window
from bitwright.records.reading import MAX_SIDE, Reading, StatePairs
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
    "Layer",
    "Product",
    "Reading",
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
