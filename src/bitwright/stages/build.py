"""From a plan's choices to a model: to try, to weigh or to save."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import onnx

from bitwright.backends.onnx_runtime.memory import release_memory
from bitwright.backends.onnx_runtime.session import Session
from bitwright.backends.onnx_runtime.versions import lower_ir_version
from bitwright.data.stress.base import Use
from bitwright.graph.parts import as_given, current
from bitwright.graph.passes.noise import freeze
from bitwright.graph.prepare import MARK, Part
from bitwright.graph.save import standalone_bytes
from bitwright.metrics.checks import checks_of, forecast, widening
from bitwright.metrics.evaluation import EvaluationSet, evaluate_stress, float_model, record_stress
from bitwright.metrics.task import Task
from bitwright.recipes.catalog import Choices, unchanged
from bitwright.recipes.costs import Builder, Trial
from bitwright.recipes.encoder import Encoder
from bitwright.recipes.kernels.base import Encoded
from bitwright.recipes.plan import Plan, recipes_for
from bitwright.recipes.rewrite import rewrite
from bitwright.records import Batch, Score, Settings
from bitwright.support.cache import Cache
from bitwright.support.errors import InputError
from bitwright.support.events import report


def build(encoder: Encoder, choices: Choices, fitted: Mapping[str, Encoded] | None = None) -> onnx.ModelProto:
    """The model as it will be saved, but for the weights that are still in the scratch store."""
    return _marked(rewrite(encoder.smoothed.prepared.proto, choices, encoder, fitted=fitted))


def _marked(model: onnx.ModelProto) -> onnx.ModelProto:
    model.metadata_props.add(key=MARK, value="quantized")
    lower_ir_version(model)
    return model


def files(
    encoder: Encoder, choices: Choices, fitted: Mapping[str, Encoded] | None = None
) -> dict[str, onnx.ModelProto]:
    """The same of any model: each of its graphs, by its file's stem."""
    prepared = encoder.smoothed.prepared

    def write(part: Part) -> onnx.ModelProto:
        own = {x.name: choices[x.name] for x in prepared.layers if x.name in choices and x.graph == part.name}
        return _marked(as_given(part, rewrite(current(part, prepared), own, encoder, fitted=fitted)))

    return {part.name or "model": write(part) for part in prepared.parts} or {
        "model": build(encoder, choices, fitted)
    }


def builder(
    encoder: Encoder,
    batches: Sequence[Batch],
    task: Task,
    settings: Settings,
    cache: Cache,
    held_out: Mapping[str, int],
) -> Builder:
    """Builds and scores the search's plans, on as many of the batches as the effort pays for.

    `held_out` counts the samples of each kind that will verify the result, whose bounds are forecast.
    """
    prepared = encoder.smoothed.prepared
    scratch = prepared.scratch
    numbers = itertools.count(1)
    original = float_model(prepared)
    scored = task.sufficient(batches, settings.work.search, settings.work.search_tokens)
    samples = EvaluationSet.record(original, task, scored, "run the float model", cache)
    stress = task.stress_samples(batches, Use.SEARCH, settings.work.search, settings.seed)
    stress_sets = record_stress(original, task, stress, "run the float model", cache)

    def weigh(choices: Choices) -> int:
        return sum(map(standalone_bytes, files(encoder, choices).values()))

    def measure(choices: Choices, stage: str) -> tuple[Score, float, int, dict[str, Score]]:
        report(stage, 0, 1)
        release_memory(scratch)
        model = rewrite(prepared.proto, choices, encoder, unpacked=True)
        session = Session.of(freeze(model, scratch), scratch)
        del model
        score, loss = samples.evaluate(session, stage)
        stressed = evaluate_stress(stress_sets, session, stage, score, loss)
        del session
        return score, loss, weigh(choices), stressed

    def run(choices: Choices) -> Trial:
        trial = Trial(choices, *cache.kept(choices, partial(measure, choices, f"try plan {next(numbers)}")))
        checks = checks_of(task.metric, trial.score, trial.stress)
        return replace(trial, forecast=forecast(checks, held_out, widening(plans=2)))

    return Builder(run, weigh)


def replay(plan: Plan, encoder: Encoder) -> Choices:
    """Layers that the plan leaves out stay in float, and so do pinned ones."""
    prepared, choices = encoder.smoothed.prepared, {}
    planned = recipes_for(plan, prepared.layers)
    for layer in prepared.layers:
        named, menu = layer.name not in prepared.pinned, encoder.target.menu(layer, encoder.smoothed)
        name = (named and planned.get(layer.name)) or str(unchanged(prepared))
        if name not in menu:
            raise InputError(
                f"Layer {layer.name!r} ({layer.op}) cannot have the recipe {name} for this target and "
                f"runtime. Use one of: {', '.join(menu)}."
            )
        choices[layer.name] = menu[name]
    for layer in prepared.layers:
        for other in (kernel := choices[layer.name].kernel).partners(layer, encoder.smoothed):
            if choices[other.name].kernel != kernel:
                raise InputError(
                    f"One node computes {layer.name!r} and {other.name!r}. Give both one kernel."
                )
    return choices
