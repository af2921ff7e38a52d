"""The plan, which names each layer's recipe."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from bitwright.recipes.catalog import RECIPES, Choices
from bitwright.records import Layer, Settings
from bitwright.support.errors import InputError
from bitwright.support.files import PathLike, atomic_write

VERSION = 3
MAX_FILE_BYTES = 64 << 20
REPLAYED = ("seed", "effort", "cpu", "target", "stress")
JUDGED = (
    "metric",
    "max_drop",
    "max_error",
    "max_size",
    "strict",
    "pooling",
    "blank",
    "box_format",
    "language",
)
"""What a replay is held to. Version 1 had none of them, which still means that the flags decide."""
_NAMES = dict.fromkeys(map(str, RECIPES))


@dataclass(frozen=True)
class Plan:
    """Each layer's recipe by name, and what a replay needs to write the same file and judge it alike."""

    __module__ = "bitwright"
    layers: Mapping[str, str]
    settings: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.layers, Mapping) or not isinstance(self.settings, Mapping):
            raise InputError("A plan's 'layers' and 'settings' must each map names to values.")
        for name, recipe in self.layers.items():
            if not isinstance(recipe, str) or recipe.strip().lower() not in _NAMES:
                raise InputError(
                    f"The plan gives layer {name!r} the recipe {recipe!r}. Use one of: {', '.join(_NAMES)}."
                )
        if unknown := set(self.settings) - set(known := REPLAYED + JUDGED):
            raise InputError(f"The plan has the setting {unknown.pop()!r}. Use only: {', '.join(known)}.")
        object.__setattr__(self, "layers", {name: text.strip().lower() for name, text in self.layers.items()})
        object.__setattr__(self, "settings", dict(self.settings))

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": "bitwright-plan",
            "version": VERSION,
            "settings": dict(self.settings),
            "layers": dict(self.layers),
        }

    def save(self, path: PathLike) -> None:
        with atomic_write(path) as file:
            file.write(json.dumps(self.to_dict(), indent=1).encode() + b"\n")

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a plan file, or the plan inside a report."""
        try:
            with Path(path).open("rb") as file:
                raw = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise InputError(f"Cannot read the plan {path}: {error.strerror}. Check the path.") from error
        if len(raw) > MAX_FILE_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB for a plan.")
        try:
            found = json.loads(raw)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON: {error}. Mend it and try again.") from error
        if isinstance(found, dict) and found.get("format") == "bitwright-report":
            found = found.get("plan")
        if not isinstance(found, dict) or found.get("format") != "bitwright-plan":
            raise InputError(f"{path} is not a bitwright plan. Give an OUT.plan.json or OUT.report.json.")
        if found.get("version") not in range(1, VERSION + 1):
            raise InputError(
                f"{path} is a plan of version {found.get('version')!r}, and this bitwright reads "
                f"up to version {VERSION}. Upgrade bitwright."
            )
        plan = cls(found.get("layers", ()), found.get("settings", {}))
        return plan if found["version"] >= 3 else cls(plan.layers, _from_version_2(plan.settings))


def _from_version_2(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Such a plan was made without stress samples, and what it calls `embedding` is `similarity`."""
    upgraded = {"stress": False, **settings}
    if isinstance(settings.get("metric"), str):
        names = settings["metric"].split(",")
        upgraded["metric"] = ",".join("similarity" if name == "embedding" else name for name in names)
    return upgraded


def plan_of(choices: Choices, settings: Settings, judged: Mapping[str, Any]) -> Plan:
    layers = {name: str(recipe) for name, recipe in choices.items()}
    given = {name: value for name, value in judged.items() if value is not None}
    return Plan(layers, {name: getattr(settings, name) for name in REPLAYED} | given)


def recipes_for(plan: Plan, layers: Sequence[Layer]) -> dict[str, str]:
    """The plan's recipes by the layers' own names, whichever of their names it uses."""
    names = {name: layer.name for layer in layers for name in (layer.name, *layer.aliases[:1])}
    found: dict[str, str] = {}
    for name, recipe in plan.layers.items():
        if name not in names:
            raise InputError(
                f"The plan names the layer {name!r}, which the model does not have. "
                "Is it a plan for another model? `bitwright inspect` lists the layers."
            )
        if found.setdefault(names[name], recipe) != recipe:
            raise InputError(f"The plan gives layer {names[name]!r} another recipe as {name!r}. Remove one.")
    return found
