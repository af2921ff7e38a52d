"""Saves a run in progress. The trees are all the state there is, since random draws are keyed by round."""

import hashlib
import json
import math
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bitwright.boost.custom import Functions
from bitwright.boost.dataset import Dataset, blocks, place
from bitwright.boost.matrices import Matrix, is_sparse
from bitwright.boost.settings import Settings
from bitwright.boost.text_format import from_text, read_text, to_text, to_version_2_text
from bitwright.boost.trees import Ensemble, Schema, Tree
from bitwright.support.cluster import Cluster
from bitwright.support.errors import InputError
from bitwright.support.files import PathLike, atomic_write

VERSION = 3
_ADDED_SINCE_2 = ("max_delta_step",)
_ADDED_SINCE_1 = ("monotone_constraints", "first_metric_only", "alpha", *_ADDED_SINCE_2)
_KIND = "bitwright boost checkpoint"


def _digest(values: Matrix, cluster: Cluster) -> int:
    """A sum of hashes of each cell and its global position, which no division into ranks changes."""
    count, width, thin = values.shape[0], math.prod(values.shape[1:]), is_sparse(values)
    first, total = place(count, cluster)[0], 0
    for rows in blocks(count, 1 << 12 if thin else max(1, (1 << 16) // width)):
        if thin:
            block = values[rows].tocoo()
            cells, places = block.data, block.row.astype(np.int64) * width + block.col
        else:
            cells, places = values[rows].ravel(), np.arange((rows.stop - rows.start) * width)
        mixed = np.where(np.isnan(cells), np.nan, cells.astype(np.float64)).view(np.uint64)
        mixed += (places + (first + rows.start) * width).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        for _ in range(2):
            mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xBF58476D1CE4E5B9)
        total += int(mixed.sum())
    return sum(cluster.allgather(total)) % 2**64


def _digests(sets: Sequence[Dataset], cluster: Cluster) -> list[int | None]:
    digests = []
    for data in sets:
        sizes = None if data.bounds is None else np.diff(data.bounds)
        scores = None if data.init_score is None else data.init_score.T
        arrays = data.features, data.labels, data.weights, sizes, scores
        digests += [None if array is None else _digest(array, cluster) for array in arrays]
    return digests


def _decisive(settings: Settings, added: Sequence[str] = ()) -> dict[str, object]:
    """The settings that a resumed run must share. Those `added` since it began must be unset."""
    unset = {name for name in added if getattr(settings, name) == getattr(Settings, name)}
    decisive = {name: value for name, value in asdict(settings).items() if name not in unset}
    return decisive | {"n_estimators": None}  # a resumed run may go on for longer


def _fingerprint_v1(sets: Sequence[Dataset], schema: Schema, settings: Settings, cluster: Cluster) -> str:
    """Version 1 kept labels in float32, and had a shorter schema."""
    digests = []
    for data in sets:
        sizes = None if data.bounds is None else np.diff(data.bounds)
        arrays = data.features, data.labels.astype(np.float32), data.weights, sizes
        digests += [None if array is None else _digest(array, cluster) for array in arrays]
        digests += [] if data.init_score is None else [0]
    return _hash(digests, dict(list(asdict(schema).items())[:7]), _decisive(settings, _ADDED_SINCE_1))


def _hash(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


class OlderRun(NamedTuple):
    """How an earlier release read the table. Its checkpoint can only be resumed that way."""

    version: int
    schema: Schema


class _Saved(NamedTuple):
    version: int
    begun_by: int  # the version that the run's first checkpoint had
    fingerprint: str
    ensemble: Ensemble
    history: list[list[float]]


class Checkpoint:
    """A file that the root rank rewrites every `interval` seconds."""

    def __init__(self, path: PathLike, interval: float = 30.0) -> None:
        self.path = Path(path)
        self._interval = interval
        self._fingerprint = ""
        self._begun_by = VERSION
        self._saved_at = time.monotonic()

    def older_run(self, cluster: Cluster) -> OlderRun | None:
        """None if there is no checkpoint, or if today's version began its run."""
        saved = self._read(cluster)
        if saved is None or saved.begun_by == VERSION:
            return None
        return OlderRun(saved.begun_by, saved.ensemble.schema)

    def open(
        self,
        sets: Sequence[Dataset],
        start: Ensemble,
        settings: Settings,
        functions: Functions,
        cluster: Cluster,
    ) -> tuple[list[Tree], list[list[float]]]:
        """The trees added to `start` and the metrics so far, if an earlier run of the same job left any."""
        digests = _digests(sets, cluster)
        self._fingerprint = _hash(digests, to_text(start), _decisive(settings), functions.names())
        saved = self._read(cluster)
        if saved is None:
            return [], []
        expected = self._fingerprint
        if saved.version == 2:
            text = to_version_2_text(start)
            expected = _hash(digests, text, _decisive(settings, _ADDED_SINCE_2), functions.names())
        if saved.version == 1 and not (start.trees or functions.names()):
            expected = _fingerprint_v1(sets, start.schema, settings, cluster)
        if saved.fingerprint != expected or saved.ensemble.schema != start.schema:
            raise InputError(
                f"{self.path} is the checkpoint of a run with other data or settings. "
                "Repeat that run's command to resume it, or delete the file to start afresh."
            )
        self._begun_by = saved.begun_by
        rounds = min(len(saved.history), settings.n_estimators)
        return list(saved.ensemble.trees[: rounds * start.outputs]), saved.history[:rounds]

    def other_function(self, what: str) -> InputError:
        """The error for a user's objective or metric that does not give what the checkpoint holds."""
        return InputError(
            f"{self.path} is the checkpoint of a run with another {what}, or with one that is random. "
            "Give that run's function to resume it, or delete the file to start afresh."
        )

    def _read(self, cluster: Cluster) -> _Saved | None:
        text = cluster.broadcast(read_text(self.path) if cluster.is_root and self.path.exists() else None)
        if text is None:
            return None
        damaged = InputError(f"{self.path} is not a whole checkpoint. Delete it to train from the start.")
        try:
            saved = json.loads(text)
            if saved["kind"] != _KIND:
                raise damaged
            if saved["version"] <= VERSION:
                if saved["checksum"] != _hash(saved["model"], saved["history"]):
                    raise damaged
                ensemble = from_text(saved["model"], str(self.path))
                history = np.array(saved["history"], np.float64)
                if history.ndim != 2 or len(history) * ensemble.outputs != len(ensemble.trees):
                    raise damaged
                begun_by = int(saved.get("begun_by", saved["version"]))
                return _Saved(saved["version"], begun_by, saved["fingerprint"], ensemble, history.tolist())
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise damaged from error
        raise InputError(f"{self.path} was written by a newer bitwright. Upgrade, or delete it.")

    def save_if_due(self, ensemble: Ensemble, history: list[list[float]]) -> None:
        if time.monotonic() - self._saved_at < self._interval:
            return
        model = to_text(ensemble)
        head = {
            "kind": _KIND,
            "version": VERSION,
            "begun_by": self._begun_by,
            "fingerprint": self._fingerprint,
        }
        body = {"checksum": _hash(model, history), "history": history, "model": model}
        with atomic_write(self.path) as file:
            file.write(json.dumps(head | body).encode())
        self._saved_at = time.monotonic()
