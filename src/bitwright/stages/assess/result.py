"""All that is concluded about the main job's result."""

from bitwright.backends.cost_model import processor_class
from bitwright.data.stress.batches import takes_one_sample
from bitwright.metrics import MetricSet
from bitwright.model.prepared import Prepared
from bitwright.recipes.catalog import Choices, depends_on_batch, unchanged
from bitwright.recipes.costs import Benchmark, Explanation, Verified
from bitwright.recipes.smoothed import Smoothed
from bitwright.records import Settings
from bitwright.records.findings import Assessment, RuntimeNeeds, Shortfalls
from bitwright.stages.assess.accuracy import candidate_outcomes, certainty, limiting_check
from bitwright.stages.assess.layers import left_in_float, quantized_layers
from bitwright.stages.assess.unspent import what_stopped

# A speed-up under this counts as slower than float. It is the least that is printed as 1.00x.
_AS_FAST = 0.995
# An estimated speed-up of over this many times the measured one was missed. Set by hand.
_MISSED_ESTIMATE = 1.25
# No estimate is held against a run shorter than this, which is mostly the runtime's overhead. Set by hand.
_BRIEF_SECONDS = 1e-3
# Peaks of memory differ by this many bytes by chance. Set by hand.
_PEAK_NOISE = 8 << 20


def assess(
    smoothed: Smoothed,
    metrics: MetricSet,
    explained: Explanation,
    verified: Verified,
    timed: Benchmark,
    runtime: RuntimeNeeds,
    settings: Settings,
) -> Assessment:
    """Draw the conclusions about a result.

    Args:
        smoothed: The float model.
        metrics: What the result was scored by.
        explained: What the search found.
        verified: The candidates' scores, and the one that is shipped.
        timed: Its speed and memory.
        runtime: What its files need.
        settings: What the user asked for.
    """
    prepared = smoothed.prepared
    chosen = verified.chosen
    layers = quantized_layers(smoothed, chosen.choices, explained.reasons)
    faster = None
    if timed.float_seconds and timed.seconds:
        faster = timed.float_seconds / timed.seconds
    is_batch_invariant = not depends_on_batch(chosen.choices)
    shortfalls = Shortfalls(
        is_slower=faster is not None and faster < _AS_FAST,
        missed_estimate=_missed_estimate(faster, timed, explained, chosen.choices, settings),
        mixes_samples=not is_batch_invariant and not takes_one_sample(prepared.model.signature),
        peak_ratio=_higher_peak(timed),
    )
    return Assessment(
        layers=layers,
        candidates=candidate_outcomes(metrics, verified.trials, chosen),
        certainty=certainty(metrics, verified, settings.effort),
        limiting_check=limiting_check(metrics, verified),
        stopped_by=what_stopped(metrics, explained, verified, settings),
        is_held_to_float=explained.is_held_to_float,
        smaller=prepared.model.nbytes / chosen.nbytes,
        left_in_float=left_in_float(layers, unchanged(prepared).bits, chosen.nbytes),
        faster=faster,
        unpacks=_unpacks_at_load(prepared, chosen.choices),
        is_batch_invariant=is_batch_invariant,
        runtime=runtime,
        shortfalls=shortfalls,
    )


def _missed_estimate(
    faster: float | None, timed: Benchmark, explained: Explanation, choices: Choices, settings: Settings
) -> float | None:
    if faster is None or (timed.float_seconds or 0) <= _BRIEF_SECONDS:
        return None
    is_for_this_machine = processor_class(settings.tune_for) is processor_class()
    if not is_for_this_machine or settings.timed_costs:  # a file may be from any machine
        return None
    estimated = next((point.faster for point in explained.front if point.choices == choices), 0)
    return estimated if _MISSED_ESTIMATE * faster < estimated else None


def _higher_peak(timed: Benchmark) -> float | None:
    float_peak = timed.float_loading.peak_bytes
    peak = timed.loading.peak_bytes
    if float_peak and peak and peak > float_peak + _PEAK_NOISE:
        return peak / float_peak
    return None


def _unpacks_at_load(prepared: Prepared, choices: Choices) -> bool:
    """A table does not count, since its rows are unpacked as they are read."""
    return any(choices[layer.name].storage.unpacks for layer in prepared.layers if layer.op != "Gather")
