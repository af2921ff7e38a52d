"""Proves a ladder of plans on held-out data, each as a saved file loaded afresh."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from bitwright.analysis.latency import race
from bitwright.errors import BudgetError
from bitwright.graph.load import MAX_FILE_BYTES, load
from bitwright.graph.noise import draws_random_numbers, freeze
from bitwright.graph.save import embed_weights, save
from bitwright.jobs.job import Job
from bitwright.jobs.stages import build
from bitwright.recipes.context import Context
from bitwright.records.findings import Choices
from bitwright.records.score import Score
from bitwright.runtime.memory import footprint
from bitwright.runtime.session import Session


@dataclass(frozen=True)
class Rung:
    choices: Choices
    score: Score
    nbytes: int
    passed: bool


@dataclass(frozen=True, eq=False)
class Proof:
    rungs: tuple[Rung, ...]
    chosen: Rung
    model: onnx.ModelProto
    external: bool
    seconds: tuple[float, float]
    """The float model's latency and the result's."""
    footprints: tuple[dict[str, float | None], dict[str, float | None]]


def _write(context: Context, choices: Choices, external: bool) -> tuple[Path, int]:
    store = context.prepared.store
    folder = store.new_path("")
    folder.mkdir()
    save(embed_weights(build(context, choices), store), folder / "model.onnx", external, {})
    return folder / "model.onnx", sum(file.stat().st_size for file in folder.iterdir())


def _open(job: Job, path: Path) -> Session:
    job.prepared.store.release_memory()
    if draws_random_numbers(job.loaded.proto):
        store = job.prepared.store
        return Session.of(freeze(load(path, store).proto, store), store)
    return Session(path)


def verify(job: Job, context: Context, ladder: Sequence[Choices], budget: float) -> Proof:
    """Safest first, stopping at the first failure, so that trying several does not wear the data out."""
    held_out = job.affordable(job.split.held_out, job.settings.work.verification)
    exam = job.exam(held_out, "run on held-out data")
    external = job.loaded.nbytes > MAX_FILE_BYTES
    rungs: list[Rung] = []
    kept: tuple[Rung, Path] | None = None
    for number, choices in enumerate(ladder, 1):
        stage = f"verify plan {number} of {len(ladder)}"
        job.progress(stage, 0, 1)
        path, nbytes = _write(context, choices, external)
        score, _ = exam.sit(_open(job, path), stage, job.progress)
        rungs.append(Rung(choices, score, nbytes, score.failure is None and score.drop <= budget))
        if not rungs[-1].passed:
            break
        kept = rungs[-1], path
    if kept is None:
        score = rungs[0].score
        closest = score.failure or f"The closest loses {score.drop:.3g}% on held-out data."
        raise BudgetError(
            f"No quantized plan keeps the budget of {budget:g}% by the {job.metric.name} metric. {closest} "
            "Raise the budget, or give more data.",
            score.drop,
        )
    chosen, path = kept
    job.progress("time the result", 0, 1)
    context.forget()
    job.prepared.store.release_memory()
    threads = job.settings.threads
    plain, made = race(
        [Session.of(job.loaded.proto, job.prepared.store, threads), Session(path, threads)], job.timed
    )
    job.prepared.store.release_memory()
    footprints = footprint(job.source.onnx), footprint(path)
    job.progress("time the result", 1, 1)
    return Proof(tuple(rungs), chosen, onnx.load(path), external, (plain, made), footprints)
