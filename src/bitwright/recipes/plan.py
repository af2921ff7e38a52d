"""The plan, which names each layer's recipe."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from bitwright.recipes.catalog import RECIPES, Choices
from bitwright.records import Layer, Settings
from bitwright.support.errors import InputError
from bitwright.support.files import PathLike, atomic_write

VERSION = 4
# Limits what a wrong or damaged file can make us read. Set by hand.
MAX_FILE_BYTES = 64 << 20
_FORMAT = "bitwright-plan"
# The settings that make a replay write the same file.
_REPLAYED = ("seed", "effort", "cpu", "target", "stress")
# What a replay is held to. Version 1 had none of these, which still means that the flags decide.
_CRITERIA = (
    *("metric", "max_drop", "max_error", "max_size", "strict"),
    *("pooling", "blank", "box_format", "language"),
)
_RECIPE_NAMES = dict.fromkeys(map(str, RECIPES))


@dataclass(frozen=True)
class Plan:
    """Each layer's recipe, and what a replay needs to write the same file and hold it to the same budget.

    Attributes:
        layers: From a layer's name to its recipe's, such as `4bit-static`. Other layers stay in float.
        settings: Options of the job by name, such as `seed`, `metric` and `max_drop`. A replay's own options
            overrule them.

    Raises:
        InputError: If a recipe or a setting does not exist.
    """

    __module__ = "bitwright"
    layers: Mapping[str, str]
    settings: Mapping[str, object] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.layers, Mapping) or not isinstance(self.settings, Mapping):
            raise InputError("A plan's 'layers' and 'settings' must each map names to values.")
        layers = {name: _recipe_name(name, recipe) for name, recipe in self.layers.items()}
        known = _REPLAYED + _CRITERIA
        for name in self.settings:
            if name not in known:
                raise InputError(f"The plan has the setting {name!r}. Use only: {', '.join(known)}.")
        object.__setattr__(self, "layers", layers)
        object.__setattr__(self, "settings", dict(self.settings))

    def to_dict(self) -> dict[str, object]:
        """Return the content of the plan's file."""
        return {
            "format": _FORMAT,
            "version": VERSION,
            "settings": dict(self.settings),
            "layers": dict(self.layers),
        }

    def save(self, path: PathLike) -> None:
        """Write the plan as JSON, atomically.

        Raises:
            OutputError: If the file cannot be written.
        """
        with atomic_write(path) as file:
            file.write(json.dumps(self.to_dict(), indent=1).encode() + b"\n")

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a plan file of any version, or the plan inside a report.

        Raises:
            InputError: If the file is missing, holds no valid plan, or is of a newer version.
        """
        content = _read_json(path)
        if isinstance(content, dict) and content.get("format") == "bitwright-report":
            content = content.get("plan")
        if not isinstance(content, dict) or content.get("format") != _FORMAT:
            raise InputError(f"{path} is not a bitwright plan. Give an OUT.plan.json or OUT.report.json.")
        if content.get("version") not in range(1, VERSION + 1):
            raise InputError(
                f"{path} is a plan of version {content.get('version')!r}, and this bitwright reads "
                f"up to version {VERSION}. Upgrade bitwright."
            )

        plan = cls(content.get("layers", ()), content.get("settings", {}))
        if content["version"] <= 2:
            return cls(plan.layers, _settings_from_version_2(plan.settings))
        return plan


def _recipe_name(layer: str, given: object) -> str:
    """A recipe's own spelling, whatever case and spaces a person typed it with."""
    if not isinstance(given, str) or given.strip().lower() not in _RECIPE_NAMES:
        raise InputError(
            f"The plan gives layer {layer!r} the recipe {given!r}. Use one of: {', '.join(_RECIPE_NAMES)}."
        )
    return given.strip().lower()


def _read_json(path: PathLike) -> object:
    try:
        with Path(path).open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the plan {path}: {error.strerror}. Check the path.") from error
    if len(raw) > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB for a plan.")
    try:
        return json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Mend it and try again.") from error


def _settings_from_version_2(settings: Mapping[str, object]) -> dict[str, object]:
    """Such a plan was made without stress samples, and what it calls `embedding` is `similarity`."""
    upgraded = {"stress": False, **settings}
    metric = settings.get("metric")
    if isinstance(metric, str):
        names = ["similarity" if name == "embedding" else name for name in metric.split(",")]
        upgraded["metric"] = ",".join(names)
    return upgraded


def _names_from_version_3(layers: Sequence[Layer]) -> dict[str, str]:
    """From the names such as `q12` that plans up to version 3 may hold, to the layers' own names.

    Those count the names that the passes have made up before. So a pass that is added ahead of the present
    ones must not draw on that count, or this must map the old count to the new.
    """
    return {layer.made_up_name: layer.name for layer in layers if layer.made_up_name}


def plan_of(choices: Choices, settings: Settings, criteria: Mapping[str, object]) -> Plan:
    """Write down a job's result as a plan.

    Args:
        choices: Each layer's recipe.
        settings: The job's.
        criteria: What it was held to, by the names of the options. Those that are None are left out.
    """
    layers = {name: str(recipe) for name, recipe in choices.items()}
    replayed = {name: getattr(settings, name) for name in _REPLAYED}
    given = {name: value for name, value in criteria.items() if value is not None}
    return Plan(layers, replayed | given)


def recipes_for(plan: Plan, layers: Sequence[Layer]) -> dict[str, str]:
    """Return the names of a plan's recipes by the layers' own names, whichever of their names it uses.

    Raises:
        InputError: If it names a layer that is not among these, or gives one layer two recipes.
    """
    own_names = _names_from_version_3(layers)
    for layer in layers:
        own_names |= dict.fromkeys((layer.name, *layer.aliases[:1]), layer.name)

    recipes: dict[str, str] = {}
    for name, recipe in plan.layers.items():
        if name not in own_names:
            raise InputError(
                f"The plan names the layer {name!r}, which the model does not have. "
                "Is it a plan for another model? `bitwright inspect` lists the layers."
            )
        own_name = own_names[name]
        if recipes.setdefault(own_name, recipe) != recipe:
            raise InputError(f"The plan gives layer {own_name!r} another recipe as {name!r}. Remove one.")
    return recipes
