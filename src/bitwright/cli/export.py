"""`bitwright export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack

from bitwright.cli import flags
from bitwright.cli.data_flags import DATA_FLAGS
from bitwright.cli.flags import flag, with_flags
from bitwright.cli.help_sections import Heading
from bitwright.cli.terminal import running, show
from bitwright.report.text import labelled

if TYPE_CHECKING:
    from bitwright.jobs.keywords import DataKeywords

_OUT_HELP = "An .onnx file or a folder. [default: NAME-onnx/]"


@with_flags(*DATA_FLAGS)
def export(
    model: flags.Model,
    out: Annotated[Path | None, flag(Heading.MAIN, "OUT", _OUT_HELP, "-o", "--out")] = None,
    data: Annotated[
        Path | None, flag(Heading.MAIN, "DATA", "Samples to check the export on.", "--data")
    ] = None,
    as_json: flags.AsJson = False,
    verbose: flags.Verbose = False,
    **options: Unpack["DataKeywords"],
) -> None:
    """Write the float ONNX model that `quantize` starts from."""
    from bitwright.jobs.export import export

    with running() as progress:
        graphs = export(model, out, data=data, progress=progress, **options)
    names = [str(graph) for graph in graphs]
    show({"graphs": names}, labelled([("Wrote", " and ".join(names))]), as_json)
