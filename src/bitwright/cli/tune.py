"""`bitwright tune`."""

from pathlib import Path
from typing import Annotated

from bitwright.cli import flags
from bitwright.cli.flags import flag
from bitwright.cli.help_sections import Heading
from bitwright.cli.terminal import running, show
from bitwright.report.text import labelled

_OUT_HELP = "The JSON file to write."


def tune(
    out: Annotated[Path, flag(Heading.MAIN, "OUT", _OUT_HELP, "-o", "--out")] = Path("processor.json"),
    as_json: flags.AsJson = False,
    verbose: flags.Verbose = False,
) -> None:
    """Time the kernels on this machine, and write a file for --tune-for."""
    from bitwright.jobs.tune import tune

    with running() as progress:
        content = tune(out, progress=progress)
    lines = [
        ("Timed", f"{content['processor']}, in ONNX Runtime {content['onnxruntime']}"),
        ("Fit", f"The costs miss those times by {content['median_miss']:.0%} in the median."),
        ("Wrote", f"{out}. Give it to `bitwright quantize --tune-for`, on any machine."),
    ]
    show(content, labelled(lines), as_json)
