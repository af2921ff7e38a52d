"""Figures as people read them."""


def size(count: float | None) -> str:
    if count is None:
        return "not measured"
    for unit, worth in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= worth:
            return f"{count / worth:.{1 if count >= 10 * worth else 2}f} {unit}"
    return f"{count:.0f} B"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "not measured"
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def percent(value: float | None) -> str:
    """None stands for a figure that is not finite."""
    if value is None:
        return "unbounded"
    return f"{value:.2f}%" if abs(value) >= 0.095 or value == 0 else f"{value:.2g}%"
