"""What a quantized model loses, in the terms of its task."""

from bitwright.analysis.metrics.base import Metric, Reference, Tally
from bitwright.analysis.metrics.choice import NAMES, choose_metric

__all__ = ["NAMES", "Metric", "Reference", "Tally", "choose_metric"]
