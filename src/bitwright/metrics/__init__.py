"""What a quantized model loses, in the terms of its task.

Three rules shape this package:

- Every output, and every part of a joined one, is checked by some metric (`choice`).
- Where the evidence fits several tasks, the budget is kept by the metric of each (`guess`).
- The error metric goes by each channel's spread, so that an offset hides nothing (`signals.spread`).

Throughout, `baseline` names what the float model gave, and `candidate` what the quantized model gave.
To add a metric, subclass `Metric` in a module of its own and list it in `catalog`.
"""

from bitwright.metrics.base import Metric, Reference, Tally
from bitwright.metrics.catalog import NAMES
from bitwright.metrics.choice import Goal, MetricChoice, choose_metric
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
