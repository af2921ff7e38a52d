"""The report as one HTML file, which needs no network."""

from collections.abc import Sequence
from functools import cache

import jinja2

from bitwright.records.wording import units
from bitwright.records.wording.runtime import device_notes, runs_on
from bitwright.records.wording.terms import lost, scores
from bitwright.records.wording.verdict import bound_warning, checked_on, criteria, limit_note, unspent_note
from bitwright.report import charts, notes
from bitwright.report.escape import printable
from bitwright.report.heat import heat_map
from bitwright.report.types import VERSION, Candidate, QuantizedLayer, Report
from bitwright.support.errors import InputError


class _NumberedLayer(QuantizedLayer):
    number: int
    """Its row in the table of layers, which the charts link to."""


def render_html(report: Report) -> str:
    """Render a report, of this release or of an earlier one, as a page.

    Raises:
        InputError: If it is no report, or one of a later version.
    """
    _check_format(report)
    layers: list[_NumberedLayer] = [
        {**layer, "number": number} for number, layer in enumerate(report["layers"], 1)
    ]
    all_criteria = criteria(report)
    return _page().render(
        report,
        assumed=report.get("assumed", {}),
        layers=layers,
        heat=heat_map(layers),
        candidates=_candidates(report["ladder"]),
        criteria=all_criteria,
        lost=lost(all_criteria[0]["metric"], report["accuracy"]["drop"]),
        checked_on=checked_on(report),
        runs_on=runs_on(report),
        device_notes=device_notes(report["runtime"].get("device")),
        limit_note=unspent_note(report) or limit_note(report),
        scores=scores(report["accuracy"]["details"]),
        memory_note=notes.memory_note(report),
        rewrite_note=notes.rewrite_note(report),
        token_rates_note=notes.token_rates_note(report),
        replies=report.get("replies", ()),
        what_was_timed=notes.what_was_timed(report["speed"]),
        notes=_notes(report),
    )


def _check_format(report: Report) -> None:
    if report.get("format") != "bitwright-report":
        raise InputError("This is not a bitwright report. Give the content of an OUT.report.json.")
    if report.get("version") != VERSION:
        raise InputError(
            f"The report is of version {report.get('version')!r}, and this bitwright reads version "
            f"{VERSION}. Upgrade bitwright."
        )


def _candidates(stored: Sequence[Candidate]) -> list[dict[str, object]]:
    """Fill in what older reports lack. They chose the last candidate that passed, and had no times."""
    last_passed = max(place for place, candidate in enumerate(stored) if candidate["passed"])
    return [
        {"chosen": place == last_passed, "seconds": None, **candidate}
        for place, candidate in enumerate(stored)
    ]


def _notes(report: Report) -> list[str]:
    sentences = [
        bound_warning(report),
        notes.open_task_note(report),
        notes.processor_note(report),
        *report["warnings"],
        *report.get("fallbacks", ()),
    ]
    return [sentence for sentence in sentences if sentence]


@cache
def _page() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bitwright.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "size": units.size,
        "duration": units.duration,
        "percent": units.percent,
        "bound": _bound,
        "times": _times,
        "share": _share,
        "figure": charts.label,
        "grouped": "{:,}".format,
        "part": charts.part,
    }
    environment.globals["charts"] = charts
    return environment.get_template("page.html")


def _as_text(value: object) -> object:
    """Autoescape stops markup; this stops control characters, such as one that reverses the line."""
    if isinstance(value, str) and not hasattr(value, "__html__"):
        return printable(value)
    return value


def _times(factor: float | None) -> str:
    return "not measured" if factor is None else f"{factor:.2f}\N{MULTIPLICATION SIGN}"


def _bound(value: float | None) -> str:
    return "none" if value is None else units.percent(value)


def _share(value: float | None) -> str:
    """Sensitivities span many decades, and read best without an exponent."""
    return "unbounded" if value is None else f"{charts.label(100 * value, 2)}%"
