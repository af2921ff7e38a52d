"""Finds the inputs that the model accepts and the user's samples do not show."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import onnx_ir as ir

from bitwright import tuning
from bitwright.backends import Mode, outputs_if_accepted
from bitwright.data.split import Split
from bitwright.data.state import recorded_state
from bitwright.data.stress.base import Stressor
from bitwright.data.stress.coverage import Coverage
from bitwright.data.stress.lengths import SHORT_TOKENS, TIMES_LONGER, LongInputs, LongStream, ShortInputs
from bitwright.data.stress.sequences import Frame, Layout, Steps
from bitwright.data.stress.vocabulary import UnreadRows
from bitwright.data.text.tokenizer_files import position_limit
from bitwright.graph.editor import Value, name_of, operand
from bitwright.metrics import Metric
from bitwright.model.prepared import Prepared
from bitwright.model.scenario import Scenario
from bitwright.records import Batch, DataOptions, Layer
from bitwright.records.voice import GIVEN_PROSODY
from bitwright.support.cache import Cache

MOST_TOKENS = 2048
_MOST_SCORE_BYTES = 2 << 30  # of one block's attention, which grows as the square of the length
_LOOKED_AT = 32  # batches, to learn the samples' lengths and frame from
_RESERVED_POSITIONS = (0, 2)  # RoBERTa's and BART's positions begin at 2
_PASSING = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")


def unstressed(prepared: Prepared, split: Split) -> Coverage:
    """Find how the model's inputs may vary, with no stress samples to cover that."""
    layout = None
    if not prepared.driver.state:
        layout = Layout.of(prepared.driver.data_signature, split.calibration[0])
    return Coverage(layout, _tables_read(prepared))


def stressed(
    prepared: Prepared, split: Split, metric: Metric, example: Batch, scenario: Scenario, cache: Cache
) -> Coverage:
    """Find how the model's inputs may vary, and the kinds of stress samples that cover that.

    Args:
        prepared: The model.
        split: The data as the user gave it.
        metric: Names the outputs that must stay finite on a long input.
        example: A batch with all that the teacher-forced pass takes.
        scenario: Tells how large attention's scores are.
        cache: Keeps the longest length that the float model takes.
    """
    plain = unstressed(prepared, split)
    layout = plain.layout
    stressors: list[Stressor] = []
    lengthening = 1.0

    state = prepared.driver.state or recorded_state(prepared.driver.data_signature)
    if state:
        stressors.append(LongStream(len(split.calibration) + len(split.held_out), state))

    samples = _first_samples(layout, split) if layout else []
    if layout and samples:
        frame = Frame.of(samples, layout.tokens)
        limits = _limits(prepared, layout, samples, split.data_options, scenario)
        candidates = _long_inputs(prepared.driver.long_inputs, layout, frame, samples, limits, example)
        accepts = _acceptance(prepared, metric, example)
        place = cache.kept("longest input", lambda: _first_accepted(candidates, samples, accepts))
        if place is not None:
            stressors.append(candidates[place])
            lengthening = candidates[place].longest * len(samples) / sum(map(len, samples))
        if not metric.per_token and _lacks_short_texts(layout, frame, samples):
            stressors.append(ShortInputs(layout, frame))

    unread = UnreadRows.of(split.calibration, plain.tables)
    if unread:
        stressors.append(unread)
    return Coverage(layout, plain.tables, tuple(stressors), lengthening)


def _first_samples(layout: Layout, split: Split) -> list[Steps]:
    samples: list[Steps] = []
    for batch in split.calibration[:_LOOKED_AT]:
        samples += layout.split(batch)
    return samples


def _tables_read(prepared: Prepared) -> dict[str, int]:
    """For each input of the user's whose values pick rows of a table, the rows that the table has."""
    graph = prepared.graphs[0]
    tables = [layer for layer in prepared.layers_of(graph) if layer.lookups]
    if not tables:
        return {}
    values = ir.convenience.create_value_mapping(graph.view.graph)
    integers = {spec.name for spec in prepared.driver.data_signature.inputs if spec.dtype.kind in "iu"}
    inputs = {graph.role.prefix + name: name for name in integers - {"position_ids"}}

    rows: dict[str, int] = {}
    for layer in tables:
        for site in layer.lookups:
            if site.input not in values:  # a lookup in the branch that is not measured
                continue
            ids = name_of(_before_reshaping(values[site.input]))
            if ids in inputs:
                name = inputs[ids]
                rows[name] = min(_table_rows(layer), rows.get(name, _table_rows(layer)))
    return rows


def _before_reshaping(value: Value) -> Value:
    node = value.producer()
    while node is not None and node.op_type in _PASSING:
        value = operand(node, 0)
        node = value.producer()
    return value


def _table_rows(layer: Layer) -> int:
    """A tied embedding holds its rows as the columns of a product."""
    return layer.rows if layer.kind == "table" else layer.columns


def _limits(
    prepared: Prepared, layout: Layout, samples: Sequence[Steps], options: DataOptions, scenario: Scenario
) -> list[int]:
    """The lengths that the model may take at most, longest first."""
    if layout.fixed_length:
        return [layout.fixed_length]
    if layout.tokens:
        return _token_limits(prepared, options)
    return _step_limits(prepared, layout, scenario, max(map(len, samples)))


def _token_limits(prepared: Prepared, options: DataOptions) -> list[int]:
    """Where nothing states the limit, a table of positions may set it."""
    stated = options.max_length or options.length_limit or position_limit(options.model_config or {})
    most = min(stated or MOST_TOKENS, MOST_TOKENS)
    limits = {most, *(2**power for power in range(4, 12))}
    for layer in prepared.layers:
        if layer.kind == "table":
            limits.update(layer.rows - reserved for reserved in _RESERVED_POSITIONS)
    return sorted((limit for limit in limits if limit <= most), reverse=True)


def _step_limits(prepared: Prepared, layout: Layout, scenario: Scenario, longest: int) -> list[int]:
    """For sound or a series: several times the longest sample, as far as attention's scores fit in memory."""
    name, axis = next(iter(layout.axes.items()))
    timed = scenario.call.inputs[name]
    score_shapes = [
        scenario.shapes.get(each.product.result, ()) for each in prepared.products if each.product
    ]
    score_bytes = 4 * max(map(math.prod, score_shapes), default=1) / len(timed)
    fitting = int(timed.shape[axis] * math.sqrt(_MOST_SCORE_BYTES / score_bytes))
    return [min(times * longest, fitting) for times in (TIMES_LONGER, 2)]


def _long_inputs(
    kind: type[LongInputs],
    layout: Layout,
    frame: Frame,
    samples: Sequence[Steps],
    limits: Sequence[int],
    example: Batch,
) -> list[LongInputs]:
    """One stressor for each limit that the user's samples do not come near."""
    lengths = [len(sample) for sample in samples]
    steps_per_batch = layout.real(example).size
    stressors: list[LongInputs] = []
    for limit in limits:
        if np.quantile(lengths, 0.9) < tuning.NEAR_LENGTH_LIMIT * limit:
            shortest = layout.fixed_length or min(kind.least_for(lengths), limit)
            stressors.append(kind(layout, frame, limit, shortest, steps_per_batch))
    return stressors


def _acceptance(prepared: Prepared, metric: Metric, example: Batch) -> Callable[[Batch], bool]:
    """Make a test of whether the float model takes a batch, and gives numbers for it."""
    load = cache(lambda: prepared.open_reference(Mode.BRIEF))
    decided = [name for name in example.inputs if name != GIVEN_PROSODY]  # those fit only their own text

    def accepts(batch: Batch) -> bool:
        inputs = {name: example.inputs[name][: batch.size] for name in decided if name not in batch.inputs}
        outputs = outputs_if_accepted(load(), {**batch.inputs, **inputs})
        if outputs is None:
            return False
        scored = [outputs[name] for name in metric.outputs if name in outputs]
        return not any(array.dtype.kind == "f" and array.size and np.isnan(array.max()) for array in scored)

    return accepts


def _first_accepted(
    candidates: Sequence[LongInputs], samples: Sequence[Steps], accepts: Callable[[Batch], bool]
) -> int | None:
    for place, candidate in enumerate(candidates):
        if accepts(candidate.longest_batch(samples)):
            return place
    return None


def _lacks_short_texts(layout: Layout, frame: Frame, samples: Sequence[Steps]) -> bool:
    """A pair's first words alone mean nothing. Nor does a language model need them: its windows begin so."""
    if not layout.tokens or layout.fixed_length or frame.holds_pair(samples[0]):
        return False
    own_tokens = [len(sample) - frame.opening - frame.closing for sample in samples]
    return bool(np.quantile(own_tokens, 0.1) > 2 * max(SHORT_TOKENS))
