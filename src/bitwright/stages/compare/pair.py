"""Two models that answer the same questions: their scores, their speeds, and where they diverge."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import onnx

from bitwright.backends import REFERENCE, RunError
from bitwright.backends.timing import latencies
from bitwright.data.split import Split
from bitwright.graph.load import Loaded
from bitwright.metrics import Metric
from bitwright.model.running import run_all, run_in_order
from bitwright.model.workload import Example
from bitwright.records import Batch, Run, Score, Signature, Tensors
from bitwright.stages.compare import divergence
from bitwright.stages.compare.common import adapted, common_signature, retyped, with_one_noise
from bitwright.stages.compare.probes import Prober
from bitwright.support.errors import InputError
from bitwright.support.events import step, track
from bitwright.support.scratch import Scratch

# Set by hand: enough for a steady ratio of signal to noise, in little memory.
_PROBED_BATCHES, _PROBED_STEPS, _PROBED_SAMPLES, _PROBED_OUTPUT_VALUES = 4, 32, 16, 20e6
_WORK_PER_VALUE = 150  # multiply-adds behind each value of a graph's tensors: 100 to 200 in common models
_FUSION_GAP_DB = 6.0  # one bit


@dataclass(frozen=True, eq=False)
class Model:
    letter: str
    loaded: Loaded
    steady: onnx.ModelProto
    """The model with fixed noise for its random draws."""
    common: Signature
    scratch: Scratch

    def open(self) -> Run:
        """A run that takes and gives the types of A, and says which model it is when it fails."""

        def named(call: Any, *arguments: Any) -> Any:
            try:
                return call(*arguments)
            except RunError as error:
                raise RunError(f"Model {self.letter}: {error}") from error

        session = named(REFERENCE.load, self.steady, self.scratch)
        return partial(named, adapted(session, self.loaded.signature, self.common))


def pair(loaded: Sequence[Loaded], scratch: Scratch) -> list[Model]:
    common = common_signature(loaded[0].signature, loaded[1].signature)
    steady = with_one_noise([each.proto for each in loaded], scratch)
    return [Model(*each, common, scratch) for each in zip("AB", loaded, steady, strict=True)]


def _batches(split: Split, count: int) -> Iterator[Batch]:
    """A stream keeps its order. Otherwise the part that `quantize` holds out goes first."""
    parts = (split.calibration, split.held_out) if split.state else (split.held_out, split.calibration)
    return itertools.islice(itertools.chain(*parts), count)


def score(runs: Sequence[Run], metric: Metric, split: Split, most: float) -> Score:
    """On at most so many batches. Both models see each in turn, so memory does not grow with the data."""
    count, tally = min(max(int(most), 2), len(split.calibration) + len(split.held_out)), metric.tally(runs[1])
    results = zip(*(run_all(run, _batches(split, count), split.state) for run in runs), strict=True)
    for (batch, expected), (_, found) in track(results, "run both models", count):
        tally.add(batch, metric.reference(batch, expected), found)
    return tally.result()


@step("time both models")
def time(models: Sequence[Model], inputs: Tensors, threads: int) -> list[float]:
    """Converting the inputs is no part of a model's time, so each session holds its own."""
    sessions = [
        (REFERENCE.load(m.loaded.proto, m.scratch, threads=threads), m.loaded.signature.inputs)
        for m in models
    ]
    return latencies([partial(session, retyped(inputs, specs)) for session, specs in sessions])


def _to_probe(split: Split, output_values: int) -> list[Batch]:
    """A few batches, or more where they are single samples or the steps of a stream."""
    size = next(_batches(split, 1)).size
    wanted = _PROBED_STEPS if split.state else max(_PROBED_BATCHES, _PROBED_SAMPLES // size)
    return list(_batches(split, max(min(wanted, int(_PROBED_OUTPUT_VALUES / max(output_values, 1))), 1)))


def _side(model: Model, batch: Batch) -> divergence.Side:
    prober, own = Prober(model.steady, model.scratch), model.loaded.signature
    shapes = prober.shapes(retyped(batch.inputs, own.inputs))
    return divergence.Side(prober, shapes, partial(adapted, own=own, common=model.common))


@step("find where they diverge")
def diverge(
    models: Sequence[Model], runners: Sequence[Run], split: Split, metric: Metric, example: Example
) -> tuple[dict[str, Any], list[str], float]:
    """Where the models part ways, warnings, and the billions of multiply-adds in a batch."""
    batch = example.batch
    if problem := metric.mismatch(metric.reference(batch, example.outputs), runners[1](batch.inputs)):
        raise InputError(f"Model B does not answer as A does. {problem} Compare two versions of one model.")
    batches = _to_probe(split, sum(array.size for array in example.outputs.values()))
    sides = [_side(model, batches[0]) for model in models]
    work = max(_WORK_PER_VALUE * sum(map(math.prod, sides[0].shapes.values())), models[0].loaded.nbytes) / 1e9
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
    return (
        {
            "samples": sum(batch.size for batch in batches),
            "sought": sought,
            "first": first.name if first else None,
            "largest_jumps": [tensor.name for tensor in divergence.largest_jumps(tensors)],
            "outputs": outputs,
            "tensors": [asdict(tensor) for tensor in tensors],
        },
        notes,
        work,
    )
