"""Times and loads the saved result beside the user's own files."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from bitwright.backends import Backend, Footprint, Mode, Session, outputs_if_accepted
from bitwright.backends.base import OutputShapes
from bitwright.backends.timing import latencies
from bitwright.data.stress.coverage import Coverage
from bitwright.data.stress.empty import empty_inputs
from bitwright.model.drivers.base import Driver
from bitwright.model.prepared import Prepared
from bitwright.model.scenario import Scenario
from bitwright.recipes.costs import Benchmark, NonePassedError, TokenRates, Verified
from bitwright.recipes.rewrite import Graphs
from bitwright.records import Batch, Settings, Tensors
from bitwright.support.events import assume, step
from bitwright.support.memory import release_memory

_THIRD_SESSION_BYTES = 10**9  # past this, another float session would set the job's peak memory


def odd_inputs(prepared: Prepared, coverage: Coverage, example: Batch, stress: bool) -> dict[str, Tensors]:
    """The empty inputs to try on the result, by what the summary calls them."""
    if not stress or prepared.driver.adds_inputs:
        return {}
    return empty_inputs(prepared.model.signature, coverage.layout, example)


@step("time the result")
def benchmark(
    verified: Verified,
    build_exact: Callable[[], Graphs],
    prepared: Prepared,
    scenario: Scenario,
    empty: Mapping[str, Tensors],
    backend: Backend,
    settings: Settings,
) -> Benchmark:
    """Measure the latency, the load time and the memory of the result and of the float model.

    Args:
        verified: The result.
        build_exact: Builds the float model with only those of our rewrites that change no value.
        prepared: The float model.
        scenario: What to time.
        empty: Inputs that the result must take if the float model does.
        backend: What runs both.
        settings: With the threads, and the limit on memory.

    Raises:
        NonePassedError: If the result fails on an empty input, or takes too much memory.
    """
    scratch = prepared.scratch
    release_memory(scratch)
    models = _load(verified, build_exact, prepared, backend, settings)
    (float_seconds, seconds, *exact_seconds), rates = _time(models, prepared.driver, scenario)
    replies = prepared.driver.replies(*models[:2])
    is_mapped = prepared.model.mode is Mode.MAPPED
    float_shapes = [_shapes_if_accepted(models[0][0], inputs) for inputs in empty.values() if is_mapped]
    del models
    release_memory(scratch)

    float_files: list[tuple[Path, Tensors]] = []
    files = []
    for role, loaded, path in zip(prepared.driver.roles, prepared.model.graphs, verified.paths, strict=True):
        feeds = scenario.feeds_of(role)
        float_files += [(file, feeds) for file in loaded.graph_files]
        files.append((path, feeds))
    float_loading = Footprint()
    if not is_mapped:  # measuring would load all of it
        float_loading, float_shapes = backend.footprint(float_files, scratch, list(empty.values()))
    loading, shapes = backend.footprint(files, scratch, list(empty.values()))

    taken = _empty_inputs_taken(list(empty), float_shapes, shapes, verified)
    _check_memory(loading, settings.max_memory, verified)
    rewritten = exact_seconds[0] if exact_seconds else None
    return Benchmark(
        float_seconds, seconds, rewritten, float_loading, loading, settings.threads, taken, rates, replies
    )


def _load(
    verified: Verified,
    build_exact: Callable[[], Graphs],
    prepared: Prepared,
    backend: Backend,
    settings: Settings,
) -> list[list[Session]]:
    """The float model's sessions, the result's, and those of the exact rewrite if there is room for it."""
    scratch = prepared.scratch
    model = prepared.model
    threads = settings.threads
    if model.mode is Mode.MAPPED:
        assume(
            "float model", "timed on weights that stay in their file, which slows its reading of many rows"
        )
    models = [
        [backend.load(loaded.proto, scratch, model.mode, threads) for loaded in model.graphs],
        [backend.open(path, threads=threads) for path in verified.paths],
    ]
    if model.nbytes < _THIRD_SESSION_BYTES and settings.effort != "quick":
        models.append([backend.load(graph, scratch, threads=threads) for graph in build_exact().values()])
    return models


def _time(
    models: Sequence[Sequence[Session]], driver: Driver, scenario: Scenario
) -> tuple[list[float], tuple[TokenRates, ...]]:
    """Each model's seconds for a call; and its rates, if that call reads a prompt and then writes."""
    call_seconds = latencies(
        [driver.timed(sessions, scenario.call.inputs, scenario.loops) for sessions in models]
    )
    loop = scenario.prompt_loop
    if loop is None:
        return call_seconds, ()

    graph = driver.roles.index(loop.role)
    step_seconds = latencies([partial(sessions[graph], loop.feeds) for sessions in models])
    totals = []
    rates = []
    for reading, writing in zip(call_seconds, step_seconds, strict=True):
        totals.append(reading + loop.steps * writing)
        rates.append(TokenRates(loop.prompt_tokens / reading, loop.rows / writing))
    return totals, tuple(rates)


def _shapes_if_accepted(session: Session, inputs: Tensors) -> OutputShapes | None:
    outputs = outputs_if_accepted(session, inputs)
    return None if outputs is None else [list(array.shape) for array in outputs.values()]


def _empty_inputs_taken(
    names: Sequence[str], float_shapes: Sequence[object], shapes: Sequence[object], verified: Verified
) -> tuple[str, ...]:
    taken = []
    for name, expected, found in zip(names, float_shapes, shapes, strict=False):
        if expected is None:
            continue
        if found is None:
            raise NonePassedError(
                f"The plan fails on {name}, which the float model takes. "
                "If you never give it one, say --no-stress.",
                verified.chosen.score.drop,
                verified.trials,
            )
        if found == expected:
            taken.append(name)
    return tuple(taken)


def _check_memory(loading: Footprint, most: int | None, verified: Verified) -> None:
    peak = loading.peak_bytes
    if peak and most and peak > most:
        raise NonePassedError(
            f"The plan peaks at {peak:,} bytes, which is over the limit of {most:,}. Raise the limit; or, "
            "since the search goes by estimates, give one that is lower by a little more than the excess.",
            peak,
            verified.trials,
        )
