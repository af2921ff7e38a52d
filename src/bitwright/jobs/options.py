"""Turns a caller's keywords into checked values."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import Any

from bitwright.errors import InputError
from bitwright.files import PathLike
from bitwright.metrics import Metric
from bitwright.records.config import AnalysisConfig, check_number
from bitwright.records.reading import Reading
from bitwright.records.settings import Settings, parse_runtime, parse_size

PRESETS = {"conservative": AnalysisConfig.conservative, "aggressive": AnalysisConfig.aggressive}


def listed(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else (value,)


def paths(value: PathLike | Iterable[PathLike] | None) -> tuple[PathLike, ...]:
    if not all(isinstance(path, str | os.PathLike) for path in listed(value)):
        raise InputError(f"{value!r} is not a path, or a list of paths.")
    return listed(value)


def divide(options: Mapping[str, Any], defaults: Mapping[str, Any]) -> tuple[Settings, Reading]:
    """Options that are None were not given. Those that are not settings are about reading the data."""
    given = {**defaults, **{name: value for name, value in options.items() if value is not None}}
    names = [field.name for field in fields(Settings)]
    if unknown := set(given).difference(names, (field.name for field in fields(Reading))):
        raise InputError(f"There is no option {min(unknown)!r}. See the API page for those that exist.")
    chosen = {name: given.pop(name) for name in names if name in given}
    for name, parse in (("max_size", parse_size), ("runtime", parse_runtime)):
        if name in chosen:
            chosen[name] = parse(chosen[name])
    chosen["keep_float"] = tuple(map(str, listed(chosen.get("keep_float"))))
    return Settings(**chosen), Reading.of(**given)


def given_config(config: AnalysisConfig | str | None, max_drop: float | None) -> AnalysisConfig | None:
    """The config with its budget, or None if the caller named neither."""
    if max_drop is not None:
        check_number("The largest drop", max_drop)
    if isinstance(config, str):
        if config not in PRESETS:
            raise InputError(f"There is no preset {config!r}. Use one of: {', '.join(PRESETS)}.")
        config = PRESETS[config]()
    if not isinstance(config, AnalysisConfig | None):
        raise InputError(f"The config is {config!r}. Give a bitwright.AnalysisConfig or a preset's name.")
    if max_drop is None:
        return config
    return replace(config or AnalysisConfig(), max_accuracy_drop_percent=float(max_drop))


def default_config(metric: Metric) -> AnalysisConfig:
    return AnalysisConfig(max_accuracy_drop_percent=metric.default_budget)
