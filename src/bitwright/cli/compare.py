"""`bitwright compare`."""

from typing import TYPE_CHECKING, Annotated, Unpack

from typer import Argument

from bitwright.cli import flags
from bitwright.cli.data_flags import DATA_FLAGS
from bitwright.cli.flags import flag, with_flags
from bitwright.cli.help_sections import Heading
from bitwright.cli.terminal import running, show
from bitwright.support.errors import BudgetError

if TYPE_CHECKING:
    from bitwright.jobs.keywords import CompareKeywords


def _budget_flags(max_error: flags.MaxError = None, strict: flags.Strict = None) -> dict[str, object]:
    return {"max_error": max_error, "strict": strict}


def _target_flags(
    target: Annotated[
        str | None,
        flag(
            Heading.TARGET,
            "NAME",
            "Where B is run: onnxruntime, openvino, webgpu or qnn. [default: onnxruntime]",
        ),
    ] = None,
) -> dict[str, object]:
    return {"target": target}


@with_flags(_budget_flags, _target_flags, flags.sampling_flags, flags.timing_flags, *DATA_FLAGS)
def compare(
    a: Annotated[str, Argument(help="The reference, most often the float model.", metavar="A")],
    b: Annotated[str, Argument(help="The model to measure, made by any tool.", metavar="B")],
    data: flags.Data,
    max_drop: Annotated[
        float | None, flag(Heading.MAIN, "PCT", "Exit with 1 if B loses more, in percent.")
    ] = None,
    metric: flags.Metric = "auto",
    evaluate: flags.Evaluate = None,
    as_json: flags.AsJson = False,
    verbose: flags.Verbose = False,
    **options: Unpack["CompareKeywords"],
) -> None:
    """Measure B against A: drop, size, speed, and where they diverge."""
    from bitwright.jobs.compare import compare
    from bitwright.report.comparison_summary import summarize_comparison

    with running() as progress:
        comparison = compare(
            a, b, data, max_drop, metric=metric, evaluate=evaluate, progress=progress, **options
        )
    show(comparison, summarize_comparison(comparison), as_json)
    if comparison["failure"]:
        raise BudgetError(comparison["failure"], comparison["accuracy"]["drop"], dict(comparison))
