"""Options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from bitwright.cli.terminal import show_fallbacks

Group = Callable[..., dict[str, Any]]


def option(text: str, metavar: str, *names: str) -> Any:
    return Option(*names, help=text, metavar=metavar, show_default=False)


Model = Annotated[str, Argument(help="An ONNX file, a model folder or a Hugging Face id.", metavar="MODEL")]
DATA_HELP = "Samples: .npz, .npy, text, a table, or a folder of .npz batches, images or audio."
Data = Annotated[Path, option(DATA_HELP, "DATA", "--data")]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON, alone on stdout.")]
Verbose = Annotated[bool, Option("--verbose", callback=show_fallbacks, help="Log each fallback on stderr.")]
MaxDrop = Annotated[float | None, option("The accuracy budget, in percent. [default: 1; error: 5]", "PCT")]
MaxError = Annotated[
    float | None, option("The budget for outputs that the metric does not read. [default: 5]", "PCT")
]
Strict = Annotated[
    bool | None,
    Option(
        "--strict/--no-strict", help="The drop's upper bound must keep the budget too.", show_default=False
    ),
]
Stress = Annotated[
    bool | None,
    Option(
        "--stress/--no-stress",
        help="Also cover lengths, tokens and batches that the samples lack. [default: on]",
        show_default=False,
    ),
]
Metric = Annotated[
    str,
    option(
        "auto, class, accuracy, iou, auc, multilabel, entities, embedding, search, similarity, perplexity, "
        "generation, error, residual, detection, ctc, audio, rank, several with commas, or FILE.py:FUNCTION.",
        "NAME",
    ),
]
Evaluate = Annotated[str | None, option("Your own score of a model on samples.", "FILE.py:FUNCTION")]
Preset = Annotated[str | None, option("Guard rails and a budget of 2% or 10%.", "conservative|aggressive")]
Calibrations = Annotated[list[Path] | None, option("Reuse what `calibrate` wrote; repeat to merge.", "FILE")]
Effort = Annotated[
    str | None, option("How many samples and trials. [default: normal]", "quick|normal|thorough")
]
Seed = Annotated[int | None, option("Decides the split of the data. [default: 0]", "N")]
BatchSize = Annotated[int | None, option("The batch size to be fast at. [default: 1]", "N")]
Threads = Annotated[int | None, option("The threads to be fast on. [default: 1]", "N")]


def judging_flags(evaluate: Evaluate = None, max_error: MaxError = None) -> dict[str, Any]:
    return dict(locals())


def search_flags(
    keep_float: Annotated[
        list[str] | None, option("Leave matching layers alone; repeatable.", "PATTERN")
    ] = None,
    target: Annotated[
        str | None, option("`onnx`: standard operators only. `web`: for a browser.", "onnxruntime|onnx|web")
    ] = None,
    runtime: Annotated[str | None, option("The oldest ONNX Runtime that must load it.", "VERSION")] = None,
    cpu: Annotated[
        str | None, option("`vnni` uses the full int8 range, unsafe on plain AVX2.", "any|vnni")
    ] = None,
    tune_for: Annotated[
        str | None,
        option("The processor to be fast on. [default: this one]", "avx2|avx512|vnni|amx|arm|wasm"),
    ] = None,
    max_memory: Annotated[
        str | None, option("The most that loading and one run may take, as 200MB.", "BYTES")
    ] = None,
    cache: Annotated[Path | None, option("Keep costly results here, for the next run.", "DIR")] = None,
    batch_size: BatchSize = None,
    threads: Threads = None,
    stress: Stress = None,
    effort: Effort = None,
    seed: Seed = None,
) -> dict[str, Any]:
    return dict(locals())


def with_flags(*groups: Group) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add each group's parameters to a command, which gets what the groups return as its `**options`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
        added = [inspect.signature(group).parameters for group in groups]

        @functools.wraps(command)
        def wrapper(**given: Any) -> None:
            for group, names in zip(groups, added, strict=True):
                given |= group(**{name: given.pop(name) for name in names})
            command(**given)

        parameters = [*own, *(parameter for group in added for parameter in group.values())]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate
