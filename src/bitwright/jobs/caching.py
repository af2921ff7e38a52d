"""What each stage's result depends on, which is its key in the cache."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import scipy

from bitwright.cache import Cache, digest
from bitwright.data.split import Split
from bitwright.graph.prepare import Prepared
from bitwright.jobs.options import Request
from bitwright.metrics import Panel
from bitwright.runtime.processor import processor
from bitwright.threads import CORES


@dataclass(frozen=True)
class Caches:
    statistics: Cache
    """For what depends on the model and the data."""
    weights: Cache
    """And on the target."""
    scores: Cache
    """And on the metric."""


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def caches(prepared: Prepared, split: Split, metric: Panel, request: Request) -> Caches:
    cache, settings = Cache.at(request.cache, prepared.scratch), request.settings
    if cache.folder is None:
        return Caches(cache, cache, cache)
    machine = np.__version__, scipy.__version__, onnxruntime.__version__, processor(), CORES
    model = (
        prepared.original.fingerprint,
        hashlib.sha256(prepared.proto.SerializeToString(deterministic=True)).hexdigest(),
    )
    data = [[digest(batch) for batch in part] for part in (split.calibration, split.held_out)], split.state
    saved = [_file_digest(Path(path)) for path in request.calibrations]
    writing = repr(split.reading.generation_config), split.reading.language
    statistics = cache.given(
        machine,
        model,
        data,
        writing,
        split.fingerprint,
        saved,
        settings.seed,
        settings.effort,
        settings.stress,
        (split.reading.max_length, split.reading.length_limit, repr(split.reading.model_config)),
        bool(metric.readings),
    )
    weights = statistics.given(request.target)
    if not metric.readings:  # there is no telling what the user's function depends on
        return Caches(statistics, weights, Cache(prepared.scratch))
    judges = [(judge.metric.name, judge.metric.subjects) for judge in metric.judges]
    budgets = [judge.budget for judge in metric.judges if judges[1:]]  # which weigh one against another
    return Caches(statistics, weights, weights.given(judges, budgets, repr(split.reading)))
