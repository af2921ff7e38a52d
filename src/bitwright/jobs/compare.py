"""Measures any model against the one that it was made from."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import onnx
import onnxruntime as ort

from bitwright._version import __version__
from bitwright.analysis import divergence
from bitwright.analysis.latency import race
from bitwright.data.split import Split, open_data
from bitwright.errors import InputError
from bitwright.graph.load import Loaded, load
from bitwright.graph.pairs import adapted, common_signature, retyped, with_one_noise
from bitwright.graph.store import Store
from bitwright.jobs.describe import Data, plain
from bitwright.jobs.job import MetricChoice, inputs_to_time, sample_outputs
from bitwright.jobs.options import divide
from bitwright.jobs.workspace import workspace
from bitwright.metrics import Metric, choose_metric
from bitwright.metrics.choice import check_metric
from bitwright.models.sources import resolve_model
from bitwright.records.batch import Array, Batch, Tensors
from bitwright.records.progress import Progress, silent
from bitwright.records.score import Score
from bitwright.records.settings import Settings
from bitwright.records.signature import Signature
from bitwright.runtime.driver import run_in_order
from bitwright.runtime.memory import processor
from bitwright.runtime.probes import Prober
from bitwright.runtime.session import RunError, Session
from bitwright.threads import in_parallel

VERSION = 1
_MOST_SAMPLES = {"max_calibration": 1536, "max_held_out": 512}
_PROBED_BATCHES, _PROBED_STEPS, _PROBED_SAMPLES = 4, 32, 16
_PROBED_OUTPUT_VALUES = 20e6
_WORK_PER_VALUE = 150  # multiply-adds behind each value of a graph's tensors: 100 to 200 in common models
_FUSION_GAP_DB = 6.0
_SEARCH_ONLY = ("prefer", "cpu", "target", "runtime", "max_size", "keep_float")


@dataclass(frozen=True, eq=False)
class _Model:
    letter: str
    loaded: Loaded
    steady: onnx.ModelProto
    """The model with fixed noise for its random draws."""
    common: Signature
    store: Store


class _Runner(Session):
    """One of the two models, which takes and gives the types of A, and says which it is when it fails."""

    def __init__(self, model: _Model, proto: onnx.ModelProto, threads: int = 0) -> None:
        self._letter = model.letter
        try:
            session = Session.of(proto, model.store, threads)
        except RunError as error:
            raise RunError(f"Model {self._letter}: {error}") from error
        self.inner, self.inputs, self.outputs = session.inner, session.inputs, session.outputs
        self._run = adapted(session, model.loaded.signature, model.common)

    def __call__(self, tensors: Tensors) -> dict[str, Array]:
        try:
            return dict(self._run(tensors))
        except RunError as error:
            raise RunError(f"Model {self._letter}: {error}") from error


def compare(
    a: Any,
    b: Any,
    data: Any,
    *,
    metric: MetricChoice = "auto",
    progress: Progress | None = None,
    **options: Any,
) -> dict[str, Any]:
    """What `b` loses against `a` on `data`, how their sizes and speeds compare, and where they diverge.

    Each model is named as for `quantize`, and any tool may have made `b`. `options` are `batch_size` and
    `threads` for the timing, `effort`, `seed`, and those that say how to read the data.
    """
    if unused := set(options).intersection(_SEARCH_ONLY):
        raise InputError(
            f"The option {min(unused)!r} steers a search, and `compare` does none. Leave it out."
        )
    check_metric(metric)
    (settings, reading), progress = divide(options, {}), progress or silent
    with (
        workspace() as store,
        resolve_model(a, data, reading, progress) as first,
        resolve_model(b, first.data, first.reading, progress) as second,
    ):
        loaded = load(first.onnx, store), load(second.onnx, store)
        common = common_signature(loaded[0].signature, loaded[1].signature)
        steady = with_one_noise([each.proto for each in loaded], store)
        models = [_Model(*each, common, store) for each in zip("AB", loaded, steady, strict=True)]
        with open_data(second.data, common, second.reading, settings.seed, **_MOST_SAMPLES) as split:
            found = _measure(models, split, metric, settings, progress)
    head = {
        "format": "bitwright-comparison",
        "version": VERSION,
        "bitwright": __version__,
        "models": {"a": first.name, "b": second.name},
        "size": {
            "a_bytes": loaded[0].nbytes,
            "b_bytes": loaded[1].nbytes,
            "smaller": loaded[0].nbytes / loaded[1].nbytes,
        },
    }
    return dict(plain(head | found))


def _measure(
    models: Sequence[_Model], split: Split, choice: MetricChoice, settings: Settings, progress: Progress
) -> Data:
    runners = [_Runner(model, model.steady) for model in models]
    batches, outputs = zip(*sample_outputs(runners[0], split, split.calibration), strict=True)
    metric = choose_metric(choice, models[0].common, batches, outputs, split.reading)
    if problem := metric.mismatch(metric.reference(batches[0], outputs[0]), runners[1](batches[0].inputs)):
        raise InputError(f"Model B does not answer as A does. {problem} Compare two versions of one model.")
    timed, decoding = inputs_to_time(models[0].loaded, batches[:1], settings.batch_size, runners[0])
    probed = _to_probe(split, sum(array.size for array in outputs[0].values()))
    del outputs
    progress("find where they diverge", 0, 1)
    sides = [_side(model, probed[0]) for model in models]
    diverged, notes = _diverge(sides, runners, probed, split)
    progress("find where they diverge", 1, 1)
    work = max(_WORK_PER_VALUE * sum(map(math.prod, sides[0].shapes.values())), models[0].loaded.nbytes) / 1e9
    score = _score(runners, metric, split, max(int(settings.work.verification / work), 2), progress)
    del runners, sides
    return {
        "metric": {"name": metric.name, "why": metric.why, "description": metric.description},
        "data": {"samples": split.total, "skipped": split.skipped},
        "accuracy": {
            "drop": score.drop,
            "upper_bound": score.upper,
            "samples": score.samples,
            "failure": score.failure,
            "details": score.details,
        },
        "speed": _speed(models, timed, settings.threads, progress) | {"decoding": decoding},
        "divergence": diverged,
        "warnings": [*split.notes, *notes],
    }


def _batches(split: Split, count: int) -> Iterator[Batch]:
    """A stream keeps its order. Otherwise the part that `quantize` holds out goes first."""
    parts = (split.calibration, split.held_out) if split.state else (split.held_out, split.calibration)
    return itertools.islice(itertools.chain(*parts), count)


def _score(runners: Sequence[Session], metric: Metric, split: Split, most: int, progress: Progress) -> Score:
    """Both models see each batch in turn, so memory does not grow with the data."""
    count, tally = min(most, len(split.calibration) + len(split.held_out)), metric.tally()
    results: Iterator[tuple[Batch, Tensors, Tensors]]
    if split.state:
        one, other = (run_in_order(runner, _batches(split, count), split.state) for runner in runners)
        results = ((batch, a, b) for (batch, a), (_, b) in zip(one, other, strict=True))
    else:
        results = in_parallel(
            lambda batch: (batch, runners[0](batch.inputs), runners[1](batch.inputs)), _batches(split, count)
        )
    progress("run both models", 0, count)
    for done, (batch, expected, found) in enumerate(results, 1):
        tally.add(batch, metric.reference(batch, expected), found)
        progress("run both models", done, count)
    return tally.result()


def _speed(models: Sequence[_Model], timed: Tensors, threads: int, progress: Progress) -> Data:
    progress("time both models", 0, 1)
    # Converting the inputs is no part of a model's time, so each session holds its own.
    runs = [
        partial(
            _ignoring, Session.of(m.loaded.proto, m.store, threads), retyped(timed, m.loaded.signature.inputs)
        )
        for m in models
    ]
    a, b = race(runs, timed)
    progress("time both models", 1, 1)
    return {
        "a_seconds": a,
        "b_seconds": b,
        "faster": a / b,
        "threads": threads,
        "input_shapes": {name: array.shape for name, array in timed.items()},
        "processor": processor(),
        "runtime": ort.__version__,
    }


def _ignoring(session: Session, own: Tensors, _: Tensors) -> Tensors:
    return session(own)


def _to_probe(split: Split, output_values: int) -> list[Batch]:
    """A few batches, or more where they are single samples or the steps of a stream."""
    size = next(_batches(split, 1)).size
    wanted = _PROBED_STEPS if split.state else max(_PROBED_BATCHES, _PROBED_SAMPLES // size)
    return list(_batches(split, max(min(wanted, int(_PROBED_OUTPUT_VALUES / max(output_values, 1))), 1)))


def _side(model: _Model, batch: Batch) -> divergence.Side:
    prober, own = Prober(model.steady, model.store), model.loaded.signature
    shapes = prober.shapes(retyped(batch.inputs, own.inputs))
    return divergence.Side(prober, shapes, partial(adapted, own=own, common=model.common))


def _diverge(
    sides: Sequence[divergence.Side], runners: Sequence[Session], batches: Sequence[Batch], split: Split
) -> tuple[Data, list[str]]:
    tensors, sought, unfused = divergence.trace(sides[0], sides[1], batches, split.state)
    a, b = ([outputs for _, outputs in run_in_order(runner, batches, split.state)] for runner in runners)
    outputs, notes = [], list[str]()
    for name in (name for name, array in a[0].items() if array.dtype.kind == "f" and name in b[0]):
        real, spelled = (divergence.output_snr(name, batches, a, found) for found in (b, unfused))
        outputs.append({"name": name, "snr_db": real})
        if not notes and real is not None and real < min(spelled or 0, 40) - _FUSION_GAP_DB:
            notes.append(
                f"The output {name!r} of B has {spelled:.0f} dB as the file spells it out, but {real:.0f} dB "
                "once the runtime fuses it, so a fused kernel loses what the tensors do not show. On x86 "
                "without VNNI, int8 kernels saturate unless the weights' range is reduced."
            )
    first = divergence.first_difference(tensors)
    return {
        "samples": sum(batch.size for batch in batches),
        "sought": sought,
        "first": first.name if first else None,
        "largest_jumps": [tensor.name for tensor in divergence.largest_jumps(tensors)],
        "outputs": outputs,
        "tensors": [asdict(tensor) for tensor in tensors],
    }, notes
