"""The report as one HTML file, which needs no network."""

from functools import cache
from typing import Any

import jinja2

from bitwright.records.wording import units
from bitwright.records.wording.terms import lost, scores
from bitwright.records.wording.verdict import bound_warning, checked_on, criteria, limit_note
from bitwright.report import charts
from bitwright.report.escape import printable
from bitwright.report.heat import heat_map
from bitwright.report.summary import (
    memory_note,
    readings_note,
    rewrite_note,
    speed_note,
    timed,
)
from bitwright.support.errors import InputError

VERSION = 1


def _as_text(value: Any) -> Any:
    """Autoescape stops markup; this stops control characters, such as one that reverses the line."""
    return printable(value) if isinstance(value, str) and not hasattr(value, "__html__") else value


def _times(factor: float | None) -> str:
    return "not measured" if factor is None else f"{factor:.2f}\N{MULTIPLICATION SIGN}"


def _bound(value: float | None) -> str:
    return "none" if value is None else units.percent(value)


def _share(value: float | None) -> str:
    """Sensitivities span many decades, and read best without an exponent."""
    return "unbounded" if value is None else charts.label(100 * value, 2) + "%"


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


def render_html(report: dict[str, Any]) -> str:
    if report.get("format") != "bitwright-report":
        raise InputError("This is not a bitwright report. Give the content of an OUT.report.json.")
    if report.get("version") != VERSION:
        raise InputError(
            f"The report is of version {report.get('version')!r}, and this bitwright reads version "
            f"{VERSION}. Upgrade bitwright."
        )
    notes = [note(report) for note in (bound_warning, readings_note, speed_note)]
    notes += [*report["warnings"], *report.get("fallbacks", ())]
    last = max(at for at, rung in enumerate(report["ladder"]) if rung["passed"])  # what older reports chose
    layers = [row | {"number": number} for number, row in enumerate(report["layers"], 1)]
    shown = {
        "layers": layers,
        "heat": heat_map(layers),
        "ladder": [{"chosen": at == last, "seconds": None} | x for at, x in enumerate(report["ladder"])],
        "judges": criteria(report),
        "lost": lost(criteria(report)[0]["metric"], report["accuracy"]["drop"]),
        "checked_on": checked_on(report),
        "limit_note": limit_note(report),
        "scores": scores(report["accuracy"]["details"]),
        "memory_note": memory_note(report),
        "rewrite_note": rewrite_note(report),
        "timed": timed(report["speed"]),
        "notes": [note for note in notes if note],
    }
    return _page().render({"assumed": {}} | report | shown)
