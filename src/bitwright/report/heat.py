"""Lays layers out by block and role, for the heat map of their losses."""

import math
import re
from collections.abc import Sequence
from typing import Any

Data = dict[str, Any]
WIDTHS = (8, 6, 5, 4, 3, 2)
SHADES = 6  # each stands for a decade
_MOST_ROLES = 12
# The block is the path up to its first number, or its second where stages hold blocks. The role follows.
_PLACE = re.compile(r"(.*?\d+(?:\.(?:layers\.|blocks\.)?\d+)?)[./](.+)")


def drops(row: Data) -> dict[float, float]:
    """By width. One that is not finite was written as null."""
    found = {x["bits"]: x["sensitivity"] for x in row.get("by_width", ())}
    return {bits: math.inf if share is None else share for bits, share in found.items()}


def _cell(row: Data, top: float) -> Data:
    known = drops(row)
    stripes = [
        {"bits": bits, "drop": known.get(bits), "shade": _shade(known.get(bits), top)} for bits in WIDTHS
    ]
    return {"layer": row, "stripes": stripes}


def _shade(drop: float | None, top: float) -> int | None:
    if drop is None:
        return None
    return math.ceil(SHADES - 1 + min(max(math.log10(max(drop, 1e-30) / top), 1 - SHADES), 0))


def heat_map(layers: Sequence[Data]) -> Data | None:
    """Layers whose role no other block has are listed below the grid, one to a row."""
    rows = [row for row in layers if drops(row)]
    if not rows:
        return None
    worst = max((x for row in rows for x in drops(row).values() if 0 < x < math.inf), default=1)
    top = 10.0 ** min(math.ceil(math.log10(worst)), 0)
    by_role: dict[str, dict[str, Data]] = {}
    for row in rows:
        if place := _PLACE.fullmatch(row["name"]):
            by_role.setdefault(place[2], {})[place[1]] = row
    common = sorted(by_role, key=lambda role: -len(by_role[role]))[:_MOST_ROLES]
    roles = [role for role in by_role if role in common and len(by_role[role]) > 1]
    places = {row["name"]: (block, role) for role in roles for block, row in by_role[role].items()}
    blocks: dict[str, dict[str, Data]] = {}
    for row in rows:
        if row["name"] in places:
            block, role = places[row["name"]]
            blocks.setdefault(block, {})[role] = _cell(row, top)
    return {
        "roles": roles,
        "blocks": blocks,
        "others": [_cell(row, top) for row in rows if row["name"] not in places],
        "limits": [top * 10.0 ** (shade + 1 - SHADES) for shade in range(SHADES)],
    }
