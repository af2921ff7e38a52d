"""The short text that ends a `quantize` or an `analyze` run."""

from collections.abc import Sequence
from typing import Any

from bitwright.report.escape import printable
from bitwright.report.units import duration, percent, size

Data = dict[str, Any]
_NAMED = 3


def labelled(rows: Sequence[tuple[str, str]]) -> str:
    return "\n".join(f"{label:<9}{printable(text)}" for label, text in rows)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def bound_warning(report: Data) -> str | None:
    accuracy = report["accuracy"]
    if accuracy["bound_within_budget"]:
        return None
    needed = accuracy["samples_needed"]
    more = f" About {needed:,} held-out samples would settle it." if needed else ""
    return f"The estimate keeps the budget, but its upper bound does not.{more}"


def speed_note(report: Data) -> str | None:
    if report["speed"]["processor"]["dot_product"] is False and report["speed"]["faster"] < 1.5:
        return "This processor lacks int8 dot-product instructions (VNNI), which limits the speed-up."
    return None


def memory_note(report: Data) -> str | None:
    loading = report["loading"]
    if not loading["unpacks"]:
        return None
    trimmed = loading["quantized"].get("trimmed_bytes")
    rest = f" All but {size(trimmed)} is free again, and malloc_trim returns it." if trimmed else ""
    return f"Narrow weights unpack at load, so they save disk and not memory.{rest}"


def _left_in_float(entry: Data) -> str:
    names = entry["layers"]
    shown = ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
    return f"{size(entry['bytes'])}{f' in {shown}' if names else ''}. {entry['reason']}"


def _fallbacks(found: Sequence[str]) -> str:
    return "".join(found[:1]) + f" The report lists {len(found) - 1} more." * (len(found) > 1)


def _metric(report: Data) -> tuple[str, str]:
    return "Metric", f"{report['metric']['name']}: {report['metric']['why']}"


def summarize(report: Data) -> str:
    accuracy, sizes, speed, loading = (report[key] for key in ("accuracy", "size", "speed", "loading"))
    budget = "no budget" if report["budget"] is None else f"budget {report['budget']:g}%"
    bound = f"90% upper bound {percent(accuracy['upper_bound'])}"
    setting = (
        f"{'one decoding step, ' * speed['decoding']}{speed['threads']} thread{'s' * (speed['threads'] > 1)}"
    )
    times = f"{duration(speed['float_seconds'])} -> {duration(speed['seconds'])}"
    memory = " -> ".join(size(loading[which]["memory_bytes"]) for which in ("float", "quantized"))
    recipes = sorted(report["recipes"].items(), key=lambda item: -item[1])
    details = ", ".join(
        f"{name} {value:.4g}" for name, value in accuracy["details"].items() if value is not None
    )
    rows = [
        _metric(report),
        *(
            ("Assumed" * (i == 0), f"{what}: {value}")
            for i, (what, value) in enumerate(report.get("assumed", {}).items())
        ),
        (
            "Drop",
            f"{percent(accuracy['drop'])} ({bound}) on {accuracy['samples']:,} held-out samples; {budget}",
        ),
        ("", bound_warning(report) or ""),
        ("", details),
        ("Size", f"{size(sizes['float_bytes'])} -> {size(sizes['bytes'])}, {sizes['smaller']:.2f}x smaller"),
        ("Speed", f"{times}, {speed['faster']:.2f}x as fast (measured, {setting})"),
        ("", speed_note(report) or ""),
        ("Memory", f"{memory} after loading"),
        ("", memory_note(report) or ""),
        ("Layers", ", ".join(f"{count} {name}" for name, count in recipes)),
        *(("In float" * (i == 0), _left_in_float(entry)) for i, entry in enumerate(sizes["left_in_float"])),
        ("Fallback", _fallbacks(report.get("fallbacks", ()))),
        ("Runtime", f"ONNX Runtime {report['runtime']['oldest']} or later"),
    ]
    return labelled([row for row in rows if row[1]])


def summarize_analysis(analysis: Data) -> str:
    def sensitivity(row: Data) -> str:
        return "-" if row["class"] == "pinned" else percent(row["sensitivity"] and 100 * row["sensitivity"])

    layers = [
        (row["name"], row["op"], size(row["bytes_before"]), sensitivity(row), row["class"], row["advice"])
        for row in analysis["layers"]
    ]
    front = [
        (
            percent(point["estimated_drop"]),
            f"{point['estimated_smaller']:.2f}x",
            f"{point['estimated_faster']:.2f}x",
        )
        for point in analysis["front"]
    ]
    return "\n\n".join(
        [
            table(("layer", "op", "size", "sensitivity", "class", "advice"), layers),
            labelled([_metric(analysis)])
            + "\nA layer's sensitivity is the drop when it alone runs at 8 bits.",
            "Plans on the front, all figures estimated:\n" + table(("drop", "smaller", "faster"), front),
        ]
    )
