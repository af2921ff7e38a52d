"""Finds the inputs that the model accepts and the user's samples do not show."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from bitwright.backends.onnx_runtime.session import RunError, Session, brief
from bitwright.data.split import Split
from bitwright.data.state import recorded_state
from bitwright.data.stress.base import Stressor
from bitwright.data.stress.coverage import Coverage
from bitwright.data.stress.lengths import SHORT_TOKENS, TIMES_LONGER, LongInputs, LongStream, ShortInputs
from bitwright.data.stress.sequences import Frame, Layout, Steps
from bitwright.data.stress.vocabulary import UnreadRows
from bitwright.data.text.tokenizer_files import position_limit
from bitwright.graph.prepare import Prepared
from bitwright.metrics.task import Task
from bitwright.records import Batch, DataOptions, Layer, Signature
from bitwright.support.cache import Cache

MOST_TOKENS = 2048
_NEAR_LIMIT = 0.75  # if a tenth of the samples have this share of the longest length, they cover it
_MOST_SCORE_BYTES = 2 << 30  # of one block's attention, which grows as the square of the length
_LOOKED_AT = 32  # batches, to learn the samples' lengths and frame from
_PASSING = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")
Runs = Callable[[Batch], bool]


def coverage(
    prepared: Prepared, signature: Signature, split: Split, task: Task, stress: bool, kept: Cache
) -> Coverage:
    """How the model's inputs may vary, and if `stress` is set, the stress samples that cover that.

    `signature` is that of the graph which takes the user's data.
    """
    layout = None if task.state else Layout.of(signature, split.calibration[0])
    tables = _tables_read(prepared, signature)
    found = Coverage(layout, tables)
    if not stress:
        return found
    runs = _trial_runs(prepared, task)
    stressors: list[Stressor] = []
    if state := task.state or recorded_state(signature):
        stressors.append(LongStream(len(split.calibration) + len(split.held_out), state))
    if layout:
        samples = [sample for batch in split.calibration[:_LOOKED_AT] for sample in layout.split(batch)]
        stressors += _lengths(prepared, layout, samples, split.data_options, task, runs, kept)
        for longest in (each.longest for each in stressors if isinstance(each, LongInputs)):
            found = replace(found, lengthening=longest * len(samples) / sum(map(len, samples)))
    if unread := UnreadRows.of(split.calibration, tables):
        stressors.append(unread)
    return replace(found, stressors=tuple(stressors))


def _trial_runs(prepared: Prepared, task: Task) -> Runs:
    """Whether the float model takes a batch. Its axes may claim more freedom than its operators have."""
    load = cache(lambda: Session.of(prepared.reference, prepared.scratch, chosen=brief()))

    def runs(batch: Batch) -> bool:
        others = {name: x[: batch.size] for name, x in task.batch.inputs.items() if name not in batch.inputs}
        try:
            outputs = load()({**batch.inputs, **others})
        except RunError:
            return False
        judged = [outputs[name] for name in task.metric.outputs if name in outputs]
        return not any(x.dtype.kind == "f" and x.size and np.isnan(x.max()) for x in judged)

    return runs


def _tables_read(prepared: Prepared, signature: Signature) -> dict[str, int]:
    """For each input whose values pick rows of a table, the rows that it has."""
    makers = {name: node for node in prepared.proto.graph.node for name in node.output}
    inputs = {spec.name for spec in signature.inputs if spec.dtype.kind in "iu"} - {"position_ids"}
    rows: dict[str, int] = {}
    for layer in prepared.layers:
        for site in layer.lookups:
            name = site.input
            while name in makers and makers[name].op_type in _PASSING:
                name = makers[name].input[0]
            if name in inputs:
                rows[name] = min(_table_rows(layer), rows.get(name, _table_rows(layer)))
    return rows


def _table_rows(layer: Layer) -> int:
    """A tied embedding holds its rows as the columns of a product."""
    return layer.rows if layer.kind == "table" else layer.columns


def _lengths(
    prepared: Prepared,
    layout: Layout,
    samples: Sequence[Steps],
    data_options: DataOptions,
    task: Task,
    runs: Runs,
    kept: Cache,
) -> list[Stressor]:
    if not samples:
        return []
    lengths = np.array([len(sample) for sample in samples])
    frame = Frame.of(samples, layout.tokens)
    if layout.fixed_length:
        limits = [layout.fixed_length]
    elif layout.tokens:
        limits = _token_limits(prepared, data_options)
    else:
        limits = _step_limits(prepared, layout, task, int(lengths.max()))
    steps = layout.real(task.batch).size
    candidates = [
        LongInputs(layout, frame, limit, layout.fixed_length or min(2 * int(lengths.max()), limit), steps)
        for limit in limits
        if np.quantile(lengths, 0.9) < _NEAR_LIMIT * limit
    ]
    place = kept.kept("longest input", lambda: _first_that_runs(candidates, samples, runs))
    found: list[Stressor] = [] if place is None else [candidates[place]]
    if _lacks_short_texts(layout, frame, samples, task):
        found.append(ShortInputs(layout, frame))
    return found


def _token_limits(prepared: Prepared, data_options: DataOptions) -> list[int]:
    """The lengths to try, longest first. Where nothing states the limit, a table of positions may set it."""
    stated = (
        data_options.max_length
        or data_options.length_limit
        or position_limit(data_options.model_config or {})
    )
    most = min(stated or MOST_TOKENS, MOST_TOKENS)
    tables = [layer.rows for layer in prepared.layers if layer.kind == "table"]
    reserved = (0, 2)  # RoBERTa's and BART's positions begin at 2
    limits = {most, *(rows - count for rows in tables for count in reserved), *(2**x for x in range(4, 12))}
    return sorted((limit for limit in limits if limit <= most), reverse=True)


def _step_limits(prepared: Prepared, layout: Layout, task: Task, longest: int) -> list[int]:
    """For sound or a series: several times the longest sample, as far as attention's scores fit in memory."""
    name, axis = next(iter(layout.axes.items()))
    timed = task.timed[name]
    results = [task.shapes.get(x.product.result, ()) for x in prepared.products if x.product]
    score_bytes = 4 * max(map(math.prod, results), default=1) / len(timed)
    fits = int(timed.shape[axis] * math.sqrt(_MOST_SCORE_BYTES / score_bytes))
    return [min(times * longest, fits) for times in (TIMES_LONGER, 2)]


def _first_that_runs(candidates: Sequence[LongInputs], samples: Sequence[Steps], runs: Runs) -> int | None:
    for place, candidate in enumerate(candidates):
        if runs(candidate.longest_batch(samples)):
            return place
    return None


def _lacks_short_texts(layout: Layout, frame: Frame, samples: Sequence[Steps], task: Task) -> bool:
    """A pair's first words alone mean nothing, and a language model's windows hold their own beginnings."""
    if not layout.tokens or layout.fixed_length or task.by_token or frame.holds_pair(samples[0]):
        return False
    own_tokens = [len(sample) - frame.opening - frame.closing for sample in samples]
    return bool(np.quantile(own_tokens, 0.1) > 2 * max(SHORT_TOKENS))
