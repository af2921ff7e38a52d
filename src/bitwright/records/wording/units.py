"""Figures as people read them."""

_SIZE_UNITS = {"GB": 1e9, "MB": 1e6, "kB": 1e3}
_LEAST_WITH_TWO_DECIMALS = 0.095  # a smaller percentage would keep only one significant digit


def size(count: float | None) -> str:
    """Write a count of bytes in a decimal unit, such as "8.90 kB" or "17.4 MB"."""
    if count is None:
        return "not measured"
    for unit, worth in _SIZE_UNITS.items():
        if count >= worth:
            decimals = 1 if count >= 10 * worth else 2
            return f"{count / worth:.{decimals}f} {unit}"
    return f"{count:.0f} B"


def duration(seconds: float | None) -> str:
    """Write a time in seconds or in milliseconds."""
    if seconds is None:
        return "not measured"
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms"


def percent(value: float | None) -> str:
    """Write a percentage with at least two significant digits. None stands for one that is not finite."""
    if value is None:
        return "unbounded"
    if value == 0 or abs(value) >= _LEAST_WITH_TWO_DECIMALS:
        return f"{value:.2f}%"
    return f"{value:.2g}%"
