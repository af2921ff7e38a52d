"""The warnings about a result that is slower or heavier than it should be."""

from bitwright.backends.cost_model import Processor
from bitwright.records.findings import Assessment


def shortfall_warnings(assessed: Assessment, processor: Processor) -> list[str]:
    """Word a result's shortfalls. `processor` is the class that its speed was estimated for."""
    shortfalls = assessed.shortfalls
    warnings = []
    if shortfalls.is_slower:
        warnings.append(
            f"The result is slower than the float model here: {assessed.faster:.2f}x as fast. It only saves "
            "space. Try --prefer speed, or the --batch-size and --threads that you will use."
        )
    elif shortfalls.missed_estimate:
        warnings.append(
            f"The result is {assessed.faster:.2f}x as fast here, where {shortfalls.missed_estimate:.2f}x was "
            f"estimated for the processor class {processor.name} ({processor.source}). "
            "The estimate may be off for this model, or the machine busy."
        )
    if shortfalls.mixes_samples:
        warnings.append(
            "The dynamic kernel has one range for a whole batch, so a sample's result depends on the others, "
            "and one huge value can ruin them all. Run one sample at a time, or use the token kernel."
        )
    if shortfalls.peak_ratio:
        warnings.append(
            f"The result peaks at {shortfalls.peak_ratio:.2f} times the float model's memory. Packed weights "
            "that compute in float are the usual cause; --max-memory sets a limit."
        )
    return warnings
