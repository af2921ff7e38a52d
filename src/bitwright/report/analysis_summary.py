"""The text that `analyze` prints."""

from collections.abc import Sequence

from bitwright.records.wording.units import percent, size
from bitwright.report.heat import WIDTHS, drops_by_width
from bitwright.report.notes import metric_lines
from bitwright.report.text import labelled, listed, table
from bitwright.report.types import Analysis, AnalyzedLayer, FrontPoint

_LEGEND = (
    "A layer's sensitivity is the drop when it alone runs at 8 bits.\n"
    "Under each width is the estimated drop, in percent, from storing its weights alone so."
)


def summarize_analysis(analysis: Analysis) -> str:
    """Lay out a table of the layers, the advice for each class, and a table of the front."""
    layers = analysis["layers"]
    header = ["layer", "op", "size", "sensitivity", *(f"{bits} bits" for bits in WIDTHS), "class"]
    layer_table = table(header, map(_layer_row, layers))
    advice = dict.fromkeys(f"{layer['class']}: {layer['advice']}" for layer in layers)
    lines = labelled([*metric_lines(analysis), *listed("Advice", advice)])
    front = f"Plans on the front, all figures estimated:\n{_front_table(analysis['front'])}"
    return f"{layer_table}\n\n{lines}\n{_LEGEND}\n\n{front}"


def _layer_row(layer: AnalyzedLayer) -> list[str]:
    row = [layer["name"], layer["op"], size(layer["bytes_before"]), _sensitivity(layer)]
    drops = drops_by_width(layer)
    for bits in WIDTHS:
        row.append(f"{100 * drops[bits]:.2g}" if bits in drops else "-")
    row.append(layer["class"] or "-")
    return row


def _sensitivity(layer: AnalyzedLayer) -> str:
    if layer["class"] == "pinned":
        return "-"
    share = layer["sensitivity"]
    return percent(None if share is None else 100 * share)


def _front_table(front: Sequence[FrontPoint]) -> str:
    rows = []
    for number, point in enumerate(front, 1):
        drop = percent(point["estimated_drop"])
        faster = "-" if point["estimated_faster"] is None else f"{point['estimated_faster']:.2f}x"
        rows.append([str(number), drop, f"{point['estimated_smaller']:.2f}x", faster])
    return table(["plan", "drop", "smaller", "faster"], rows)
