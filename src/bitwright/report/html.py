"""The report as one HTML file."""

from typing import Any


def render_html(report: dict[str, Any]) -> str:
    return ""
