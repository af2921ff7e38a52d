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
    """One folder under three keys, so that each result outlives every change that does not bear on it."""

    statistics: Cache
    """For what depends on the model and the data."""
    weights: Cache
    """And on the target."""
    scores: Cache
    """And on the metric."""


def caches(prepared: Prepared, split: Split, metrics: MetricSet, request: Request) -> Caches:
    """Key the user's cache, if there is one, by all that this job's results depend on."""
    cache = Cache.at(request.cache, prepared.scratch)
    if cache.folder is None:
        return Caches(cache, cache, cache)

    settings = request.settings
    statistics = cache.given(
        _machine_key(),
        _model_key(prepared),
        _data_key(split),
        [_file_digest(Path(path)) for path in request.calibrations],
        settings.seed,
        settings.effort,
        settings.stress,
        metrics.is_user_function,
    )
    weights = statistics.given(request.target, request.target.backend.version)
    if metrics.is_user_function:  # there is no telling what the user's function depends on
        return Caches(statistics, weights, Cache(prepared.scratch))
    scores = weights.given(_metrics_key(metrics), repr(split.data_options))
    return Caches(statistics, weights, scores)


def _machine_key() -> object:
    return np.__version__, scipy.__version__, REFERENCE.version, host(), CORES


def _model_key(prepared: Prepared) -> object:
    graphs = []
    for graph in prepared.graphs:
        serialized = graph.proto.SerializeToString(deterministic=True)
        graphs.append(hashlib.sha256(serialized).hexdigest())
    return prepared.model.fingerprint, graphs


def _data_key(split: Split) -> object:
    """The batches, and the options that decide what the model writes and which stress samples are made."""
    options = split.data_options
    calibration = [digest(batch) for batch in split.calibration]
    held_out = [digest(batch) for batch in split.held_out]
    writing = (repr(options.generation_config), options.language)
    lengths = (options.max_length, options.length_limit, repr(options.model_config))
    return calibration, held_out, split.state, split.fingerprint, writing, lengths


def _metrics_key(metrics: MetricSet) -> object:
    """Budgets count only where there are several criteria, which they weigh against one another."""
    criteria = [(criterion.metric.name, criterion.metric.subjects) for criterion in metrics.criteria]
    budgets = []
    if len(criteria) > 1:
        budgets = [criterion.budget for criterion in metrics.criteria]
    return criteria, budgets


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
