"""What a quantized model loses, in the terms of its task."""

from bitwright.metrics.base import Metric, Reference, Tally
from bitwright.metrics.choice import NAMES, check_metric, choose_metric

__all__ = ["NAMES", "Metric", "Reference", "Tally", "check_metric", "choose_metric"]
