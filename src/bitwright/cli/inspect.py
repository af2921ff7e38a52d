"""`bitwright inspect`."""

from bitwright.cli import flags
from bitwright.cli.terminal import running, show


def inspect(model: flags.Model, as_json: flags.AsJson = False, verbose: flags.Verbose = False) -> None:
    """List a model's layers, types and bytes, and the kernels that will run it."""
    from bitwright.jobs.inspect import inspect
    from bitwright.report.inspection_summary import summarize_inspection

    with running() as progress:
        inspection = inspect(model, progress=progress)
    show(inspection, summarize_inspection(inspection), as_json)
