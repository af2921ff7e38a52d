"""A metric that the user wrote: a function that compares the two models' outputs for one batch."""

import inspect
from collections.abc import Sequence

import numpy as np

from bitwright.metrics.arrays import Floats, require_finite
from bitwright.metrics.bounds import bounded_score, jackknife_ratio
from bitwright.metrics.evidence import Evidence
from bitwright.metrics.user.function import Function, FunctionMetric, WatchedArrays
from bitwright.records import Batch, Score, Tensors
from bitwright.support.errors import InputError

_ZERO_TOLERANCE = 1e-3  # in percent: the drop that the float model may show against itself. By hand
_CONTRACT = (
    "It is called as FUNCTION(float_outputs, outputs) with two dicts of arrays, and returns the drop "
    "in percent: one number for the batch, or one for each sample."
)


def _optional_keywords(function: Function) -> set[str]:
    """Find which parts of a batch a function asks for by name."""
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):  # some built-in callables show no signature
        return set()
    return {"inputs", "label", "mask"} & set(parameters)


class CustomMetric(FunctionMetric[Floats]):
    """The drop is the mean of what the function returns."""

    def _try_out(self, evidence: Evidence) -> None:
        self.description = f"what the function {self.name} returns"
        self._keywords = _optional_keywords(self._function)
        batch = evidence.batches[0]
        baseline = self.digest(batch, evidence.outputs[0])
        drops = self._call(batch, baseline, baseline)
        if not np.abs(drops).max() < _ZERO_TOLERANCE:
            fault = f"gives {drops.mean():g} for the float model against itself, not 0"
            raise InputError(f"The metric {self.name} {fault}. {_CONTRACT}")

    def _call(self, batch: Batch, baseline: Tensors, candidate: Tensors) -> Floats:
        """Get the drops in percent: [samples], or [1] if the function gives one number for the batch."""
        offered = {"inputs": WatchedArrays(batch.inputs, set()), "label": batch.label, "mask": batch.mask}
        keywords = {name: offered[name] for name in self._keywords}
        try:
            float_outputs = WatchedArrays(baseline, set())
            outputs = WatchedArrays(candidate, self._read)
            returned = self._function(float_outputs, outputs, **keywords)
            if returned is None:
                raise TypeError("it returned nothing")
            drops = np.asarray(returned, np.float64)
            np.broadcast_to(drops, batch.size)  # raises if there is another number of them
        except Exception as error:
            fault = f"{type(error).__name__}: {error}"
            raise InputError(f"The metric {self.name} fails: {fault}. {_CONTRACT}") from error
        return drops.reshape(-1)

    def observe(self, batch: Batch, digest: Tensors, outputs: Tensors) -> Floats:
        """Return [drops, 2]: each drop as a share times its weight, and that weight."""
        candidate = self._finite_outputs(digest, outputs)
        drops = require_finite(self._call(batch, digest, candidate))
        # One number for a batch is one observation, however many samples went into it.
        weights = np.full(len(drops), batch.size / len(drops))
        return np.stack([weights * drops / 100, weights], axis=1)

    def score(self, observed: Sequence[Floats], samples: int) -> Score:
        weighted_drops, weights = np.concatenate(observed).T
        return bounded_score(jackknife_ratio(weighted_drops, weights), samples, {})
