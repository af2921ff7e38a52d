"""The first stages: make the model easy to edit, and see what it does with the data."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial

import numpy as np

from bitwright.backends.cost_model import processor_class
from bitwright.backends.onnx_runtime.session import RunError, Session, brief
from bitwright.calibration.rows import most_rows
from bitwright.data.batches import decode_step, is_cached_step, timing_inputs, without_padding
from bitwright.data.split import Split
from bitwright.graph import parts
from bitwright.graph.editor import Editor, name_of
from bitwright.graph.load import Loaded
from bitwright.graph.passes.fusions import unmasked_shares
from bitwright.graph.passes.noise import freeze
from bitwright.graph.prepare import Prepared
from bitwright.metrics import Evidence, Goal, choose_metric
from bitwright.metrics.task import Shapes, Task, decisions
from bitwright.model.agreement import disagreement
from bitwright.model.running import run_all, run_in_order
from bitwright.recipes.kernels.attention import product_work
from bitwright.recipes.targets import Target
from bitwright.records import Batch, Layer, Product, Run, Settings, Signature, Tensors
from bitwright.support.cache import Cache
from bitwright.support.cluster import world
from bitwright.support.errors import InputError
from bitwright.support.events import fall_back, track
from bitwright.support.scratch import Scratch

_EVIDENCE_SAMPLES, _LEAST_EVIDENCE = 32, 4  # set by hand: enough to see the outputs' ranges, and any at all
_STUDY_SHARE = 1 / 3  # of the search's work. By hand: it tightens the bound most where samples are few
_AMPLE_ROWS, _AMPLE_SAMPLES = 3, 32  # set by hand: for each column of a Hessian, and for the ranges
_WORTH_INTEGERS = 1.15  # times as fast; set by hand, to be past the cost model's errors
_WORTH_A_FLOOR = 0.7  # the share of scores unmasked. On Intel's cores, a floor breaks even near 0.8
_LEAST_WORK_PER_WEIGHT = 4  # reading a weight takes about as long as this many products


def prepare(
    loaded: Loaded, scratch: Scratch, target: Target, keep_float: Sequence[str], cached: bool = False
) -> Prepared:
    try:
        prepared = parts.prepare(loaded, scratch, cached)
    except (InputError, OSError, MemoryError):
        raise
    except Exception as error:  # the graph libraries meet a malformed model with errors of any kind
        Session.of(loaded.proto, scratch)  # the runtime says best what is wrong
        cause = " ".join(str(error.__cause__ or error).split())[:200]
        raise InputError(
            f"The model's graph cannot be edited ({type(error).__name__}: {cause}). Check it with "
            "onnx.checker, or export it again."
        ) from error
    target.check(prepared.proto)
    kept = {
        layer.name: f"it matches the keep-float pattern {pattern!r}"
        for pattern in keep_float
        for layer in _matching(prepared.layers + prepared.products, pattern)
    }
    return replace(prepared, pinned={**prepared.pinned, **kept})


def _matching(layers: Sequence[Layer], pattern: str) -> list[Layer]:
    """A pattern is a glob, or a part of one of a layer's names or of its weight's."""
    glob = pattern if any(char in pattern for char in "*?[") else f"*{pattern}*"
    known = {layer: (layer.name, layer.weight, *layer.aliases) for layer in layers}
    exact = [layer for layer in layers if pattern in known[layer]]
    if found := exact or [x for x in layers if any(fnmatchcase(name, glob) for name in known[x])]:
        return found
    names = ", ".join(repr(layer.name) for layer in layers[:4])
    raise InputError(
        f"No layer matches the keep-float pattern {pattern!r}. Layers have names such as {names}; "
        "`bitwright inspect` lists them all."
    )


def try_out(
    run: Run, signature: Signature, split: Split, goal: Goal, batch_size: int, scratch: Scratch
) -> Task:
    """Run any model on enough samples to choose its metric by. The task has no work or shapes yet."""
    batches, outputs = list[Batch](), list[Tensors]()
    for batch, found in run_in_order(run, split.calibration, split.state):
        batches.append(batch)
        outputs.append(found)
        values = sum(array.size for each in outputs for array in each.values())
        inputs = sum(array.size for each in batches for array in each.inputs.values())
        enough = _LEAST_EVIDENCE if inputs > 1e6 else _EVIDENCE_SAMPLES
        if sum(each.size for each in batches) >= enough or values > 1e7:
            break
    evidence = Evidence(signature, batches, outputs, split.data_options, split.calibration, run, scratch)
    metric = choose_metric(goal, evidence)
    step = decode_step(signature, batches[0])
    try:
        run(timed := step or timing_inputs(signature, batches, batch_size))
    except RunError:  # its axes claim more freedom than its operators have
        fall_back(__name__, "The model does not run on the batch to be timed, so the data's first is timed.")
        timed, step = batches[0].inputs, None
    return Task(metric, batches[0], outputs[0], 0.0, split.state, timed, {}, step is not None)


def survey(prepared: Prepared, split: Split, goal: Goal, batch_size: int) -> Task:
    """Also checks that the prepared model still computes the same, and counts its work."""
    scratch, signature = prepared.scratch, prepared.original.signature
    found = try_out(
        Session.of(prepared.reference, scratch, chosen=brief()), signature, split, goal, batch_size, scratch
    )
    run = _with_shapes(prepared, bool(prepared.products) and not prepared.parts and not found.decoding)
    outputs, shapes, masked = run(found.batch.inputs)
    if change := disagreement(found.outputs, outputs, prepared.half):
        raise InputError(
            f"{change} before anything was quantized, so no drop can be measured. The model is unstable or "
            "random (Dropout in training mode?): export it for inference."
        )
    positions = _positions(prepared, shapes)
    work, ample = _work(prepared, shapes, positions), _ample(prepared, found.batch, positions)
    unseen = prepared.parts and found.decoding and not is_cached_step(found.batch)
    traced = decode_step(signature, found.batch, past=0) if unseen else None
    shapes = run(traced or found.timed)[1]
    return replace(found, work=work, ample=ample, shapes=shapes, traced=traced, masked=masked)


def with_products(prepared: Prepared, task: Task, settings: Settings, planned: Collection[str]) -> Prepared:
    """Attention's products join the layers where a plan names them, or an integer kernel is worth a probe."""

    def pays(product: Product) -> bool:
        seconds = processor_class(settings.tune_for).seconds
        floating, integer = (
            seconds(product_work(product, task.shapes, x), settings.threads) for x in (False, True)
        )
        return _WORTH_INTEGERS * integer < floating

    offered = [x for x in prepared.products if x.name in planned or (x.product and pays(x.product))]
    return replace(prepared, layers=(*prepared.layers, *offered), masked=task.masked)


def unpadded(prepared: Prepared, split: Split, task: Task) -> Split:
    """Spares the search the padding that changes no output. Held-out samples stay as they were given."""
    trim = partial(without_padding, prepared.original.signature)
    if (
        not task.metric.metric_names or (short := trim(task.batch)) is task.batch
    ):  # a user's metric may need it
        return split
    with suppress(RunError):
        found = Session.of(prepared.reference, prepared.scratch, chosen=brief())(short.inputs)
        wanted = {name: task.outputs[name][tuple(map(slice, x.shape))] for name, x in found.items()}
        if not disagreement(wanted, found, prepared.half):
            return split.calibrating_on(trim)
    return split


def _answers(prepared: Prepared, batches: Sequence[Batch], task: Task, cache: Cache) -> list[Tensors]:
    def run() -> list[Tensors]:
        results = run_all(Session.of(prepared.reference, prepared.scratch), batches, task.state)
        return [decisions(outputs) for _, outputs in track(results, "find the close calls", len(batches))]

    return cache.kept(("answers", len(batches)), run) if batches else []


def close_calls_last(
    prepared: Prepared, split: Split, task: Task, settings: Settings, cache: Cache
) -> tuple[Task, Split]:
    """Leaves the search the samples that a plan may decide otherwise. Any will do for the statistics.

    A sure classifier has few, and they alone show what a plan loses. Finding them takes a run on all.
    """
    batches, metric = split.calibration, task.metric
    if not metric.learns_from_float or task.state or len(batches) * task.work > settings.work.search:
        return task, split
    answers = dict[int, Tensors]()
    if world().is_root:
        for batch, outputs in zip(batches, _answers(prepared, batches, task, cache), strict=True):
            metric.learn_from_float(batch, outputs)
            if all(name in outputs and outputs[name].shape[:1] == (batch.size,) for name in task.outputs):
                answers |= {at: {n: x[row] for n, x in outputs.items()} for row, at in enumerate(batch.ids)}
    margins = world().broadcast(metric.margins())
    closest = sorted(margins.keys() - split.seen, key=lambda at: (margins[at], at))
    reordered = split.ending_with(set(closest[: len(margins) // 3]))
    return replace(task, answers=answers), replace(split, calibration=reordered)


def learn_from_float(
    prepared: Prepared, split: Split, known: Sequence[Tensors], task: Task, settings: Settings, cache: Cache
) -> None:
    """Show the float model's answers on the calibration set to a metric whose bound gains from them.

    Those to its first batches are `known`.
    """
    if task.metric.learns_from_float and not task.metric.margins():
        more = task.affordable(split.calibration, _STUDY_SHARE * settings.work.search)[len(known) :]
        answers = [*known, *_answers(prepared, more, task, cache)]
        for batch, outputs in zip(split.calibration, answers, strict=False):
            task.metric.learn_from_float(batch, outputs)


def _with_shapes(
    prepared: Prepared, masks: bool
) -> Callable[[Tensors], tuple[Tensors, Shapes, frozenset[str]]]:
    """With `masks`, a run also names each Softmax whose scores are largely masked."""
    editor = Editor(freeze(prepared.proto, prepared.scratch), prepared.scratch)
    # The output of a convolution and the input of a product give their sizes, and keep fusions whole.
    names = [name for layer in prepared.layers for name in layer.inputs]
    names += [layer.sites[0].end for layer in prepared.layers if layer.kind == "conv"]
    names += [site.input for layer in prepared.layers if layer.kind == "table" for site in layer.lookups]
    names += [name for x in prepared.products if (p := x.product) for name in (p.left, p.right, p.result)]
    shapes = {name: editor.op("Shape", editor.values[name]) for name in names if name in editor.values}
    shares = unmasked_shares(editor) if masks else {}
    editor.graph.outputs.extend([*shapes.values(), *shares.values()])
    session = Session.of(editor.finish(), prepared.scratch, chosen=brief())

    def run(inputs: Tensors) -> tuple[Tensors, Shapes, frozenset[str]]:
        outputs = session(inputs)
        seen = ((name, outputs[name_of(value)]) for name, value in shares.items())
        masked = frozenset(name for name, x in seen if x.dtype == np.float32 and x < _WORTH_A_FLOOR)
        return outputs, {name: tuple(outputs[name_of(x)].tolist()) for name, x in shapes.items()}, masked

    return run


def _positions(prepared: Prepared, shapes: Shapes) -> dict[str, float]:
    """The rows of input that each layer gets in one run."""
    return {
        layer.name: sum(
            math.prod(shapes.get(site.end, ())) / layer.columns
            if layer.kind == "conv"
            else math.prod(shapes.get(site.input, ())) / layer.rows
            for site in layer.sites
        )
        for layer in prepared.layers
        if layer.sites
    }


def _ample(prepared: Prepared, batch: Batch, positions: Mapping[str, float]) -> int | None:
    """The batches that give the Hessians of nine tenths of the weights enough rows."""
    if not (layers := [layer for layer in prepared.layers if positions.get(layer.name)]):
        return None
    real = 1 if batch.mask is None else max(batch.mask.mean(), 0.01)
    needed = [min(_AMPLE_ROWS * x.rows, most_rows(x)) / (real * positions[x.name]) for x in layers]
    most = np.quantile(needed, 0.9, weights=[layer.size for layer in layers], method="inverted_cdf")
    return math.ceil(max(most, _AMPLE_SAMPLES / batch.size))


def _work(prepared: Prepared, shapes: Shapes, positions: Mapping[str, float]) -> float:
    """Billions of multiply-adds in one run. Layers that are only stored are guessed from the others."""
    usual = float(np.median(list(positions.values()))) if positions else 256
    computing = (layer for layer in prepared.layers if layer.kind != "table")
    total = sum(
        layer.size * max(positions.get(layer.name, usual), _LEAST_WORK_PER_WEIGHT) for layer in computing
    )
    # Moving activations costs about as much as 60 products each, which rules in slim convolutional models.
    return max(total + 60 * sum(map(math.prod, shapes.values())), 1e6) / 1e9
