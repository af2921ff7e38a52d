"""What each stage's result depends on, which is its key in the cache."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import scipy

from bitwright.backends import REFERENCE
from bitwright.backends.processor import host
from bitwright.data.split import Split
from bitwright.jobs.options import Request
from bitwright.metrics import MetricSet
from bitwright.model.prepared import Prepared
from bitwright.support.cache import Cache, digest
from bitwright.support.threads import CORES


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


def caches(prepared: Prepared, split: Split, metric: MetricSet, request: Request) -> Caches:
    cache, settings = Cache.at(request.cache, prepared.scratch), request.settings
    if cache.folder is None:
        return Caches(cache, cache, cache)
    machine = np.__version__, scipy.__version__, REFERENCE.version, host(), CORES
    model = (
        prepared.model.fingerprint,
        [
            hashlib.sha256(graph.proto.SerializeToString(deterministic=True)).hexdigest()
            for graph in prepared.graphs
        ],
    )
    data = [[digest(batch) for batch in part] for part in (split.calibration, split.held_out)], split.state
    saved = [_file_digest(Path(path)) for path in request.calibrations]
    writing = repr(split.data_options.generation_config), split.data_options.language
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
        (
            split.data_options.max_length,
            split.data_options.length_limit,
            repr(split.data_options.model_config),
        ),
        metric.is_user_function,
    )
    weights = statistics.given(request.target, request.target.backend.version)
    if metric.is_user_function:  # there is no telling what the user's function depends on
        return Caches(statistics, weights, Cache(prepared.scratch))
    criteria = [(criterion.metric.name, criterion.metric.subjects) for criterion in metric.criteria]
    budgets = [
        criterion.budget for criterion in metric.criteria if criteria[1:]
    ]  # which weigh one against another
    return Caches(statistics, weights, weights.given(criteria, budgets, repr(split.data_options)))
