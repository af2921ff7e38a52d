"""Finds the samples that saved calibrations saw, in data that may have been edited since."""

from collections.abc import Sequence

import numpy as np

from bitwright.calibration.archive import Observed
from bitwright.data.roles import fixed, token_input
from bitwright.data.samples import Keys, SampleSet, scramble
from bitwright.data.sides import Content, Flags, repeats
from bitwright.records import Array, Batch, Signature, Tensors

_RUN, _ONE_RUN_IN = 24, 8  # by hand: too many tokens to recur by chance, and a dozen runs for each window


def _runs(signature: Signature, inputs: Tensors) -> list[Keys]:
    """For each sequence of tokens, the keys of some runs in it, which their own content picks."""
    tokens = token_input(signature)
    if not tokens or (ids := inputs.get(tokens.name)) is None or ids.ndim != 2 or ids.shape[1] < _RUN:
        return []
    runs = np.lib.stride_tricks.sliding_window_view(ids.astype(np.uint64), _RUN, axis=1)
    keys = scramble(runs @ scramble(np.arange(1, _RUN + 1, dtype=np.uint64)))
    unpadded = (runs[..., 0] != runs[..., 1]) & (runs[..., -1] != runs[..., -2])
    return [
        np.unique(row[kept]) for row, kept in zip(keys, unpadded & (keys % _ONE_RUN_IN == 0), strict=True)
    ]


def keys_of(batches: Sequence[Batch], content: Content, signature: Signature) -> tuple[int, ...]:
    """What these samples can be known by: their own keys, their units', and those of runs of their tokens.

    An edit to running text shifts every window after it. A run in several samples is a template's.
    """
    ids = np.concatenate([batch.ids for batch in batches])
    own, whole = content.keys[ids], content.unit_keys()[ids]
    runs = np.concatenate([own[:0], *(row for batch in batches for row in _runs(signature, batch.inputs))])
    return tuple(np.concatenate([own, np.setdiff1d(whole, own), runs[repeats(runs) == 1]]).tolist())


def _rows(array: Array) -> list[bytes]:
    return [row.tobytes() for row in array.astype(np.float32).reshape(-1, array.shape[-1])]


class Seen:
    """`known` and `suspect` are [units]: those that a calibration saw, and those that it may have seen."""

    def __init__(
        self, saved: Sequence[Observed], samples: SampleSet, content: Content, signature: Signature
    ) -> None:
        self._samples, self._rows = samples, dict[str, set[bytes]]()
        self._signature, self._keys = signature, set[int]()
        self._checked = np.zeros(len(content.sizes), bool)
        self.unsure: list[str] = []  # the files whose samples cannot all be told
        numbers = np.arange(len(content.keys))
        known, suspect = np.zeros((2, len(numbers)), bool)
        for file in saved:
            lost: list[int] = []
            for origin in file.origins:
                if origin.data == samples.fingerprint:
                    known |= np.isin(numbers, origin.samples)
                elif origin.keys is None or samples.keys is None:
                    lost += origin.samples
                else:
                    keys = np.array(origin.keys, np.uint64)
                    self._keys.update(origin.keys if token_input(signature) else ())
                    # A step that recurs, such as silence, does not tell which part of a stream was seen.
                    known |= np.isin(content.keys, keys[repeats(keys) == 1] if samples.state else keys)
            if lost and not self._learn_rows(file, signature):
                self.unsure.append(file.name)
                suspect |= np.isin(numbers, lost)  # right if samples were only added at the end
        if not samples.state and (content.keys != content.keys[0]).any():  # their copies too
            known = np.isin(content.keys, content.keys[known])
        self.known: Flags = content.having(known)
        self.suspect: Flags = content.having(suspect)

    def _learn_rows(self, file: Observed, signature: Signature) -> bool:
        """Take in the rows of input that the file kept. True if they are all its samples, and whole."""
        whole = len(signature.inputs) == 1 and len(signature.inputs[0].shape or ()) == 2
        widths = {spec.name: fixed(spec, -1) for spec in signature.inputs}
        kept = {name: x for name, x in file.inputs.items() if widths[name] in (None, x.rows.shape[1])}
        for name, sample in kept.items():
            rows, counts = np.unique(sample.rows, axis=0, return_counts=True)
            # Where a row is only a part of a sample, one that recurs (padding, say) tells nothing.
            self._rows.setdefault(name, set()).update(_rows(rows if whole else rows[counts == 1]))
        return whole and any(len(sample.rows) == sample.count for sample in kept.values())

    def recognise(self, units: Sequence[int]) -> bool:
        """Look in these units for the rows and runs that were kept. True if more prove to have been seen."""
        before, fresh = self.known.sum(), sorted(number for number in units if not self._checked[number])
        self._checked[fresh] = True
        noted = len(self._samples.notes)
        for number, unit in self._samples.fetch(fresh) if (self._rows or self._keys) and fresh else ():
            inputs = self._samples.collate([unit.inputs])
            for runs in _runs(self._signature, inputs):
                self.known[number] |= not self._keys.isdisjoint(runs.tolist())
            for name, rows in self._rows.items():
                if name in inputs and inputs[name].size and inputs[name].ndim:
                    self.known[number] |= not rows.isdisjoint(_rows(inputs[name]))
        del self._samples.notes[noted:]  # they are for the units that are chosen in the end
        return bool(self.known.sum() > before)
