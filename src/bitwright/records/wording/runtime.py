"""The sentences about the runtime and the device that a model was checked in."""

from bitwright.records.wording.units import percent
from bitwright.records.wording.verdict import Stored, some

_USUAL_RUNTIME = "ONNX Runtime"  # and the only one that older reports know


def runs_on(report: Stored) -> str:
    """Name the runtime that a result is for."""
    runtime = report["runtime"]
    if runtime.get("device"):
        return f"ONNX Runtime {runtime['verified_with']} with {runtime['device']['name']}"
    if runtime.get("name", _USUAL_RUNTIME) != _USUAL_RUNTIME:
        return f"{runtime['name']} {runtime['verified_with']}"
    return f"{_USUAL_RUNTIME} {runtime['oldest']} or later"


def device_notes(device: Stored | None) -> list[str]:
    """Say what the device ran, how it agreed with the CPU, and which figures come from which."""
    if device is None:
        return []
    where = f"{device['name']} {device['version']}{', emulated,' if device['emulated'] else ''}"
    calls = "1 call" if device["calls"] == 1 else f"{device['calls']} calls"
    error = "not finite" if device["error"] is None else f"{percent(device['error'])} off the float model's"
    agreement = (
        f"{where} ran {calls} of the saved file. Its outputs were {error}, "
        f"and the CPU's {percent(device['cpu_error'])} off."
    )
    origin = "The drops were measured on the CPU, and raised by as much as the device was further off."
    return [agreement, origin, _placement(device)]


def _placement(device: Stored) -> str:
    left = device["on_cpu"]
    if not left:
        return f"It takes all {device['nodes']:,} nodes."
    kinds = some([f"{count} {op}" for op, count in left.items()])
    return f"It leaves {sum(left.values()):,} of {device['nodes']:,} nodes to the CPU: {kinds}."
