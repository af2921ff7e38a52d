"""Interaction constraints: the features on any path through a tree must all belong to one group."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from numbers import Integral

import numpy as np

from bitwright.boost.arrays import Array
from bitwright.boost.trees import Ensemble
from bitwright.support.errors import InputError

Groups = tuple[tuple[int | str, ...], ...]
"""The features of each group, by position or by name."""

_GROUP_IN_TEXT = re.compile(r"\[([^\[\]]*)\]")


def _groups_in_text(text: str) -> list[list[int | str]]:
    """Read LightGBM's `[0,1],[2]`, in which names may stand as well as positions."""
    if _GROUP_IN_TEXT.sub("", text).strip("[], "):
        raise ValueError("there is text outside the brackets")
    groups = []
    for inside in _GROUP_IN_TEXT.findall(text):
        keys = [key.strip() for key in inside.split(",")]
        groups.append([int(key) if key.isdecimal() else key for key in keys])
    return groups


def _checked_key(key: object) -> int | str:
    if isinstance(key, Integral) and not isinstance(key, bool):
        return int(key)
    if isinstance(key, str):
        return str(key)
    raise TypeError("neither a position nor a name")


def _checked_group(group: object) -> tuple[int | str, ...]:
    if isinstance(group, str) or not isinstance(group, Iterable):
        raise TypeError("not a list")
    # Sorted, since a set's order differs between processes, and a checkpoint holds a hash of the groups.
    keys = tuple(sorted(set(map(_checked_key, group)), key=repr))
    if not keys:
        raise ValueError("an empty group")
    return keys


def convert_groups(given: object) -> Groups | None:
    """Return the value of `interaction_constraints` in one form, or None if it constrains nothing.

    Raises:
        InputError: If it is not a list of lists of features, or the text of one.
    """
    if given is None:
        return None
    with suppress(TypeError, ValueError):
        groups = _groups_in_text(given) if isinstance(given, str) else given
        if isinstance(groups, Iterable):
            return tuple(map(_checked_group, groups)) or None
    raise InputError(
        f"interaction_constraints is {given!r:.60}. Give a list of features' names or positions for each "
        "group, such as [[0, 1], [2]]."
    )


def membership(groups: Groups | None, names: Sequence[str]) -> Array:
    """Return (group, feature): whether the feature is in the group. Without groups, all are in one.

    Raises:
        InputError: If a group holds something that is neither a feature's name nor its position.
    """
    if groups is None:
        return np.ones((1, len(names)), np.bool_)
    positions: dict[int | str, int] = {}
    for position, name in enumerate(names):
        positions[name] = positions[position] = position
    members = np.zeros((len(groups), len(names)), np.bool_)
    for number, group in enumerate(groups):
        for key in group:
            if key not in positions:
                raise InputError(
                    f"interaction_constraints holds {key!r}, which is not a feature. "
                    f"Give names, or positions from 0 to {len(names) - 1}."
                )
            members[number, positions[key]] = True
    return members


def check_interactions(model: Ensemble, members: Array) -> None:
    """Refuse to go on from a model that breaks a constraint, since the trees that follow cannot mend it.

    Args:
        model: The trees so far.
        members: (group, feature) from `membership`.

    Raises:
        InputError: If no group holds all the features on some path.
    """
    if members.all(axis=1).any():
        return
    for number, tree in enumerate(model.trees):
        paths: dict[int, list[int]] = {0: []}  # the features above each node. A parent precedes its children
        for node, feature in enumerate(tree.feature.tolist()):
            path = [*paths[node], feature]
            if not members[:, path].all(axis=1).any():
                names = ", ".join(repr(model.schema.names[tested]) for tested in sorted(set(path)))
                raise InputError(
                    f"Tree {number} of init_model has a path that tests {names}, which no group allows. "
                    "Train init_model with the same interaction_constraints, or train without it."
                )
            paths[tree.left[node]] = paths[tree.right[node]] = path
