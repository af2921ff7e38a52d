"""What a quantized model loses, in the terms of its task."""

from bitwright.analysis.metrics.base import Metric, Reference, Tally
from bitwright.analysis.metrics.choice import NAMES, check_metric, choose_metric

__all__ = ["NAMES", "Metric", "Reference", "Tally", "check_metric", "choose_metric"]
