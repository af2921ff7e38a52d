"""The flags that several commands share.

A group of flags is a function. Its parameters are the flags, and it returns the job's keywords that they set.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated

from typer import Argument, Option
from typer.models import OptionInfo

from bitwright.cli.help_sections import Heading
from bitwright.cli.terminal import show_fallbacks

Group = Callable[..., Mapping[str, object]]
Command = Callable[..., None]


def flag(heading: Heading, metavar: str | None, text: str, *names: str) -> OptionInfo:
    """Declare a flag, for use in `Annotated`.

    Args:
        heading: The section of the help that lists it.
        metavar: Stands for its value in the help. A switch has none.
        text: Its help. This states any default, since the job decides that and not the command.
        *names: How it is spelt, if not as its parameter is.
    """
    declared: OptionInfo = Option(
        *names, help=text, metavar=metavar, show_default=False, rich_help_panel=heading
    )
    return declared


def with_flags(*groups: Group) -> Callable[[Command], Command]:
    """Add some groups of flags to a command, which gets what the groups return as its `**options`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_groups(**given: object) -> None:
            for group in groups:
                values = {name: given.pop(name) for name in inspect.signature(group).parameters}
                given |= group(**values)
            command(**given)

        declared = inspect.signature(command).parameters.values()
        parameters = [parameter for parameter in declared if parameter.kind != parameter.VAR_KEYWORD]
        for group in groups:
            parameters += inspect.signature(group).parameters.values()
        vars(with_groups)["__signature__"] = inspect.Signature(parameters)
        with_groups.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_groups

    return decorate


DATA_HELP = "Samples: .npz, .npy, text, chats, a table, or a folder of .npz batches, images or audio."
_METRIC_HELP = (
    "What the drop is measured by: class, accuracy, iou, auc, multilabel, entities, embedding, search, "
    "similarity, perplexity, generation, chat, error, residual, detection, ctc, transducer, audio, rank, "
    "several with commas, or FILE.py:FUNCTION. [default: auto, which goes by the model's task]"
)

Model = Annotated[str, Argument(help="An ONNX file, a model folder or a Hugging Face id.", metavar="MODEL")]
Data = Annotated[Path, flag(Heading.MAIN, "DATA", DATA_HELP, "--data")]
MaxDrop = Annotated[
    float | None, flag(Heading.MAIN, "PCT", "The accuracy budget, in percent. [default: 1; error: 5]")
]
Metric = Annotated[str, flag(Heading.MAIN, "NAME", _METRIC_HELP)]

Evaluate = Annotated[
    str | None,
    flag(Heading.ACCURACY, "FILE.py:FUNCTION", "Your own score of a model on samples, in place of a metric."),
]
MaxError = Annotated[
    float | None,
    flag(Heading.ACCURACY, "PCT", "The budget for outputs that the metric does not read. [default: 5]"),
]
Strict = Annotated[
    bool | None,
    flag(Heading.ACCURACY, None, "The drop's upper bound must keep the budget too.", "--strict/--no-strict"),
]
Stress = Annotated[
    bool | None,
    flag(
        Heading.ACCURACY,
        None,
        "Also cover lengths, tokens and batches that the samples lack. [default: on]",
        "--stress/--no-stress",
    ),
]

Preset = Annotated[
    str | None, flag(Heading.SEARCH, "conservative|aggressive", "Guard rails and a budget of 2% or 10%.")
]
Calibrations = Annotated[
    list[Path] | None, flag(Heading.WORK, "FILE", "Reuse what `calibrate` wrote; repeat to merge.")
]

AsJson = Annotated[bool, Option("--json", help="Print the result as JSON, alone on stdout.")]
Verbose = Annotated[bool, Option("--verbose", callback=show_fallbacks, help="Log each fallback on stderr.")]


def choice_flags(
    prefer: Annotated[
        str | None,
        flag(Heading.MAIN, "balanced|size|speed", "What to spend the budget on. [default: balanced]"),
    ] = None,
    max_size: Annotated[
        str | None, flag(Heading.SEARCH, "BYTES", "The most accurate model under this size, as 25MB.")
    ] = None,
    strict: Strict = None,
) -> dict[str, object]:
    """The flags that choose one plan from the front."""
    return dict(locals())


def search_flags(
    max_error: MaxError = None,
    stress: Stress = None,
    max_memory: Annotated[
        str | None, flag(Heading.SEARCH, "BYTES", "The most that loading and one run may take, as 200MB.")
    ] = None,
    keep_float: Annotated[
        list[str] | None, flag(Heading.SEARCH, "PATTERN", "Leave matching layers alone; repeatable.")
    ] = None,
    target: Annotated[
        str | None,
        flag(
            Heading.TARGET,
            "NAME",
            "Where it must run: onnxruntime, web (a browser's CPU), onnx (standard operators only), "
            "openvino, webgpu, webgpu-fp16 or qnn (Qualcomm's NPUs). [default: onnxruntime]",
        ),
    ] = None,
    shape: Annotated[
        list[str] | None,
        flag(
            Heading.TARGET, "[NAME=]1x64", "Fix the inputs' shapes; repeatable. [default for qnn: the data's]"
        ),
    ] = None,
    runtime: Annotated[
        str | None, flag(Heading.TARGET, "VERSION", "The oldest ONNX Runtime that must load it.")
    ] = None,
    cpu: Annotated[
        str | None, flag(Heading.TARGET, "any|vnni", "`vnni` uses the full int8 range, unsafe on plain AVX2.")
    ] = None,
    tune_for: Annotated[
        str | None,
        flag(
            Heading.TARGET,
            "FILE|CLASS",
            "The processor to be fast on: a file from `bitwright tune`, or avx2, avx512, vnni, amx, arm or "
            "wasm. [default: this one's class]",
        ),
    ] = None,
    cache: Annotated[
        Path | None, flag(Heading.WORK, "DIR", "Keep costly results here, for the next run.")
    ] = None,
) -> dict[str, object]:
    """The flags that decide which plans there are."""
    return dict(locals())


def timing_flags(
    batch_size: Annotated[
        int | None, flag(Heading.TARGET, "N", "The batch size that it will run at. [default: 1]")
    ] = None,
    threads: Annotated[
        int | None, flag(Heading.TARGET, "N", "The threads that it will run on. [default: 1]")
    ] = None,
) -> dict[str, object]:
    """The flags that say how a model will be used."""
    return dict(locals())


def sampling_flags(
    effort: Annotated[
        str | None, flag(Heading.WORK, "quick|normal|thorough", "How much work to do. [default: normal]")
    ] = None,
    seed: Annotated[
        int | None, flag(Heading.WORK, "N", "Decides which samples are used for what. [default: 0]")
    ] = None,
) -> dict[str, object]:
    """The flags that decide which samples are run."""
    return dict(locals())
