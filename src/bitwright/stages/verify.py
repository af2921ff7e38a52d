"""Checks a ladder of plans on held-out data, each as a saved file loaded afresh."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx

from bitwright.cache import Cache
from bitwright.data.rarity import rarest
from bitwright.data.split import Split
from bitwright.events import fall_back, report
from bitwright.graph.endings import with_map_types
from bitwright.graph.load import load
from bitwright.graph.noise import draws_random_numbers, freeze
from bitwright.graph.prepare import Prepared
from bitwright.graph.save import embed_weights, save
from bitwright.metrics import Panel
from bitwright.metrics.evaluation import EvaluationSet
from bitwright.metrics.task import Task
from bitwright.recipes.catalog import Choices
from bitwright.recipes.costs import NonePassedError, Rung, Trial, Verified
from bitwright.recipes.storage.graded import LEAST_ROWS
from bitwright.records import Batch, Score, Settings
from bitwright.records.settings import EFFORTS
from bitwright.runtime.driver import Run
from bitwright.runtime.generation import Generator
from bitwright.runtime.memory import release_memory
from bitwright.runtime.session import RunError, Session

Graphs = Mapping[str, onnx.ModelProto]
Build = Callable[[Choices], Graphs]
MOST_HELD_OUT = 1024  # the split's default cap
# What a confirmed budget may cost in bytes. On small classifiers, this left under half as many unconfirmed as
# paying nothing, for about 1% of the mean size.
_NEARLY_AS_SMALL = 1.08
_FASTER, _MISWEIGHED = 1.05, 1.01  # set by hand, to be past the errors in two like plans' estimates
_RARE_BUDGETS = 2  # set by hand: what the hardest eighth of the texts may lose
_INTERIM = 2.4  # margins of the 90% bound in Haybittle and Peto's boundary, which is one chance in a thousand


def _save(graphs: Graphs, prepared: Prepared) -> tuple[Path, ...]:
    (folder := prepared.scratch.new_path()).mkdir()
    for name, model in graphs.items():
        whole = with_map_types(embed_weights(model, prepared.scratch), prepared.original.map_types)
        save(whole, folder / f"{name}.onnx", {})
    return tuple(folder / f"{name}.onnx" for name in graphs)


def _open(paths: Sequence[Path], prepared: Prepared, task: Task) -> Run:
    release_memory(scratch := prepared.scratch)
    if task.writing:
        return Generator(Session(paths[0]), Session(paths[1]), task.writing.rules)
    if draws_random_numbers(prepared.original.proto):
        return Session.of(freeze(load(paths[0], scratch).proto, scratch), scratch)
    return Session(paths[0])


def to_score(split: Split, task: Task, settings: Settings) -> Sequence[Batch]:
    return task.affordable(split.held_out, settings.work.verification)


def verify(
    ladder: Sequence[Rung],
    build: Build,
    prepared: Prepared,
    split: Split,
    task: Task,
    settings: Settings,
    cache: Cache,
) -> Verified:
    batches, metric, strict = to_score(split, task, settings), task.metric, settings.strict
    held_out = EvaluationSet.record(prepared, task, batches, "run on held-out data", cache)
    scored, paths, last = dict[int, Trial](), dict[int, tuple[Path, ...]](), len(ladder) - 1

    vocabularies = [x.name for x in prepared.layers if x.kind == "table" and x.rows >= LEAST_ROWS]
    rare_set = functools.cache(partial(_rare_set, held_out, prepared, split, cache))

    def passes(at: int) -> bool:
        report(stage := f"verify plan {at + 1} of {len(ladder)}", 0, 1)
        release_memory(prepared.scratch)
        paths[at] = _save(build(ladder[at].choices), prepared)
        # The figure that is reported should rest on every sample, so a plan that may ship is scored whole.
        halt = partial(settled, metric, may_pass=strict and at < last)
        score, loss = held_out.evaluate(
            session := _open(paths[at], prepared, task), stage, halt if at else None
        )
        kept, rare = not metric.objections(score, strict), None
        if kept and any(ladder[at].choices[x].bits < 8 for x in vocabularies) and (samples := rare_set()):
            rare = samples.evaluate(session, f"{stage} on rare tokens")[0]
        if harmed := bool(rare and _clearly_over(metric, rare, _RARE_BUDGETS)):
            note = f"On the texts with the rarest tokens it loses over {_RARE_BUDGETS} times the budget."
            score = replace(score, notes=(*score.notes, note))
        rejected = harmed and at > 0  # the safest plan, or the only one, has nothing to give way to
        nbytes = sum(file.stat().st_size for file in paths[at][0].parent.iterdir())
        scored[at] = Trial(ladder[at].choices, score, loss, nbytes, rare, rejected)
        return kept and not rejected

    if strict:  # safest first, up to a failure, so that trying several does not wear the bound out
        passed = list(itertools.takewhile(passes, range(len(ladder))))
    else:
        passed = list(itertools.islice(filter(passes, range(last, -1, -1)), 1))
        if passed:
            bold = ladder[passed[0]]
            for at in reversed(range(passed[0])):
                excess = scored[passed[0]].score.upper / (metric.budget or math.inf)
                if _may_be_chosen(ladder[at], ladder[passed[0]], excess, bold.nbytes) and passes(at):
                    passed.insert(0, at)
    places = sorted(scored)
    rungs = tuple(scored[at] for at in places)
    if not passed:
        closest = metric.objections(score := scored[0].score, strict)[0][1].drop
        raise NonePassedError(_refusal(metric, score, strict), closest, rungs)
    best, compared = pick(
        [scored[at] for at in passed], [ladder[at].seconds for at in passed], metric.budget, settings.prefer
    )
    chosen = scored[passed[best]]
    if chosen.nbytes > (most := settings.max_size or chosen.nbytes):
        message = f"The plan takes {chosen.nbytes:,} bytes, which is over the limit of {most:,}."
        raise NonePassedError(message, chosen.nbytes, rungs)
    if failed := next((x for x in rungs if x.score.failure and x.nbytes < chosen.nbytes), None):
        fall_back(__name__, f"A plan of {failed.nbytes:,} bytes was passed over. {failed.score.failure}")
    seconds = {places.index(passed[at]): ladder[passed[at]].seconds for at in compared}
    return Verified(rungs, chosen, paths[passed[best]], seconds, _reach(held_out, split, settings))


def _may_be_chosen(safer: Rung, bolder: Rung, excess: float, least_bytes: float) -> bool:
    """`excess` is the bolder one's bound over the budget. A bound falls about as the root of its drop."""
    surer = excess > 1 and excess**2 * safer.drop <= bolder.drop
    return safer.nbytes <= _MISWEIGHED * (_NEARLY_AS_SMALL * least_bytes if surer else bolder.nbytes)


def _rare_set(
    held_out: EvaluationSet, prepared: Prepared, split: Split, cache: Cache
) -> EvaluationSet | None:
    """Rare words get the fewest bits, and a mean over all texts could hide what that does to them."""
    task, signature = held_out.task, prepared.original.signature
    if task.state or not task.metric.readings:  # a stream cannot be thinned out, nor may a user's own samples
        return None
    try:
        batches = rarest(signature, held_out.batches, split.calibration)
        return EvaluationSet.record(prepared, task, batches, "run on rare tokens", cache) if batches else None
    except RunError:  # its axes claim more freedom than its operators have
        return None


def _clearly_over(metric: Panel, score: Score, budgets: float) -> bool:
    return any(2 * own.drop - own.upper > budgets * judge.budget for judge, own in metric.verdicts(score))


def settled(metric: Panel, score: Score, may_pass: bool) -> bool:
    """Whether half of the samples decide it, by a margin so wide that the look costs no confidence."""
    spans = [
        (own.drop, _INTERIM * (own.upper - own.drop), judge.budget) for judge, own in metric.verdicts(score)
    ]
    return any(drop - margin > budget for drop, margin, budget in spans) or (
        may_pass and all(drop + margin <= budget for drop, margin, budget in spans)
    )


def _refusal(metric: Panel, score: Score, strict: bool) -> str:
    flags = " or ".join(f"--metric {name}" for name in metric.readings)
    settle = f" The task is not certain: if it is known, say {flags}." * (len(metric.readings) > 1)
    return (
        f"No quantized plan keeps the budget on held-out data. The closest {metric.complaint(score, strict)} "
        f"Raise the budget, or give more data.{settle}"
    )


def pick(
    passed: Sequence[Trial], seconds: Sequence[float], budget: float, prefer: str
) -> tuple[int, set[int]]:
    """The place of the plan to ship, and those of the plans whose estimated `seconds` had a say.

    That is the boldest, unless a safer one loses less, is about as fast, and is either smaller, or nearly as
    small with a bound that keeps the budget where the bolder one's does not.
    """
    best, compared = len(passed) - 1, set[int]()
    ceiling = _NEARLY_AS_SMALL * passed[best].nbytes
    for at in reversed(range(best)):
        safer, bold = passed[at], passed[best]
        surer = safer.score.upper <= budget < bold.score.upper
        rivals = [bold, *(rung for rung in passed[at:] if rung.nbytes < safer.nbytes)]
        better = all(safer.score.drop <= rival.score.drop for rival in rivals)
        if better and safer.nbytes <= (ceiling if surer else bold.nbytes):
            compared |= {at, best} if prefer != "size" else set()
            slowest = seconds[best] * (1 if prefer == "speed" else _FASTER)
            best = at if prefer == "size" or seconds[at] <= slowest else best
    return best, compared


def _reach(held_out: EvaluationSet, split: Split, settings: Settings) -> dict[str, int]:
    sizes, efforts = [batch.size for batch in split.held_out], list(EFFORTS)
    # Where far less than a quarter is held out of plenty, the split's own cap has been reached.
    most = sum(sizes) if 5 * sum(sizes) < split.total > MOST_HELD_OUT // 4 else max(MOST_HELD_OUT, sum(sizes))
    batches = {name: max(int(EFFORTS[name].verification / held_out.task.work), 2) for name in efforts}
    return {
        name: min(batches[name] * sum(sizes) // len(sizes), most)
        for name in efforts[efforts.index(settings.effort) :]
    }
