"""Finds which tensor of one model stands for which of the other.

Names are not enough: tools rename tensors, reuse numbers as names, and give a Relu's name to its input. So
tensors of one shape are paired by the correlation of their values.
"""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from bitwright.records import Array
from bitwright.stages.compare.likeness import Sketch, fitted_snr, is_signal

# These are set by hand.
_RELATED = 0.5  # two tensors that correlate less are not paired for their values
_SAME = 0.9  # a tensor that correlates more with another is taken to be that one, whatever its name
_TIE = 1e-4  # correlations that differ by less are equal
_NAME_CREDIT_DB = 3.0  # what having the same name is worth, against a tensor that is more alike

_TINY = 1e-300  # keeps a constant tensor from a division by zero


def match(of_a: Mapping[str, Sketch], of_b: Mapping[str, Sketch]) -> dict[str, str]:
    """Map the name of each of A's tensors to that of B's which holds the same thing, if any does."""
    b_names_by_kind = _names_by_kind(of_b)
    matches = {}
    for kind, a_names in _names_by_kind(of_a).items():
        b_names = b_names_by_kind.get(kind)
        if not b_names:
            continue
        correlations = _standardized(of_a, a_names) @ _standardized(of_b, b_names).T
        best_for_b = correlations.max(axis=0)
        places = {name: place for place, name in enumerate(b_names)}
        for name, row in zip(a_names, correlations, strict=True):
            contenders = [b_names[place] for place in _contenders(places.get(name), row, best_for_b)]
            if contenders:
                matches[name] = _likeliest(name, of_a[name], contenders, of_b)
    return matches


def _names_by_kind(sketches: Mapping[str, Sketch]) -> dict[Hashable, list[str]]:
    names: dict[Hashable, list[str]] = {}
    for name, sketch in sketches.items():
        names.setdefault(sketch.kind, []).append(name)
    return names


def _standardized(sketches: Mapping[str, Sketch], names: Sequence[str]) -> Array:
    """float32 [names, values]: each sketch with a mean of 0 and a length of 1."""
    rows = []
    for name in names:
        values = sketches[name].flat()
        is_real = is_signal(values)
        mean = values[is_real].sum() / max(is_real.sum(), 1)
        centred = np.where(is_real, values - mean, 0)
        length = max(float(np.linalg.norm(centred)), _TINY)
        rows.append(np.asarray(centred / length, np.float32))
    return np.stack(rows)


def _contenders(namesake: int | None, correlations: Array, best_for_b: Array) -> list[int]:
    """List the places of B's tensors that one of A's may be: its namesake, and the one most like it.

    Args:
        namesake: The place of B's tensor with the same name, if there is one.
        correlations: [B's tensors], with this one of A's.
        best_for_b: [B's tensors]: the highest that each has with any of A's.
    """
    places = []
    if namesake is not None:
        is_another_tensor = correlations[namesake] < _RELATED and best_for_b[namesake] > _SAME
        if not is_another_tensor:
            places.append(namesake)
    nearest = int(correlations.argmax())
    is_mutual = correlations[nearest] >= max(_RELATED, best_for_b[nearest] - _TIE)
    if is_mutual and nearest not in places:
        places.append(nearest)
    return places


def _likeliest(name: str, sketch: Sketch, contenders: Sequence[str], of_b: Mapping[str, Sketch]) -> str:
    if len(contenders) == 1:
        return contenders[0]

    def likeness(contender: str) -> float:
        credit = _NAME_CREDIT_DB if contender == name else 0.0
        return credit + (fitted_snr(sketch, of_b[contender]) or 0)

    return max(contenders, key=likeness)
