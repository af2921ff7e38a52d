"""Checks a ladder of plans on held-out data, each as a saved file loaded afresh."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import onnx

from bitwright.data.split import Split
from bitwright.errors import BudgetError
from bitwright.events import report, step
from bitwright.graph.endings import with_map_types
from bitwright.graph.load import MAX_FILE_BYTES, load
from bitwright.graph.noise import draws_random_numbers, freeze
from bitwright.graph.prepare import Prepared
from bitwright.graph.save import embed_weights, save
from bitwright.metrics import Panel
from bitwright.metrics.evaluation import EvaluationSet
from bitwright.metrics.task import Task
from bitwright.recipes.catalog import Choices
from bitwright.recipes.costs import Benchmark, Trial, Verified
from bitwright.records import Batch, Score, Settings
from bitwright.records.settings import EFFORTS
from bitwright.runtime.memory import footprint, release_memory
from bitwright.runtime.session import Session
from bitwright.runtime.timing import latencies

Build = Callable[[Choices], onnx.ModelProto]
MOST_HELD_OUT = 1024  # the split's default cap
# What a confirmed budget may cost in bytes. On small classifiers, this left under half as many unconfirmed as
# paying nothing, for about 1% of the mean size.
_NEARLY_AS_SMALL = 1.08
_FASTER = 1.05  # set by hand, to be past what a noisy clock shows by chance


def _open(path: Path, prepared: Prepared) -> Session:
    release_memory(scratch := prepared.scratch)
    if draws_random_numbers(prepared.original.proto):
        return Session.of(freeze(load(path, scratch).proto, scratch), scratch)
    return Session(path)


class NonePassedError(BudgetError):
    def __init__(self, message: str, closest: float, rungs: Sequence[Trial] = ()) -> None:
        super().__init__(message, closest)
        self.rungs = rungs


def to_score(split: Split, task: Task, settings: Settings) -> Sequence[Batch]:
    return task.affordable(split.held_out, settings.work.verification)


def verify(
    ladder: Sequence[Choices], build: Build, prepared: Prepared, split: Split, task: Task, settings: Settings
) -> Verified:
    """Safest first, stopping at the first failure, so that trying several does not wear the data out."""
    held_out = EvaluationSet.record(prepared, task, to_score(split, task, settings), "run on held-out data")
    external, rungs, passed = prepared.original.nbytes > MAX_FILE_BYTES, list[Trial](), list[Path]()
    for number, choices in enumerate(ladder, 1):
        report(stage := f"verify plan {number} of {len(ladder)}", 0, 1)
        (folder := prepared.scratch.new_path()).mkdir()
        model = with_map_types(embed_weights(build(choices), prepared.scratch), prepared.original.map_types)
        save(model, path := folder / "model.onnx", external, {})
        del model
        score, loss = held_out.evaluate(_open(path, prepared), stage)
        rungs.append(Trial(choices, score, loss, sum(file.stat().st_size for file in folder.iterdir())))
        if task.metric.objections(score, settings.strict):
            break
        passed.append(path)
    if not passed:
        closest = task.metric.objections(score, settings.strict)[0][1].drop
        raise NonePassedError(_refusal(task.metric, score, settings.strict), closest, rungs)

    def time(*places: int) -> list[float]:
        return latencies([partial(Session(passed[at], settings.threads), task.timed) for at in places], 1)

    best, seconds = pick(rungs[: len(passed)], task.metric.budget, settings.prefer, time)
    if (nbytes := rungs[best].nbytes) > (most := settings.max_size or nbytes):
        message = f"The plan takes {nbytes:,} bytes, which is over the limit of {most:,}."
        raise NonePassedError(message, nbytes, rungs)
    return Verified(
        tuple(rungs), rungs[best], passed[best], external, seconds, _reach(held_out, split, settings)
    )


def _refusal(metric: Panel, score: Score, strict: bool) -> str:
    flags = " or ".join(f"--metric {name}" for name in metric.readings)
    settle = f" The task is not certain: if it is known, say {flags}." * (len(metric.readings) > 1)
    return (
        f"No quantized plan keeps the budget on held-out data. The closest {metric.complaint(score, strict)} "
        f"Raise the budget, or give more data.{settle}"
    )


def pick(
    passed: Sequence[Trial], budget: float, prefer: str, time: Callable[..., list[float]]
) -> tuple[int, dict[int, float]]:
    """The place of the plan to ship, and the latencies that were measured to choose it.

    That is the boldest, unless a safer one loses less, is about as fast, and is either smaller, or nearly as
    small with a bound that keeps the budget where the bolder one's does not.
    """
    best, seconds = len(passed) - 1, dict[int, float]()
    ceiling = _NEARLY_AS_SMALL * passed[best].nbytes
    for at in reversed(range(best)):
        safer, bold = passed[at], passed[best]
        surer = safer.score.upper <= budget < bold.score.upper
        rivals = [bold, *(rung for rung in passed[at:] if rung.nbytes < safer.nbytes)]
        better = all(safer.score.drop <= rival.score.drop for rival in rivals)
        if better and safer.nbytes <= (ceiling if surer else bold.nbytes):
            if prefer != "size":
                seconds[at], seconds[best] = time(at, best)
            best = at if prefer == "size" or seconds[at] <= _FASTER * seconds[best] else best
    return best, seconds


def _reach(held_out: EvaluationSet, split: Split, settings: Settings) -> dict[str, int]:
    sizes, efforts = [batch.size for batch in split.held_out], list(EFFORTS)
    # Where far less than a quarter is held out of plenty, the split's own cap has been reached.
    most = sum(sizes) if 5 * sum(sizes) < split.total > MOST_HELD_OUT // 4 else max(MOST_HELD_OUT, sum(sizes))
    batches = {name: max(int(EFFORTS[name].verification / held_out.task.work), 2) for name in efforts}
    return {
        name: min(batches[name] * sum(sizes) // len(sizes), most)
        for name in efforts[efforts.index(settings.effort) :]
    }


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
