"""`bitwright calibrate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack

from bitwright.cli import flags
from bitwright.cli.data_flags import DATA_FLAGS
from bitwright.cli.flags import flag, with_flags
from bitwright.cli.help_sections import Heading
from bitwright.cli.terminal import running, show
from bitwright.report.text import labelled

if TYPE_CHECKING:
    from bitwright.jobs.keywords import Keywords


def _stress_flag(stress: flags.Stress = None) -> dict[str, object]:
    return {"stress": stress}


@with_flags(_stress_flag, flags.sampling_flags, *DATA_FLAGS)
def calibrate(
    model: flags.Model,
    out: Annotated[Path, flag(Heading.MAIN, "OUT", "The file to write.", "-o", "--out")],
    data: Annotated[Path | None, flag(Heading.MAIN, "DATA", flags.DATA_HELP, "--data")] = None,
    merge: Annotated[
        list[Path] | None, flag(Heading.MAIN, "FILE", "Add in an earlier calibration; repeatable.")
    ] = None,
    as_json: flags.AsJson = False,
    verbose: flags.Verbose = False,
    **options: Unpack["Keywords"],
) -> None:
    """Save a model's statistics, for `quantize --calibration`."""
    from bitwright.jobs.calibrate import calibrate
    from bitwright.support.cluster import world

    with running() as progress:
        counts = calibrate(model, data, out, merge=merge, progress=progress, **options)
    if world().is_root:
        text = f"{out}: {counts['tensors']:,} tensors, from {counts['samples']:,} samples"
        show(counts, labelled([("Wrote", text)]), as_json)
