"""What `analyze` returns, which a report of `quantize` holds too."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from bitwright.backends import Backend
from bitwright.backends.cost_model import Processor
from bitwright.backends.measured import processor_of
from bitwright.data.split import Split
from bitwright.metrics import MetricSet
from bitwright.model.prepared import Prepared
from bitwright.recipes.catalog import Choices
from bitwright.recipes.costs import Explanation
from bitwright.recipes.plan import Plan
from bitwright.records import AnalysisConfig, Settings
from bitwright.records.findings import InputSummary, LayerSummary
from bitwright.report import types
from bitwright.report.layout.common import heading, jsonable, metric_info
from bitwright.support.events import assumptions, fallbacks, warned


@dataclass(frozen=True, eq=False)
class JobSetup:
    """What was asked, of which model and data."""

    model_name: str
    prepared: Prepared
    split: Split
    calibration_samples: int
    metrics: MetricSet
    config: AnalysisConfig
    settings: Settings
    backend: Backend
    """The target's."""

    @property
    def processor(self) -> Processor:
        """The class that speeds are estimated for."""
        return processor_of(self.backend, self.settings)

    def shown(self, estimate: float | None) -> float | None:
        """Pass on an estimate of a speed, unless it is for a device, whose costs only rank plans."""
        return None if self.backend.device else estimate


def analysis(
    job: JobSetup, explained: Explanation, plans: Sequence[Plan], layers: Sequence[LayerSummary]
) -> types.Analysis:
    """Lay out an analysis.

    Args:
        job: What was asked.
        explained: The sensitivities and the front.
        plans: That of each point of the front.
        layers: In graph order.
    """
    content: types.Analysis = {
        **heading("analysis"),
        "model": model_info(job),
        "data": search_counts(job, explained),
        **setup(job, "analysis"),
        "front": front(job, explained, plans, chosen=None),
        "layers": [analyzed_layer(layer, explained) for layer in layers],
    }
    return jsonable(content)


def setup(job: JobSetup, kind: str) -> types.Setup:
    """Lay out what was asked, with the job's events so far, for a file in the format `bitwright-KIND`."""
    return {
        **heading(kind),
        "metric": metric_info(job.metrics),
        "assumed": assumptions(),
        "warnings": warned(),
        "budget": job.config.max_accuracy_drop_percent,
        "config": _config(job.config),
        "settings": asdict(job.settings),
        "cost_model": {"class": job.processor.name, "source": job.processor.source},
        "fallbacks": fallbacks(),
    }


def _config(config: AnalysisConfig) -> types.Config:
    return {
        "sensitivity_threshold": config.sensitivity_threshold,
        "fp32_threshold": config.fp32_threshold,
        "aggressive_threshold": config.aggressive_threshold,
        "max_accuracy_drop_percent": config.max_accuracy_drop_percent,
        "efficiency_weights": asdict(config.efficiency_weights),
        "normalization_factors": asdict(config.normalization_factors),
    }


def model_info(job: JobSetup) -> types.ModelInfo:
    return {"name": job.model_name, "bytes": job.prepared.model.nbytes, "layers": len(job.prepared.layers)}


def calibration_counts(job: JobSetup) -> types.CalibrationCounts:
    return {
        "samples": job.split.total,
        "skipped": job.split.skipped,
        "calibration_samples": job.calibration_samples,
    }


def search_counts(job: JobSetup, explained: Explanation) -> types.SearchCounts:
    search_samples = explained.trials[0].score.samples if explained.trials else 0
    return {**calibration_counts(job), "search_samples": search_samples}


def front(
    job: JobSetup, explained: Explanation, plans: Sequence[Plan], chosen: Choices | None
) -> list[types.FrontPoint]:
    """Lay out each point of the front with its plan, and mark the one whose choices are `chosen`."""
    return [
        {
            "estimated_drop": point.drop,
            "estimated_smaller": point.smaller,
            "estimated_faster": job.shown(point.faster),
            "chosen": point.choices == chosen,
            "recipes": Counter(plan.layers.values()),
            "plan": plan.to_dict(),
        }
        for point, plan in zip(explained.front, plans, strict=True)
    ]


def analyzed_layer(layer: LayerSummary, explained: Explanation) -> types.AnalyzedLayer:
    verdict = explained.verdicts.get(layer.name)
    by_width = explained.by_width.get(layer.name, {})
    return {
        "name": layer.name,
        "node": layer.node,
        "graph": layer.graph_file,
        "op": layer.op,
        "shape": list(layer.shape),
        "bytes_before": layer.float_bytes,
        "smoothed": layer.is_smoothed,
        "sensitivity": verdict.sensitivity if verdict else None,
        "class": verdict.level if verdict else None,
        "advice": verdict.advice if verdict else None,
        "by_width": [{"bits": bits, "sensitivity": share} for bits, share in by_width.items()],
        "activations": _activations(layer.activations),
    }


def _activations(summary: InputSummary | None) -> types.Activations | None:
    if summary is None:
        return None
    return {
        "counts": list(summary.counts),
        "range": list(summary.histogram_range),
        "extremes": list(summary.extremes),
        "clip": list(summary.clip_points),
        "stats": dict(summary.stats),
    }
