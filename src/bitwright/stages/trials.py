"""Builds and scores the plans that the search wants to try."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from bitwright.graph.save import standalone_bytes
from bitwright.metrics.checks import checks_of, forecast, widening
from bitwright.metrics.evaluation import Baseline, evaluate_stress
from bitwright.model.stress import InputSet
from bitwright.recipes.catalog import Choices
from bitwright.recipes.costs import Builder, Trial
from bitwright.recipes.rewrite import Encode, build_files, build_forced_pass
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.targets import Target
from bitwright.records import Score
from bitwright.support.events import report
from bitwright.support.memory import release_memory


def trial_builder(
    encode: Encode,
    smoothed: Smoothed,
    target: Target,
    baseline: Baseline,
    inputs: Sequence[InputSet],
    held_out: Mapping[str, int],
) -> Builder:
    """Run the float model on the search's samples, and make the functions that try a plan on them.

    Args:
        encode: Gives a layer's weights.
        smoothed: The float model.
        target: Whose back end runs the plans, teacher-forced.
        baseline: What they are compared with.
        inputs: The user's samples, and then each kind of stress samples.
        held_out: How many samples of each kind will verify the result, whose bounds are forecast.
    """
    prepared = smoothed.prepared
    own_set, stress_sets = baseline.record(inputs[0], inputs[1:], "run the float model")
    numbers = itertools.count(1)

    def weigh(choices: Choices) -> int:
        graphs = build_files(choices, encode, smoothed, target)
        return sum(map(standalone_bytes, graphs.values()))

    def measure(choices: Choices, stage: str) -> tuple[Score, float, int, dict[str, Score]]:
        report(stage, 0, 1)
        release_memory(prepared.scratch)
        plan = prepared.open(build_forced_pass(choices, encode, smoothed, target), backend=target.backend)
        score, loss = own_set.evaluate(plan, stage)
        stressed = evaluate_stress(stress_sets, plan, stage, score, loss)
        del plan
        return score, loss, weigh(choices), stressed

    def run(choices: Choices) -> Trial:
        stage = f"try plan {next(numbers)}"
        trial = Trial(choices, *baseline.cache.kept(choices, lambda: measure(choices, stage)))
        checks = checks_of(baseline.metrics, trial.score, trial.stress)
        return replace(trial, forecast=forecast(checks, held_out, widening(plans=2)))

    return Builder(run, weigh)
