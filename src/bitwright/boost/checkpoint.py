"""Saves a run in progress. The trees are all the state there is, since random draws are keyed by round."""

import hashlib
import json
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np

from bitwright.boost.dataset import Dataset, blocks, place
from bitwright.boost.native import Array
from bitwright.boost.settings import Settings
from bitwright.boost.text_format import from_text, read_text, to_text
from bitwright.boost.trees import Ensemble, Schema, Tree
from bitwright.cluster import Cluster
from bitwright.errors import InputError
from bitwright.files import PathLike, atomic_write

VERSION = 1
_KIND = "bitwright boost checkpoint"


def _digest(values: Array, cluster: Cluster) -> int:
    """A sum of hashes of each cell and its global position, which no division into ranks changes."""
    width = values.shape[1] if values.ndim > 1 else 1
    first, total = place(len(values), cluster)[0], 0
    for rows in blocks(len(values), max(1, (1 << 16) // width)):
        cells = values[rows].astype(np.float64).ravel()
        mixed = np.where(np.isnan(cells), np.nan, cells).view(np.uint64)
        positions = np.arange((first + rows.start) * width, (first + rows.stop) * width, dtype=np.uint64)
        mixed += positions * np.uint64(0x9E3779B97F4A7C15)
        for _ in range(2):
            mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xBF58476D1CE4E5B9)
        total += int(mixed.sum())
    return sum(cluster.allgather(total)) % 2**64


def _fingerprint(sets: Sequence[Dataset], schema: Schema, settings: Settings, cluster: Cluster) -> str:
    digests = []
    for data in sets:
        sizes = None if data.bounds is None else np.diff(data.bounds)
        arrays = data.features, data.labels, data.weights, sizes
        digests += [None if array is None else _digest(array, cluster) for array in arrays]
    decisive = asdict(settings) | {"n_estimators": None}  # a resumed run may go on for longer
    return hashlib.sha256(json.dumps([digests, asdict(schema), decisive]).encode()).hexdigest()


class Checkpoint:
    """A file that the root rank rewrites every `interval` seconds."""

    def __init__(self, path: PathLike, interval: float = 30.0) -> None:
        self.path = Path(path)
        self._interval = interval
        self._fingerprint = ""
        self._saved_at = time.monotonic()

    def open(
        self, sets: Sequence[Dataset], schema: Schema, settings: Settings, cluster: Cluster
    ) -> tuple[list[Tree], list[list[float]]]:
        """The trees and metrics so far, if an earlier run of the same job left any."""
        self._fingerprint = _fingerprint(sets, schema, settings, cluster)
        found = self._read(schema, len(sets) - 1) if cluster.is_root and self.path.exists() else ([], [])
        trees, history = cluster.broadcast(found)
        rounds = min(len(history), settings.n_estimators)
        return trees[: rounds * len(trees) // max(len(history), 1)], history[:rounds]

    def _read(self, schema: Schema, sets: int) -> tuple[list[Tree], list[list[float]]]:
        damaged = InputError(f"{self.path} is not a whole checkpoint. Delete it to train from the start.")
        try:
            saved = json.loads(read_text(self.path))
            if saved["kind"] != _KIND:
                raise damaged
            newer = saved["version"] > VERSION
            if not newer and saved["checksum"] != _checksum(saved["model"], saved["history"]):
                raise damaged
            same_job = not newer and saved["fingerprint"] == self._fingerprint
            if same_job:
                ensemble = from_text(saved["model"], str(self.path))
                history = np.array(saved["history"], np.float64)
                history = history.reshape(len(ensemble.trees) // ensemble.outputs, sets)
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise damaged from error
        if newer:
            raise InputError(f"{self.path} was written by a newer bitwright. Upgrade, or delete it.")
        if not same_job or ensemble.schema != schema:
            raise InputError(
                f"{self.path} is the checkpoint of a run with other data or settings. "
                "Repeat that run's command to resume it, or delete the file to start afresh."
            )
        return list(ensemble.trees), history.tolist()

    def save_if_due(self, ensemble: Ensemble, history: list[list[float]]) -> None:
        if time.monotonic() - self._saved_at < self._interval:
            return
        model = to_text(ensemble)
        head = {"kind": _KIND, "version": VERSION, "fingerprint": self._fingerprint}
        body = {"checksum": _checksum(model, history), "history": history, "model": model}
        with atomic_write(self.path) as file:
            file.write(json.dumps(head | body).encode())
        self._saved_at = time.monotonic()


def _checksum(model: str, history: list[list[float]]) -> str:
    return hashlib.sha256(json.dumps([model, history]).encode()).hexdigest()
