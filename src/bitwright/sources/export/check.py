"""Checks exported graphs against the PyTorch model, since an exporter can freeze a branch without a word."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from bitwright.backends import REFERENCE, Mode, RunError, Session
from bitwright.data.libraries import quietly
from bitwright.data.text.tokenizer_files import position_limit
from bitwright.records import Array, Batch, DataOptions, Tensors
from bitwright.sources.export import trials as export_trials
from bitwright.sources.export.module_state import ModuleState
from bitwright.sources.export.specs import BATCH, SEQUENCES, ExportSpec, tensors_for
from bitwright.sources.export.trials import Ranges, Trial
from bitwright.support.errors import InputError
from bitwright.support.events import fall_back, warn

WAY_OUT = "Export it to ONNX yourself, and give that file."
_TOLERANCE = 0.01  # of an output's norm. By hand: far above rounding, and below a frozen branch
_USUAL_LIMIT = 512  # tokens, where nothing gives the model's
_USUAL_HEADS = 16  # likewise
_BATCHES_SEARCHED = 256  # for the largest and the smallest. By hand: each is read from disk
_SAMPLES_RUN = 2  # of a batch, so that there is padding
_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Graph:
    """An exported file, and how it was traced."""

    path: Path
    spec: ExportSpec
    ranges: Ranges


def _open(graph: Graph) -> Session:
    return REFERENCE.open(graph.path, Mode.AS_WRITTEN)


def _fits(session: Session, inputs: Tensors) -> bool:
    """Whether the graph takes these shapes. The runtime refuses any other, so none gives a wrong result."""
    for name, port in session.inputs.items():
        sizes = zip(port.shape, inputs[name].shape, strict=True)
        if any(isinstance(declared, int) and declared != size for declared, size in sizes):
            _log.info("The export fixed an axis that was left free: %s is %s", name, list(port.shape))
            return False
    return True


def _difference(session: Session, inputs: Tensors, wanted: Tensors, mask: Array | None = None) -> str | None:
    """How the graph's outputs differ from `wanted`, where `mask` [samples, positions] is true; or None."""
    try:
        found = session(inputs).values()
    except RunError as error:
        return f"it fails ({' '.join(str(error.__cause__).split())[:200]})"
    for (name, right), got in zip(wanted.items(), found, strict=True):
        if got.shape != right.shape:
            return f"its {name!r} has the shape {list(got.shape)}, not {list(right.shape)}"
        if mask is not None and right.shape[:2] == mask.shape:
            right = right[mask]
            got = got[mask]
        right = _finite(right)
        norm = _norm(right)
        error_norm = _norm(_finite(got) - right)
        if error_norm > _TOLERANCE * norm + 1e-6:
            return f"its {name!r} is {100 * error_norm / max(norm, 1e-30):.3g}% off"
    return None


def _finite(array: Array) -> Array:
    floats = array.astype(np.promote_types(array.dtype, np.float32), copy=False)
    return np.asarray(np.nan_to_num(floats, posinf=0, neginf=0))


def _norm(array: Array) -> float:
    """Summed in float64, without a copy of that size."""
    flat = array.ravel()
    return float(np.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64)))


def _shapes(inputs: Tensors) -> str:
    return ", ".join(f"{name} {list(array.shape)}" for name, array in islice(inputs.items(), 3))


def _first_samples(graph: Graph, batch: Batch) -> tuple[dict[str, Array], Array | None]:
    """The inputs and the mask of a batch, cut to a few samples where the graph allows that."""
    inputs = {name: batch.inputs[name].astype(like.dtype) for name, like in graph.spec.example.items()}
    batched = [name for name in inputs if graph.spec.axes[name].get(0) == BATCH]
    if not batched or any((name, 0) not in graph.ranges for name in batched):
        return inputs, batch.mask
    for name in batched:
        inputs[name] = inputs[name][:_SAMPLES_RUN]
    return inputs, None if batch.mask is None else batch.mask[:_SAMPLES_RUN]


def _extremes(batches: Sequence[Batch]) -> list[Batch]:
    """The batch with the smallest samples, and the one with the largest."""
    searched = batches[:_BATCHES_SEARCHED]
    sizes = [sum(array.size for array in batch.inputs.values()) / batch.size for batch in searched]
    places = {int(np.argmin(sizes)), int(np.argmax(sizes))}
    return [searched[place] for place in sorted(places)]


class ExportCheck:
    """Holds a model as the user gave it, as the oracle for the graphs that are exported from it."""

    def __init__(self, model: Any, data_options: DataOptions) -> None:
        """Call this before the model is first run."""
        self._model = model
        self._name = type(model).__name__
        self._reading = data_options
        self._original: ModuleState | None = ModuleState(model)
        self._first: Graph | None = None  # the one that takes the user's data
        self.tokens_checked: int | None = None
        """The longest text that the first graph agreed on."""

    def restore_model(self) -> None:
        """Undo whatever the export's runs changed in the model."""
        if self._original is not None:
            self._original.restore()

    def on_shapes(self, graph: Graph) -> None:
        """Check a graph on its example and on inputs of other sizes.

        Raises:
            InputError: It computes something else than the model.
        """
        self._first = self._first or graph
        self._require_free_length(graph)
        session = _open(graph)
        wanted = self._oracle(graph.spec, graph.spec.example)
        self._require_same(session, graph.spec.example, wanted)
        for inputs in graph.spec.trials:
            if _fits(session, inputs):
                self._require_same(session, inputs, self._oracle(graph.spec, inputs))
        affordable = export_trials.affordable_length(graph.spec, wanted, self._heads())
        promised = self._reading.max_length
        for trial in export_trials.trials(graph.spec, graph.ranges, self._limit(), affordable, promised):
            if not self._try(graph, session, trial):
                break

    def on_samples(self, batches: Sequence[Batch]) -> None:
        """Check the export on the smallest and the largest of the user's samples, then let the model go.

        Raises:
            InputError: It computes something else than the model.
        """
        graph = self._first
        if graph is None:
            return
        session = _open(graph)
        way_out = "Check that the data is what the model takes."
        for batch in _extremes(batches):
            if not graph.spec.example.keys() <= batch.inputs.keys():
                _log.info("The data was read for a model with other inputs, so it cannot check the export")
                break
            inputs, mask = _first_samples(graph, batch)
            with quietly(f"{self._name} fails on the data", way_out):
                wanted = self._oracle(graph.spec, inputs)
            if difference := _difference(session, inputs, wanted, mask):
                raise self._refusal(f"on your data ({_shapes(inputs)})", difference)
        self._model = self._original = self._first = None

    def _oracle(self, spec: ExportSpec, inputs: Tensors) -> dict[str, Array]:
        """The outputs of the model as it was given, whatever it has run since."""
        import torch

        current = ModuleState(self._model)
        self.restore_model()
        try:
            with torch.no_grad():
                results = spec.call(self._model.eval(), tensors_for(self._model, inputs))
        finally:
            current.restore()
        return {name: tensor.cpu().numpy() for name, tensor in results.items()}

    def _heads(self) -> int:
        heads = getattr(getattr(self._model, "config", None), "num_attention_heads", None)
        return heads if isinstance(heads, int) and heads > 0 else _USUAL_HEADS

    def _limit(self) -> int:
        config: Mapping[str, Any] = self._reading.model_config or {}
        limits = (self._reading.length_limit, position_limit(config), config.get("max_target_positions"))
        limit: int = min((each for each in limits if isinstance(each, int)), default=_USUAL_LIMIT)
        return limit

    def _refusal(self, where: str, difference: str, way_out: str = WAY_OUT) -> InputError:
        return InputError(
            f"The export of {self._name} is not the PyTorch model: {where}, {difference}. "
            f"An export keeps only the branches that its example took. {way_out}"
        )

    def _require_free_length(self, graph: Graph) -> None:
        """The example's length is made up, and a graph that fixed it would have every sample cut to it."""
        for name, axes in graph.spec.axes.items():
            if name in graph.spec.example and axes.get(1) == SEQUENCES[1] and (name, 1) not in graph.ranges:
                raise InputError(f"{self._name} can be exported only for one length of {name!r}. {WAY_OUT}")

    def _require_same(self, session: Any, inputs: Tensors, wanted: Tensors) -> None:
        if difference := _difference(session, inputs, wanted):
            raise self._refusal(f"on {_shapes(inputs)}", difference)

    def _try(self, graph: Graph, session: Any, trial: Trial) -> bool:
        """Whether to go on to longer texts."""
        if trial.tokens is not None and trial.tokens > export_trials.MOST_TOKENS:
            self._differs_at(trial.tokens, "it would take a branch that was not traced")
            return False
        inputs = export_trials.inputs_for(graph.spec, graph.ranges, trial)
        try:
            wanted = self._oracle(graph.spec, inputs)
        except Exception as error:  # whatever the model's code raises
            _log.info("The model itself does not take %s: %s", _shapes(inputs), error)
            return True
        if trial.tokens is None:
            self._require_same(session, inputs, wanted)
        elif difference := _difference(session, inputs, wanted):
            self._differs_at(trial.tokens, difference)
            return False
        elif graph is self._first:
            self.tokens_checked = trial.tokens
        return True

    def _differs_at(self, tokens: int, difference: str) -> None:
        """Refuse, unless the user has said that no text is that long."""
        most = self._reading.max_length
        if most is None or most >= tokens:
            shorter = "Or, if all your texts are shorter, say so with --max-length."
            raise self._refusal(f"at {tokens:,} tokens", difference, f"{WAY_OUT} {shorter}")
        message = (
            f"The export of {self._name} is not the PyTorch model at {tokens:,} tokens: {difference}. "
            f"Use the result only up to your --max-length of {most:,}."
        )
        warn(message)
        fall_back(__name__, message)
