"""Two models that answer the same questions: their scores, their speeds, and where they diverge."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial

import onnx

from bitwright.backends import REFERENCE, Backend, RunError
from bitwright.backends.device import Device
from bitwright.backends.timing import latencies
from bitwright.data.split import Split
from bitwright.graph.load import Loaded
from bitwright.graph.prosody import taking_prosody
from bitwright.metrics import Metric
from bitwright.metrics.on_device import Witness, check_on_device
from bitwright.model.model import Model
from bitwright.model.running import run_all
from bitwright.model.witnesses import few_samples
from bitwright.model.workload import Example
from bitwright.records import Batch, Run, Score, Settings, Signature, Tensors
from bitwright.records.findings import DeviceCheck
from bitwright.stages.compare import divergence
from bitwright.stages.compare.draws import with_one_noise
from bitwright.stages.compare.interface import adapted, common_signature, retyped
from bitwright.stages.compare.probes import Prober
from bitwright.stages.compare.sketching import ProbedBatches, Side
from bitwright.support.errors import InputError
from bitwright.support.events import step, track
from bitwright.support.scratch import Scratch

# What is probed. Set by hand: enough for a steady ratio of signal to noise, in little memory.
_PROBED_BATCHES = 4
_PROBED_SAMPLES = 16  # at least, where batches are small
_PROBED_STEPS = 32  # of a stream
_PROBED_OUTPUT_VALUES = 20e6  # at most, since the outputs are kept whole

_LEAST_SCORED_BATCHES = 2  # however costly they are
_WORK_PER_VALUE = 150  # multiply-adds behind each value of a graph's tensors: 100 to 200 in common models
_FUSION_GAP_DB = 6.0  # one bit. An output that loses more by being fused gets a warning


@dataclass(frozen=True, eq=False)
class ComparedModel:
    """One of the two models."""

    letter: str
    """A for the reference, and B for the model that is measured."""
    loaded: Loaded
    repeatable: onnx.ModelProto
    """The model with fixed noise for its random draws."""
    common: Signature
    """What both models take and give."""
    scratch: Scratch

    def open(self, backend: Backend = REFERENCE) -> Run:
        """Load it as a run that takes and gives the common types.

        Raises:
            RunError: If the runtime cannot load it. This error, and any that the run raises, names the model.
        """
        with self.named_in_errors():
            session = backend.load(self.repeatable, self.scratch)
        run = self.adapt(session)

        def named_run(inputs: Tensors) -> Tensors:
            with self.named_in_errors():
                return run(inputs)

        return named_run

    def adapt(self, run: Run) -> Run:
        """Make a run of this model take and give the common types."""
        return adapted(run, self.loaded.signature, self.common)

    def in_own_types(self, inputs: Tensors) -> Tensors:
        """Cast inputs to the types that this model takes."""
        return retyped(inputs, self.loaded.signature.inputs)

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Make a `RunError` that leaves the block say which model it is about."""
        try:
            yield
        except RunError as error:
            raise RunError(f"Model {self.letter}: {error}") from error


def pair(model_a: Model, model_b: Model, scratch: Scratch) -> list[ComparedModel]:
    """Give two models of one graph one signature and the same random numbers. Two voices take durations.

    Raises:
        InputError: If their inputs or outputs differ.
    """
    (a,) = model_a.graphs
    (b,) = model_b.graphs
    if model_a.driver.gives_durations and model_b.driver.gives_durations:
        a = _taking_prosody(model_a, scratch)
        b = _taking_prosody(model_b, scratch)
    common = common_signature(a.signature, b.signature)
    repeatable_a, repeatable_b = with_one_noise([a.proto, b.proto], scratch)
    return [
        ComparedModel("A", a, repeatable_a, common, scratch),
        ComparedModel("B", b, repeatable_b, common, scratch),
    ]


def _taking_prosody(voice: Model, scratch: Scratch) -> Loaded:
    (loaded,) = voice.graphs
    return replace(loaded, proto=taking_prosody(loaded.proto, scratch), signature=voice.signature)


def score(runs: Sequence[Run], metric: Metric, split: Split, most_batches: float) -> Score:
    """Score B against A. Both models see each batch in turn, so memory does not grow with the data.

    Args:
        runs: A's and B's, as `ComparedModel.open` gives them.
        metric: Fitted to A's outputs.
        split: The data, of which both parts may be used.
        most_batches: What the effort pays for.
    """
    run_a, run_b = runs
    available = len(split.calibration) + len(split.held_out)
    count = min(max(int(most_batches), _LEAST_SCORED_BATCHES), available)
    tally = metric.tally(run_b)
    results_a = run_all(run_a, _first_batches(split, count), split.state)
    results_b = run_all(run_b, _first_batches(split, count), split.state)
    results = zip(results_a, results_b, strict=True)
    for (batch, outputs_a), (_, outputs_b) in track(results, "run both models", count):
        tally.add(batch, metric.reference(batch, outputs_a), outputs_b)
    return tally.result()


@step("run B on the device")
def on_device(
    model: ComparedModel,
    runs: Sequence[Run],
    device: Device,
    split: Split,
    work_per_batch: float,
    settings: Settings,
) -> DeviceCheck:
    """Run B on a device for a few samples, beside both models on the CPU.

    Args:
        model: B.
        runs: A's and B's, as `ComparedModel.open` gives them.
        device: The target's.
        split: The data.
        work_per_batch: In billions of multiply-adds.
        settings: With the effort.
    """
    run_a, run_b = runs
    batch_size = next(_first_batches(split, 1)).size
    batches = _first_batches(split, len(split.calibration) + len(split.held_out))
    witnesses = []
    for batch in few_samples(model.common, batches, work_per_batch / batch_size, settings):
        as_b_takes_it = replace(batch, inputs=model.in_own_types(batch.inputs))
        witnesses.append(Witness(as_b_takes_it, run_a(batch.inputs), run_b(batch.inputs)))
    path = model.scratch.new_path(".onnx")
    path.write_bytes(model.repeatable.SerializeToString())
    with model.named_in_errors():
        return check_on_device(device, [(path, witnesses)], model.scratch)


@step("time both models")
def time(models: Sequence[ComparedModel], backend: Backend, inputs: Tensors, threads: int) -> list[float]:
    """Measure each model's seconds for one call on these inputs, on so many threads."""
    calls = []
    for model in models:
        with model.named_in_errors():
            session = backend.load(model.loaded.proto, model.scratch, threads=threads)
        calls.append(partial(session, model.in_own_types(inputs)))  # casting is no part of a model's time
    return latencies(calls)


@step("find where they diverge")
def diverge(
    models: Sequence[ComparedModel], runs: Sequence[Run], split: Split, metric: Metric, example: Example
) -> tuple[dict[str, object], list[str], float]:
    """Probe both models on a few batches.

    Args:
        models: A and B.
        runs: Theirs, as `ComparedModel.open` gives them.
        split: The data.
        metric: Fitted to A's outputs.
        example: A batch, with A's outputs for it.

    Returns:
        Where the models part ways, by the keys of a comparison's `divergence`; warnings; and an estimate of
        the billions of multiply-adds in a batch.

    Raises:
        InputError: If the metric cannot read B's outputs as it does A's.
    """
    _check_answers_alike(runs[1], metric, example)
    data = _batches_to_probe(split, example)
    a, b = (_side(model, data.batches[0]) for model in models)
    trace = divergence.trace(a, b, data)
    output_ratios, warnings = _compare_outputs(runs, data, trace.unfused_outputs)
    first = divergence.first_difference(trace.tensors)
    findings: dict[str, object] = {
        "samples": sum(batch.size for batch in data.batches),
        "sought": trace.sought,
        "first": first.name if first else None,
        "largest_jumps": [tensor.name for tensor in divergence.largest_jumps(trace.tensors)],
        "outputs": [{"name": name, "snr_db": ratio} for name, ratio in output_ratios.items()],
        "tensors": [asdict(tensor) for tensor in trace.tensors],
    }
    tensor_values = sum(math.prod(shape) for shape in a.shapes.values())
    multiply_adds = max(_WORK_PER_VALUE * tensor_values, models[0].loaded.nbytes)
    return findings, warnings, multiply_adds / 1e9


def _first_batches(split: Split, count: int) -> Iterator[Batch]:
    """A stream keeps its order. Otherwise the part that `quantize` holds out goes first."""
    if split.state:
        batches = itertools.chain(split.calibration, split.held_out)
    else:
        batches = itertools.chain(split.held_out, split.calibration)
    return itertools.islice(batches, count)


def _check_answers_alike(run_b: Run, metric: Metric, example: Example) -> None:
    reference = metric.reference(example.batch, example.outputs)
    problem = metric.mismatch(reference, run_b(example.batch.inputs))
    if problem:
        raise InputError(f"Model B does not answer as A does. {problem} Compare two versions of one model.")


def _batches_to_probe(split: Split, example: Example) -> ProbedBatches:
    """A few batches, or more where they are single samples or the steps of a stream."""
    batch_size = next(_first_batches(split, 1)).size
    wanted = _PROBED_STEPS if split.state else max(_PROBED_BATCHES, _PROBED_SAMPLES // batch_size)
    output_values = sum(array.size for array in example.outputs.values())
    affordable = int(_PROBED_OUTPUT_VALUES / max(output_values, 1))
    count = max(min(wanted, affordable), 1)
    return ProbedBatches(list(_first_batches(split, count)), split.state)


def _side(model: ComparedModel, batch: Batch) -> Side:
    prober = Prober(model.repeatable, model.scratch)
    return Side(prober, prober.shapes(model.in_own_types(batch.inputs)), model.adapt)


def _compare_outputs(
    runs: Sequence[Run], data: ProbedBatches, unfused_b: Sequence[Tensors]
) -> tuple[dict[str, float | None], list[str]]:
    """Each float output's ratio as a user would get it, and a warning if fusing makes one much worse."""
    run_a, run_b = runs
    of_a = [outputs for _, outputs in data.run(run_a)]
    of_b = [outputs for _, outputs in data.run(run_b)]
    ratios = {}
    warnings = []
    for name, array in of_a[0].items():
        if array.dtype.kind != "f" or name not in of_b[0]:
            continue
        fused = divergence.output_snr(name, data.batches, of_a, of_b)
        unfused = divergence.output_snr(name, data.batches, of_a, unfused_b)
        ratios[name] = fused
        if fused is None or unfused is None:
            continue
        if fused < min(unfused, divergence.CLEAN_DB) - _FUSION_GAP_DB:
            warnings.append(
                f"The output {name!r} of B has {unfused:.0f} dB as the file spells it out, but "
                f"{fused:.0f} dB once the runtime fuses it, so a fused kernel loses what the tensors do not "
                "show. On x86 without VNNI, int8 kernels saturate unless the weights' range is reduced."
            )
    return ratios, warnings[:1]  # the first stands for all
