"""Times and loads the saved result beside the user's own files."""

from collections.abc import Callable, Mapping, Sequence

import onnx

from bitwright.backends.onnx_runtime.memory import footprint, release_memory
from bitwright.backends.onnx_runtime.session import Session
from bitwright.backends.timing import latencies
from bitwright.data.stress.empty import empty_inputs
from bitwright.graph.prepare import Prepared
from bitwright.metrics.task import Task
from bitwright.model.writing.generator import Generator
from bitwright.recipes.costs import Benchmark, NonePassedError, Verified
from bitwright.records import Settings, Tensors
from bitwright.support.events import step

_THIRD_SESSION_BYTES = 10**9  # past this, another float session would set the job's peak memory


def _use(sessions: Sequence[Session], task: Task) -> Callable[[], object]:
    """One run; or one encoding, and a typical number of steps."""
    if (writing := task.writing) is None:
        return lambda: sessions[0](task.timed)
    generator = Generator(sessions[0], sessions[1], writing.rules)
    return lambda: generator.write(generator.encode(task.timed), writing.steps, may_end=False)


def _empty_inputs(prepared: Prepared, task: Task, settings: Settings) -> dict[str, Tensors]:
    if not settings.stress or task.writing:
        return {}
    return empty_inputs(prepared.original.signature, task.coverage.layout, task.batch)


def benchmark(
    verified: Verified,
    exact: Callable[[], Mapping[str, onnx.ModelProto]],
    prepared: Prepared,
    task: Task,
    settings: Settings,
) -> Benchmark:
    """`exact` builds the float model with only those of our rewrites that change no value."""
    original, scratch, threads = prepared.original, prepared.scratch, settings.threads
    given, feeds = list(original.graphs.values()) or [original], [task.timed]
    feeds += [task.writing.step] if task.writing else []
    with step("time the result"):
        release_memory(scratch)
        models = [
            [Session.of(x.proto, scratch, threads) for x in given],
            [Session(x, threads) for x in verified.paths],
        ]
        if original.nbytes < _THIRD_SESSION_BYTES and settings.effort != "quick":
            models.append([Session.of(x, scratch, threads) for x in exact().values()])
        before, after, *rewritten = latencies([_use(sessions, task) for sessions in models])
        del models
        release_memory(scratch)
        floats = [(file, x) for model, x in zip(given, feeds, strict=True) for file in model.graph_files]
        empty = _empty_inputs(prepared, task, settings)
        float_loading, float_shapes = footprint(floats, scratch, list(empty.values()))
        loading, shapes = footprint(
            list(zip(verified.paths, feeds, strict=True)), scratch, list(empty.values())
        )
    taken = []
    for name, wanted, found in zip(empty, float_shapes, shapes, strict=False):
        if wanted is not None and found is None:
            raise NonePassedError(
                f"The plan fails on {name}, which the float model takes. "
                "If you never give it one, say --no-stress.",
                verified.chosen.score.drop,
                verified.rungs,
            )
        if wanted is not None and found == wanted:
            taken.append(name)
    if (peak := loading["peak_bytes"] or 0) > (most := settings.max_memory or peak):
        raise NonePassedError(
            f"The plan peaks at {peak:,} bytes, which is over the limit of {most:,}. Raise the limit; or, "
            "since the search goes by estimates, give one that is lower by a little more than the excess.",
            peak,
            verified.rungs,
        )
    return Benchmark(
        before, after, next(iter(rewritten), None), float_loading, loading, threads, tuple(taken)
    )
