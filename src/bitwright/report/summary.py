"""The short text that ends a `quantize` run."""

from collections.abc import Sequence

from bitwright.records.wording.runtime import device_notes, runs_on
from bitwright.records.wording.units import size
from bitwright.records.wording.verdict import checked_on, drops, limit_note, some, unspent_note, warnings_of
from bitwright.report import notes
from bitwright.report.text import labelled, listed
from bitwright.report.types import LeftInFloat, Loading, Report


def summarize(report: Report) -> str:
    """Sum up a report, of this release or of an earlier one, in labelled lines."""
    sizes = report["size"]
    speed = report["speed"]
    commonest_first = sorted(report["recipes"].items(), key=lambda item: -item[1])
    lines = [
        ("Stopped", unspent_note(report)),
        *listed("Drop", drops(report)),
        *listed("Checked", checked_on(report)),
        *listed("Device", device_notes(report["runtime"].get("device"))),
        ("Limit", limit_note(report)),
        *(("Warning", warning) for warning in warnings_of(report)),
        ("Size", f"{size(sizes['float_bytes'])} -> {size(sizes['bytes'])}, {sizes['smaller']:.2f}x smaller"),
        ("Speed", notes.speed_up(speed["float_seconds"], speed["seconds"], speed)),
        ("", notes.token_rates_note(report)),
        ("", notes.rewrite_note(report)),
        ("", notes.processor_note(report)),
        ("", notes.cost_model_note(report)),
        ("Memory", _memory(report["loading"])),
        ("", notes.memory_note(report)),
        *notes.metric_lines(report),
        *notes.score_lines(report["accuracy"]),
        ("Layers", ", ".join(f"{count} {recipe}" for recipe, count in commonest_first)),
        *listed("In float", map(_left_in_float, sizes["left_in_float"])),
        ("Fallback", _first_fallback(report.get("fallbacks", ()))),
        ("Runtime", runs_on(report)),
    ]
    return labelled(lines)


def _memory(loading: Loading) -> str:
    before = loading["float"]
    after = loading["quantized"]
    if after.get("memory_bytes") is None:
        return "not measured"
    loaded = f"{size(before.get('memory_bytes'))} -> {size(after.get('memory_bytes'))} after loading"
    if not after.get("peak_bytes"):
        return loaded
    return f"{size(before.get('peak_bytes'))} -> {size(after['peak_bytes'])} at the peak; {loaded}"


def _left_in_float(part: LeftInFloat) -> str:
    where = f" in {some(part['layers'])}" if part["layers"] else ""
    return f"{size(part['bytes'])}{where}. {part['reason']}"


def _first_fallback(fallbacks: Sequence[str]) -> str | None:
    if not fallbacks:
        return None
    first, *others = fallbacks
    if not others:
        return first
    return f"{first} The report lists {len(others)} more."
