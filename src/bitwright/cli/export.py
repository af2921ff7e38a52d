"""The command that writes a model's float ONNX form."""

from pathlib import Path
from typing import Annotated, Any

import typer

from bitwright.cli import flags
from bitwright.cli.data_flags import data_flags
from bitwright.cli.flags import option, with_flags
from bitwright.cli.terminal import running, show


@with_flags(data_flags)
def export(
    model: flags.Model,
    out: Annotated[
        Path | None, option("An .onnx file or a folder. [default: NAME-onnx/]", "OUT", "-o", "--out")
    ] = None,
    data: Annotated[Path | None, option("Samples to check the export on.", "DATA")] = None,
    as_json: flags.AsJson = False,
    verbose: flags.Verbose = False,
    **options: Any,
) -> None:
    """Write the float ONNX model that `quantize` starts from."""
    from bitwright.jobs.export import export
    from bitwright.report.summary import labelled

    with running() as progress:
        graphs = export(model, out, data=data, progress=progress, **options)
    names = [str(graph) for graph in graphs]
    show({"graphs": names}, labelled([("Wrote", " and ".join(names))]), as_json)


def register(app: typer.Typer) -> None:
    app.command()(export)
