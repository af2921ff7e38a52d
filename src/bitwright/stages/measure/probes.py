"""Chooses the few samples on which each layer's sensitivity is measured."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

from bitwright import tuning
from bitwright.backends import Mode, outputs_if_accepted
from bitwright.data.batches import first_tokens, some_samples
from bitwright.metrics import Metric
from bitwright.model.prepared import Prepared
from bitwright.model.workload import Workload
from bitwright.records import Batch, Settings


@dataclass(frozen=True, eq=False)
class Probes:
    batches: Sequence[Batch]
    """A layer's error is measured on the first, which is small, and the metric's loss on all of them."""
    run_to_end: bool
    """Whether the model is so cheap that every run may go on to its outputs."""
    whole_runs: float = 0
    """How many runs of the whole model, on all the batches, may go to following slices' errors to the end."""


def choose_probes(
    prepared: Prepared,
    batches: Sequence[Batch],
    metric: Metric,
    workload: Workload,
    settings: Settings,
) -> Probes:
    """Take as many of the batches as the effort pays for, down to part of one."""
    effort = settings.work
    allowance = effort.probes / tuning.RUNS_PER_PROBE
    chosen = workload.sufficient(batches, allowance, effort.probe_tokens, least=1)
    if allowance < workload.work / 3 and not prepared.driver.state:
        chosen = [_one_sample(prepared, chosen[0], metric, settings)]
    else:
        count = effort.probe_samples // workload.batch_size
        chosen = prepared.driver.self_contained(
            lambda: prepared.open_reference(Mode.BRIEF), chosen[: max(count, 1)]
        )
        chosen = [*_with_small_head(prepared, chosen[0], workload), *chosen[1:]]
    whole_runs = effort.probes / (len(chosen) * workload.work)
    run_to_end = len(prepared.layers) < tuning.WHOLE_RUNS_SHARE * whole_runs
    if not metric.per_token:  # so few samples tell the loss no better than a chain of gains does
        return Probes(chosen, run_to_end)
    return Probes(chosen, run_to_end, tuning.FOLLOWING_SHARE * whole_runs)


def _accepts(prepared: Prepared, batch: Batch) -> bool:
    return outputs_if_accepted(prepared.open_reference(Mode.BRIEF), batch.inputs) is not None


def _with_small_head(prepared: Prepared, batch: Batch, workload: Workload) -> list[Batch]:
    """Split off as few samples as show the size of an error, if the model takes so few."""
    mask = batch.source_mask if prepared.driver.adds_inputs else batch.mask
    if mask is None:
        weights = sum(layer.size for layer in prepared.layers if layer.kind != "table")
        rows_per_sample = workload.work * 1e9 / max(weights, 1) / batch.size
    else:
        rows_per_sample = mask.sum(1).mean()
    count = math.ceil(tuning.STEADY_ROWS / max(rows_per_sample, 1))
    if count >= batch.size:
        return [batch]
    signature = prepared.model.signature
    head = some_samples(signature, batch, slice(count))
    if head is batch or not _accepts(prepared, head):
        return [batch]
    return [head, some_samples(signature, batch, slice(count, None))]


def _one_sample(prepared: Prepared, batch: Batch, metric: Metric, settings: Settings) -> Batch:
    """For a model so costly that a batch is too much. Where each token is a sample, part of a text may do."""
    signature = prepared.model.signature
    sample = some_samples(signature, batch, slice(1))
    if settings.effort != "quick" or not metric.per_token or prepared.driver.adds_inputs:
        return sample
    short = first_tokens(signature, sample, tuning.QUICK_PROBE_TOKENS)
    if _accepts(prepared, short):
        return short
    logging.getLogger(__name__).info("Probing on a whole text, since the model refuses a short one.")
    return sample
