"""The text that `compare` and `inspect` print."""

from collections.abc import Sequence
from typing import Any

from bitwright.records.wording.units import duration, size
from bitwright.records.wording.verdict import drops, some
from bitwright.report.summary import (
    heading_rows,
    labelled,
    listed,
    score_rows,
    setting,
    table,
)

Data = dict[str, Any]
_PROFILE_ROWS = 12
_BAR_DB, _BAR_WIDTH = 60, 20


def _decibels(value: float | None) -> str:
    return "not finite" if value is None else "equal" if value >= 100 else f"{value:.1f} dB"


def _profile(found: Data) -> str:
    """Neighbouring tensors differ a lot, so each row sums up a stretch of them."""
    tensors, rows = found["tensors"], []
    length = -(-len(tensors) // _PROFILE_ROWS)
    for start in range(0, len(tensors), length):
        stretch = sorted(tensors[start : start + length], key=lambda row: row["snr_db"] or 0)
        worst, median = stretch[0], stretch[(len(stretch) - 1) // 2]["snr_db"]
        bar = "#" * round(_BAR_WIDTH * min((median or 0) / _BAR_DB, 1))
        rows.append((_decibels(median), bar, _decibels(worst["snr_db"]), worst["name"]))
    return (
        f"Signal to noise of {len(tensors):,} shared tensors in graph order, {length} to a row "
        f"(--json has each):\n{table(('median', '', 'worst', 'tensor'), rows)}"
    )


def summarize_comparison(found: Data) -> str:
    accuracy, sizes, speed, apart = (found[key] for key in ("accuracy", "size", "speed", "divergence"))
    tensors = {row["name"]: row for row in apart["tensors"]}
    samples = f"{accuracy['samples']:,} of {found['data']['samples']:,} samples"
    times = f"{duration(speed['a_seconds'])} -> {duration(speed['b_seconds'])}"
    first = "No shared tensor differs." if tensors else "No tensor of A was found in B."
    if apart["first"] is not None:
        row = tensors[apart["first"]]
        ratio = row["snr_db"] if (row["snr_db"] or 0) < 100 else row["raw_snr_db"]
        first = f"{row['name']} ({row['op']}), at {_decibels(ratio)}"
    jumps = [
        f"{row['name']} ({row['op']}) falls {row['fall_db']:.1f} dB, to {_decibels(row['snr_db'])}"
        for row in map(tensors.__getitem__, apart["largest_jumps"])
    ]
    rows = [
        *listed("Drop", drops(found, unlimited="")),
        ("", accuracy["failure"] or ""),
        ("Checked", samples),
        *heading_rows(found),
        *score_rows(accuracy),
        (
            "Verdict",
            {True: "B keeps the budget.", False: "B does not keep the budget.", None: ""}[found["passed"]],
        ),
        ("Size", f"{size(sizes['a_bytes'])} -> {size(sizes['b_bytes'])}, {sizes['smaller']:.2f}x smaller"),
        ("Speed", f"{times}, {speed['faster']:.2f}x as fast (measured, {setting(speed)})"),
        ("Outputs", some([f"{row['name']} {_decibels(row['snr_db'])}" for row in apart["outputs"]])),
        ("First", first),
        *listed("Jumps", jumps),
        *listed("Note", found["warnings"]),
    ]
    head = labelled([row for row in rows if row[1]])
    return f"{head}\n\n{_profile(apart)}" if apart["first"] is not None else head


def _shape(axes: Sequence[int | str | None] | None) -> str:
    return "of any shape" if axes is None else f"[{', '.join('?' if x is None else str(x) for x in axes)}]"


def _specs(label: str, specs: Sequence[Data]) -> list[tuple[str, str]]:
    lines = [f"{spec['name']}: {spec['type']} {_shape(spec['shape'])}" for spec in specs]
    return listed(label, lines if len(lines) <= 8 else [*lines[:6], f"and {len(lines) - 6} more"])


def _kernels(found: Data) -> list[tuple[str, str]]:
    lines = []
    for compute in ("integer", "float", "lookup", "conversion", "other"):
        if named := [f"{k['count']} {k['op']}" for k in found["kernels"] if k["compute"] == compute]:
            lines.append(f"{compute}: {', '.join(named)}")
    return listed("Kernels", lines)


def summarize_inspection(found: Data) -> str:
    model, runtime, notes = found["model"], found["runtime"], list(found["warnings"])
    state = (
        "quantized by bitwright"
        if model["by_bitwright"]
        else "quantized"
        if model["quantized"]
        else "not quantized"
    )
    files = f" in {model['files']} files" * (model["files"] > 1)
    oldest = f"ONNX Runtime {runtime['oldest']} or later; " if runtime["oldest"] else ""
    if slow := found["quantized_in_float"]:
        notes.append(f"Quantized but run in float, so smaller and no faster: {some(slow)}.")
    if any(kernel["op"] == "ConvInteger" for kernel in found["kernels"]):
        notes.append("ConvInteger is usually slower than a float Conv; QLinearConv is the fast kernel.")
    layers = [
        (
            *(row["name"], row["op"], f"{row['type']} {_shape(row['shape'])}", size(row["bytes"])),
            f"{row['kernel']} ({row['compute']})" if row["kernel"] else "not traced",
        )
        for row in found["layers"]
    ]
    summary = labelled(
        [
            ("Model", f"{model['name']}: {size(model['bytes'])}{files}, {len(layers):,} layers, {state}"),
            *_specs("Inputs", found["inputs"]),
            *_specs("Outputs", found["outputs"]),
            ("Types", ", ".join(f"{size(n)} {name}" for name, n in found["bytes_by_type"].items()) or "none"),
            ("Runtime", f"{oldest}opset {runtime['opset']}, IR {runtime['ir_version']}"),
            *_kernels(found),
            *listed("Note", notes),
        ]
    )
    return (
        f"{table(('layer', 'op', 'weights', 'size', 'kernel'), layers)}\n\n{summary}" if layers else summary
    )
