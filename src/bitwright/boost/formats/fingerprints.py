"""A hash of all that decides a run's trees, by which a checkpoint knows its own run.

Stored checkpoints hold these hashes, so what goes into each version's must never change.
"""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np

from bitwright.boost.arrays import Array, blocks
from bitwright.boost.dataset import Dataset
from bitwright.boost.distributed.collectives import locate_queries, locate_rows, sum_integers
from bitwright.boost.formats.text_writer import to_text, to_version_2_text
from bitwright.boost.matrices import Matrix, is_sparse
from bitwright.boost.places import RowPlace
from bitwright.boost.settings import Settings
from bitwright.boost.trees import Ensemble
from bitwright.support.cluster import Cluster

# The rows of a sparse matrix that are hashed at once. Set by hand, to keep temporaries small.
_SPARSE_BLOCK_ROWS = 1 << 12
# The cells of a dense array that are hashed at once. Set by hand, likewise.
_DENSE_BLOCK_CELLS = 1 << 16

_SETTINGS_SINCE_3 = ("interaction_constraints",)
_SETTINGS_SINCE_2 = ("max_delta_step", *_SETTINGS_SINCE_3)
_SETTINGS_SINCE_1 = ("monotone_constraints", "first_metric_only", "alpha", *_SETTINGS_SINCE_2)
_SCHEMA_FIELDS_IN_1 = ("names", "categorical", "levels", "classes", "named", "columns", "table_width")


def hash_json(*values: object) -> str:
    """Return the SHA-256 of the values' JSON, in hexadecimal."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


class Fingerprints:
    """A run's fingerprint, as each version of the checkpoint has it.

    Args:
        sets: This rank's training rows, and then those of each validation set.
        start: The model that the run goes on from. It may have no trees.
        settings: The settings of the run.
        function_names: The names of the user's objective and metrics.
        cluster: The ranks, which all get the same fingerprints.

    Attributes:
        current: The fingerprint in the newest version.
    """

    def __init__(
        self,
        sets: Sequence[Dataset],
        start: Ensemble,
        settings: Settings,
        function_names: list[str],
        cluster: Cluster,
    ) -> None:
        self._sets = sets
        self._start = start
        self._settings = settings
        self._function_names = function_names
        self._cluster = cluster
        self._digests: list[int | None] = []
        for data in sets:
            self._digests += _digest_rows(data, cluster)
        decisive = _decisive_settings(settings, _SETTINGS_SINCE_3)
        self.current = hash_json(self._digests, to_text(start), decisive, function_names)

    def in_version(self, version: int) -> str:
        """Return what a checkpoint of this version holds, if it belongs to this run."""
        if version == 2:
            settings = _decisive_settings(self._settings, _SETTINGS_SINCE_2)
            return hash_json(self._digests, to_version_2_text(self._start), settings, self._function_names)
        if version == 1 and not self._start.trees and not self._function_names:
            return self._in_version_1()
        return self.current

    def _in_version_1(self) -> str:
        """Version 1 kept labels in float32, and had a shorter schema."""
        digests = []
        for data in self._sets:
            with_float32_labels = replace(data, labels=data.labels.astype(np.float32))
            *others, init_score = _digest_rows(with_float32_labels, self._cluster)
            digests += others
            if init_score is not None:
                digests.append(0)  # it had no `init_score`, so nothing may match
        schema = {name: getattr(self._start.schema, name) for name in _SCHEMA_FIELDS_IN_1}
        return hash_json(digests, schema, _decisive_settings(self._settings, _SETTINGS_SINCE_1))


def _decisive_settings(settings: Settings, newer: Sequence[str]) -> dict[str, object]:
    """Return the settings that a resumed run must share. Those `newer` than its version count only if set."""
    decisive = asdict(settings)
    for name in newer:
        if decisive[name] == getattr(Settings, name):
            del decisive[name]
    decisive["n_estimators"] = None  # a resumed run may go on for longer
    return decisive


def _digest_rows(data: Dataset, cluster: Cluster) -> list[int | None]:
    """Digest the features, the labels, the weights, the queries' sizes and the starting scores."""
    place = locate_rows(len(data.labels), data.place, cluster)
    digests = [_digest(array, place, cluster) for array in (data.features, data.labels, data.weights)]
    query_place = place if data.query_starts is None else locate_queries(data.query_starts, place, cluster)
    digests.append(_digest(data.query_sizes(), query_place, cluster))
    digests.append(_digest(None if data.init_score is None else data.init_score.T, place, cluster))
    return digests


def _digest(values: Matrix | None, place: RowPlace, cluster: Cluster) -> int | None:
    """Sum a hash of each cell of (row, ...) and its global position, which no division into ranks changes."""
    if values is None:
        return None
    count = values.shape[0]
    width = math.prod(values.shape[1:])
    block_rows = _SPARSE_BLOCK_ROWS if is_sparse(values) else max(1, _DENSE_BLOCK_CELLS // width)
    total = 0
    for rows in blocks(count, block_rows):
        block = values[rows]
        row_starts = place.numbers(rows) * width
        if is_sparse(block):
            stored = block.tocoo()
            cells = stored.data
            positions = row_starts[stored.row] + stored.col
        else:
            cells = block.ravel()
            positions = (row_starts[:, None] + np.arange(width)).ravel()
        total += _sum_hashes(cells, positions)
    return sum_integers(total, cluster) % 2**64


def _sum_hashes(cells: Array, positions: Array) -> int:
    with_one_nan = np.where(np.isnan(cells), np.nan, cells.astype(np.float64))  # NaNs differ in their bits
    mixed = with_one_nan.view(np.uint64)
    mixed += positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for _ in range(2):
        mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
    return int(mixed.sum())
