"""The short text that ends a `quantize` or an `analyze` run."""

from collections.abc import Sequence
from typing import Any

from bitwright.records.wording.terms import scores
from bitwright.records.wording.units import duration, percent, size
from bitwright.records.wording.verdict import checked_on, drops, limit_note, some, warnings_of
from bitwright.report.escape import printable
from bitwright.report.heat import WIDTHS
from bitwright.report.heat import drops as drops_by_width

Data = dict[str, Any]
_NOTABLE = 1.03  # set by hand, to be past what a noisy clock shows by chance


def labelled(rows: Sequence[tuple[str, str]]) -> str:
    return "\n".join(f"{label:<9}{printable(text)}" for label, text in rows)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def listed(label: str, lines: Sequence[str]) -> list[tuple[str, str]]:
    return [(label * (number == 0), line) for number, line in enumerate(lines)]


def readings_note(report: Data) -> str | None:
    if len(names := report["metric"].get("readings", ())) < 2:
        return None
    return f"Each reading is judged. Settle it with {' or '.join(f'--metric {name}' for name in names)}."


def heading_rows(report: Data) -> list[tuple[str, str]]:
    assumed = [f"{what}: {value}" for what, value in report.get("assumed", {}).items()]
    metric = "Metric", f"{report['metric']['name']}: {report['metric']['why']}"
    return [metric, ("", readings_note(report) or ""), *listed("Assumed", assumed)]


def score_rows(accuracy: Data) -> list[tuple[str, str]]:
    return listed("Scores", [f"{label}: {value}" for label, value in scores(accuracy["details"], brief=True)])


def timed(speed: Data) -> str:
    """What was timed, where that is not one plain run."""
    steps = speed.get("steps")
    return f"one encoding and {steps} decoding steps" if steps else "one decoding step" * speed["decoding"]


def setting(speed: Data) -> str:
    return ", ".join(filter(None, [timed(speed), f"{speed['threads']} thread{'s' * (speed['threads'] > 1)}"]))


def speed_note(report: Data) -> str | None:
    if report["speed"]["processor"]["dot_product"] is False and report["speed"]["faster"] < 1.5:
        return "This processor lacks int8 dot-product instructions (VNNI), which limits the speed-up."
    return None


def rewrite_note(report: Data) -> str | None:
    speed = report["speed"]
    gain = speed["float_seconds"] / (speed.get("rewritten_seconds") or speed["float_seconds"])
    return f"Exact rewrites alone make the float model {gain:.2f}x as fast." if gain >= _NOTABLE else None


def memory_note(report: Data) -> str | None:
    if not report["loading"]["unpacks"]:
        return None
    return "Narrow weights unpack at load, so keep the runtime's graph optimization on."


def _memory(loading: Data) -> str:
    def both(key: str) -> str:
        return " -> ".join(size(loading[which].get(key)) for which in ("float", "quantized"))

    peak = f"{both('peak_bytes')} at the peak; " * bool(loading["quantized"].get("peak_bytes"))
    return f"{peak}{both('memory_bytes')} after loading"


def _left_in_float(entry: Data) -> str:
    names = entry["layers"]
    return f"{size(entry['bytes'])}{f' in {some(names)}' if names else ''}. {entry['reason']}"


def _fallbacks(found: Sequence[str]) -> str:
    return "".join(found[:1]) + f" The report lists {len(found) - 1} more." * (len(found) > 1)


def summarize(report: Data) -> str:
    accuracy, sizes, speed, loading = (report[key] for key in ("accuracy", "size", "speed", "loading"))
    times = f"{duration(speed['float_seconds'])} -> {duration(speed['seconds'])}"
    recipes = sorted(report["recipes"].items(), key=lambda item: -item[1])
    rows = [
        *listed("Drop", drops(report)),
        *listed("Checked", checked_on(report)),
        ("Limit", limit_note(report) or ""),
        *(("Warning", warning) for warning in warnings_of(report)),
        ("Size", f"{size(sizes['float_bytes'])} -> {size(sizes['bytes'])}, {sizes['smaller']:.2f}x smaller"),
        ("Speed", f"{times}, {speed['faster']:.2f}x as fast (measured, {setting(speed)})"),
        ("", rewrite_note(report) or ""),
        ("", speed_note(report) or ""),
        ("Memory", _memory(loading)),
        ("", memory_note(report) or ""),
        *heading_rows(report),
        *score_rows(accuracy),
        ("Layers", ", ".join(f"{count} {name}" for name, count in recipes)),
        *(("In float" * (i == 0), _left_in_float(entry)) for i, entry in enumerate(sizes["left_in_float"])),
        ("Fallback", _fallbacks(report.get("fallbacks", ()))),
        ("Runtime", f"ONNX Runtime {report['runtime']['oldest']} or later"),
    ]
    return labelled([row for row in rows if row[1]])


def summarize_analysis(analysis: Data) -> str:
    def sensitivity(row: Data) -> str:
        return "-" if row["class"] == "pinned" else percent(row["sensitivity"] and 100 * row["sensitivity"])

    def widths(row: Data) -> list[str]:
        known = drops_by_width(row)
        return [f"{100 * known[bits]:.2g}" if bits in known else "-" for bits in WIDTHS]

    layers = [
        (row["name"], row["op"], size(row["bytes_before"]), sensitivity(row), *widths(row), row["class"])
        for row in analysis["layers"]
    ]
    advice = dict.fromkeys(f"{row['class']}: {row['advice']}" for row in analysis["layers"])
    front = [
        (
            str(number),
            percent(point["estimated_drop"]),
            f"{point['estimated_smaller']:.2f}x",
            f"{point['estimated_faster']:.2f}x",
        )
        for number, point in enumerate(analysis["front"], 1)
    ]
    header = ("layer", "op", "size", "sensitivity", *(f"{bits} bits" for bits in WIDTHS), "class")
    return "\n\n".join(
        [
            table(header, layers),
            labelled([row for row in (*heading_rows(analysis), *listed("Advice", list(advice))) if row[1]])
            + "\nA layer's sensitivity is the drop when it alone runs at 8 bits."
            + "\nUnder each width is the estimated drop, in percent, from storing its weights alone so.",
            "Plans on the front, all figures estimated:\n"
            + table(("plan", "drop", "smaller", "faster"), front),
        ]
    )
