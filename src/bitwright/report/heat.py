"""Lays layers out by block and role, for the heat map of their losses."""

import math
import re
from collections.abc import Sequence
from typing import TypedDict

from bitwright.report.types import AnalyzedLayer

WIDTHS = (8, 6, 5, 4, 3, 2)
SHADES = 6  # each stands for a decade
_MOST_ROLES = 12  # the columns that fit a page
_LEAST_DROP = 1e-30  # stands for a drop of 0 on a log scale
# The block is the path up to its first number, or its second where stages hold blocks. The role follows.
_BLOCK_AND_ROLE = re.compile(r"(.*?\d+(?:\.(?:layers\.|blocks\.)?\d+)?)[./](.+)")


class Stripe(TypedDict):
    """One width of one layer. Its drop and shade are None if the layer is not offered that width."""

    bits: int
    drop: float | None
    shade: int | None


class Cell(TypedDict):
    layer: AnalyzedLayer
    stripes: list[Stripe]


class HeatMap(TypedDict):
    roles: list[str]
    """The columns."""
    blocks: dict[str, dict[str, Cell]]
    """The rows, each with its cells by role."""
    others: list[Cell]
    """The layers whose role no other block has. They are listed below the grid."""
    limits: list[float]
    """The largest drop of each shade."""


def drops_by_width(layer: AnalyzedLayer) -> dict[float, float]:
    """Return the share of the metric that a layer loses at each width. Older reports have none."""
    drops = {}
    for entry in layer.get("by_width", ()):
        share = entry["sensitivity"]
        drops[entry["bits"]] = math.inf if share is None else share
    return drops


def heat_map(layers: Sequence[AnalyzedLayer]) -> HeatMap | None:
    """Arrange the layers that have a loss for some width, or return None if there are none."""
    measured = [layer for layer in layers if drops_by_width(layer)]
    if not measured:
        return None
    darkest = _darkest_drop(measured)
    roles, places = _grid(measured)
    blocks: dict[str, dict[str, Cell]] = {}
    others = []
    for layer in measured:
        cell = _cell(layer, darkest)
        if layer["name"] in places:
            block, role = places[layer["name"]]
            blocks.setdefault(block, {})[role] = cell
        else:
            others.append(cell)
    limits = [darkest * 10.0 ** (shade + 1 - SHADES) for shade in range(SHADES)]
    return {"roles": roles, "blocks": blocks, "others": others, "limits": limits}


def _darkest_drop(layers: Sequence[AnalyzedLayer]) -> float:
    """The power of ten above the worst finite drop, and at most the whole metric."""
    drops = []
    for layer in layers:
        drops += [drop for drop in drops_by_width(layer).values() if 0 < drop < math.inf]
    worst = max(drops, default=1)
    return 10.0 ** min(math.ceil(math.log10(worst)), 0)


def _grid(layers: Sequence[AnalyzedLayer]) -> tuple[list[str], dict[str, tuple[str, str]]]:
    """Return the roles that several blocks share, and the block and role of each layer that has one."""
    names_by_role: dict[str, dict[str, str]] = {}
    for layer in layers:
        match = _BLOCK_AND_ROLE.fullmatch(layer["name"])
        if match:
            block, role = match.groups()
            names_by_role.setdefault(role, {})[block] = layer["name"]
    commonest = sorted(names_by_role, key=lambda role: -len(names_by_role[role]))[:_MOST_ROLES]
    roles = [role for role, names in names_by_role.items() if role in commonest and len(names) > 1]
    places = {}
    for role in roles:
        for block, name in names_by_role[role].items():
            places[name] = (block, role)
    return roles, places


def _cell(layer: AnalyzedLayer, darkest: float) -> Cell:
    drops = drops_by_width(layer)
    stripes: list[Stripe] = []
    for bits in WIDTHS:
        drop = drops.get(bits)
        stripes.append({"bits": bits, "drop": drop, "shade": _shade(drop, darkest)})
    return {"layer": layer, "stripes": stripes}


def _shade(drop: float | None, darkest: float) -> int | None:
    if drop is None:
        return None
    decades = math.log10(max(drop, _LEAST_DROP) / darkest)
    within_scale = min(max(decades, 1 - SHADES), 0)
    return math.ceil(SHADES - 1 + within_scale)
