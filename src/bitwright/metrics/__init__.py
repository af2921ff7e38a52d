"""What a quantized model loses, in the terms of its task.

Three rules shape this package. Every output, and every part of a joined one, has a judge (`choice`). Where
the evidence leaves several readings of the task open, the budget is kept under each (`guess`). And the error
metric goes by each channel's spread, so that an offset hides nothing (`spread`).
"""

from bitwright.metrics.base import Metric, Reference, Tally
from bitwright.metrics.choice import NAMES, Goal, MetricChoice, choose_metric
from bitwright.metrics.evidence import Evidence
from bitwright.metrics.metric_set import MetricSet

__all__ = [
    "NAMES",
    "Evidence",
    "Goal",
    "Metric",
    "MetricChoice",
    "MetricSet",
    "Reference",
    "Tally",
    "choose_metric",
]
