"""`bitwright analyze`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack

from bitwright.cli import flags, job_progress
from bitwright.cli.data_flags import DATA_FLAGS
from bitwright.cli.flags import flag, with_flags
from bitwright.cli.help_sections import Heading
from bitwright.cli.terminal import running, show

if TYPE_CHECKING:
    from bitwright.jobs.keywords import Keywords


@with_flags(flags.sampling_flags, flags.search_flags, flags.timing_flags, *DATA_FLAGS)
def analyze(
    model: flags.Model,
    data: flags.Data,
    max_drop: flags.MaxDrop = None,
    metric: flags.Metric = "auto",
    plans: Annotated[
        Path | None, flag(Heading.MAIN, "DIR", "Write each point of the front here, as a plan.")
    ] = None,
    evaluate: flags.Evaluate = None,
    preset: flags.Preset = None,
    calibration: flags.Calibrations = None,
    as_json: flags.AsJson = False,
    verbose: flags.Verbose = False,
    **options: Unpack["Keywords"],
) -> None:
    """Measure each layer's sensitivity, without writing a model."""
    from bitwright.jobs.analyze import analyze
    from bitwright.report.analysis_summary import summarize_analysis
    from bitwright.support.cluster import world

    with running(job_progress.ANALYZE) as progress:
        analysis = analyze(
            model,
            data,
            max_drop,
            metric=metric,
            evaluate=evaluate,
            config=preset,
            calibration=calibration,
            plans=plans,
            progress=progress,
            **options,
        )
    if world().is_root:
        show(analysis, summarize_analysis(analysis), as_json)
