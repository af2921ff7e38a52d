"""Checks exported graphs against the PyTorch model, since an exporter can freeze a branch without a word."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from bitwright.backends import REFERENCE, Mode, Session
from bitwright.data.libraries import quietly
from bitwright.data.text.tokenizer_files import position_limit
from bitwright.records import Array, Batch, DataOptions, Tensors
from bitwright.sources.export import trials
from bitwright.sources.export.comparison import find_difference
from bitwright.sources.export.module_state import ModuleState
from bitwright.sources.export.spec import BATCH, LENGTH, ExportSpec, tensors_for
from bitwright.sources.export.torch_types import TorchObject
from bitwright.sources.export.trials import Ranges, Trial
from bitwright.support.errors import InputError
from bitwright.support.events import fall_back, warn

WAY_OUT = "Export it to ONNX yourself, and give that file."
_USUAL_LIMIT = 512  # tokens, where nothing gives the model's
_USUAL_HEADS = 16  # likewise
_BATCHES_SEARCHED = 256  # for the largest and the smallest. By hand: each is read from disk
_SAMPLES_RUN = 2  # of a batch, so that there is padding
_MOST_NAMED = 3  # inputs, in a message
_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ExportedGraph:
    """An exported file, and how it was traced."""

    path: Path
    spec: ExportSpec
    ranges: Ranges

    def open(self) -> Session:
        return REFERENCE.open(self.path, Mode.AS_WRITTEN)


class ExportCheck:
    """Holds a model as the user gave it, as the reference for the graphs that are exported from it."""

    def __init__(self, model: TorchObject, data_options: DataOptions) -> None:
        """Call this before the model is first run."""
        self._model = model
        self._name = type(model).__name__
        self._data_options = data_options
        self._original_state: ModuleState | None = ModuleState(model)
        self._first_graph: ExportedGraph | None = None
        """The one that takes the user's data."""
        self.tokens_checked: int | None = None
        """The longest text that the first graph agreed on."""

    def restore_model(self) -> None:
        """Undo whatever the export's runs changed in the model."""
        if self._original_state is not None:
            self._original_state.restore()

    def on_shapes(self, graph: ExportedGraph) -> None:
        """Check a graph on its example and on inputs of other sizes.

        Raises:
            InputError: If it computes something else than the model.
        """
        if self._first_graph is None:
            self._first_graph = graph
        self._require_free_length(graph)
        spec = graph.spec
        session = graph.open()
        expected = self._run_model(spec, spec.example)
        self._require_same(session, spec.example, expected)
        for inputs in spec.other_examples:
            if _takes_shapes(session, inputs):
                self._require_same(session, inputs, self._run_model(spec, inputs))

        affordable = trials.affordable_length(spec, expected, self._attention_heads())
        promised = self._data_options.max_length
        for trial in trials.plan_trials(spec, graph.ranges, self._length_limit(), affordable, promised):
            should_go_on = self._run_trial(graph, session, trial)
            if not should_go_on:
                break

    def on_samples(self, batches: Sequence[Batch]) -> None:
        """Check the export on the smallest and the largest of the user's samples, then let the model go.

        Raises:
            InputError: If it computes something else than the model.
        """
        graph = self._first_graph
        if graph is None:
            return
        session = graph.open()
        for batch in _smallest_and_largest(batches):
            if not graph.spec.example.keys() <= batch.inputs.keys():
                _log.info("The data was read for a model with other inputs, so it cannot check the export")
                break
            inputs, mask = _first_samples(graph, batch)
            with quietly(f"{self._name} fails on the data", "Check that the data is what the model takes."):
                expected = self._run_model(graph.spec, inputs)
            difference = find_difference(session, inputs, expected, mask)
            if difference:
                raise self._refusal(f"on your data ({_describe_shapes(inputs)})", difference)
        self._model = None
        self._original_state = None
        self._first_graph = None

    def _run_model(self, spec: ExportSpec, inputs: Tensors) -> dict[str, Array]:
        """The outputs of the model as it was given, whatever it has run since."""
        import torch

        current_state = ModuleState(self._model)
        self.restore_model()
        try:
            with torch.no_grad():
                results = spec.call(self._model.eval(), tensors_for(self._model, inputs))
        finally:
            current_state.restore()
        return {name: tensor.cpu().numpy() for name, tensor in results.items()}

    def _attention_heads(self) -> int:
        config = getattr(self._model, "config", None)
        heads = getattr(config, "num_attention_heads", None)
        return heads if isinstance(heads, int) and heads > 0 else _USUAL_HEADS

    def _length_limit(self) -> int:
        config = self._data_options.model_config or {}
        stated = (self._data_options.length_limit, position_limit(config), config.get("max_target_positions"))
        limits = [limit for limit in stated if isinstance(limit, int)]
        return min(limits, default=_USUAL_LIMIT)

    def _refusal(self, where: str, difference: str, way_out: str = WAY_OUT) -> InputError:
        return InputError(
            f"The export of {self._name} is not the PyTorch model: {where}, {difference}. "
            f"An export keeps only the branches that its example took. {way_out}"
        )

    def _require_free_length(self, graph: ExportedGraph) -> None:
        """The example's length is made up, and a graph that fixed it would have every sample cut to it."""
        for name, axes in graph.spec.axes.items():
            has_length = name in graph.spec.example and axes.get(1) == LENGTH
            if has_length and (name, 1) not in graph.ranges:
                raise InputError(f"{self._name} can be exported only for one length of {name!r}. {WAY_OUT}")

    def _require_same(self, session: Session, inputs: Tensors, expected: Tensors) -> None:
        difference = find_difference(session, inputs, expected)
        if difference:
            raise self._refusal(f"on {_describe_shapes(inputs)}", difference)

    def _run_trial(self, graph: ExportedGraph, session: Session, trial: Trial) -> bool:
        """Returns whether to go on to longer texts."""
        if trial.tokens is not None and trial.tokens > trials.MOST_TOKENS:
            self._differs_at(trial.tokens, "it would take a branch that was not traced")
            return False
        inputs = trials.inputs_for(graph.spec, graph.ranges, trial)
        try:
            expected = self._run_model(graph.spec, inputs)
        except Exception as error:  # whatever the model's code raises
            _log.info("The model itself does not take %s: %s", _describe_shapes(inputs), error)
            return True
        if trial.tokens is None:
            self._require_same(session, inputs, expected)
            return True
        difference = find_difference(session, inputs, expected)
        if difference:
            self._differs_at(trial.tokens, difference)
            return False
        if graph is self._first_graph:
            self.tokens_checked = trial.tokens
        return True

    def _differs_at(self, tokens: int, difference: str) -> None:
        """Refuse the export; or only warn, if the user has said that no text is that long."""
        max_length = self._data_options.max_length
        if max_length is None or max_length >= tokens:
            way_out = f"{WAY_OUT} Or, if all your texts are shorter, say so with --max-length."
            raise self._refusal(f"at {tokens:,} tokens", difference, way_out)
        message = (
            f"The export of {self._name} is not the PyTorch model at {tokens:,} tokens: {difference}. "
            f"Use the result only up to your --max-length of {max_length:,}."
        )
        warn(message)
        fall_back(__name__, message)


def _takes_shapes(session: Session, inputs: Tensors) -> bool:
    """The runtime refuses any shape that the graph does not take, so none of those gives a wrong result."""
    for name, port in session.inputs.items():
        sizes = zip(port.shape, inputs[name].shape, strict=True)
        if any(isinstance(declared, int) and declared != size for declared, size in sizes):
            _log.info("The export fixed an axis that was left free: %s is %s", name, list(port.shape))
            return False
    return True


def _describe_shapes(inputs: Tensors) -> str:
    return ", ".join(f"{name} {list(array.shape)}" for name, array in islice(inputs.items(), _MOST_NAMED))


def _first_samples(graph: ExportedGraph, batch: Batch) -> tuple[dict[str, Array], Array | None]:
    """The inputs and the mask of a batch, cut to a few samples where the graph allows that."""
    spec = graph.spec
    inputs = {name: batch.inputs[name].astype(example.dtype) for name, example in spec.example.items()}
    batched = [name for name in inputs if spec.axes[name].get(0) == BATCH]
    is_batch_free = all((name, 0) in graph.ranges for name in batched)
    if not batched or not is_batch_free:
        return inputs, batch.mask
    for name in batched:
        inputs[name] = inputs[name][:_SAMPLES_RUN]
    mask = None if batch.mask is None else batch.mask[:_SAMPLES_RUN]
    return inputs, mask


def _values_per_sample(batch: Batch) -> float:
    return sum(array.size for array in batch.inputs.values()) / batch.size


def _smallest_and_largest(batches: Sequence[Batch]) -> list[Batch]:
    """The batch with the smallest samples, and the one with the largest."""
    searched = batches[:_BATCHES_SEARCHED]
    sizes = [_values_per_sample(batch) for batch in searched]
    indices = {int(np.argmin(sizes)), int(np.argmax(sizes))}
    return [searched[index] for index in sorted(indices)]
