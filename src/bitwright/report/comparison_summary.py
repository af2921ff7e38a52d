"""The text that `compare` prints."""

import math
from collections.abc import Sequence

from bitwright.records.wording.runtime import device_notes
from bitwright.records.wording.units import size
from bitwright.records.wording.verdict import drops, some
from bitwright.report import notes
from bitwright.report.text import labelled, listed, table
from bitwright.report.types import Comparison, Divergence, TensorNoise

_EQUAL_DB = 100  # the ratio that a comparison gives to equal tensors
_PROFILE_ROWS = 12
_FULL_BAR_DB = 60
_FULL_BAR_WIDTH = 20
_VERDICTS = {True: "B keeps the budget.", False: "B does not keep the budget.", None: None}


def summarize_comparison(comparison: Comparison) -> str:
    """Sum up a comparison in labelled lines, with a profile of the noise if any tensor differs."""
    accuracy = comparison["accuracy"]
    sizes = comparison["size"]
    speed = comparison["speed"]
    divergence = comparison["divergence"]
    runtime = f"{comparison.get('runtime', 'ONNX Runtime')} {speed['runtime']}"
    outputs = [f"{output['name']} {_decibels(output['snr_db'])}" for output in divergence["outputs"]]
    lines = [
        *listed("Drop", drops(comparison, unlimited="")),
        ("", accuracy["failure"]),
        ("Checked", f"{accuracy['samples']:,} of {comparison['data']['samples']:,} samples, in {runtime}"),
        *listed("Device", device_notes(comparison.get("device"))),
        *notes.metric_lines(comparison),
        *notes.score_lines(accuracy),
        ("Verdict", _VERDICTS[comparison["passed"]]),
        ("Size", f"{size(sizes['a_bytes'])} -> {size(sizes['b_bytes'])}, {sizes['smaller']:.2f}x smaller"),
        ("Speed", notes.speed_up(speed["a_seconds"], speed["b_seconds"], speed)),
        ("Outputs", some(outputs)),
        ("First", _first_difference(divergence)),
        *listed("Jumps", _jumps(divergence)),
        *listed("Note", comparison["warnings"]),
    ]
    if divergence["first"] is None:
        return labelled(lines)
    return f"{labelled(lines)}\n\n{_profile(divergence['tensors'])}"


def _decibels(ratio: float | None) -> str:
    if ratio is None:
        return "not finite"
    if ratio >= _EQUAL_DB:
        return "equal"
    return f"{ratio:.1f} dB"


def _by_name(divergence: Divergence) -> dict[str, TensorNoise]:
    return {tensor["name"]: tensor for tensor in divergence["tensors"]}


def _first_difference(divergence: Divergence) -> str:
    if not divergence["tensors"]:
        return "No tensor of A was found in B."
    if divergence["first"] is None:
        return "No shared tensor differs."
    tensor = _by_name(divergence)[divergence["first"]]
    ratio = tensor["snr_db"]
    if ratio is not None and ratio >= _EQUAL_DB:  # it was only rescaled
        ratio = tensor["raw_snr_db"]
    return f"{tensor['name']} ({tensor['op']}), at {_decibels(ratio)}"


def _jumps(divergence: Divergence) -> list[str]:
    tensors = _by_name(divergence)
    lines = []
    for name in divergence["largest_jumps"]:
        tensor = tensors[name]
        lines.append(
            f"{name} ({tensor['op']}) falls {tensor['fall_db']:.1f} dB, to {_decibels(tensor['snr_db'])}"
        )
    return lines


def _profile(tensors: Sequence[TensorNoise]) -> str:
    """Neighbouring tensors differ a lot, so each row sums up a stretch of them."""
    length = math.ceil(len(tensors) / _PROFILE_ROWS)
    rows = []
    for start in range(0, len(tensors), length):
        worst_first = sorted(tensors[start : start + length], key=lambda tensor: tensor["snr_db"] or 0)
        worst = worst_first[0]
        median = worst_first[(len(worst_first) - 1) // 2]["snr_db"]
        bar = "#" * round(_FULL_BAR_WIDTH * min((median or 0) / _FULL_BAR_DB, 1))
        rows.append([_decibels(median), bar, _decibels(worst["snr_db"]), worst["name"]])
    return (
        f"Signal to noise of {len(tensors):,} shared tensors in graph order, {length} to a row "
        f"(--json has each):\n{table(['median', '', 'worst', 'tensor'], rows)}"
    )
