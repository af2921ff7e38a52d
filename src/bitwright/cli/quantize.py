"""`bitwright quantize`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack

from bitwright.cli import flags, job_progress
from bitwright.cli.data_flags import DATA_FLAGS
from bitwright.cli.flags import flag, with_flags
from bitwright.cli.help_sections import Heading
from bitwright.cli.terminal import running, show
from bitwright.report.text import labelled
from bitwright.support.errors import BudgetError

if TYPE_CHECKING:
    from bitwright.jobs.keywords import Keywords
    from bitwright.jobs.result import Result

_OUT_HELP = "The file or folder to write. [default: MODEL.quantized.onnx, or NAME-quantized/]"


@with_flags(flags.choice_flags, flags.sampling_flags, flags.search_flags, flags.timing_flags, *DATA_FLAGS)
def quantize(
    model: flags.Model,
    data: flags.Data,
    out: Annotated[Path | None, flag(Heading.MAIN, "OUT", _OUT_HELP, "-o", "--out")] = None,
    max_drop: flags.MaxDrop = None,
    metric: flags.Metric = "auto",
    evaluate: flags.Evaluate = None,
    preset: flags.Preset = None,
    plan: Annotated[
        Path | None, flag(Heading.WORK, "FILE", "Replay a saved or edited plan, and verify it.")
    ] = None,
    calibration: flags.Calibrations = None,
    as_json: flags.AsJson = False,
    verbose: flags.Verbose = False,
    **options: Unpack["Keywords"],
) -> None:
    """Write a small, fast model that keeps an accuracy budget.

    Exits with 0 if the budget held on held-out data, 1 if no quantized plan keeps it, and 2 on bad input.
    """
    from bitwright.jobs.options import request_of
    from bitwright.jobs.quantize import quantize_and_save

    shares = job_progress.REPLAY if plan else job_progress.QUANTIZE
    try:
        with running(shares) as progress:
            request = request_of(options, metric, preset, max_drop, calibration, plan, evaluate)
            saved = quantize_and_save(model, data, out, request, progress)
    except BudgetError as error:
        if as_json:
            show(error.report, "", as_json)
        raise
    if saved:
        result, path = saved
        show(result.report, f"{result}\n{_files_written(result, path)}", as_json)


def _files_written(result: "Result", path: Path) -> str:
    *earlier, _ = result.graphs
    graphs = [str(path.with_name(name)) for name in earlier]
    graphs.append(str(path))
    files = f"{' and '.join(graphs)}, with {path.name}.report.html, .report.json and .plan.json"
    return labelled([("Wrote", files)])
