"""Finds the samples that saved calibrations saw, in data that may have been edited since."""

from collections.abc import Sequence

import numpy as np

from bitwright.calibration.archive import Observed
from bitwright.data.roles import fixed, token_input
from bitwright.data.samples import Flags, Keys, SampleSet, scramble
from bitwright.data.split.content import Content, repeats
from bitwright.records import Array, Batch, Signature, Tensors

# The length of a run of tokens that identifies a text. By hand: too many to recur by chance.
_RUN_TOKENS = 24
# One run in this many is kept. By hand: it leaves a dozen for each window of text.
_ONE_RUN_IN = 8


def _run_keys(signature: Signature, inputs: Tensors) -> list[Keys]:
    """For each sequence of tokens, the keys of some runs in it, which their own content picks."""
    tokens = token_input(signature)
    if tokens is None or tokens.name not in inputs:
        return []
    ids = inputs[tokens.name]
    if ids.ndim != 2 or ids.shape[1] < _RUN_TOKENS:
        return []
    runs = np.lib.stride_tricks.sliding_window_view(ids.astype(np.uint64), _RUN_TOKENS, axis=1)
    multipliers = scramble(np.arange(1, _RUN_TOKENS + 1, dtype=np.uint64))
    keys = scramble(runs @ multipliers)
    is_unpadded = (runs[..., 0] != runs[..., 1]) & (runs[..., -1] != runs[..., -2])
    is_kept = is_unpadded & (keys % _ONE_RUN_IN == 0)
    return [np.unique(row[kept]) for row, kept in zip(keys, is_kept, strict=True)]


def keys_of(batches: Sequence[Batch], content: Content, signature: Signature) -> tuple[int, ...]:
    """List what these samples can be known by: their own keys, their units', and those of runs of tokens.

    Runs are needed because an edit to running text shifts every window after it. A run that is in several
    samples belongs to a template, and is left out.
    """
    ids = np.concatenate([batch.ids for batch in batches])
    sample_keys = content.keys[ids]
    unit_keys = np.setdiff1d(content.unit_keys()[ids], sample_keys)
    runs_by_sample = [np.zeros(0, np.uint64)]
    for batch in batches:
        runs_by_sample += _run_keys(signature, batch.inputs)
    run_keys = np.concatenate(runs_by_sample)
    unique_run_keys = run_keys[repeats(run_keys) == 1]
    return tuple(np.concatenate([sample_keys, unit_keys, unique_run_keys]).tolist())


def _rows_as_bytes(array: Array) -> list[bytes]:
    return [row.tobytes() for row in array.astype(np.float32).reshape(-1, array.shape[-1])]


class Seen:
    """What saved calibrations saw of this data.

    Attributes:
        known: [units] that a calibration saw. `recognise` may find more.
        suspect: [units] that it may have seen.
        unsure: The names of the files whose samples cannot all be told.
    """

    def __init__(
        self, saved: Sequence[Observed], samples: SampleSet, content: Content, signature: Signature
    ) -> None:
        self._samples = samples
        self._content = content
        self._signature = signature
        self._saved_rows: dict[str, set[bytes]] = {}
        self._saved_keys: set[int] = set()
        self._inspected = np.zeros(len(content.sizes), bool)
        self.unsure: list[str] = []

        known = np.zeros(len(content.keys), bool)
        suspect = np.zeros(len(content.keys), bool)
        for file in saved:
            matched, unmatched_ids = self._match(file)
            known |= matched
            if unmatched_ids and not self._learn_rows(file):
                self.unsure.append(file.name)
                suspect |= self._flag(unmatched_ids)  # right if samples were only added at the end
        is_varied = (content.keys != content.keys[0]).any()
        if is_varied and not samples.state:
            known = np.isin(content.keys, content.keys[known])  # their copies too
        self.known: Flags = content.units_holding(known)
        self.suspect: Flags = content.units_holding(suspect)

    def _flag(self, ids: Sequence[int]) -> Flags:
        return np.isin(np.arange(len(self._content.keys)), ids)

    def _match(self, file: Observed) -> tuple[Flags, list[int]]:
        """The [samples] that the file saw, and the ids of those that it knows only by place in other data."""
        matched = np.zeros(len(self._content.keys), bool)
        unmatched_ids: list[int] = []
        for origin in file.origins:
            if origin.data == self._samples.fingerprint:
                matched |= self._flag(origin.samples)
            elif origin.keys is None or self._samples.keys is None:
                unmatched_ids += origin.samples
            else:
                if token_input(self._signature):
                    self._saved_keys.update(origin.keys)
                keys = np.array(origin.keys, np.uint64)
                if self._samples.state:
                    # A step that recurs, such as silence, does not tell which part of a stream was seen.
                    keys = keys[repeats(keys) == 1]
                matched |= np.isin(self._content.keys, keys)
        return matched, unmatched_ids

    def _learn_rows(self, file: Observed) -> bool:
        """Take in the rows of input that the file kept. True if they are all its samples, and whole."""
        inputs = self._signature.inputs
        rows_are_samples = len(inputs) == 1 and len(inputs[0].shape or ()) == 2
        widths = {spec.name: fixed(spec, -1) for spec in inputs}
        has_every_row = False
        for name, kept in file.inputs.items():
            if widths[name] not in (None, kept.rows.shape[1]):
                continue
            rows, counts = np.unique(kept.rows, axis=0, return_counts=True)
            if not rows_are_samples:
                rows = rows[counts == 1]  # a part of a sample that recurs (padding, say) tells nothing
            self._saved_rows.setdefault(name, set()).update(_rows_as_bytes(rows))
            if len(kept.rows) == kept.count:
                has_every_row = True
        return rows_are_samples and has_every_row

    def _was_seen(self, inputs: Tensors) -> bool:
        for run_keys in _run_keys(self._signature, inputs):
            if not self._saved_keys.isdisjoint(run_keys.tolist()):
                return True
        for name, rows in self._saved_rows.items():
            has_rows = name in inputs and inputs[name].size and inputs[name].ndim
            if has_rows and not rows.isdisjoint(_rows_as_bytes(inputs[name])):
                return True
        return False

    def recognise(self, units: Sequence[int]) -> bool:
        """Read these units, and look in them for the rows and the runs of tokens that the files kept.

        Returns:
            Whether more units proved to have been seen, and were added to `known`.
        """
        fresh = sorted(number for number in units if not self._inspected[number])
        self._inspected[fresh] = True
        if not fresh or not (self._saved_rows or self._saved_keys):
            return False
        known_before = self.known.sum()
        notes_before = len(self._samples.notes)
        for number, unit in self._samples.fetch(fresh):
            if self._was_seen(self._samples.collate([unit.inputs])):
                self.known[number] = True
        del self._samples.notes[notes_before:]  # notes are for the units that are chosen in the end
        return bool(self.known.sum() > known_before)
