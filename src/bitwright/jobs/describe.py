"""Gathers a job's findings into the plain data of a report."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import onnxruntime as ort

from bitwright._version import __version__
from bitwright.graph import protos
from bitwright.jobs.job import Job
from bitwright.jobs.stages import Calibrated
from bitwright.jobs.verify import Proof
from bitwright.recipes import catalog
from bitwright.recipes.context import Context
from bitwright.recipes.plan import FLOAT, INTEGER_KERNELS, Plan, Recipe
from bitwright.records.config import AnalysisConfig
from bitwright.records.findings import Choices, Point
from bitwright.records.layer import Layer
from bitwright.records.score import Score
from bitwright.runtime.memory import processor
from bitwright.runtime.versions import oldest_runtime
from bitwright.search.choose import Search
from bitwright.search.reasons import reason

VERSION = 1
Data = dict[str, Any]
_BINS = 48


def plain(value: Any) -> Any:
    """JSON has no infinity, so a figure that is not finite becomes null."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def accuracy(score: Score, budget: float) -> Data:
    return {
        "drop": score.drop,
        "upper_bound": score.upper,
        "bound_within_budget": score.upper <= budget,
        "samples": score.samples,
        "samples_needed": score.samples_needed(budget),
        "details": score.details,
    }


def _histogram(layer: Layer, context: Context) -> Data | None:
    if not layer.sites or not context.observed(layer):
        return None
    seen = context.statistics.channels(layer.inputs)
    seen = seen.divided(context.smoothing[layer.source]) if layer.source in context.smoothing else seen
    observer, params = seen.observer(), context.input_params(layer)
    counts, edges = observer.histogram(_BINS)
    return {
        "counts": counts.tolist(),
        "range": [edges[0], edges[-1]],
        "extremes": [seen.low.min(), seen.high.max()],
        "clip": [params.dequantize(0), params.dequantize(255)],
        "stats": asdict(observer.stats()),
    }


def _layer(layer: Layer, job: Job, context: Context, search: Search | None, recipe: Recipe | None) -> Data:
    explicit = recipe is None or recipe.kernel in INTEGER_KERNELS
    smoothed = (explicit and layer.source in context.smoothing) or any(
        n in context.statistics.factors for n in layer.inputs
    )
    row: Data = {
        "name": layer.name,
        "op": layer.op,
        "shape": layer.shape,
        "bytes_before": layer.size * (2 if context.prepared.half else layer.itemsize),
        "smoothed": smoothed,
        "sensitivity": None,
        "class": None,
        "advice": None,
    }
    if search:
        verdict = search.verdicts[layer.name]
        row |= {"class": verdict.level, "advice": verdict.advice}
        row["sensitivity"] = None if verdict.level == "pinned" else verdict.sensitivity
    if recipe:
        why = (
            f"Kept in float: {job.pinned[layer.name]}."
            if layer.name in job.pinned and recipe.bits >= 16
            else ""
        )
        row |= {"recipe": str(recipe), "bits": recipe.bits, "kernel": recipe.kernel}
        row["bytes_after"] = catalog.nbytes(layer, recipe)
        row["reason"] = why or (reason(search, layer, recipe) if search else "The plan says so.")
    return row | {"activations": _histogram(layer, context)}


def _front(search: Search, budget: float, chosen: Choices | None) -> list[Data]:
    program = search.program

    def entry(point: Point) -> Data:
        return {
            "estimated_drop": search.estimate(point),
            "estimated_smaller": program.measured.float_bytes / point.nbytes,
            "estimated_faster": program.plain_seconds / point.seconds,
            "chosen": point.choices == chosen,
            "recipes": Counter(map(str, point.choices.values())),
        }

    points = [point for point in search.front(budget) if point.choices != chosen]
    entries = map(entry, points + ([program.point(chosen)] if chosen else []))
    return sorted(entries, key=lambda item: item["estimated_drop"])


def analysis(
    job: Job,
    calibrated: Calibrated,
    context: Context,
    search: Search | None,
    config: AnalysisConfig,
    choices: Choices | None,
) -> Data:
    """What `analyze` reports, which `quantize` reports too."""
    metric, split, budget = job.metric, job.split, config.max_accuracy_drop_percent
    return {
        "format": "bitwright-analysis",
        "version": VERSION,
        "bitwright": __version__,
        "model": {
            "name": job.source.name,
            "bytes": job.loaded.nbytes,
            "layers": len(context.prepared.layers),
        },
        "metric": {"name": metric.name, "why": metric.why, "description": metric.description},
        "budget": budget,
        "config": asdict(config),
        "settings": asdict(job.settings),
        "data": {
            "samples": split.total,
            "skipped": split.skipped,
            "calibration_samples": sum(len(origin.samples) for origin in calibrated.origins),
            "search_samples": search.trials[0].score.samples if search else 0,
        },
        "warnings": split.notes,
        "front": _front(search, budget or 1, choices) if search else [],
        "layers": [
            _layer(layer, job, context, search, choices[layer.name] if choices else None)
            for layer in context.prepared.layers
        ],
    }


def _left_in_float(proof: Proof, rows: list[Data], unchanged: Recipe) -> list[Data]:
    groups: dict[str, list[Data]] = {}
    for row in rows:
        if row["recipe"] in (str(FLOAT), str(unchanged)):
            groups.setdefault(row["reason"], []).append(row)
    found = [
        {
            "reason": why,
            "bytes": sum(row["bytes_after"] for row in group),
            "layers": [row["name"] for row in group],
        }
        for why, group in groups.items()
    ]
    rest = proof.chosen.nbytes - sum(row["bytes_after"] for row in rows)
    small = "Biases, norms and the graph itself: too small to gain from quantizing."
    return [*found, {"reason": small, "bytes": max(rest, 0), "layers": []}]


def result(job: Job, found: Data, search: Search | None, proof: Proof, plan: Plan, budget: float) -> Data:
    (float_seconds, seconds), chosen = proof.seconds, proof.chosen
    tried = [{"drop": t.score.drop, "bytes": t.nbytes} for t in search.trials] if search else []
    layers = found["layers"]
    return {key: value for key, value in found.items() if key != "layers"} | {
        "format": "bitwright-report",
        "budget": budget,
        "accuracy": accuracy(chosen.score, budget),
        "size": {
            "float_bytes": job.loaded.nbytes,
            "bytes": chosen.nbytes,
            "smaller": job.loaded.nbytes / chosen.nbytes,
            "left_in_float": _left_in_float(proof, layers, job.prepared.unchanged),
        },
        "speed": {
            "float_seconds": float_seconds,
            "seconds": seconds,
            "faster": float_seconds / seconds,
            "threads": job.settings.threads,
            "decoding": job.decoding,
            "input_shapes": {name: array.shape for name, array in job.timed.items()},
            "processor": processor(),
        },
        "loading": {
            "float": proof.footprints[0],
            "quantized": proof.footprints[1],
            "unpacks": any(r["bits"] < 8 and r["kernel"] != "nbits" and r["op"] != "Gather" for r in layers),
        },
        "runtime": {
            "oldest": ".".join(map(str, oldest_runtime(proof.model))),
            "verified_with": ort.__version__,
            "opset": protos.opset(proof.model),
            "ir_version": proof.model.ir_version,
        },
        "recipes": Counter(row["recipe"] for row in layers),
        "trials": tried,
        "ladder": [
            {"drop": r.score.drop, "upper_bound": r.score.upper, "bytes": r.nbytes, "passed": r.passed}
            for r in proof.rungs
        ],
        "plan": plan.to_dict(),
        "layers": layers,
    }
