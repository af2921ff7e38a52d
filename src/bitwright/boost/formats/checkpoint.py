"""Saves a run in progress. The trees are all the state there is, since random draws are keyed by round."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bitwright.boost.dataset import Dataset
from bitwright.boost.formats.fingerprints import Fingerprints, hash_json
from bitwright.boost.formats.text_reader import from_text, read_text
from bitwright.boost.formats.text_writer import to_text
from bitwright.boost.objectives.validation import History
from bitwright.boost.schema import Schema
from bitwright.boost.settings import Settings
from bitwright.boost.trees import Ensemble, Tree
from bitwright.support.cluster import Cluster
from bitwright.support.errors import InputError
from bitwright.support.files import PathLike, atomic_write

VERSION = 3
# The seconds between two saves, unless the user says otherwise. Set by hand.
SAVE_INTERVAL = 30.0
_KIND = "bitwright boost checkpoint"


class OlderRun(NamedTuple):
    """How an earlier release read the table. Its checkpoint can only be resumed that way."""

    version: int
    schema: Schema


class _Saved(NamedTuple):
    version: int
    begun_by: int  # the version that the run's first checkpoint had
    fingerprint: str
    ensemble: Ensemble
    history: History


class Checkpoint:
    """A file that the root rank rewrites every `interval` seconds, or else every `SAVE_INTERVAL`."""

    def __init__(self, path: PathLike, interval: float | None = None) -> None:
        self.path = Path(path)
        self.interval = SAVE_INTERVAL if interval is None else interval
        self._fingerprint = ""
        self._begun_by = VERSION
        self._saved_at = time.monotonic()

    def older_run(self, cluster: Cluster) -> OlderRun | None:
        """Describe the saved run if there is one, and an earlier version began it. Otherwise return None."""
        saved = self._read(cluster)
        if saved is None or saved.begun_by == VERSION:
            return None
        return OlderRun(saved.begun_by, saved.ensemble.schema)

    def open(
        self,
        sets: Sequence[Dataset],
        start: Ensemble,
        settings: Settings,
        function_names: list[str],
        cluster: Cluster,
    ) -> tuple[list[Tree], History]:
        """Tie the checkpoint to a run, and read what an earlier attempt at that run left.

        Args:
            sets: This rank's training rows, and then those of each validation set.
            start: The model that the run goes on from. It may have no trees.
            settings: The settings of the run.
            function_names: The names of the user's objective and metrics.
            cluster: The ranks. Only the root reads the file.

        Returns:
            The trees that were added to `start`, and their metrics. Both are empty if there is no file.

        Raises:
            InputError: If the file is damaged, is too new, or belongs to another run.
        """
        fingerprints = Fingerprints(sets, start, settings, function_names, cluster)
        self._fingerprint = fingerprints.current
        saved = self._read(cluster)
        if saved is None:
            return [], []
        if (
            saved.fingerprint != fingerprints.in_version(saved.version)
            or saved.ensemble.schema != start.schema
        ):
            raise InputError(
                f"{self.path} is the checkpoint of a run with other data or settings. "
                "Repeat that run's command to resume it, or delete the file to start afresh."
            )
        self._begun_by = saved.begun_by
        rounds = min(len(saved.history), settings.n_estimators)
        return list(saved.ensemble.trees[: rounds * start.outputs]), saved.history[:rounds]

    def other_function_error(self, role: str) -> InputError:
        """Make the error for an "objective" or "metric" that gives other values than the saved run's."""
        return InputError(
            f"{self.path} is the checkpoint of a run with another {role}, or with one that is random. "
            "Give that run's function to resume it, or delete the file to start afresh."
        )

    def save_if_due(self, ensemble: Ensemble, history: History) -> None:
        """Save the trees that the run has added, and their metrics, if the interval has passed."""
        if time.monotonic() - self._saved_at < self.interval:
            return
        model = to_text(ensemble)
        contents = {
            "kind": _KIND,
            "version": VERSION,
            "begun_by": self._begun_by,
            "fingerprint": self._fingerprint,
            "checksum": hash_json(model, history),
            "history": history,
            "model": model,
        }
        self.store(json.dumps(contents))
        self._saved_at = time.monotonic()

    def store(self, text: str) -> None:
        """Replace the file's text, whole or not at all."""
        with atomic_write(self.path) as file:
            file.write(text.encode())

    def stored(self) -> str | None:
        """Return the file's text, or None if there is no file."""
        return read_text(self.path) if self.path.exists() else None

    def _read(self, cluster: Cluster) -> _Saved | None:
        text = cluster.broadcast(self.stored() if cluster.is_root else None)
        if text is None:
            return None
        try:
            saved = self._parse(text)
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise InputError(
                f"{self.path} is not a whole checkpoint. Delete it to train from the start."
            ) from error
        if saved is None:
            raise InputError(f"{self.path} was written by a newer bitwright. Upgrade, or delete it.")
        return saved

    def _parse(self, text: str) -> _Saved | None:
        """Parse the file's text, or return None if its version is too new."""
        contents = json.loads(text)
        if contents["kind"] != _KIND:
            raise ValueError("it is another kind of file")
        version = contents["version"]
        if version > VERSION:
            return None
        if contents["checksum"] != hash_json(contents["model"], contents["history"]):
            raise ValueError("its checksum is wrong")
        ensemble = from_text(contents["model"], str(self.path))
        history = np.array(contents["history"], np.float64)
        if history.ndim != 2 or len(history) != ensemble.rounds:
            raise ValueError("its history does not match its trees")
        begun_by = int(contents.get("begun_by", version))
        return _Saved(version, begun_by, contents["fingerprint"], ensemble, history.tolist())
