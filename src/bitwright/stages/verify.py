"""Checks a ladder of plans on held-out data, each as a saved file loaded afresh."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import onnx

from bitwright.data.split import Split
from bitwright.errors import BudgetError
from bitwright.events import report, step
from bitwright.graph.load import MAX_FILE_BYTES, load
from bitwright.graph.noise import draws_random_numbers, freeze
from bitwright.graph.prepare import Prepared
from bitwright.graph.save import embed_weights, save
from bitwright.metrics.evaluation import EvaluationSet
from bitwright.metrics.task import Task
from bitwright.recipes.catalog import Choices
from bitwright.recipes.costs import Benchmark, Trial, Verified
from bitwright.records import Settings
from bitwright.runtime.memory import footprint, release_memory
from bitwright.runtime.session import Session
from bitwright.runtime.timing import latencies

Build = Callable[[Choices], onnx.ModelProto]


def _open(path: Path, prepared: Prepared) -> Session:
    release_memory(scratch := prepared.scratch)
    if draws_random_numbers(prepared.original.proto):
        return Session.of(freeze(load(path, scratch).proto, scratch), scratch)
    return Session(path)


def verify(
    ladder: Sequence[Choices],
    build: Build,
    prepared: Prepared,
    split: Split,
    task: Task,
    budget: float,
    settings: Settings,
) -> Verified:
    """Safest first, stopping at the first failure, so that trying several does not wear the data out."""
    batches = task.affordable(split.held_out, settings.work.verification)
    held_out = EvaluationSet.record(prepared, task, batches, "run on held-out data")
    external, rungs, kept = prepared.original.nbytes > MAX_FILE_BYTES, [], None
    for number, choices in enumerate(ladder, 1):
        report(stage := f"verify plan {number} of {len(ladder)}", 0, 1)
        (folder := prepared.scratch.new_path()).mkdir()
        save(embed_weights(build(choices), prepared.scratch), path := folder / "model.onnx", external, {})
        score, loss = held_out.evaluate(_open(path, prepared), stage)
        rungs.append(Trial(choices, score, loss, sum(file.stat().st_size for file in folder.iterdir())))
        if score.failure is not None or score.drop > budget:
            break
        kept = rungs[-1], path
    if kept is None:
        closest = score.failure or f"The closest loses {score.drop:.3g}% on held-out data."
        raise BudgetError(
            f"No quantized plan keeps the budget of {budget:g}% by the {task.metric.name} metric. "
            f"{closest} Raise the budget, or give more data.",
            score.drop,
        )
    if (nbytes := kept[0].nbytes) > (most := settings.max_size or nbytes):
        raise BudgetError(f"The plan takes {nbytes:,} bytes, which is over the limit of {most:,}.", nbytes)
    return Verified(tuple(rungs), *kept, external)


def benchmark(path: Path, prepared: Prepared, task: Task, settings: Settings) -> Benchmark:
    """The saved result beside the user's own file."""
    original, scratch, threads = prepared.original, prepared.scratch, settings.threads
    with step("time the result"):
        release_memory(scratch)
        sessions = [Session.of(original.proto, scratch, threads), Session(path, threads)]
        before, after = latencies([partial(session, task.timed) for session in sessions])
        del sessions
        release_memory(scratch)
        return Benchmark(before, after, footprint(original.files[0]), footprint(path), threads)
